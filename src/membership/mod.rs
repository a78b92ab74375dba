//! Who is still in the group. A thread of its own keeps track, whatever the application is doing.

mod bulletin;
mod doubt;
mod driver;
mod journal;
mod machine;
#[cfg(test)]
mod simulation;
mod stall;
mod watch;

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam::channel::{self, RecvTimeoutError, Sender};

use crate::deadline::Deadline;
use crate::error::{Cause, Context, Result};
use crate::rendezvous::{Credentials, Lane, Line, Roster, Switchboard, encode};
use crate::sys::{Socket, lock};
use bulletin::{Alarm, Bulletin};
use driver::{Command, Driver, Request};
use journal::{Journal, Status};
use machine::{Departure, Machine, Message};

pub(crate) use machine::first_links;
pub(crate) use watch::{Interrupt, Watch};

/// The membership thread never blocks, so it only misses this if it is starved or stuck in a logger.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(1);
/// Twice what the contract allows for word of a failure to reach every rank of one machine.
#[cfg(feature = "cuda")]
const LOCAL_NOTICE: Duration = Duration::from_millis(200);

/// What a rank that fails at the last moment of a rendezvous sends on its control connections, so
/// that neighbours which got through do not blame it for their closing.
pub(crate) fn failure_frame(cause: Cause) -> Vec<u8> {
    encode(&Message::Failed(cause))
}

pub(crate) struct Membership {
    pub(crate) rank: usize,
    pub(crate) roster: Arc<Roster>,
    pub(crate) journal: Arc<Journal>,
    bulletin: Arc<Bulletin>,
    /// GPUs that may still be running calls that the host has finished with.
    devices: AtomicUsize,
    /// None for a group of one, and after leaving.
    thread: Mutex<Option<DriverThread>>,
}

struct DriverThread {
    requests: Sender<Request>,
    waker: mio::Waker,
    handle: JoinHandle<()>,
}

impl Membership {
    /// Keeps no watch on anyone until [`Self::start`].
    pub(crate) fn new(rank: usize, roster: Roster) -> Self {
        let bulletin = Arc::new(Bulletin::new());
        Self {
            rank,
            roster: Arc::new(roster),
            journal: Arc::default(),
            bulletin,
            devices: AtomicUsize::new(0),
            thread: Mutex::new(None),
        }
    }

    pub(crate) fn start(
        &self,
        switchboard: Switchboard,
        credentials: Credentials,
        dialled: Vec<(usize, Line)>,
        timeout: Duration,
    ) -> Result<()> {
        let waker = switchboard.waker().context("start the membership thread")?;
        let (rank, roster) = (self.rank, Arc::clone(&self.roster));
        let machine = Machine::new(
            rank,
            Arc::clone(&roster),
            Arc::clone(&self.journal),
            timeout,
            Instant::now(),
        );
        let bulletin = Arc::clone(&self.bulletin);
        let mut driver = Driver {
            rank,
            roster,
            machine,
            switchboard,
            credentials,
            bulletin,
            lines: HashMap::new(),
            keep_alive: timeout,
        };
        dialled.into_iter().for_each(|(rank, line)| driver.open_link(line, rank));
        let (requests, inbox) = channel::unbounded();
        let handle = thread::Builder::new()
            .name("allhands-member".to_owned())
            .spawn(move || driver.run(&inbox))
            .context("start the membership thread")?;
        *lock(&self.thread) = Some(DriverThread { requests, waker, handle });
        Ok(())
    }

    /// Whether collective `number` can still succeed. It costs one load.
    #[inline]
    pub(crate) fn allows(&self, number: u64) -> bool {
        self.bulletin.allows(number)
    }

    pub(crate) fn failure(&self) -> Option<&Cause> {
        self.bulletin.failure.get()
    }

    /// Why collective `number`, or a send or receive, cannot succeed.
    pub(crate) fn obstacle(&self, number: Option<u64>) -> Option<Cause> {
        let earliest = lock(&self.bulletin.departures).earliest;
        match earliest.filter(|earliest| number > earliest.after) {
            // A departure is only recorded before any failure, so it is the first cause.
            Some(departure) => Some(self.left(departure)),
            None => self.failure().cloned(),
        }
    }

    /// Fails the group on every rank, and gives the first cause. When it returns the news is on its
    /// way, so this process may exit without being blamed.
    pub(crate) fn fail(&self, cause: Cause) -> Cause {
        if self.failure().is_none() {
            match &cause {
                // Slower ranks must still finish the calls that the leaver finished.
                Cause::Left { peer, .. } => self.follow(peer.rank),
                _ => self.spread(cause.clone()),
            }
            self.bulletin.post_failure(cause.clone());
        }
        self.failure().cloned().unwrap_or(cause)
    }

    /// Tells every rank that the group has failed.
    pub(crate) fn spread(&self, cause: Cause) {
        self.request(Command::Fail(cause)).map(|done| done.recv_timeout(COMMAND_TIMEOUT));
    }

    /// Leaves because `leaver` has, unless a device is still at work.
    fn follow(&self, leaver: usize) {
        if self.devices.load(Ordering::SeqCst) == 0 {
            self.leave(leaver, Deadline::after(COMMAND_TIMEOUT));
        }
    }

