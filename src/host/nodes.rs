//! Which ranks share memory. Such a set is a node, and its lowest rank speaks for it over TCP.

use std::collections::HashMap;

use crate::rendezvous::Roster;

/// Nodes are numbered in the order of their leaders.
pub(crate) struct Nodes {
    members: Vec<Vec<usize>>,
    /// By rank: its node, and its place among that node's members.
    places: Vec<(usize, usize)>,
    /// By node: how many ranks the nodes before it hold.
    ranks_before: Vec<usize>,
}

impl Nodes {
    pub(crate) fn new(roster: &Roster) -> Self {
        let mut nodes = Self { members: Vec::new(), places: Vec::new(), ranks_before: Vec::new() };
        let mut by_machine = HashMap::new();
        for (rank, member) in roster.members.iter().enumerate() {
            let new = nodes.members.len();
            let node = if member.shares_memory {
                *by_machine.entry(member.machine).or_insert(new)
            } else {
                new
            };
            if node == new {
                nodes.members.push(Vec::new());
            }
            nodes.places.push((node, nodes.members[node].len()));
            nodes.members[node].push(rank);
        }
        let sizes = nodes.members.iter().map(Vec::len);
        nodes.ranks_before =
            sizes.scan(0, |sum, size| Some(std::mem::replace(sum, *sum + size))).collect();
        nodes
    }

    pub(super) fn ranks_before(&self, node: usize) -> usize {
        self.ranks_before[node]
    }

    pub(super) fn count(&self) -> usize {
        self.members.len()
    }

    pub(super) fn ranks(&self) -> usize {
        self.places.len()
    }

    pub(super) fn members(&self, node: usize) -> &[usize] {
        &self.members[node]
    }

    pub(super) fn leader(&self, node: usize) -> usize {
        self.members[node][0]
    }

    pub(super) fn node_of(&self, rank: usize) -> usize {
        self.places[rank].0
    }

    pub(super) fn place_of(&self, rank: usize) -> usize {
        self.places[rank].1
    }
}
