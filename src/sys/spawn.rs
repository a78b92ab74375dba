//! What a launcher needs beyond `std::process`: signals, the terminal, and waiting without reaping.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::{io, mem, ptr};

use rustix::event::{EventfdFlags, eventfd};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, waitid};

/// Starts the child without a controlling terminal. Outside the foreground process group it would
/// otherwise be stopped, silently and for good, the first time that it read from the terminal.
pub(crate) fn detach_from_terminal(command: &mut Command) {
    let Ok(terminal) = File::open("/dev/tty") else { return };
    let detach = move || {
        // SAFETY: the descriptor is open, and this request takes no argument.
        unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCNOTTY) };
        Ok(())
    };
    // SAFETY: `detach` makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(detach) };
}

/// Blocks until the child has exited. It stays a zombie, so its id cannot yet pass to a stranger.
pub(crate) fn await_exit(pid: Pid) {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    let _ = rustix::io::retry_on_intr(|| waitid(WaitId::Pid(pid), options));
}

/// Whether every thread of the child has stopped, or it has exited.
pub(crate) fn is_still(pid: Pid) -> bool {
    let changes = WaitIdOptions::STOPPED | WaitIdOptions::EXITED;
    let options = changes | WaitIdOptions::NOWAIT | WaitIdOptions::NOHANG;
    !matches!(waitid(WaitId::Pid(pid), options), Ok(None))
}

/// Never closed, so that a handler on another thread cannot write to a reused descriptor.
static BELL: OnceLock<OwnedFd> = OnceLock::new();
static PENDING: AtomicU64 = AtomicU64::new(0);
static TAKEN: AtomicBool = AtomicBool::new(false);

/// Catches signals for as long as it lives, then puts the earlier handlers back.
pub(crate) struct CaughtSignals {
    bell: &'static OwnedFd,
    earlier: Vec<(Signal, libc::sigaction)>,
}

impl CaughtSignals {
    /// `None` if another part of this process is already catching them.
    pub(crate) fn install(signals: &[Signal]) -> io::Result<Option<Self>> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let bell = BELL.get_or_init(|| bell);
        if TAKEN.swap(true, Ordering::Acquire) {
            return Ok(None);
        }
        PENDING.store(0, Ordering::Relaxed);
        // SAFETY: all zeros is a valid `sigaction`, with an empty mask.
        let mut action: libc::sigaction = unsafe { mem::zeroed() };
        action.sa_sigaction = on_signal as extern "C" fn(i32) as usize;
        action.sa_flags = libc::SA_RESTART;
        let catch = |&signal: &Signal| {
            let mut earlier = action;
            // SAFETY: both pointers are valid or null, and `on_signal` is async-signal-safe.
            unsafe {
                libc::sigaction(signal.as_raw(), ptr::null(), &mut earlier);
                // Under nohup a hang-up must stay ignored.
                if signal != Signal::HUP || earlier.sa_sigaction != libc::SIG_IGN {
                    libc::sigaction(signal.as_raw(), &action, ptr::null_mut());
                }
            }
            (signal, earlier)
        };
        Ok(Some(Self { bell, earlier: signals.iter().map(catch).collect() }))
    }

    /// Readable when a signal has come.
    pub(crate) fn bell(&self) -> &OwnedFd {
        self.bell
    }

    /// The signals that came since the last call.
    pub(crate) fn take(&self) -> Vec<Signal> {
        let _ = rustix::io::read(self.bell, &mut [0; 8]);
        let pending = PENDING.swap(0, Ordering::SeqCst);
        let signals = self.earlier.iter().map(|(signal, _)| *signal);
        signals.filter(|signal| pending & (1 << signal.as_raw()) != 0).collect()
    }
}

impl Drop for CaughtSignals {
    fn drop(&mut self) {
        for (signal, earlier) in &self.earlier {
            // SAFETY: this is the action that the system gave us for the same signal.
            unsafe { libc::sigaction(signal.as_raw(), earlier, ptr::null_mut()) };
        }
        TAKEN.store(false, Ordering::Release);
    }
}

extern "C" fn on_signal(signal: i32) {
    PENDING.fetch_or(1 << signal, Ordering::SeqCst);
    if let Some(bell) = BELL.get() {
        let _ = rustix::io::write(bell, &1u64.to_ne_bytes());
    }
}
