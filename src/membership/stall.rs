//! Who is holding a call up, worked out from where every rank says that it is.

use std::collections::{BTreeMap, BTreeSet};

use super::Membership;
use super::journal::Status;
use crate::error::{Ranks, group_ranks};

const MOST_REPORT_LINES: usize = 32;

pub(super) struct Stall<'a> {
    membership: &'a Membership,
    statuses: BTreeMap<usize, Status>,
}

impl<'a> Stall<'a> {
    /// From the answers that `survey` has had so far.
    pub(super) fn new(membership: &'a Membership, survey: u64) -> Self {
        Self { membership, statuses: membership.statuses(survey) }
    }

    pub(super) fn is_complete(&self) -> bool {
        self.others().all(|rank| self.statuses.contains_key(&rank))
    }

    /// Whether another rank is in a section of its own, which excuses any wait unless that rank is waiting too.
    pub(super) fn has_section(&self) -> bool {
        self.statuses.iter().any(|(&rank, status)| {
            rank != self.membership.rank && status.in_section && status.messaging.is_none()
        })
    }

    /// Whom to blame for collective `number`, or for a send or receive. It waits for `suspects`, but
    /// they may only be waiting too. Never empty.
    pub(super) fn late_ranks(&self, number: Option<u64>, suspects: Vec<usize>) -> Vec<usize> {
        let direct = match number.map(|number| self.behind(number)) {
            Some(behind) if !behind.is_empty() => behind,
            Some(_) if !self.is_complete() => {
                self.others().filter(|rank| !self.statuses.contains_key(rank)).collect()
            }
            _ => suspects,
        };
        let roots = if number.is_some() { Vec::new() } else { self.ends_of_chains(&direct) };
        let late =
            [roots, direct, self.others().collect()].into_iter().find(|ranks| !ranks.is_empty());
        BTreeSet::from_iter(late.unwrap_or(vec![self.membership.rank])).into_iter().collect()
    }

    /// One line for each set of ranks that are in the same place.
    pub(super) fn report(&self) -> String {
        let place = |rank| match self.statuses.get(&rank) {
            Some(status) => status.to_string(),
            None if self.membership.has_departed(rank) => "left".to_owned(),
            None => "no answer".to_owned(),
        };
        let groups =
            group_ranks((0..self.membership.roster.size()).map(|rank| (rank, place(rank))));
        let shown = groups.iter().take(MOST_REPORT_LINES);
        let mut lines: Vec<_> =
            shown.map(|(ranks, place)| format!("  {}: {place}", Ranks(ranks))).collect();
        if groups.len() > lines.len() {
            lines.push(format!("  and {} more", groups.len() - lines.len()));
        }
        lines.join("\n")
    }

    /// The ranks that `start` waits for in turn, and that wait for nobody. A deadlock has none.
    fn ends_of_chains(&self, start: &[usize]) -> Vec<usize> {
        let (mut open, mut ends) = (start.to_vec(), Vec::new());
        let (mut ranks_seen, mut calls_seen) =
            (BTreeSet::from([self.membership.rank]), BTreeSet::new());
        while let Some(rank) = open.pop() {
            match self.statuses.get(&rank) {
                _ if !ranks_seen.insert(rank) => {}
                Some(Status { in_call: true, entered, .. }) if calls_seen.insert(*entered) => {
                    open.extend(self.behind(*entered));
                }
                Some(Status { in_call: true, .. }) => {}
                Some(Status { messaging: Some(peer), .. }) => open.push(*peer),
                _ => ends.push(rank),
            }
        }
        ends
    }

    fn behind(&self, number: u64) -> Vec<usize> {
        let is_behind =
            |rank: &usize| self.statuses.get(rank).is_some_and(|status| status.entered < number);
        self.others().filter(is_behind).collect()
    }

    fn others(&self) -> impl Iterator<Item = usize> {
        let membership = self.membership;
        (0..membership.roster.size())
            .filter(|&rank| rank != membership.rank && !membership.has_departed(rank))
    }
}
