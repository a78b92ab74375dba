//! A call between its start and its outcome.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use cudarc::driver::CudaStream;

use super::session::Session;
use crate::call::{Call, CallId};
use crate::cuda::Event;
use crate::error::{Cause, Error, Result};
use crate::group::Pending;
use crate::sys::{Local, lock};

/// A call that has been queued on a stream.
///
/// It may be dropped. The call still runs, and if it fails the error comes from the next call or
/// from [`Group::destroy`](crate::Group::destroy).
#[derive(Clone)]
pub struct Work(Local<(Arc<Session>, Arc<Flight>)>);

impl Work {
    pub(super) fn new(session: &Arc<Session>, flight: Arc<Flight>) -> Self {
        Self(Local::new((Arc::clone(session), flight)))
    }

    /// Waits until the GPU has finished the call and all ranks are known to have made the same one.
    /// `Ok` means that its outputs are right.
    pub fn wait(&self) -> Result<()> {
        let (session, flight) = &*self.0;
        if self.0.is_forked() { Err(Error::Forked) } else { session.wait(flight) }
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        let (session, flight) = &*self.0;
        self.0.is_forked() || flight.poll(session).is_some()
    }

    /// Makes later work on `stream` wait for this call, without making the host wait.
    ///
    /// That work runs after a failure too, over unspecified outputs, so [`wait`](Self::wait) before
    /// trusting or saving what it computes.
    pub fn order(&self, stream: &CudaStream) -> Result<()> {
        let (session, flight) = &*self.0;
        if self.0.is_forked() {
            return Err(Error::Forked);
        }
        match session.device.bind() {
            Ok(device) => {
                let stream = device.accept(stream).map_err(Error::InvalidArgument)?;
                Ok(device.follow(stream, &flight.event)?)
            }
            // The device is released only after its last call has ended.
            Err(Error::Destroyed) => self.wait(),
            Err(error) => Err(error),
        }
    }
}

impl fmt::Debug for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Work").field(&format_args!("{}", self.0.1.id())).finish()
    }
}

pub(super) struct Flight {
    name: &'static str,
    /// Known once the progress thread has come to it.
    number: OnceLock<u64>,
    pub(super) timeout: Option<Duration>,
    /// Follows all that the call put on the stream.
    pub(super) event: Event,
    state: Mutex<State>,
    /// It has an outcome, and nothing of it is running on the host or the GPU.
    is_over: AtomicBool,
}

#[derive(Default)]
struct State {
    checks: Vec<Pending<Call>>,
    is_queued: bool,
    is_reached: bool,
    outcome: Option<Result<(), Cause>>,
}

impl Flight {
    pub(super) fn new(name: &'static str, timeout: Option<Duration>, event: Event) -> Self {
        let (number, state, is_over) = Default::default();
        Self { name, number, timeout, event, state, is_over }
    }

    pub(super) fn id(&self) -> CallId {
        CallId { name: self.name, number: self.number.get().copied() }
    }

    pub(super) fn number(&self, number: u64) {
        self.number.get_or_init(|| number);
    }

    pub(super) fn await_check(&self, check: Pending<Call>) {
        lock(&self.state).checks.push(check);
    }

    pub(super) fn mark_queued(&self, failure: Option<Cause>) {
        let mut state = lock(&self.state);
        state.is_queued = true;
        if let Some(cause) = failure {
            state.outcome.get_or_insert(Err(cause));
        }
    }

    /// Whether only the GPU or NCCL can still be holding it up.
    pub(super) fn is_checked(&self) -> bool {
        lock(&self.state).checks.is_empty()
    }

    /// Whether it has finished, and only waits for this rank to be sure that no peer aborted it.
    pub(super) fn is_unconfirmed(&self) -> bool {
        let state = lock(&self.state);
        state.is_reached && state.checks.is_empty() && state.outcome.is_none()
    }

    /// Fails it on this rank alone.
    pub(super) fn give_up(&self, session: &Session, cause: Cause) {
        lock(&self.state).outcome.get_or_insert_with(|| Err(self.record(session, cause)));
    }

    fn record(&self, session: &Session, cause: Cause) -> Cause {
        session.failure.get_or_init(|| (self.id(), cause)).1.clone()
    }

    pub(super) fn is_over(&self) -> bool {
        self.is_over.load(Ordering::Acquire)
    }

    /// Takes in what has happened, and gives the outcome if there is one yet.
    pub(super) fn poll(&self, session: &Session) -> Option<Result<(), Cause>> {
        let mut guard = lock(&self.state);
        let state = &mut *guard;
        let mut failure = None;
        for check in state.checks.extract_if(.., |check| check.is_done()) {
            match check.wait() {
                Ok(_) => {}
                Err(Error::Failed { cause, .. }) => failure = Some(cause),
                Err(error) => failure = Some(session.fail(&error)),
            }
        }
        if state.is_queued && !state.is_reached {
            let reached =
                session.device.bind().and_then(|device| Ok(device.is_reached(&self.event)?));
            state.is_reached = reached.unwrap_or_else(|error| {
                // Such an error stops every kernel in the context.
                failure = Some(session.fail(&error));
                true
            });
        }
        let is_through = state.is_reached && state.checks.is_empty();

        // An aborted kernel's event reports success, so the group's health is read after the event.
        // A rank that left spoils only the calls that it did not make, and their checks say so.
        if state.outcome.is_none() {
            let membership = session.membership();
            let is_through = is_through && session.is_up_to_date();
            let is_spoilt = membership.is_broken() || session.keeper.has_given_up();
            state.outcome =
                match failure.or_else(|| membership.failure().filter(|_| is_spoilt).cloned()) {
                    Some(cause) => Some(Err(self.record(session, cause))),
                    None => (is_through && !is_spoilt).then_some(Ok(())),
                };
        }
        self.is_over.store(is_through && state.outcome.is_some(), Ordering::Release);
        state.outcome.clone()
    }
}
