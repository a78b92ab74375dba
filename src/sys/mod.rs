//! Safe wrappers over what the standard library does not reach.

mod bytes;
mod fork;
#[cfg(feature = "cuda")]
mod local;
mod memory;
mod socket;
pub(crate) mod spawn;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub(crate) use bytes::{AnySliceMut, BytesMut};
pub(crate) use fork::{Origin, PrivateFd};
#[cfg(feature = "cuda")]
pub(crate) use local::Local;
pub(crate) use memory::SharedMemory;
pub(crate) use socket::{Endpoint, Socket};

/// Locks even after a panic elsewhere: teardown has to work while a thread unwinds.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn timespec(duration: Duration) -> rustix::event::Timespec {
    duration.try_into().unwrap_or(rustix::event::Timespec { tv_sec: i64::MAX, tv_nsec: 0 })
}

/// Raises the soft limit on open files, often 1,024, where `count` more would crowd it.
pub(crate) fn make_room_for_files(count: usize) {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = (count as u64 * 4).min(maximum.unwrap_or(u64::MAX));
    if current.is_some_and(|current| current < wanted) {
        // If this fails, opening one too many says so.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
    }
}

pub(crate) fn is_out_of_files(error: &std::io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}
