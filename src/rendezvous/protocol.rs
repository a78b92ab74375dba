//! What a rank and the coordinator say to each other while a group forms.
//!
//! Three rounds, each of which ends when all have spoken: `Join` and `Plan`, `Listening` and
//! `Roster`, `Ready` and `Go`. A rank with a problem reports it and waits for `Failed`, so that
//! every rank names the same first cause and none is blamed for giving up.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::roster::Roster;
use crate::error::{Cause, Peer, Refusal};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Report {
    Join(Applicant),
    Listening(Option<SocketAddr>),
    Ready {
        shares_memory: bool,
    },
    Failed(Cause),
    /// This rank's deadline has passed, and only the coordinator knows who is missing.
    OutOfTime {
        waited: Duration,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Applicant {
    pub(crate) job: String,
    pub(crate) size: usize,
    pub(crate) peer: Peer,
    /// Random. Tells apart threads of one process that claim the same rank.
    pub(crate) ticket: u64,
    pub(crate) machine: u128,
    pub(crate) shares_memory: bool,
    pub(crate) heartbeat_timeout: Duration,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Notice {
    Refused(Refusal),
    Welcome {
        coordinator: Peer,
    },
    Plan(Plan),
    Roster(Roster),
    /// The ranks listed could not map their machine's shared memory.
    Go {
        unshared: Vec<usize>,
    },
    Failed(Cause),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub(crate) generation: u128,
    pub(crate) one_machine: bool,
    pub(crate) needs_tcp: bool,
    /// Where other hosts reached the coordinator, which is the address for ranks on its host.
    pub(crate) gateway: Option<IpAddr>,
}
