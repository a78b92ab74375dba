//! Who owns which bytes of a ring with one writer and one reader.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::sync::AtomicU64;

#[derive(Default)]
#[repr(C, align(128))]
struct Cursor(AtomicU64);

/// How many bytes have ever been written and read.
#[derive(Default)]
#[repr(C)]
pub(super) struct Cursors {
    written: Cursor,
    read: Cursor,
}

impl Cursors {
    /// Lets `fill` write into the free part of a ring, which it gets as positions in the stream.
    pub(super) fn produce(&self, capacity: usize, fill: impl FnOnce(Range<u64>) -> usize) -> usize {
        let start = self.written.0.load(Relaxed);
        let count = fill(start..self.read.0.load(Acquire) + capacity as u64);
        if count > 0 {
            self.written.0.store(start + count as u64, Release);
        }
        count
    }

    /// Lets `drain` read from the filled part.
    pub(super) fn consume(&self, drain: impl FnOnce(Range<u64>) -> usize) -> usize {
        let start = self.read.0.load(Relaxed);
        let count = drain(start..self.written.0.load(Acquire));
        if count > 0 {
            self.read.0.store(start + count as u64, Release);
        }
        count
    }
}
