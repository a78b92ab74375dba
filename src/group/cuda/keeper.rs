//! The thread that opens a communicator, watches its calls and takes it down.
//!
//! It acts whatever the user's threads are doing, so a failure also frees one that is blocked in
//! the driver. All that may never return happens here, where destroy can abandon it. Each
//! communicator has its own, so that one abort never waits for another that is queued behind it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use super::flight::Flight;
use super::session::Session;
use crate::cuda::UniqueId;
use crate::deadline::Deadline;
use crate::error::{Cause, Context, CudaError, Error, Result};
use crate::group::Attachment;
use crate::membership::Watch;
use crate::sys::lock;

const TICK: Duration = Duration::from_millis(5);
/// It keeps ticking this long after a call, so that a busy group never pays to wake it.
const LINGER: Duration = Duration::from_secs(1);
/// For calls in flight at destroy, or when a rank has left. It leaves time for an abort.
const FINISH_TIME: Duration = Duration::from_secs(2);
const FINALIZE_TIME: Duration = Duration::from_secs(1);
/// A small part of the time that word of a failure gets before any kernel is aborted.
const NEWS_STAYS_FRESH: Duration = Duration::from_millis(50);
const UNCONFIRMED: &str = "it could not confirm a call, since a rank or a link kept going silent";

#[derive(Default)]
pub(super) struct Keeper {
    thread: OnceLock<Thread>,
    handle: Mutex<Option<JoinHandle<()>>>,
    /// Set by destroy: how long calls in flight may go on.
    finish_by: OnceLock<Deadline>,
    has_given_up: AtomicBool,
    caught_up_at: Mutex<Option<Instant>>,
    /// No kernel of the communicator can be running, so only freeing remains.
    has_stopped: AtomicBool,
}

impl Keeper {
    pub(super) fn start(session: &Arc<Session>, id: UniqueId) -> Result<()> {
        let own = Arc::clone(session);
        let spawned = thread::Builder::new().name("allhands-nccl".to_owned()).spawn(move || {
            own.keeper.thread.get_or_init(thread::current);
            own.keep(id);
        });
        *lock(&session.keeper.handle) = Some(spawned.context("start NCCL's watchdog thread")?);
        Ok(())
    }

    pub(super) fn wake(&self) {
        self.thread.get().inspect(|thread| thread.unpark());
    }

    pub(super) fn has_stopped(&self) -> bool {
        self.has_stopped.load(Ordering::Acquire)
    }

    /// Whether calls from before a departure are going to be aborted.
    pub(super) fn has_given_up(&self) -> bool {
        self.has_given_up.load(Ordering::SeqCst)
    }
}

impl Attachment for Session {
    fn wake(&self) {
        self.keeper.wake();
    }

    fn begin_close(&self, deadline: Deadline) {
        lock(&self.traffic).is_closed = true;
        self.keeper.finish_by.get_or_init(|| deadline.at_most(FINISH_TIME));
        self.keeper.wake();
    }

    fn finish_close(&self, deadline: Deadline) -> Result<()> {
        let Some(handle) = lock(&self.keeper.handle).take() else { return Ok(()) };
        if within(deadline, || handle.is_finished()) {
            drop(handle.join());
        } else if !self.keeper.has_stopped() {
            return Err(CudaError::Stuck { ordinal: self.device.ordinal() }.into());
        }
        // Otherwise the device is sound, and the thread ends when the peers or other work let it.
        match self.failure.get().cloned() {
            Some((call, cause)) if !self.is_heard.load(Ordering::Relaxed) => {
                Err(Error::Failed { call, cause })
            }
            _ => Ok(()),
        }
    }
}

impl Session {
    /// Whether this rank would know by now if a peer had aborted a kernel. One that is cut off from
    /// that peer would not, nor one that was frozen while its GPU ran on and has news yet to read.
    pub(super) fn is_up_to_date(&self) -> bool {
        let (now, mut caught_up_at) = (Instant::now(), lock(&self.keeper.caught_up_at));
        let has_read_all = caught_up_at.is_some_and(|at| now < at + NEWS_STAYS_FRESH)
            || self.membership().catch_up().then(|| *caught_up_at = Some(now)).is_some();
        has_read_all && !self.membership().is_in_doubt()
    }

    fn keep(&self, id: UniqueId) {
        self.membership().stay_for(|| {
            match self.device.bind() {
                Ok(device) => {
                    device.ignore_graph_captures();
                    self.communicator.open(&device, id);
                }
                Err(error) => drop(self.fail(&error)),
            }
            self.watch_calls();
            self.finish_after_departure();
        });
        // An aborted kernel stops waiting for data but still passes on what it has, which can
        // complete a peer's kernel over garbage. So the peers must stop trusting theirs first.
        let is_quiet = within(Deadline::after(self.membership().notice_time()), || self.is_quiet());
        self.stop(is_quiet && !self.membership().is_broken());

        // This crate's own kernels may be queued behind NCCL's, and they use what is freed next.
        while !(self.is_quiet() && self.device.release()) {
            thread::sleep(TICK);
        }
    }

