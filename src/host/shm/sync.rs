//! The primitives of the shared-memory protocol, which loom's stand in for when it checks it.

use std::time::Duration;

pub(super) use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use rustix::thread::futex;

/// Sleeps while `word` holds `expected`. It may return early.
pub(super) fn futex_wait(word: &AtomicU32, expected: u32, timeout: Duration) {
    let _ =
        futex::wait(word, futex::Flags::empty(), expected, Some(&crate::sys::timespec(timeout)));
}

pub(super) fn futex_wake_all(word: &AtomicU32) {
    let _ = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
}
