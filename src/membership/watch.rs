//! What ends a wait: a failure, a departure, the call's deadline or an interrupt.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Membership;
use super::stall::Stall;
use crate::call::CallId;
use crate::deadline::SLICE;
use crate::error::{Cause, Error, Ranks, Result, Seconds, warn};
use crate::rendezvous::launchers::excuse_this_rank;

const FIRST_WARNING: Duration = Duration::from_secs(60);
/// A longer gap between two checks means that the process was suspended.
const LONGEST_GAP: Duration = Duration::from_secs(1);
/// How long a survey waits for ranks that do not answer.
const SURVEY_TIME: Duration = Duration::from_secs(1);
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
    /// The number of the survey under way, and when it began. The call goes on meanwhile.
    survey: Option<(u64, Duration)>,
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
        let Self { membership, call, timeout, interrupt, .. } = *self;
        let clock = self.tick();
        if clock.waited >= clock.next_interrupt {
            clock.next_interrupt = clock.waited + SLICE / 2;
            if interrupt.is_some_and(|interrupted| interrupted()) {
                return Err(self.error(membership.abort("it was interrupted")));
            }
            // Of a batch of sends and receives, the journal should name one that is still open.
            if call.number.is_none()
                && let Some(&peer) = ranks().first()
            {
                membership.journal.set_messaging(Some(peer));
            }
        }
        match timeout {
            Some(timeout) if clock.waited - clock.excused >= timeout.min(clock.next_warning) => {
                self.stalled(timeout, ranks)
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
        let clock = self.tick();
        let patient =
            clock.waited - *clock.lost_since.get_or_insert(clock.waited) < EXPLANATION_TIME;
        let (from, peer) = (membership.rank, membership.roster.peer(peer));
        Err(self.fail(match (departure, self.call.number, broken) {
            // Only a goodbye tells whether it left because of another rank.
            (Some(departure), None, _) if departure.after.is_some() || !patient => {
                membership.left(departure)
            }
            _ if patient => return Ok(()),
            (None, _, Some(detail)) => Cause::Unreachable { from, peer, detail: detail.to_owned() },
            _ => Cause::Died { peer },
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
            survey: None,
        });
        clock.waited += (now - clock.checked_at).min(LONGEST_GAP);
        clock.checked_at = now;
        clock
    }

    fn first_warning(&self) -> Duration {
        self.timeout.map_or(FIRST_WARNING, |timeout| (timeout / 2).min(FIRST_WARNING))
    }

    #[cold]
    fn stalled(&mut self, timeout: Duration, suspects: &dyn Fn() -> Vec<usize>) -> Result<()> {
        let (membership, call, first_warning) = (self.membership, self.call, self.first_warning());
        let clock = self.tick();
        let waited = clock.waited - clock.excused;
        let begin = || (membership.begin_survey(first_warning / 8), clock.waited);
        let (survey, began) = *clock.survey.get_or_insert_with(begin);
        let stall = Stall::new(membership, survey);
        if stall.has_section() {
            (clock.excused, clock.next_warning, clock.survey) = (clock.waited, first_warning, None);
            return Ok(());
        }
        if !stall.is_complete() && clock.waited - began < SURVEY_TIME {
            return Ok(());
        }
        (clock.next_warning, clock.survey) = (waited * 2, None);
        let (ranks, report) = (stall.late_ranks(call.number, suspects()), stall.report());
        if waited >= timeout {
            return Err(self.fail(Cause::Late { ranks, waited, report }));
        }
        let late = match ranks[..] {
            [rank] => membership.roster.peer(rank).to_string(),
            _ => Ranks(&ranks).to_string(),
        };
        let (rank, waited) = (membership.rank, Seconds(waited));
        warn(format_args!("rank {rank}: {call} has waited {waited} for {late}\n{report}"));
        Ok(())
    }
}
