//! What ends a wait: a failure, a departure, the call's deadline or an interrupt.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Membership;
use super::journal::{self, Status};
use crate::call::CallId;
use crate::error::{Cause, Error, Ranks, Result, Seconds, warn};
use crate::rendezvous::launchers::excuse_this_rank;

/// The longest that a call sleeps before it asks its [`Watch`] again.
pub(crate) const SLICE: Duration = Duration::from_millis(20);
const FIRST_WARNING: Duration = Duration::from_secs(60);
/// A longer gap between two checks means that the process was suspended.
const LONGEST_GAP: Duration = Duration::from_secs(5);
/// How long a broken connection waits for word of why, such as another rank's death.
const EXPLANATION_TIME: Duration = Duration::from_secs(2);

/// Returns true when the user wants the wait to end.
pub(crate) type Interrupt = Arc<dyn Fn() -> bool + Send + Sync>;

/// Watches over one call. Making one costs nothing: its clock starts when the call first has to sleep.
pub(crate) struct Watch<'a> {
    pub(crate) membership: &'a Membership,
    pub(crate) call: CallId,
    interrupt: Option<&'a Interrupt>,
    timeout: Option<Duration>,
    clock: Option<Clock>,
}

struct Clock {
    checked_at: Instant,
    waited: Duration,
    next_interrupt: Duration,
    next_warning: Duration,
    /// When the wait last found a rank inside a section, which starts the deadline afresh.
    excused: Duration,
    lost_since: Option<Duration>,
}

impl<'a> Watch<'a> {
    #[inline]
    pub(crate) fn new(
        membership: &'a Membership,
        call: CallId,
        timeout: Option<Duration>,
        interrupt: Option<&'a Interrupt>,
    ) -> Self {
        Self { membership, call, interrupt, timeout, clock: None }
    }

    /// For a loop that waits for no rank in particular.
    pub(crate) fn check(&mut self) -> Result<()> {
        self.check_waiting_for(&Vec::new)
    }

    /// Call it before each sleep, and sleep no longer than [`SLICE`].
    pub(crate) fn check_waiting_for(&mut self, ranks: &dyn Fn() -> Vec<usize>) -> Result<()> {
        self.check_failure()?;
        let (timeout, interrupt) = (self.timeout, self.interrupt);
        let clock = self.tick();
        if clock.waited >= clock.next_interrupt {
            clock.next_interrupt = clock.waited + SLICE / 2;
            if interrupt.is_some_and(|interrupted| interrupted()) {
                return Err(self.error(self.membership.abort("it was interrupted")));
            }
        }
        let (waited, next_warning) = (clock.waited - clock.excused, clock.next_warning);
        match timeout {
            Some(timeout) if waited >= timeout.min(next_warning) => {
                self.stalled(waited, waited >= timeout, ranks)
            }
            _ => Ok(()),
        }
    }

    /// Only asks whether the call can still succeed.
    #[inline]
    pub(crate) fn check_failure(&self) -> Result<()> {
        if self.membership.allows(self.call.number.unwrap_or(u64::MAX)) {
            return Ok(());
        }
        self.membership.obstacle(self.call.number).map_or(Ok(()), |cause| Err(self.fail(cause)))
    }

    /// Whether the next check will fail.
    pub(crate) fn is_hopeless(&self) -> bool {
        self.membership.obstacle(self.call.number).is_some()
    }

    /// What the call needs from `peer` will not come: it has departed, or the connection broke for
    /// the reason given. Call it before each sleep while that is so.
    pub(crate) fn lost(&mut self, peer: usize, broken: Option<&str>) -> Result<()> {
        self.check_failure()?;
        let membership = self.membership;
        let departure = membership.departure(peer);
        if let (Some(departure), None) = (departure, self.call.number) {
            return Err(self.fail(membership.left(departure)));
        }
        let clock = self.tick();
        if clock.waited - *clock.lost_since.get_or_insert(clock.waited) < EXPLANATION_TIME {
            return Ok(());
        }
        let (from, peer) = (membership.rank, membership.roster.peer(peer));
        Err(self.fail(match broken.filter(|_| departure.is_none()) {
            Some(detail) => Cause::Unreachable { from, peer, detail: detail.to_owned() },
            None => Cause::Died { peer },
        }))
    }

    /// Fails the group, and gives this call's error.
    #[cold]
    pub(crate) fn fail(&self, cause: Cause) -> Error {
        let left = matches!(cause, Cause::Left { .. }).then(|| cause.clone());
        let first = self.membership.fail(cause);
        self.error(left.unwrap_or(first))
    }

    fn error(&self, cause: Cause) -> Error {
        if cause.ranks().first().is_some_and(|&rank| rank != self.membership.rank) {
            excuse_this_rank();
        }
        Error::Failed { call: self.call, cause }
    }

    fn tick(&mut self) -> &mut Clock {
        let (now, next_warning) = (Instant::now(), self.first_warning());
        let clock = self.clock.get_or_insert(Clock {
            checked_at: now,
            waited: Duration::ZERO,
            next_interrupt: SLICE / 2,
            next_warning,
            excused: Duration::ZERO,
            lost_since: None,
        });
        clock.waited += (now - clock.checked_at).min(LONGEST_GAP);
        clock.checked_at = now;
        clock
    }

    fn first_warning(&self) -> Duration {
        self.timeout.map_or(FIRST_WARNING, |timeout| (timeout / 2).min(FIRST_WARNING))
    }

    #[cold]
    fn stalled(
        &mut self,
        waited: Duration,
        expired: bool,
        suspects: &dyn Fn() -> Vec<usize>,
    ) -> Result<()> {
        let membership = self.membership;
        let statuses = membership.survey();
        let first_warning = self.first_warning();
        let clock = self.tick();
        if statuses.iter().any(|(&rank, status)| status.in_section && rank != membership.rank) {
            (clock.excused, clock.next_warning) = (clock.waited, first_warning);
            return Ok(());
        }
        clock.next_warning = waited * 2;
        let ranks = self.late_ranks(&statuses, suspects);
        let absent = |rank| if membership.has_departed(rank) { "left" } else { "no answer" };
        let report = journal::report(membership.roster.size(), &statuses, absent);
        if expired {
            return Err(self.fail(Cause::Late { ranks, waited, report }));
        }
        let late = match ranks[..] {
            [rank] => membership.roster.peer(rank).to_string(),
            _ => Ranks(&ranks).to_string(),
        };
        let (rank, call, waited) = (membership.rank, self.call, Seconds(waited));
        warn(format_args!("rank {rank}: {call} has waited {waited} for {late}\n{report}"));
        Ok(())
    }

    /// The ranks that have not reached this call. The ones that it waits for directly may only be
    /// waiting too.
    fn late_ranks(
        &self,
        statuses: &BTreeMap<usize, Status>,
        suspects: &dyn Fn() -> Vec<usize>,
    ) -> Vec<usize> {
        let membership = self.membership;
        let others = (0..membership.roster.size())
            .filter(|&rank| rank != membership.rank && !membership.has_departed(rank));
        let behind = |rank: &usize| {
            self.call.number.is_some_and(|number| {
                statuses.get(rank).is_none_or(|status| status.entered < number)
            })
        };
        let candidates = [others.clone().filter(behind).collect(), suspects(), others.collect()];
        let mut late: Vec<usize> =
            candidates.into_iter().find(|ranks| !ranks.is_empty()).unwrap_or(vec![membership.rank]);
        late.sort_unstable();
        late.dedup();
        late
    }
}
