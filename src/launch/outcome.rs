//! How a launch ended.

use std::fmt;
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

/// How a launch ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub enum Outcome {
    /// Every rank exited with status 0.
    Success,
    /// This rank failed first. Ranks that failed only because of it do not count.
    Failed {
        /// Its rank in the job.
        rank: usize,
        /// Its process id.
        pid: u32,
        /// How it ended.
        status: ExitStatus,
    },
    /// The launcher was told to end.
    Interrupted {
        /// The number of the signal.
        signal: i32,
    },
}

impl Outcome {
    /// The status to exit with: the failed rank's, or 128 plus the signal, as in a shell.
    pub fn code(self) -> u8 {
        let code = match self {
            Self::Success => 0,
            Self::Failed { status, .. } => {
                status.code().unwrap_or(128 + status.signal().unwrap_or(0))
            }
            Self::Interrupted { signal } => 128 + signal,
        };
        code as u8
    }

    /// Describes anything but success on standard error, and gives [`code`](Self::code).
    pub fn report(self) -> u8 {
        if self != Self::Success {
            let _ = io::stderr().write_all(format!("allhands: {self}\n").as_bytes());
        }
        self.code()
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Success => f.write_str("every rank succeeded"),
            Self::Failed { rank, pid, status } => {
                write!(f, "rank {rank} (pid {pid}) failed first, with {status}")
            }
            Self::Interrupted { signal } => {
                write!(f, "ended the ranks on {}", ExitStatus::from_raw(signal))
            }
        }
    }
}
