//! Who is in a group, and where.

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::secret::digest;
use crate::error::Peer;
use crate::sys::Endpoint;

/// The same on every rank.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Roster {
    pub(crate) generation: u128,
    pub(crate) members: Vec<Member>,
    pub(crate) host_names: Vec<String>,
    /// The shortest of the ranks' settings, which sets the pace of everyone's heartbeats.
    pub(crate) heartbeat_timeout: Duration,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Member {
    /// Equal for ranks with one kernel and one network namespace.
    pub(crate) machine: u32,
    /// An index into the roster's host names.
    pub(crate) host_name: u32,
    pub(crate) pid: u32,
    pub(crate) shares_memory: bool,
    /// Its TCP door, in a job that needs one.
    pub(crate) address: Option<SocketAddr>,
}

impl Roster {
    /// This process alone.
    pub(crate) fn solo() -> Self {
        let pid = std::process::id();
        let member = Member { machine: 0, host_name: 0, pid, shares_memory: false, address: None };
        let heartbeat_timeout = Duration::MAX;
        Self {
            generation: 0,
            members: vec![member],
            host_names: vec![host_name()],
            heartbeat_timeout,
        }
    }

    pub(crate) fn size(&self) -> usize {
        self.members.len()
    }

    pub(crate) fn peer(&self, rank: usize) -> Peer {
        let member = &self.members[rank];
        Peer { rank, host: self.host_names[member.host_name as usize].clone(), pid: member.pid }
    }

    pub(crate) fn share_a_machine(&self, rank: usize, other: usize) -> bool {
        self.members[rank].machine == self.members[other].machine
    }

    pub(crate) fn is_on_one_machine(&self) -> bool {
        self.beside(0).count() == self.size()
    }

    /// The ranks on the same machine as `rank`, which is among them.
    pub(crate) fn beside(&self, rank: usize) -> impl Iterator<Item = usize> {
        (0..self.size()).filter(move |&other| self.share_a_machine(rank, other))
    }

    /// Where `from` dials `to` for control. Within a machine that never takes a port.
    pub(crate) fn control_door(&self, from: usize, to: usize) -> Endpoint {
        if self.share_a_machine(from, to) {
            local_door(self.generation, to)
        } else {
            self.data_door(to)
        }
    }

    pub(crate) fn data_door(&self, rank: usize) -> Endpoint {
        self.members[rank].address.map_or_else(|| local_door(self.generation, rank), Endpoint::Tcp)
    }
}

pub(crate) fn local_door(generation: u128, rank: usize) -> Endpoint {
    Endpoint::Local(generation ^ (rank as u128 + 1))
}

pub(crate) fn this_process(rank: usize) -> Peer {
    Peer { rank, host: host_name(), pid: std::process::id() }
}

fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Equal for threads that can reach each other's abstract sockets.
pub(crate) fn machine_id() -> u128 {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id");
    let namespace = std::fs::read_link("/proc/thread-self/ns/net");
    digest(&(boot.unwrap_or_else(|_| host_name().into_bytes()), namespace.ok()))
}
