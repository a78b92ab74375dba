//! When a rank cannot be sure that it would have heard of a failure.
//!
//! Between machines a link can go silent, and the heartbeat timeout takes a minute to say so. A rank
//! with a silent link therefore raises a doubt at once, which floods its side of the cut. So within
//! [`NOTICE`] of a failure, every running rank has heard of it or is in doubt. A doubt fails nothing,
//! and lapses unless it is raised again.

use std::time::Duration;

/// The longest interval of heartbeats between machines. Two may be half as far apart again.
pub(super) const INTERVAL: Duration = Duration::from_millis(150);
/// Long enough for a heartbeat to be lost and sent again.
const SILENCE: Duration = Duration::from_millis(600);
/// A rank that was stopped for this long cannot tell how old the heartbeats are that it reads next.
pub(super) const PAUSE: Duration = Duration::from_millis(300);
/// Longer than a silence takes to notice, so that the doubt after a pause covers that time.
pub(super) const LIFETIME: Duration = Duration::from_secs(1);
/// A pause, a silence, the wait for the heartbeat that finds it, and time for the flood.
#[cfg(any(test, feature = "cuda"))]
pub(super) const NOTICE: Duration = Duration::from_millis(1300);

/// Doubts are numbered, so that each floods once, and those that ranks raise together are one.
#[derive(Default)]
pub(super) struct Doubts {
    latest: u64,
    latest_at: Option<Duration>,
}

impl Doubts {
    pub(super) fn next(&self) -> u64 {
        self.latest.saturating_add(1)
    }

    /// Whether to raise one, when the stalest link has had this `silence`.
    pub(super) fn is_due(&self, silence: Duration, clock: Duration) -> bool {
        silence >= SILENCE && !self.came_within(INTERVAL * 2, clock)
    }

    /// The rank that mends the ring after this one has left starts its count of silence from zero.
    pub(super) fn is_due_on_leaving(&self, silence: Duration, clock: Duration) -> bool {
        silence >= INTERVAL * 2 || self.came_within(LIFETIME, clock)
    }

    /// Whether doubt `number` is news.
    pub(super) fn admit(&mut self, number: u64, clock: Duration) -> bool {
        let is_news = number > self.latest;
        if is_news {
            (self.latest, self.latest_at) = (number, Some(clock));
        }
        is_news
    }

    fn came_within(&self, span: Duration, clock: Duration) -> bool {
        self.latest_at.is_some_and(|at| clock < at + span)
    }
}
