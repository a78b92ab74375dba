//! Keeps a forked child from using its parent's group, or from hiding its parent's death.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, Once, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::lock;

/// How many forks lie between the first process and this one.
static DEPTH: AtomicU32 = AtomicU32::new(0);
/// Shared while a descriptor opens or closes and exclusive across a fork, so none slips through.
static FORKING: RwLock<()> = RwLock::new(());
static PRIVATE_FDS: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

thread_local! {
    static HELD_ACROSS_FORK: RefCell<Option<RwLockWriteGuard<'static, ()>>> =
        const { RefCell::new(None) };
}

/// The process in which a value was made.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Origin(u32);

impl Origin {
    pub(crate) fn here() -> Self {
        watch_forks();
        Self(DEPTH.load(Ordering::Relaxed))
    }

    /// Whether this is a forked child of that process. It costs one load.
    #[inline]
    pub(crate) fn is_forked(self) -> bool {
        DEPTH.load(Ordering::Relaxed) != self.0
    }
}

/// A descriptor that forked children do not keep open, so that it closes when this process dies.
#[derive(Debug)]
pub(crate) struct PrivateFd(Option<OwnedFd>);

impl PrivateFd {
    /// `open` must not block: forks wait for it.
    pub(crate) fn open(open: impl FnOnce() -> io::Result<OwnedFd>) -> io::Result<Self> {
        let _no_fork = hold_forks();
        let fd = open()?;
        lock(&PRIVATE_FDS).insert(fd.as_raw_fd());
        Ok(Self(Some(fd)))
    }
}

impl AsFd for PrivateFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_ref().expect("only drop takes the descriptor").as_fd()
    }
}

impl Drop for PrivateFd {
    fn drop(&mut self) {
        let _no_fork = hold_forks();
        if let Some(fd) = self.0.take() {
            lock(&PRIVATE_FDS).remove(&fd.as_raw_fd());
        }
    }
}

fn hold_forks() -> RwLockReadGuard<'static, ()> {
    watch_forks();
    FORKING.read().unwrap_or_else(PoisonError::into_inner)
}

fn watch_forks() {
    static INSTALLED: Once = Once::new();
    // SAFETY: the handlers are plain functions that live as long as the process.
    INSTALLED.call_once(|| unsafe {
        libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(in_child));
    });
}

extern "C" fn before_fork() {
    let guard = FORKING.write().unwrap_or_else(PoisonError::into_inner);
    let _ = HELD_ACROSS_FORK.try_with(|held| held.replace(Some(guard)));
}

extern "C" fn after_fork() {
    let _ = HELD_ACROSS_FORK.try_with(RefCell::take);
}

extern "C" fn in_child() {
    DEPTH.fetch_add(1, Ordering::Relaxed);
    // The numbers stay taken, so that a stray drop in the child cannot close someone else's file.
    if let Ok(inert) = rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC) {
        // The child may close and reuse them, so its own children must leave them alone.
        for fd in std::mem::take(&mut *lock(&PRIVATE_FDS)) {
            // SAFETY: `fd` is open and owned by a `PrivateFd`, and stays open.
            unsafe { libc::dup3(inert.as_raw_fd(), fd, libc::O_CLOEXEC) };
        }
    }
    after_fork();
}
