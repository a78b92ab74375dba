//! Chooses how to write lines that other ranks have read, by timing both ways now and then.
//!
//! Between cores that share a cache, ordinary stores are twice as fast as stores that go straight to
//! memory. Between dies or sockets it is the other way round, and a hypervisor can move a rank from
//! one case to the other at any time.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::time::Instant;

use crate::simd;

/// Below this, the fence after streaming stores costs more than they can save.
pub(super) const SHORTEST_STREAMED: usize = 4 << 10;
const COPIES_PER_SAMPLE: u32 = 8;
const COPIES_PER_TRIAL: u32 = 64;
/// Streaming also slows the readers, which the writer's clock does not see.
const STREAMING_HANDICAP: f32 = 1.4;
/// Seconds per byte. However fast the writer streams, one reader gets about 20 GB/s from memory.
const LEAST_STREAMING_COST: f32 = 1.0 / 20e9;
/// An estimate rises by this factor at most, since any one sample may include an interrupt.
const FASTEST_RISE: f32 = 1.5;

#[derive(Clone, Copy)]
pub(super) struct Stores {
    copies: u32,
    streaming: bool,
    /// Seconds per byte: cached, then streamed.
    costs: [f32; 2],
}

impl Stores {
    pub(super) fn new() -> Self {
        Self { copies: 0, streaming: false, costs: [f32::INFINITY; 2] }
    }

    #[inline]
    pub(super) fn copy(&mut self, to: &mut [u8], from: &[u8]) {
        if from.len() < SHORTEST_STREAMED { simd::copy(to, from) } else { self.copy_long(to, from) }
    }

    fn copy_long(&mut self, to: &mut [u8], from: &[u8]) {
        self.copies = self.copies.wrapping_add(1);
        let streaming = self.streaming != (self.copies % COPIES_PER_TRIAL == 2 * COPIES_PER_SAMPLE);
        let started = self.copies.is_multiple_of(COPIES_PER_SAMPLE).then(Instant::now);
        if streaming {
            simd::copy_past_cache(to, from)
        } else {
            simd::copy(to, from)
        }
        if let Some(started) = started {
            // Stores that are still on their way are part of the cost.
            fence(SeqCst);
            let cost = &mut self.costs[usize::from(streaming)];
            *cost = (started.elapsed().as_secs_f32() / from.len() as f32)
                .min(*cost * FASTEST_RISE)
                .max(f32::MIN_POSITIVE);
            let [cached, streamed] = self.costs;
            self.streaming = streamed.max(LEAST_STREAMING_COST) * STREAMING_HANDICAP < cached;
        }
    }
}