    /// Returns when the group has failed, or is being destroyed and has nothing in flight.
    fn watch_calls(&self) {
        let mut watched: Option<(Arc<Flight>, Watch<'_>)> = None;
        // Counted in ticks, which stop while the job is suspended. A lasting silence ends in a better
        // error at half of the limit.
        let (mut unconfirmed_for, limit) =
            (Duration::ZERO, self.group.heartbeat_timeout().saturating_mul(2));
        let (mut calls, mut last_call) = (0, Instant::now());
        while self.membership().failure().is_none() {
            let finish_by = self.keeper.finish_by.get();
            if let Some(oldest) = self.oldest_flight() {
                if let Err(error) = self.communicator.is_ready() {
                    self.explain(&error);
                } else if finish_by.is_some_and(|by| by.has_passed()) {
                    self.give_up_unconfirmed();
                    if !self.is_quiet() {
                        self.fail(&"it destroyed the group with a call in flight");
                    }
                } else if unconfirmed_for > limit && oldest.is_unconfirmed() {
                    self.fail(&UNCONFIRMED);
                } else if oldest.is_checked() {
                    // Until then the check has the deadline, and knows better who is late.
                    watched.take_if(|(flight, _)| !Arc::ptr_eq(flight, &oldest));
                    let goes_on = watched.is_some() && oldest.is_unconfirmed();
                    unconfirmed_for = if goes_on { unconfirmed_for + TICK } else { Duration::ZERO };
                    let watch = Watch::new(self.membership(), oldest.id(), oldest.timeout, None);
                    drop(watched.get_or_insert((oldest, watch)).1.check());
                }
                last_call = Instant::now();
            } else if finish_by.is_some() {
                return;
            } else {
                watched = None;
                let mut traffic = lock(&self.traffic);
                if std::mem::replace(&mut calls, traffic.calls) != traffic.calls {
                    last_call = Instant::now();
                }
                if traffic.flights.is_empty() && last_call.elapsed() > LINGER {
                    traffic.is_idle = true;
                    drop(traffic);
                    thread::park();
                    continue;
                }
            }
            thread::park_timeout(TICK);
        }
    }

    /// When a rank has left, the calls that it made can still succeed, and slower ranks need them to.
    fn finish_after_departure(&self) {
        let membership = self.membership();
        let Some(cause @ Cause::Left { .. }) = membership.failure() else { return };
        let is_settled = || self.flights().iter().all(|flight| flight.poll(self).is_some());
        let is_overdue = || self.keeper.finish_by.get().is_some_and(|by| by.has_passed());
        within(Deadline::after(FINISH_TIME), || is_settled() || is_overdue());
        self.give_up_unconfirmed();
        if !is_settled() {
            // They are about to be aborted, which spoils them on the other ranks too.
            let (peer, reason) = (
                membership.roster.peer(membership.rank),
                format!("its GPU did not finish once {cause}"),
            );
            membership.spread(Cause::Aborted { peer, reason });
            self.keeper.has_given_up.store(true, Ordering::SeqCst);
        }
    }

    /// For a rank that is leaving. These calls have nothing left to abort, so no peer need fail.
    fn give_up_unconfirmed(&self) {
        let peer = self.membership().roster.peer(self.membership().rank);
        let cause = Cause::Aborted { peer, reason: UNCONFIRMED.to_owned() };
        for flight in self.flights() {
            flight.poll(self);
            if flight.is_unconfirmed() {
                flight.give_up(self, cause.clone());
            }
        }
    }

    /// The first that is not over.
    fn oldest_flight(&self) -> Option<Arc<Flight>> {
        loop {
            let mut traffic = lock(&self.traffic);
            traffic.retire();
            let oldest = Arc::clone(traffic.flights.front()?);
            drop(traffic);
            oldest.poll(self);
            if !oldest.is_over() {
                return Some(oldest);
            }
        }
    }

    fn is_quiet(&self) -> bool {
        self.oldest_flight().is_none()
    }

    /// Ends the communicator. An orderly end first sends what slower ranks still need.
    fn stop(&self, is_orderly: bool) {
        // NCCL makes the device current by itself, so an error here changes nothing.
        let _device = self.device.bind();
        let communicator = &self.communicator;
        let is_finalized = is_orderly
            && communicator.is_ready() == Ok(true)
            && communicator.finalize().is_ok()
            && within(Deadline::after(FINALIZE_TIME), || communicator.is_ready() != Ok(false))
            && communicator.is_ready() == Ok(true);
        if is_finalized {
            self.keeper.has_stopped.store(true, Ordering::Release);
            communicator.destroy();
        } else {
            communicator.abort();
            self.keeper.has_stopped.store(true, Ordering::Release);
        }
    }
}

/// Whether `condition` came true by the deadline.
fn within(deadline: Deadline, mut condition: impl FnMut() -> bool) -> bool {
    while !condition() {
        if deadline.has_passed() {
            return false;
        }
        thread::sleep(Duration::from_micros(500));
    }
    true
}
