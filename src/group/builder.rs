//! Settings for a group, and the steps from them to a working one.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::Group;
use crate::call::CallId;
use crate::error::{Cause, Error, Result};
use crate::host::Segment;
use crate::membership::{self, Interrupt, Membership};
use crate::rendezvous::{
    self, Arrival, Explicit, FileStore, Needs, Place, Roster, Settings, Store,
};

/// Settings for a [`Group`]. Each one wins over the environment.
///
/// ```no_run
/// # use std::time::Duration;
/// let group = allhands::Group::builder()
///     .rank(1)
///     .size(4)
///     .address("node0", 29500)
///     .timeout(Some(Duration::from_secs(120)))
///     .build()?;
/// # Ok::<(), allhands::Error>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Builder {
    explicit: Explicit,
    name: String,
    interrupt: Option<Interrupt>,
}

impl Builder {
    /// This process's rank. It needs [`size`](Self::size) too.
    pub fn rank(mut self, rank: usize) -> Self {
        self.explicit.rank = Some(rank);
        self
    }

    /// The number of ranks, at most 65,536.
    pub fn size(mut self, size: usize) -> Self {
        self.explicit.size = Some(size);
        self
    }

    /// Meets at this address of rank 0's host, on a port that rank 0 binds.
    pub fn address(self, host: impl Into<String>, port: u16) -> Self {
        self.place(Place::Address { host: host.into(), port })
    }

    /// Meets through a store. Unless there is a [`token`](Self::token) the job's secret goes through
    /// it too, and is only as private as the store.
    pub fn store(self, store: impl Store + 'static) -> Self {
        self.place(Place::Store { store: Arc::new(store), carries_secret: true })
    }

    /// Meets through a file next to `path`, on a disk that all ranks share. One left by an earlier job
    /// does no harm.
    pub fn file(self, path: impl Into<PathBuf>) -> Self {
        self.store(FileStore::new(path))
    }

    /// Meets on this host, under the name of the job.
    pub(crate) fn local(self) -> Self {
        self.place(Place::Local)
    }

    fn place(mut self, place: Place) -> Self {
        self.explicit.place = Some(place);
        self
    }

    /// The secret that every connection has to prove. Traffic is not encrypted.
    pub fn token(mut self, token: impl Into<Vec<u8>>) -> Self {
        self.explicit.token = Some(token.into());
        self
    }

    /// The job's identity. A process of another job is refused.
    pub fn job(mut self, job: impl Into<String>) -> Self {
        self.explicit.job = Some(job.into());
        self
    }

    /// Tells apart groups of one job that form at the same time.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// The network interface for traffic between hosts, by name or address. By default it is the one
    /// that reaches rank 0.
    pub fn interface(mut self, interface: impl Into<String>) -> Self {
        self.explicit.interface = Some(interface.into());
        self
    }

    /// With `false`, this rank uses TCP even within its host.
    pub fn shared_memory(mut self, enabled: bool) -> Self {
        self.explicit.shared_memory = Some(enabled);
        self
    }

    /// How long to wait for all ranks to arrive: 300 s by default.
    pub fn rendezvous_timeout(mut self, timeout: Duration) -> Self {
        self.explicit.rendezvous_timeout = Some(timeout);
        self
    }

    /// How long a call waits for a rank that is alive but late: 30 min by default. The first warning
    /// comes after 60 s or half of this, whichever is sooner.
    pub fn timeout(mut self, timeout: Option<Duration>) -> Self {
        self.explicit.timeout = Some(timeout);
        self
    }

    /// How long a rank may be frozen or cut off: 60 s by default. The warning comes after 10 s or a
    /// third of this, whichever is sooner.
    pub fn heartbeat_timeout(mut self, timeout: Duration) -> Self {
        self.explicit.heartbeat_timeout = Some(timeout);
        self
    }

    /// Asked about every 20 ms on any thread that waits, in [`build`](Self::build) too. `true` aborts
    /// the group, as for Ctrl-C.
    pub fn interrupt(mut self, interrupted: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        self.interrupt = Some(Arc::new(interrupted));
        self
    }

    /// Waits until every rank has joined.
    pub fn build(self) -> Result<Group> {
        let settings = rendezvous::resolve(self.explicit)?;
        let rank = settings.rank;
        let interrupt = || match &self.interrupt {
            Some(interrupted) if interrupted() => {
                let peer = rendezvous::this_process(rank);
                let cause = Cause::Aborted { peer, reason: "it was interrupted".to_owned() };
                Err(Error::Failed { call: CallId::unnumbered("rendezvous"), cause })
            }
            _ => Ok(()),
        };
        form(settings, Arrival::Named(&self.name), &interrupt, self.interrupt.clone())
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Explicit { rank, size, job, .. } = &self.explicit;
        f.debug_struct("Builder")
            .field("rank", rank)
            .field("size", size)
            .field("job", job)
            .finish_non_exhaustive()
    }
}

/// `give_up` can end the rendezvous, and `interrupt` the group's calls.
pub(super) fn form(
    settings: Settings,
    arrival: Arrival<'_>,
    give_up: &dyn Fn() -> Result<()>,
    interrupt: Option<Interrupt>,
) -> Result<Group> {
    let Settings { rank, size, .. } = settings;
    if size == 1 {
        return Ok(alone(settings, interrupt));
    }
    let needs = Needs {
        neighbours: membership::first_links(rank, size),
        memory_size: Segment::size_for,
        failure_frame: membership::failure_frame,
        interrupt: give_up,
    };
    let formed = rendezvous::form(&settings, arrival, &needs)?;
    let settings = Settings { token: Some(formed.credentials.secret.to_vec()), ..settings };
    let membership = Membership::new(rank, formed.roster);
    membership.start(
        formed.switchboard,
        formed.credentials,
        formed.dialled,
        settings.heartbeat_timeout,
    )?;
    tracing::debug!(target: "allhands", rank, size, "the group has formed");
    let segment = formed.memory.map(|(memory, ranks)| Segment::new(memory, ranks));
    Ok(Group::new(membership, segment, settings, interrupt))
}

pub(super) fn alone(settings: Settings, interrupt: Option<Interrupt>) -> Group {
    Group::new(Membership::new(0, Roster::solo()), None, settings, interrupt)
}
