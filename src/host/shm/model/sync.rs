//! loom's atomics, and a futex with no timeout, so that a lost wake-up is a deadlock.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub(super) use loom::sync::atomic::{AtomicU32, AtomicU64, fence};
use loom::sync::{Condvar, Mutex};

loom::lazy_static! {
    static ref KERNEL: (Mutex<()>, Condvar) = (Mutex::new(()), Condvar::new());
}

pub(super) fn futex_wait(word: &AtomicU32, expected: u32, _timeout: Duration) {
    let queue = KERNEL.0.lock().unwrap();
    if word.load(Relaxed) == expected {
        drop(KERNEL.1.wait(queue));
    }
}

pub(super) fn futex_wake_all(_word: &AtomicU32) {
    let _queue = KERNEL.0.lock().unwrap();
    KERNEL.1.notify_all();
}
