//! Where the ranks meet, which is found apart from their rank and size.

use std::net::IpAddr;
use std::ops::Range;
use std::sync::Arc;

use super::{BUILDER, DEFAULT, Place};
use crate::error::{Error, Result};
use crate::rendezvous::file_store::FileStore;
use crate::rendezvous::hostlist::first_host;
use crate::rendezvous::launchers::Launcher;
use crate::rendezvous::tcp_store::TcpStore;
use crate::rendezvous::variables::Variables;

/// Below Linux's ephemeral ports, so that no outgoing connection holds one, and below torch's 29400.
const SLURM_PORTS: Range<u64> = 20_000..29_000;

const WHAT_TO_SET: &str = "set MASTER_ADDR to rank 0's host and MASTER_PORT to a free port on it, or \
                           ALLHANDS_FILE to a path on a disk that all ranks share";

pub(super) struct Meeting {
    pub(super) place: Place,
    pub(super) one_host: bool,
    /// The launcher's name for the job, unique enough for this place.
    pub(super) job: Option<String>,
    pub(super) description: String,
    pub(super) source: &'static str,
}

pub(super) struct Search<'a> {
    pub(super) variables: Variables<'a>,
    pub(super) launcher: Option<Launcher>,
    pub(super) size: usize,
    /// The user named the job.
    pub(super) named: bool,
}

impl Search<'_> {
    pub(super) fn find(&self, explicit: Option<Place>) -> Result<Meeting> {
        let variables = self.variables;
        if self.size == 1 {
            return Ok(self.meeting(Place::Local, "nobody: a group of one".to_owned(), DEFAULT));
        }
        match explicit {
            Some(Place::Address { port: 0, .. }) => return Err(port_zero("the builder's port")),
            Some(place) => return Ok(self.meeting(place, "as given".to_owned(), BUILDER)),
            None => {}
        }
        if let Some(path) = variables.text("ALLHANDS_FILE") {
            let place =
                Place::Store { store: Arc::new(FileStore::new(&path)), carries_secret: true };
            return Ok(self.meeting(place, format!("through the file {path}"), "ALLHANDS_FILE"));
        }
        // Here MASTER_PORT is kept for torch's own store.
        if self.launcher == Some(Launcher::Run)
            && let Some(meeting) = self.local(false)
        {
            return Ok(meeting);
        }

        let (host, port) = (variables.host("MASTER_ADDR")?, variables.port("MASTER_PORT")?);
        if let (Some(host), Some(port @ 1..)) = (&host, port) {
            return self.master(host.clone(), port);
        }
        if let Some(meeting) = self.local(host.as_deref().is_some_and(is_loopback)) {
            return Ok(meeting);
        }
        if self.launcher == Some(Launcher::Slurm) {
            return self.slurm(host, port);
        }
        Err(match (host, port) {
            (_, Some(0)) => port_zero("MASTER_PORT"),
            (Some(_), _) => self.lost("MASTER_ADDR is set but MASTER_PORT is not"),
            (_, Some(_)) => self.lost("MASTER_PORT is set but MASTER_ADDR is not"),
            _ => self.lost("nothing says where rank 0 is"),
        })
    }

    fn master(&self, host: String, port: u16) -> Result<Meeting> {
        const AGENT_STORE: &str = "TORCHELASTIC_USE_AGENT_STORE";
        if self.variables.flag(AGENT_STORE)? != Some(true) {
            return Ok(self.address(host, port, "MASTER_ADDR and MASTER_PORT"));
        }
        let description = format!("through torchrun's store at {host} port {port}");
        let place =
            Place::Store { store: Arc::new(TcpStore::new(host, port)), carries_secret: true };
        Ok(self.meeting(place, description, AGENT_STORE))
    }

    /// A meeting without a port, if all ranks are here and something tells this job from others.
    fn local(&self, at_loopback: bool) -> Option<Meeting> {
        if !at_loopback && !self.is_one_host() {
            return None;
        }
        let launch = self
            .launcher
            .and_then(|launcher| Some((launcher.instance(self.variables)?, launcher.name())));
        let (job, source) = launch.unzip();
        (job.is_some() || self.named).then(|| Meeting {
            job,
            ..self.meeting(
                Place::Local,
                "on this host, with no port".to_owned(),
                source.unwrap_or("the job's name"),
            )
        })
    }

    /// Task 0 runs on the step's first host. Every task derives the same port from the step's number.
    fn slurm(&self, host: Option<String>, port: Option<u16>) -> Result<Meeting> {
        const HOSTS: &str = "SLURM_STEP_NODELIST";
        let variables = self.variables;
        let (host, source) = match host {
            Some(host) => (host, "MASTER_ADDR and the Slurm step"),
            None => {
                let first = variables.parsed(HOSTS, "a Slurm host list", first_host)?;
                (first.ok_or_else(|| self.lost("SLURM_STEP_NODELIST is not set"))?, HOSTS)
            }
        };
        let job: u32 = variables.number("SLURM_JOB_ID")?.unwrap_or_default();
        let step: u32 = variables.number("SLURM_STEP_ID")?.unwrap_or_default();
        // The prime keeps the steps of neighbouring jobs apart.
        let offset =
            (u64::from(job) * 101 + u64::from(step)) % (SLURM_PORTS.end - SLURM_PORTS.start);
        let port = port.filter(|&port| port != 0).unwrap_or((SLURM_PORTS.start + offset) as u16);
        Ok(self.address(host, port, source))
    }

    fn address(&self, host: String, port: u16, source: &'static str) -> Meeting {
        let description = format!("at {host} port {port}");
        self.meeting(Place::Address { host, port }, description, source)
    }

    fn meeting(&self, place: Place, description: String, source: &'static str) -> Meeting {
        Meeting {
            one_host: matches!(place, Place::Local) || self.is_one_host(),
            job: self.launcher.and_then(|launcher| launcher.job(self.variables)),
            place,
            description,
            source,
        }
    }

    fn is_one_host(&self) -> bool {
        self.launcher.is_some_and(|launcher| launcher.is_one_host(self.variables, self.size))
    }

    fn lost(&self, reason: &str) -> Error {
        let passing = match self.launcher {
            Some(Launcher::OpenMpi) => " (mpirun passes a variable on with -x NAME=VALUE)",
            Some(Launcher::Mpich) => " (mpiexec passes a variable on with -genv NAME VALUE)",
            _ => "",
        };
        Error::Config(format!(
            "the {} ranks cannot find each other: {reason}; {WHAT_TO_SET}{passing}",
            self.size
        ))
    }
}

fn port_zero(name: &str) -> Error {
    Error::Config(format!(
        "{name} is 0, and rank 0 has no way to tell the others which port it gets; start the ranks \
         with `allhands run`, or {WHAT_TO_SET}"
    ))
}

fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}
