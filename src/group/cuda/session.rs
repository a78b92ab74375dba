//! One communicator and its calls in flight, shared by the handles and the keeper.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, TryLockError};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use cudarc::driver::CudaStream;

use super::check::Check;
use super::flight::Flight;
use super::keeper::Keeper;
use crate::call::CallId;
use crate::cuda::{Bound, Communicator, Device, Nccl, Queue, Scratch, Stream, UniqueId};
use crate::deadline::SLICE;
use crate::error::{Cause, CudaError, Error, Result};
use crate::group::{Group, GroupHandle};
use crate::membership::Membership;
use crate::sys::lock;

/// A launch takes less than this, and on a busy host one yield can take far longer.
const SPIN_TIME: Duration = Duration::from_micros(100);
/// A wait yields for this long before it sleeps, since most calls are shorter.
const YIELD_TIME: Duration = Duration::from_millis(2);
/// How long a failed call gives NCCL to finish a launch. One that came after the call had returned
/// could find its buffers freed.
const LAUNCH_TIME: Duration = Duration::from_millis(30);
/// How long it gives the abort, with an NCCL that keeps the launch's state in the calling thread.
const CLEAN_UP_TIME: Duration = Duration::from_secs(4);
/// How long an error of NCCL's waits for word of why. It sees a peer's death as its own failure.
const EXPLANATION_TIME: Duration = Duration::from_secs(1);

/// What a rank needs on its GPU, made before the ranks agree to go ahead.
pub(super) struct Equipment {
    pub(super) nccl: &'static Nccl,
    pub(super) device: Device,
    scratch: Scratch,
    side_stream: Stream,
}

impl Equipment {
    pub(super) fn new(nccl: &'static Nccl, stream: &CudaStream) -> Result<Self> {
        let device = Device::new(stream.context())?;
        let bound = device.bind()?;
        bound
            .accept(stream)
            .map_err(|why| Error::InvalidArgument(format!("attach_cuda: {why}")))?;
        let (scratch, side_stream) = (Scratch::new(&bound)?, bound.new_stream()?);
        drop(bound);
        Ok(Self { nccl, device, scratch, side_stream })
    }
}

pub(super) struct Session {
    pub(super) group: GroupHandle,
    pub(super) device: Device,
    pub(super) communicator: Communicator,
    pub(super) side_stream: Stream,
    pub(super) keeper: Keeper,
    pub(super) traffic: Mutex<Traffic>,
    /// The first call that failed.
    pub(super) failure: OnceLock<(CallId, Cause)>,
    /// Whether the user has been told that the group failed.
    pub(super) is_heard: AtomicBool,
    scratch: Scratch,
    /// Held while a call is being queued.
    turn: Mutex<()>,
}

#[derive(Default)]
pub(super) struct Traffic {
    /// Oldest first, until nothing of theirs is running.
    pub(super) flights: VecDeque<Arc<Flight>>,
    pub(super) calls: u64,
    /// The keeper has to be woken for the next call.
    pub(super) is_idle: bool,
    pub(super) is_closed: bool,
}

impl Traffic {
    pub(super) fn retire(&mut self) {
        while self.flights.front().is_some_and(|flight| flight.is_over()) {
            self.flights.pop_front();
        }
    }
}

impl Session {
    /// Starts the keeper, which opens the communicator.
    pub(super) fn start(group: &Group, equipment: Equipment, id: UniqueId) -> Result<Arc<Self>> {
        let Equipment { nccl, device, scratch, side_stream } = equipment;
        let session = Arc::new(Self {
            group: group.handle(),
            device,
            communicator: Communicator::new(nccl, group.rank(), group.size()),
            side_stream,
            keeper: Keeper::default(),
            traffic: Mutex::default(),
            failure: OnceLock::new(),
            is_heard: AtomicBool::new(false),
            scratch,
            turn: Mutex::new(()),
        });
        let started = group.attach(session.clone()).and_then(|()| Keeper::start(&session, id));
        started.inspect_err(|error| drop(session.membership().abort(error.to_string())))?;
        Ok(session)
    }

    pub(super) fn membership(&self) -> &Membership {
        &self.group.shared.membership
    }

    pub(super) fn flights(&self) -> Vec<Arc<Flight>> {
        lock(&self.traffic).flights.iter().cloned().collect()
    }

