//! What each launcher tells the processes that it starts.

use std::fs;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use super::variables::Variables;
use crate::error::{Error, Result};

/// The variables through which `allhands run` speaks to its ranks.
pub(crate) mod run {
    pub(crate) const RANK: &str = "ALLHANDS_RANK";
    pub(crate) const SIZE: &str = "ALLHANDS_SIZE";
    /// Random, and set only when the whole job is on one host.
    pub(crate) const ID: &str = "ALLHANDS_RUN_ID";
    pub(crate) const SECRET: &str = "ALLHANDS_RUN_SECRET";
    /// The abstract address at which the launcher takes excuses.
    pub(crate) const SOCKET: &str = "ALLHANDS_RUN_SOCKET";
}

/// Tells `allhands run`, if it started this process, that a call has failed because of another
/// rank. It then reports that rank's exit as the first failure, even if this process exits sooner.
pub(crate) fn excuse_this_rank() {
    let variables = Variables::of_process();
    if let (Some(name), Some(rank)) = (variables.text(run::SOCKET), variables.text(run::RANK)) {
        let _ = UnixDatagram::unbound().and_then(|socket| {
            socket.set_write_timeout(Some(Duration::from_millis(10)))?;
            socket.send_to_addr(rank.as_bytes(), &SocketAddr::from_abstract_name(name)?)
        });
    }
}

/// A source of rank and size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Launcher {
    Run,
    Torchrun,
    /// `RANK` and `WORLD_SIZE`, set by hand or by a launcher that says no more.
    Plain,
    OpenMpi,
    Mpich,
    Slurm,
}

/// Slurm numbers its batch, interactive and external steps from here up. They are no tasks of srun.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

impl Launcher {
    /// The launchers that give this process a rank, in order of precedence.
    pub(crate) fn detect(variables: Variables<'_>) -> Vec<Self> {
        let step = variables.number::<u32>("SLURM_STEP_ID").ok().flatten();
        // The shell of `srun --pty bash` is a place to start jobs from, not a rank.
        let is_shell =
            variables.is_set("SLURM_PTY_PORT") && matches!(Self::Slurm.size(variables), Ok(1));
        let in_step = step.is_some_and(|step| step < FIRST_SPECIAL_STEP) && !is_shell;
        let applies = |launcher: &Self| match launcher {
            Self::Torchrun => variables.is_set("TORCHELASTIC_RUN_ID"),
            // `srun --mpi=pmi2` sets MPICH's rank too, but Slurm's own variables say more.
            Self::Mpich => !in_step || variables.is_set("MPI_LOCALNRANKS"),
            Self::Slurm => in_step,
            _ => true,
        };
        [Self::Run, Self::Torchrun, Self::Plain, Self::OpenMpi, Self::Mpich, Self::Slurm]
            .into_iter()
            .filter(|launcher| variables.is_set(launcher.rank_variable()))
            .filter(applies)
            .collect()
    }

