//! Sleeping and waking across processes, with no system call while nobody sleeps.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use super::sync::{AtomicU32, fence, futex_wait, futex_wake_all};

/// Bit 0: someone sleeps, or is about to. The other bits count rings.
#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct Bell(AtomicU32);

impl Bell {
    /// Wakes the sleepers. One that has yet to sleep sees everything that this thread has seen.
    #[inline]
    pub(crate) fn ring(&self) {
        fence(SeqCst);
        let word = self.0.load(Relaxed);
        if word & 1 == 1
            && self.0.compare_exchange(word, word.wrapping_add(1), Relaxed, Relaxed).is_ok()
        {
            futex_wake_all(&self.0);
        }
    }

    /// Registers, checks again, and only then sleeps.
    pub(crate) fn sleep_unless(&self, ready: impl FnOnce() -> bool, timeout: Duration) {
        let word = self.0.fetch_or(1, Relaxed) | 1;
        fence(SeqCst);
        if !ready() {
            futex_wait(&self.0, word, timeout);
        }
    }
}