    /// The device, on behalf of the user. It is released soon after a failure, and then says why.
    pub(super) fn bind(&self, name: &'static str) -> Result<Bound<'_>> {
        self.group.check_usable()?;
        self.device.bind().map_err(|error| self.refusal(name, error))
    }

    /// Starts the check, and has `work` queue the call. Any error from there fails the group, since
    /// the other ranks are counting on the call.
    pub(super) fn submit(
        &self,
        group: &Group,
        name: &'static str,
        check: Check,
        (device, stream): (&Bound<'_>, Stream),
        work: impl FnOnce(&mut Queue<'_>) -> Result<()>,
    ) -> Result<Arc<Flight>> {
        let _turn = self.turn.try_lock().map_err(|error| self.out_of_turn(name, &error))?;
        if !matches!(check, Check::Messages(_)) {
            group.check_outside_section()?;
        }
        let event = device
            .event()
            .map_err(|error| self.error(CallId::unnumbered(name), self.fail(&error)))?;
        let flight = Arc::new(Flight::new(name, group.timeout, event));
        self.admit(&flight)?;

        let settle = &mut || self.settle(&flight);
        let (communicator, scratch) = (&self.communicator, &self.scratch);
        let mut queue = Queue { device, stream, communicator, scratch, settle };
        let queued = check.start(group, &flight).and_then(|()| work(&mut queue));
        // Recorded after an error too, so that teardown can tell when the stream is through.
        let recorded = device.record(&flight.event, queue.stream).map_err(Error::from);
        let failure = queued.and(recorded).err().map(|error| match error {
            Error::Failed { cause, .. } => cause,
            Error::Cuda(error) => self.explain(&error),
            error => self.fail(&error),
        });
        flight.mark_queued(failure.clone());
        failure.map_or(Ok(Arc::clone(&flight)), |cause| Err(self.error(flight.id(), cause)))
    }

    /// Puts the flight under the keeper's eye before anything of it can get stuck.
    fn admit(&self, flight: &Arc<Flight>) -> Result<()> {
        let mut traffic = lock(&self.traffic);
        if traffic.is_closed || self.membership().failure().is_some() {
            return Err(self.refusal(flight.id().name, Error::Destroyed));
        }
        traffic.retire();
        traffic.flights.push_back(Arc::clone(flight));
        traffic.calls += 1;
        if std::mem::take(&mut traffic.is_idle) {
            self.keeper.wake();
        }
        Ok(())
    }

    /// Waits until NCCL has put its last call on the stream. That takes microseconds, unless it has
    /// to connect to a peer first.
    fn settle(&self, flight: &Flight) -> Result<()> {
        let mut failed_at = None;
        self.poll_until(|| {
            let is_ready = self.communicator.is_ready();
            let Some(cause) = self.membership().failure() else {
                return is_ready.map(|ready| ready.then_some(())).map_err(Error::from).transpose();
            };
            let waited = failed_at.get_or_insert_with(Instant::now).elapsed();
            let is_over = if self.communicator.keeps_state_in_threads() {
                // This thread must neither end nor call NCCL again before the abort has cleaned up.
                is_ready == Ok(true) || self.keeper.has_stopped() || waited > CLEAN_UP_TIME
            } else {
                is_ready != Ok(false) || waited > LAUNCH_TIME
            };
            is_over.then(|| Err(Error::Failed { call: flight.id(), cause: cause.clone() }))
        })
    }

    /// Deadlines are not its concern: the progress thread and the keeper fail the group for them.
    pub(super) fn wait(&self, flight: &Flight) -> Result<()> {
        self.poll_until(|| flight.poll(self)).map_err(|cause| self.error(flight.id(), cause))
    }

    fn poll_until<T>(&self, mut poll: impl FnMut() -> Option<T>) -> T {
        let (start, mut next_interrupt) = (Instant::now(), SLICE / 2);
        loop {
            if let Some(value) = poll() {
                return value;
            }
            let waited = start.elapsed();
            if waited >= next_interrupt {
                next_interrupt = waited + SLICE / 2;
                if self.group.shared.interrupt.as_ref().is_some_and(|interrupted| interrupted()) {
                    self.membership().abort("it was interrupted");
                }
            }
            if waited < SPIN_TIME {
                std::hint::spin_loop();
            } else if waited < YIELD_TIME {
                thread::yield_now();
            } else {
                // Oversleeping then adds about 1% to the call.
                thread::sleep((waited / 64).min(SLICE / 4));
            }
        }
    }

    /// Fails the group for an error on this rank, and gives the first cause.
    pub(super) fn fail(&self, error: &dyn fmt::Display) -> Cause {
        self.membership().abort(error.to_string())
    }

    /// Like [`Self::fail`], for an error that a peer may have caused.
    pub(super) fn explain(&self, error: &CudaError) -> Cause {
        if matches!(error, CudaError::Nccl { .. }) {
            let start = Instant::now();
            while self.membership().failure().is_none() && start.elapsed() < EXPLANATION_TIME {
                thread::sleep(Duration::from_millis(1));
            }
        }
        self.fail(error)
    }

    pub(super) fn note_heard(&self) {
        self.is_heard.store(true, Ordering::Relaxed);
    }

    /// An error that is on its way to the user.
    fn error(&self, call: CallId, cause: Cause) -> Error {
        self.note_heard();
        Error::Failed { call, cause }
    }

    fn refusal(&self, name: &'static str, otherwise: Error) -> Error {
        let cause = self.membership().failure().cloned();
        cause.map_or(otherwise, |cause| self.error(CallId::unnumbered(name), cause))
    }

    #[cold]
    fn out_of_turn<T>(&self, name: &'static str, error: &TryLockError<T>) -> Error {
        self.group.unavailable(error, self.group.watch(CallId::unnumbered(name)))
    }
}
