//! What can go wrong, in words that say which rank and what to do.

use std::time::Duration;
use std::{fmt, io};

use serde::{Deserialize, Serialize};

use crate::call::CallId;

/// The result of any call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. `Debug` prints the same sentence as `Display`, so `?` in `main` reads well.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The call was rejected before anything was sent. The group still works.
    #[error("{0}")]
    InvalidArgument(String),
    /// A setting, environment variable or configuration file is wrong or missing.
    #[error("{0}")]
    Config(String),
    /// The group has failed, and every later call fails for the same cause.
    #[error("{call} failed: {cause}")]
    Failed {
        /// The call that met the failure.
        call: CallId,
        /// The first cause that this rank learned.
        cause: Cause,
    },
    /// The job turned this process away, and goes on without it.
    #[error("rendezvous refused this process: {0}")]
    Refused(Refusal),
    /// Another call is using the group, or this rank is inside a section of its own.
    #[error("{0}")]
    Busy(String),
    /// The group was destroyed.
    #[error("the group has been destroyed")]
    Destroyed,
    /// The group belongs to the process that this one was forked from.
    #[error("a group cannot be used in a forked child; only the process that formed it can")]
    Forked,
    /// The work of a main-first or main-only section returned an error.
    #[error("{peer} failed in its section: {message}")]
    Section {
        /// The rank that did the work.
        peer: Peer,
        /// Its error.
        message: String,
    },
    /// CUDA or NCCL is missing, or reported an error.
    #[error(transparent)]
    Cuda(#[from] CudaError),
    /// The operating system refused something.
    #[error("could not {action}: {error}")]
    Io {
        /// What was tried.
        action: String,
        /// What the system said.
        error: io::Error,
    },
}

impl Error {
    /// Why the group failed, if that is what this error reports.
    pub fn cause(&self) -> Option<&Cause> {
        match self {
            Self::Failed { cause, .. } => Some(cause),
            _ => None,
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Says what was being tried when a system call failed.
pub(crate) trait Context<T> {
    /// `action` completes "could not ...".
    fn context(self, action: impl fmt::Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: impl fmt::Display) -> Result<T> {
        self.map_err(|error| Error::Io { action: action.to_string(), error: error.into() })
    }
}

/// A rank, and where to find its process.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Peer {
    /// Its rank in the group.
    pub rank: usize,
    /// The name of its host.
    pub host: String,
    /// Its process id on that host.
    pub pid: u32,
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} (host {}, pid {})", self.rank, self.host, self.pid)
    }
}

/// Why a group failed, or did not form.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Cause {
    /// A process ended without destroying the group.
    #[error("{peer} died")]
    Died {
        /// The rank that died.
        peer: Peer,
    },
    /// A rank stopped sending heartbeats.
    #[error("{peer} has not been heard from for {}: it is frozen or cut off", Seconds(*silence))]
    Unresponsive {
        /// The silent rank.
        peer: Peer,
        /// How long it was silent.
        silence: Duration,
    },
    /// A rank destroyed the group before this call.
    #[error("{peer} left {}", departure(*after))]
    Left {
        /// The rank that left.
        peer: Peer,
        /// The number of its last collective, if word of that arrived.
        after: Option<u64>,
    },
    /// The call's deadline passed.
    #[error("timed out after {} waiting for {}\n{report}", Seconds(*waited), Ranks(ranks))]
    Late {
        /// The ranks that it was waiting for.
        ranks: Vec<usize>,
        /// How long it waited.
        waited: Duration,
        /// Where every rank was, with its last few calls.
        report: String,
    },
    /// Ranks made different calls.
    #[error("{}", difference(*number, calls))]
    Mismatch {
        /// The number of the collective; none for a send and its receive.
        number: Option<u64>,
        /// Each call that was seen, with the ranks that made it.
        calls: Vec<(Vec<usize>, String)>,
    },
    /// A rank aborted the group.
    #[error("{peer} aborted the group: {reason}")]
    Aborted {
        /// The rank that aborted.
        peer: Peer,
        /// Its reason.
        reason: String,
    },
    /// A connection to a rank broke or could not be made.
    #[error("rank {from} cannot reach {peer}: {detail}")]
    Unreachable {
        /// The rank that tried.
        from: usize,
        /// The rank at the other end.
        peer: Peer,
        /// What the system said.
        detail: String,
    },
    /// Ranks did not come to the rendezvous in time.
    #[error(
        "timed out after {}: {} of {size} ranks joined; missing {}",
        Seconds(*waited), size.saturating_sub(ranks.len()), Ranks(ranks)
    )]
    Missing {
        /// The ranks that did not come.
        ranks: Vec<usize>,
        /// The size of the group.
        size: usize,
        /// How long the others waited.
        waited: Duration,
    },
    /// Rank 0, which holds the rendezvous, was not found in time.
    #[error("timed out after {}: missing rank 0, {detail}", Seconds(*waited))]
    NoCoordinator {
        /// Where it was sought, and what the last try gave.
        detail: String,
        /// How long this rank tried.
        waited: Duration,
    },
}