    /// Fails if a size is set, for use when no rank is.
    pub(super) fn refuse_lone_size(variables: Variables<'_>) -> Result<()> {
        // Slurm is left out: an allocation sets a size without being a job of that size.
        for launcher in [Self::Run, Self::Plain, Self::OpenMpi, Self::Mpich] {
            let size = launcher.size_variable(variables);
            if variables.is_set(size) {
                return Err(half_set(size, launcher.rank_variable()));
            }
        }
        Ok(())
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Run => "allhands run",
            Self::Torchrun => "torchrun",
            Self::Plain => "RANK and WORLD_SIZE",
            Self::OpenMpi => "Open MPI",
            Self::Mpich => "MPICH",
            Self::Slurm => "Slurm",
        }
    }

    pub(super) fn rank_variable(self) -> &'static str {
        match self {
            Self::Run => run::RANK,
            Self::Torchrun | Self::Plain => "RANK",
            Self::OpenMpi => "OMPI_COMM_WORLD_RANK",
            Self::Mpich => "PMI_RANK",
            Self::Slurm => "SLURM_PROCID",
        }
    }

    pub(super) fn size_variable(self, variables: Variables<'_>) -> &'static str {
        match self {
            Self::Run => run::SIZE,
            Self::Torchrun | Self::Plain => "WORLD_SIZE",
            Self::OpenMpi => "OMPI_COMM_WORLD_SIZE",
            Self::Mpich => "PMI_SIZE",
            Self::Slurm if variables.is_set("SLURM_STEP_NUM_TASKS") => "SLURM_STEP_NUM_TASKS",
            Self::Slurm => "SLURM_NTASKS",
        }
    }

    pub(super) fn size(self, variables: Variables<'_>) -> Result<usize> {
        let name = self.size_variable(variables);
        variables.number(name)?.ok_or_else(|| half_set(self.rank_variable(), name))
    }

    /// Whether the launcher says that all `size` ranks are on this host.
    pub(super) fn is_one_host(self, variables: Variables<'_>, size: usize) -> bool {
        let is = |name, value| matches!(variables.number::<usize>(name), Ok(Some(n)) if n == value);
        match self {
            Self::Run => variables.is_set(run::ID),
            Self::Torchrun | Self::Plain => is("LOCAL_WORLD_SIZE", size),
            Self::OpenMpi => is("OMPI_COMM_WORLD_LOCAL_SIZE", size),
            Self::Mpich => is("MPI_LOCALNRANKS", size),
            Self::Slurm => is("SLURM_STEP_NUM_NODES", 1),
        }
    }

    /// A name for the job that is the same on every host.
    pub(super) fn job(self, variables: Variables<'_>) -> Option<String> {
        match self {
            Self::Run => variables.text(run::ID),
            // The restart count is left out: the agents of one job do not always agree on it.
            Self::Torchrun => variables.text("TORCHELASTIC_RUN_ID"),
            Self::OpenMpi => variables.text("PMIX_NAMESPACE"),
            Self::Slurm => {
                let (job, step) =
                    (variables.text("SLURM_JOB_ID")?, variables.text("SLURM_STEP_ID")?);
                Some(format!("{job}.{step}"))
            }
            Self::Plain | Self::Mpich => None,
        }
    }

    /// A name that the job's ranks on this host share with no other running job.
    pub(super) fn instance(self, variables: Variables<'_>) -> Option<String> {
        let process = || starter_of(self.rank_variable()).map(|pid| format!("pid {pid}"));
        match self {
            Self::Run | Self::Slurm => self.job(variables),
            // Open MPI 4 hashes its process id into only 16 bits of the namespace.
            Self::OpenMpi => {
                let directory = variables.text("PMIX_SERVER_TMPDIR").unwrap_or_default();
                Some(format!("{}{directory}", self.job(variables)?))
            }
            Self::Torchrun | Self::Mpich => process(),
            Self::Plain => None,
        }
    }

    /// The variable in which the launcher gives every rank one random key.
    pub(super) fn secret_variable(self) -> Option<&'static str> {
        match self {
            Self::Run => Some(run::SECRET),
            Self::OpenMpi => Some("OMPI_MCA_orte_precondition_transports"),
            _ => None,
        }
    }
}

fn half_set(set: &str, unset: &str) -> Error {
    Error::Config(format!("{set} is set but {unset} is not; set both, or neither to run alone"))
}

/// The nearest ancestor that was started without `rank_variable`: the launcher, whatever wrapper
/// scripts lie between it and this process.
fn starter_of(rank_variable: &str) -> Option<u32> {
    let assignment = format!("{rank_variable}=");
    let mut pid = std::os::unix::process::parent_id();
    while pid > 1 {
        let environment = fs::read(format!("/proc/{pid}/environ")).ok()?;
        if !environment.split(|&byte| byte == 0).any(|line| line.starts_with(assignment.as_bytes()))
        {
            break;
        }
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        pid = status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()?;
    }
    (pid > 0).then_some(pid)
}
