//! The moment at which an operation gives up.

use std::time::{Duration, Instant};

/// The longest that any wait sleeps before it looks for a failure, a deadline or an interrupt.
pub(crate) const SLICE: Duration = Duration::from_millis(20);

/// An absolute point in time, or never.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Deadline(Option<Instant>);

impl Deadline {
    /// `timeout` from now. One too long for the clock never comes.
    pub(crate) fn after(timeout: Duration) -> Self {
        Self(Instant::now().checked_add(timeout))
    }

    pub(crate) fn remaining(self) -> Duration {
        self.0.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()))
    }

    pub(crate) fn has_passed(self) -> bool {
        self.remaining().is_zero()
    }

    /// This deadline, or `timeout` from now if that is sooner.
    pub(crate) fn at_most(self, timeout: Duration) -> Self {
        Self::after(self.remaining().min(timeout))
    }
}