impl Cause {
    /// The ranks that this cause blames. A mismatch blames none: it cannot know who is right.
    pub fn ranks(&self) -> Vec<usize> {
        match self {
            Self::Died { peer }
            | Self::Unresponsive { peer, .. }
            | Self::Left { peer, .. }
            | Self::Aborted { peer, .. }
            | Self::Unreachable { peer, .. } => vec![peer.rank],
            Self::Late { ranks, .. } | Self::Missing { ranks, .. } => ranks.clone(),
            Self::NoCoordinator { .. } => vec![0],
            Self::Mismatch { .. } => Vec::new(),
        }
    }

    /// A mismatch from what each rank called, with the ranks that agree put together.
    pub(crate) fn mismatch<C: ToString>(
        number: Option<u64>,
        calls: impl IntoIterator<Item = (usize, C)>,
    ) -> Self {
        let calls = group_ranks(calls.into_iter().map(|(rank, call)| (rank, call.to_string())));
        Self::Mismatch { number, calls }
    }
}

/// Puts together the ranks that have the same text, in order of their lowest rank.
pub(crate) fn group_ranks(
    texts: impl IntoIterator<Item = (usize, String)>,
) -> Vec<(Vec<usize>, String)> {
    let mut ranks_by_text = std::collections::HashMap::<String, Vec<usize>>::new();
    for (rank, text) in texts {
        ranks_by_text.entry(text).or_default().push(rank);
    }
    let mut groups: Vec<_> = ranks_by_text.into_iter().map(|(text, ranks)| (ranks, text)).collect();
    groups.iter_mut().for_each(|(ranks, _)| ranks.sort_unstable());
    groups.sort();
    groups
}

fn departure(after: Option<u64>) -> String {
    match after {
        None => "the group".to_owned(),
        Some(0) => "before its first call".to_owned(),
        Some(number) => format!("after call #{number}"),
    }
}

fn difference(number: Option<u64>, calls: &[(Vec<usize>, String)]) -> String {
    let calls: Vec<_> =
        calls.iter().map(|(ranks, call)| format!("{} called {call}", Ranks(ranks))).collect();
    match number {
        Some(number) => format!("call #{number} differs: {}", calls.join("; ")),
        None => format!("a send and its receive differ: {}", calls.join("; ")),
    }
}

/// Why a job turned a process away.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// The two sides hold different secrets.
    #[error("its secret differs from the job's; set ALLHANDS_TOKEN to one value on every rank")]
    Secret,
    /// The address belongs to another job.
    #[error("it belongs to job {ours:?}, but job {theirs:?} meets at that address")]
    Job {
        /// This process's job.
        ours: String,
        /// The job that answered.
        theirs: String,
    },
    /// The ranks disagree on the size of the group.
    #[error("its world size is {ours}, but the job's size is {theirs}")]
    Size {
        /// The size that this process was given.
        ours: usize,
        /// The size that rank 0 was given.
        theirs: usize,
    },
    /// The ranks run releases of allhands that cannot talk to each other.
    #[error("it speaks protocol version {ours} and the job {theirs}; use one release of allhands")]
    Version {
        /// This process's protocol.
        ours: u32,
        /// The job's protocol.
        theirs: u32,
    },
    /// Another process has this rank.
    #[error("duplicate rank: {holder} has already joined")]
    Duplicate {
        /// The process that holds the rank.
        holder: Peer,
    },
}

