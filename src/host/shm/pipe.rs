//! A byte stream from one rank to another: a ring with one writer and one reader.

use std::io::{IoSlice, IoSliceMut};
use std::ops::Range;
use std::sync::Arc;

use super::segment::Segment;
use super::stores::Stores;
use crate::rendezvous::Lane;
use crate::simd;

/// Which of the pipes from one rank to another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Channel {
    Collectives,
    Messages,
    /// A receiver's description of the message that it expects.
    Receipts,
}

/// This rank's end of the two pipes of one lane. There is one for each peer and lane.
pub(crate) struct Pipes {
    segment: Arc<Segment>,
    rank: usize,
    peer: usize,
    outward: Channel,
    inward: Channel,
    stores: Stores,
}

impl Pipes {
    /// The ranks are numbered within the node.
    pub(crate) fn new(segment: Arc<Segment>, rank: usize, peer: usize, lane: Lane) -> Self {
        let (outward, inward) = match lane {
            Lane::Collectives => (Channel::Collectives, Channel::Collectives),
            Lane::Outgoing => (Channel::Messages, Channel::Receipts),
            Lane::Incoming => (Channel::Receipts, Channel::Messages),
        };
        Self { segment, rank, peer, outward, inward, stores: Stores::new() }
    }

    /// Writes what fits, which may be nothing.
    pub(crate) fn write(&mut self, parts: &[IoSlice<'_>]) -> usize {
        let (cursors, ring, capacity) = self.segment.pipe(self.rank, self.peer, self.outward);
        let count = cursors.produce(capacity, |free| {
            let mut window = Window::new(free, capacity);
            for part in parts {
                window.cover(part.len(), |at, piece| {
                    // SAFETY: the window is inside the ring, and the reader has finished with it.
                    let to = unsafe { std::slice::from_raw_parts_mut(ring.add(at), piece.len()) };
                    self.stores.copy(to, &part[piece]);
                });
            }
            window.used
        });
        self.notify(count)
    }

    /// Reads what has arrived, which may be nothing.
    pub(crate) fn read(&mut self, parts: &mut [IoSliceMut<'_>]) -> usize {
        let (cursors, ring, capacity) = self.segment.pipe(self.peer, self.rank, self.inward);
        let count = cursors.consume(|filled| {
            let mut window = Window::new(filled, capacity);
            for part in parts {
                window.cover(part.len(), |at, piece| {
                    // SAFETY: the window is inside the ring, and the writer has finished with it.
                    let from = unsafe { std::slice::from_raw_parts(ring.add(at), piece.len()) };
                    simd::copy(&mut part[piece], from);
                });
            }
            window.used
        });
        self.notify(count)
    }

    fn notify(&self, count: usize) -> usize {
        if count > 0 {
            self.segment.bell_of(self.peer).ring();
        }
        count
    }
}

/// The part of a ring that one write or read may use: a quarter at most, so that both ends work at once.
struct Window {
    start: usize,
    len: usize,
    capacity: usize,
    used: usize,
}

impl Window {
    fn new(positions: Range<u64>, capacity: usize) -> Self {
        let len = (positions.end.saturating_sub(positions.start) as usize).min(capacity / 4);
        Self { start: positions.start as usize, len, capacity, used: 0 }
    }

    /// Gives `copy` each offset in the ring with its range of the next `wanted` bytes.
    fn cover(&mut self, wanted: usize, mut copy: impl FnMut(usize, Range<usize>)) {
        let (count, mut done) = (wanted.min(self.len - self.used), 0);
        while done < count {
            let at = (self.start + self.used + done) & (self.capacity - 1);
            let piece = (count - done).min(self.capacity - at);
            copy(at, done..done + piece);
            done += piece;
        }
        self.used += count;
    }
}
