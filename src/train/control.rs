//! Keeping ranks on the same branch: votes, uneven epochs, and work that one rank does first.

use std::fmt::Display;
use std::iter;

use crate::error::{Ranks, group_ranks};
use crate::{Error, Group, ReduceOp, Result};

/// Which ranks are the main ones in a section.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Per {
    /// Rank 0, for storage that all hosts share.
    Job,
    /// The first rank on each host, for local disks.
    Host,
}

impl Group {
    /// Whether any rank voted `true`.
    pub fn any(&self, vote: bool) -> Result<bool> {
        let mut votes = [vote];
        self.all_reduce(&mut votes, ReduceOp::Max)?;
        Ok(votes[0])
    }

    /// Whether every rank voted `true`.
    pub fn all(&self, vote: bool) -> Result<bool> {
        let mut votes = [vote];
        self.all_reduce(&mut votes, ReduceOp::Min)?;
        Ok(votes[0])
    }

    /// Yields this rank's `batches`, and then `None` for as long as another rank has more. So all
    /// ranks go round a loop equally often. Each item is a collective call; an error is the last.
    pub fn lockstep<B>(
        &self,
        batches: impl IntoIterator<Item = B>,
    ) -> impl Iterator<Item = Result<Option<B>>> {
        let mut batches = Some(batches.into_iter().fuse());
        iter::from_fn(move || {
            let batch = batches.as_mut()?.next();
            let more = self.any(batch.is_some());
            if !matches!(more, Ok(true)) {
                batches = None;
            }
            more.map(|more| more.then_some(batch)).transpose()
        })
    }

    /// Runs `work` on the main rank alone, which gets `Some` of its result.
    ///
    /// The others sleep for as long as that rank lives, with no time limit. If `work` fails, every
    /// rank gets [`Error::Section`] and the group still works. Inside `work`, a collective on this
    /// group is an error: give such code a [`Group::solo`].
    pub fn main_only<T, E: Display>(
        &self,
        per: Per,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<Option<T>> {
        let is_main = enter(self, "main_only", per)?;
        take_turn(self, is_main.then_some(work))
    }

    /// Runs `work` on the main rank, and once that has succeeded on all the others: one downloads,
    /// and the rest find the file. Waiting and errors are as in [`main_only`](Self::main_only).
    pub fn main_first<T, E: Display>(
        &self,
        per: Per,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<T> {
        let (first, second) = match enter(self, "main_first", per)? {
            true => (Some(work), None),
            false => (None, Some(work)),
        };
        let (first, second) = (take_turn(self, first)?, take_turn(self, second)?);
        Ok(first.or(second).expect("each rank works in one of the two turns"))
    }
}

/// Meets the others under the usual deadline, before any wait without one. Says if this is a main rank.
fn enter(group: &Group, name: &str, per: Per) -> Result<bool> {
    let sections = group.all_gather_values(&format!("{name}(Per::{per:?})"))?;
    let sections = group_ranks(sections.into_iter().enumerate());
    if sections.len() > 1 {
        let calls = sections.iter().map(|(ranks, call)| format!("{} called {call}", Ranks(ranks)));
        let calls = calls.collect::<Vec<_>>().join("; ");
        return Err(Error::InvalidArgument(format!("sections differ: {calls}")));
    }
    Ok(match per {
        Per::Job => group.rank() == 0,
        Per::Host => group.local_rank() == 0,
    })
}

/// The ranks that have `work` do it, and then all learn of the first failure.
fn take_turn<T, E: Display>(
    group: &Group,
    work: Option<impl FnOnce() -> Result<T, E>>,
) -> Result<Option<T>> {
    let outcome = work.map(|work| group.alone(work)).transpose()?.transpose();
    let failure = outcome.as_ref().err().map(|error| format!("{error:#}"));
    let failures = group.with_timeout(None).all_gather_values(&failure)?;
    let section = |(rank, message): (_, Option<_>)| {
        Some(Error::Section { message: message?, peer: group.peer(rank)? })
    };
    match failures.into_iter().enumerate().find_map(section) {
        Some(error) => Err(error),
        None => Ok(outcome.ok().flatten()),
    }
}