/// A failure of CUDA or NCCL.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CudaError {
    /// No CUDA driver could be loaded.
    #[error("no CUDA driver: {0}; install NVIDIA's driver, or use host memory")]
    NoDriver(String),
    /// NCCL could not be loaded.
    #[error(
        "no NCCL: {0}; install it (pip install nvidia-nccl-cu12), or set ALLHANDS_NCCL to its path"
    )]
    NoNccl(String),
    /// A library lacks a function that this crate calls.
    #[error("{library} has no {symbol}: it is too old, or not the library that was meant")]
    MissingSymbol {
        /// The file that was loaded.
        library: String,
        /// The function.
        symbol: &'static str,
    },
    /// The driver or NCCL is too old.
    #[error("{library} is version {version}, but {needed} or later is needed")]
    TooOld {
        /// Which of them.
        library: String,
        /// Its version.
        version: String,
        /// The oldest that works.
        needed: String,
    },
    /// This process has no GPU with that ordinal.
    #[error("there is no GPU {ordinal}: this process sees {count}; check CUDA_VISIBLE_DEVICES")]
    NoDevice {
        /// The GPU that was asked for.
        ordinal: usize,
        /// How many are visible.
        count: usize,
    },
    /// Several ranks attached one GPU.
    #[error(
        "{} share one GPU ({uuid} on host {host}); give each its own, as with \
         attach_cuda(group.local_rank())",
        Ranks(ranks)
    )]
    SharedDevice {
        /// The ranks that share it.
        ranks: Vec<usize>,
        /// The GPU.
        uuid: String,
        /// Its host.
        host: String,
    },
    /// The ranks loaded different releases of NCCL, which cannot talk to each other.
    #[error("the ranks need one release of NCCL, but {0}")]
    MixedVersions(String),
    /// Another rank could not attach its GPU. The group still works on host memory.
    #[error("{peer} could not attach its GPU: {message}")]
    Elsewhere {
        /// The lowest such rank.
        peer: Peer,
        /// Its error.
        message: String,
    },
    /// The driver refused a call.
    #[error("{call} failed with CUDA error {code}: {message}")]
    Driver {
        /// The driver's function.
        call: &'static str,
        /// Its `CUresult`.
        code: i32,
        /// What that means.
        message: String,
    },
    /// NCCL refused a call, or failed in the background.
    #[error("{call} failed with NCCL error {code}: {message}")]
    Nccl {
        /// NCCL's function.
        call: &'static str,
        /// Its `ncclResult_t`.
        code: i32,
        /// What that means.
        message: String,
    },
    /// NCCL's abort did not return in time. Its memory is leaked.
    #[error(
        "NCCL's abort did not return, so its memory is leaked and GPU {ordinal} may be unusable \
         until this process exits"
    )]
    Stuck {
        /// The GPU.
        ordinal: usize,
    },
}

/// Shows sorted ranks as `rank 3` or `ranks 0-2, 7`.
pub(crate) struct Ranks<'a>(pub(crate) &'a [usize]);

impl fmt::Display for Ranks<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let runs = self.0.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        let noun = if self.0.len() == 1 { "rank" } else { "ranks" };
        write!(f, "{noun} {}", runs.collect::<Vec<_>>().join(", "))
    }
}

/// Shows a duration as `300 s` or `0.25 s`.
pub(crate) struct Seconds(pub(crate) Duration);

impl fmt::Display for Seconds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let precision = if self.0.as_secs() >= 10 { 1.0 } else { 100.0 };
        write!(f, "{} s", (self.0.as_secs_f64() * precision).round() / precision)
    }
}

/// Logs a warning through `tracing`, or to standard error where nobody subscribes to it.
pub(crate) fn warn(message: fmt::Arguments<'_>) {
    use io::Write;
    if tracing::dispatcher::get_default(|current| current.is::<tracing::subscriber::NoSubscriber>())
    {
        // One write keeps the line whole among other ranks' output, and a closed pipe is no panic.
        let _ = io::stderr().write_all(format!("allhands: {message}\n").as_bytes());
    } else {
        tracing::warn!(target: "allhands", "{message}");
    }
}
