//! Ctrl-C during a wait.
//!
//! Python runs signal handlers only on the main thread, so a wait there simply asks it to. But the
//! main thread may be inside torch's C++, as in `backward()`, waiting for a call on another thread.
//! For those calls, a handler in front of Python's own counts the presses.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::{mem, ptr};

use pyo3::prelude::*;

static PRESSES: AtomicU64 = AtomicU64::new(0);
static PYTHONS_HANDLER: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// What a signal handler raised during the current call.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// Decides whether one group's waits should end.
#[derive(Default)]
pub(crate) struct Interrupt {
    /// Presses from before the latest call began are not meant for it.
    earlier_presses: AtomicU64,
}

impl Interrupt {
    pub(crate) fn begin_call(&self) {
        self.earlier_presses.store(PRESSES.load(Ordering::Relaxed), Ordering::Relaxed);
    }

    pub(crate) fn is_requested(&self) -> bool {
        // SAFETY: neither call takes an argument or can fail.
        if unsafe { libc::gettid() != libc::getpid() } {
            return PRESSES.load(Ordering::Relaxed) != self.earlier_presses.load(Ordering::Relaxed);
        }
        let raised = Python::try_attach(|py| py.check_signals().err()).flatten();
        raised.map(|error| RAISED.set(Some(error))).is_some()
    }
}

pub(crate) fn take_raised() -> Option<PyErr> {
    RAISED.take()
}

/// Starts to count presses, unless the program handles SIGINT in a way of its own. Any call of
/// `signal.signal` removes the counter, so this is repeated for each call in the background.
pub(crate) fn count_presses(py: Python<'_>) -> PyResult<()> {
    let ours = on_sigint as extern "C" fn(libc::c_int) as usize;
    let action = current_action();
    let is_plain_function = ![ours, libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction)
        && action.sa_flags & libc::SA_SIGINFO == 0;
    if !is_plain_function {
        return Ok(());
    }
    let signal = py.import("_signal")?;
    let handler = signal.call_method1("getsignal", (libc::SIGINT,))?;
    // Only ever stand in front of one function: a later one might itself call ours.
    let wraps_the_same = || {
        PYTHONS_HANDLER
            .compare_exchange(0, action.sa_sigaction, Ordering::SeqCst, Ordering::SeqCst)
            .map_or_else(|known| known == action.sa_sigaction, |_| true)
    };
    if handler.is(signal.getattr("default_int_handler")?) && wraps_the_same() {
        let action = libc::sigaction { sa_sigaction: ours, ..action };
        // SAFETY: `action` is valid, and `on_sigint` does only what a signal handler may.
        unsafe { libc::sigaction(libc::SIGINT, &action, ptr::null_mut()) };
    }
    Ok(())
}

fn current_action() -> libc::sigaction {
    // SAFETY: all zeroes is a valid `sigaction`, and with a null action the call only fills it in.
    unsafe {
        let mut action = mem::zeroed();
        libc::sigaction(libc::SIGINT, ptr::null(), &mut action);
        action
    }
}

extern "C" fn on_sigint(signal: libc::c_int) {
    let handler = PYTHONS_HANDLER.load(Ordering::SeqCst);
    // SAFETY: this is installed only after that was set to a handler without SA_SIGINFO.
    unsafe { mem::transmute::<usize, extern "C" fn(libc::c_int)>(handler)(signal) };
    PRESSES.fetch_add(1, Ordering::Relaxed);
}
