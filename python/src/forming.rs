//! What the world knows of the members of a `new_group` that is forming.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use allhands::{Cause, GroupHandle};
use pyo3::PyErr;

use crate::error::{Error, exception};

/// A member may finish forming, and exit, while this rank is still taking its last steps.
const GRACE: Duration = Duration::from_secs(2);

pub(crate) struct Members {
    world: GroupHandle,
    ranks: Vec<usize>,
    first_left: OnceLock<(usize, Instant)>,
}

impl Members {
    /// None if the world has already failed without losing a member, since they can still meet.
    pub(crate) fn of(world: &GroupHandle, ranks: Vec<usize>) -> Option<Self> {
        let spares_them = |cause: &Cause| {
            matches!(cause, Cause::Late { .. }) || !cause.ranks().iter().any(|r| ranks.contains(r))
        };
        if world.check().is_err_and(|error| error.cause().is_none_or(spares_them)) {
            return None;
        }
        Some(Self { world: world.clone(), ranks, first_left: OnceLock::new() })
    }

    /// Why the group will never form, if that is known.
    pub(crate) fn obstacle(&self) -> Option<PyErr> {
        if let Err(error) = self.world.check() {
            return Some(exception(error));
        }
        let rank = self.ranks.iter().copied().find(|&rank| self.world.has_left(rank))?;
        let (rank, since) = self.first_left.get_or_init(|| (rank, Instant::now()));
        let peer = self.world.peer(*rank).filter(|_| since.elapsed() > GRACE)?;
        Some(Error::new_err(format!("new_group failed: {peer} left before it")))
    }
}