    /// Runs `work`, which sees a device's calls to their end. Meanwhile another rank's departure
    /// does not make this one leave, so that it can still hear of a failure and tell of one.
    #[cfg(feature = "cuda")]
    pub(crate) fn stay_for(&self, work: impl FnOnce()) {
        self.devices.fetch_add(1, Ordering::SeqCst);
        work();
        self.devices.fetch_sub(1, Ordering::SeqCst);
        if let Some(Cause::Left { peer, .. }) = self.failure() {
            self.follow(peer.rank);
        }
    }

    /// Takes in all news that has reached this host. False if the thread did not get to it in time.
    #[cfg(feature = "cuda")]
    pub(crate) fn catch_up(&self) -> bool {
        let done = self.request(Command::CatchUp).map(|done| done.recv_timeout(COMMAND_TIMEOUT));
        done != Some(Err(RecvTimeoutError::Timeout))
    }

    /// Whether a link somewhere is silent, so that word of a failure may be held up.
    #[cfg(feature = "cuda")]
    pub(crate) fn is_in_doubt(&self) -> bool {
        lock(&self.bulletin.in_doubt_until).is_some_and(|until| Instant::now() < until)
    }

    /// How long after a failure every rank knows of it or is [in doubt](Self::is_in_doubt).
    #[cfg(feature = "cuda")]
    pub(crate) fn notice_time(&self) -> Duration {
        if self.roster.is_on_one_machine() { LOCAL_NOTICE } else { doubt::NOTICE }
    }

    /// Whether anything worse than a departure has happened, as the first cause or later.
    #[cfg(feature = "cuda")]
    pub(crate) fn is_broken(&self) -> bool {
        self.bulletin.is_broken.load(Ordering::SeqCst)
    }

    /// Fails the group in this rank's name.
    pub(crate) fn abort(&self, reason: impl Into<String>) -> Cause {
        self.fail(Cause::Aborted { peer: self.roster.peer(self.rank), reason: reason.into() })
    }

    /// Says goodbye and closes the doors. It waits for no peer.
    pub(crate) fn leave(&self, because_of: usize, deadline: Deadline) {
        let done = self.request(Command::Leave { because_of });
        let outcome = done.map(|done| done.recv_timeout(deadline.remaining()));
        let thread = lock(&self.thread).take();
        if let (Some(thread), Some(Err(RecvTimeoutError::Disconnected))) = (thread, outcome) {
            let _ = thread.handle.join();
        }
    }

    /// After leaving: ends any call that slipped in, and lets go of what others have left here.
    pub(crate) fn release(&self) {
        self.abort("it destroyed the group");
        lock(&self.bulletin.alarms).clear();
        lock(&self.bulletin.mailbox).clear();
    }

    /// `alarm` is called when the group fails or a rank leaves.
    pub(crate) fn on_change(&self, alarm: Alarm) {
        lock(&self.bulletin.alarms).push(alarm);
    }

    pub(crate) fn has_departed(&self, rank: usize) -> bool {
        self.departure(rank).is_some()
    }

    /// Starts to open a data connection, which both ends then get from [`Self::collect`].
    pub(crate) fn connect(&self, peer: usize, lane: Lane) {
        self.request(Command::Connect(peer, lane));
    }

    pub(crate) fn collect(&self, peer: usize, lane: Lane) -> Option<Result<Socket, String>> {
        lock(&self.bulletin.mailbox).remove(&(peer, lane))
    }

    fn departure(&self, rank: usize) -> Option<Departure> {
        lock(&self.bulletin.departures).by_rank.get(&rank).copied()
    }

    fn left(&self, departure: Departure) -> Cause {
        // A goodbye is lost when a rank's neighbours leave with it, as when one leaver fails the rest.
        let earliest = lock(&self.bulletin.departures).earliest;
        let departure = earliest.filter(|_| departure.after.is_none()).unwrap_or(departure);
        let first = self.departure(departure.because_of).unwrap_or(departure);
        Cause::Left { peer: self.roster.peer(first.rank), after: first.after }
    }

    /// Asks every rank where it is, and gives the survey's number. Ranks that stall together share
    /// one that is no older than `fresh_for`.
    fn begin_survey(&self, fresh_for: Duration) -> u64 {
        let survey = lock(&self.bulletin.survey);
        let fresh = survey.started.is_some_and(|started| started.elapsed() < fresh_for);
        let number = survey.number + u64::from(!fresh);
        self.request(Command::Survey(number));
        number
    }

    /// Where the ranks are that have answered survey `number` so far.
    fn statuses(&self, number: u64) -> BTreeMap<usize, Status> {
        let survey = lock(&self.bulletin.survey);
        let answers = survey.answers.values().filter(|answer| answer.survey >= number);
        let statuses = answers.map(|answer| (answer.rank, answer.status.clone()));
        statuses.chain([(self.rank, self.journal.status())]).collect()
    }

    /// The channel disconnects once the command has been carried out.
    fn request(&self, command: Command) -> Option<channel::Receiver<()>> {
        let thread = lock(&self.thread);
        let DriverThread { requests, waker, .. } = thread.as_ref()?;
        let (done, receiver) = channel::bounded(0);
        requests.send((command, done)).ok()?;
        waker.wake().ok().map(|()| receiver)
    }
}
