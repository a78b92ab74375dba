//! A rank's side of a run.

use std::collections::HashSet;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Condvar, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use rustix::process::{Signal, getpid, kill_process};

use super::link::{self, Action, Notice, Request};
use super::report::{Failure, Outcome};
use crate::sys::lock;
use crate::{Builder, Group, GroupHandle, Result};

/// The body of a test, with its value serialised.
pub(super) type Body = dyn Fn(&Rank) -> Result<Vec<u8>> + Send + Sync;

/// What a test body is given: its rank, the way into its group, and faults to cause.
pub struct Rank {
    seat: Seat,
    /// Held while sending, so that messages stay whole.
    sending: Mutex<()>,
    state: Mutex<State>,
    changed: Condvar,
}

/// What tells one rank of a run from another.
pub(super) struct Seat {
    pub(super) rank: usize,
    pub(super) size: usize,
    pub(super) builder: Builder,
    pub(super) link: UnixStream,
    pub(super) is_process: bool,
}

#[derive(Default)]
struct State {
    groups: Vec<GroupHandle>,
    /// What it is waiting for outside any group.
    waiting: Option<String>,
    events: HashSet<String>,
    actions_asked: u64,
    actions_done: u64,
    is_abandoned: bool,
}

impl Rank {
    /// This rank's number.
    pub fn rank(&self) -> usize {
        self.seat.rank
    }

    /// The number of ranks, omitted ones included.
    pub fn size(&self) -> usize {
        self.seat.size
    }

    /// Forms the group. It can be called again for another.
    pub fn join(&self) -> Result<Group> {
        lock(&self.state).waiting = Some("at the rendezvous".to_owned());
        let group = self.builder().build();
        lock(&self.state).waiting = None;
        group.inspect(|group| self.watch(group))
    }

    /// The builder that [`join`](Self::join) uses. In a process, `Group::from_env` works too.
    pub fn builder(&self) -> Builder {
        self.seat.builder.clone()
    }

    /// Has a hang's report cover a group that did not come from [`join`](Self::join).
    pub fn watch(&self, group: &Group) {
        let groups = &mut lock(&self.state).groups;
        groups.retain(|group| !matches!(group.check(), Err(crate::Error::Destroyed)));
        groups.push(group.handle());
    }

    /// Tells every rank, outside any group, that `event` has happened.
    pub fn post(&self, event: &str) {
        self.act(Action::Post(event.to_owned()));
    }

    /// Sleeps until some rank has posted `event`.
    pub fn wait_for(&self, event: &str) {
        lock(&self.state).waiting = Some(format!("waiting for {event}"));
        self.wait_until(|state| state.events.contains(event));
        lock(&self.state).waiting = None;
    }

    /// Sleeps until the thread or process of `rank` has ended.
    pub fn wait_for_end(&self, rank: usize) {
        self.wait_for(&link::end_of(rank));
    }

    /// Ends this rank with SIGKILL. This and the other faults need [processes](super::Harness::processes).
    pub fn die(&self) -> ! {
        self.require_process();
        let _ = kill_process(getpid(), Signal::KILL);
        unreachable!("SIGKILL cannot be survived")
    }

    /// Sends SIGKILL to `rank`.
    pub fn kill(&self, rank: usize) {
        self.fault(&[rank], Action::Kill(rank));
    }

    /// Stops `rank`, which may be this one, until it is thawed. The run does not wait for it.
    pub fn freeze(&self, rank: usize) {
        self.fault(&[rank], Action::Freeze(vec![rank], None));
    }

    /// Stops `ranks`, which may include this one, for `duration`.
    pub fn freeze_for(&self, ranks: &[usize], duration: Duration) {
        self.fault(ranks, Action::Freeze(ranks.to_vec(), Some(duration)));
    }

    /// Lets a frozen rank go on.
    pub fn thaw(&self, rank: usize) {
        self.fault(&[rank], Action::Thaw(rank));
    }

    /// Silently drops all traffic to and from a host of the run's [`Network`](super::Network).
    pub fn cut(&self, host: usize) {
        self.fault(&[], Action::Cut(host));
    }

    fn fault(&self, ranks: &[usize], action: Action) {
        self.require_process();
        assert!(ranks.iter().all(|&rank| rank < self.size()), "no such rank among {ranks:?}");
        self.act(action);
    }

    fn require_process(&self) {
        assert!(self.seat.is_process, "a thread cannot suffer this fault; use Harness::processes");
    }

    fn act(&self, action: Action) {
        let asked = {
            let mut state = lock(&self.state);
            state.actions_asked += 1;
            state.actions_asked
        };
        self.send(&Request::Act(action));
        self.wait_until(|state| state.actions_done >= asked);
    }

    fn wait_until(&self, is_done: impl Fn(&State) -> bool) {
        let waited = self
            .changed
            .wait_while(lock(&self.state), |state| !is_done(state) && !state.is_abandoned);
        let is_done = is_done(&waited.unwrap_or_else(PoisonError::into_inner));
        assert!(is_done, "the run has ended");
    }

    fn send(&self, request: &Request) {
        let _whole = lock(&self.sending);
        link::send(&self.seat.link, request);
    }

    /// Runs the body and reports how it went, while a second thread answers the test.
    pub(super) fn perform(seat: Seat, body: &Body) {
        let me = Self {
            seat,
            sending: Mutex::default(),
            state: Mutex::default(),
            changed: Condvar::new(),
        };
        thread::scope(|scope| {
            scope.spawn(|| me.listen());
            me.send(&Request::Started);
            me.send(&Request::Finished(
                match panic::catch_unwind(AssertUnwindSafe(|| body(&me))) {
                    Ok(Ok(value)) => Outcome::Returned(value),
                    Ok(Err(error)) => Outcome::Failed(Failure::from(&error)),
                    Err(payload) => {
                        let literal = payload.downcast_ref::<&str>().copied();
                        let text = literal.or(payload.downcast_ref::<String>().map(String::as_str));
                        Outcome::Panicked(text.unwrap_or_default().to_owned())
                    }
                },
            ));
            let _ = me.seat.link.shutdown(Shutdown::Both);
        });
    }

    fn listen(&self) {
        while let Some(notice) = link::receive(&self.seat.link) {
            match notice {
                Notice::Done => lock(&self.state).actions_done += 1,
                Notice::Posted(event) => drop(lock(&self.state).events.insert(event)),
                Notice::Where => self.send(&Request::Whereabouts(self.whereabouts())),
                Notice::Abort => {
                    for group in &lock(&self.state).groups {
                        group.abort_handle().abort("the test has passed its deadline");
                    }
                }
            }
            self.changed.notify_all();
        }
        lock(&self.state).is_abandoned = true;
        self.changed.notify_all();
    }

    fn whereabouts(&self) -> String {
        let state = lock(&self.state);
        let groups = state.groups.iter().map(|group| group.whereabouts());
        let places: Vec<_> = state.waiting.iter().cloned().chain(groups).collect();
        if places.is_empty() {
            "in its own code, outside any group".to_owned()
        } else {
            places.join("; ")
        }
    }
}
