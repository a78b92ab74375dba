//! What became of each rank.

use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use serde::{Deserialize, Serialize};

use crate::{Cause, Error};

/// What became of every rank of a run. It prints one line for each.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
#[must_use = "a rank may have failed"]
pub struct Report<T> {
    /// In rank order.
    pub ranks: Vec<RankReport<T>>,
}

/// What became of one rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RankReport<T> {
    /// How it ended.
    pub outcome: Outcome<T>,
    /// What its process wrote to standard output. Threads write to the test's own.
    pub stdout: String,
    /// What its process wrote to standard error.
    pub stderr: String,
}

/// How a rank ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Outcome<T> {
    /// The body returned this value.
    Returned(T),
    /// The body returned an error.
    Failed(Failure),
    /// The body panicked with this message.
    Panicked(String),
    /// The body ended its process with this code.
    Exited(i32),
    /// This signal ended its process.
    Killed(i32),
    /// It was still frozen when the others had ended.
    Frozen,
    /// It was never started.
    Omitted,
    /// It was here when the deadline passed.
    Hung(String),
}

/// An [`Error`] that a rank returned.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Failure {
    /// The error's text.
    pub message: String,
    /// Why the group failed, if it did.
    pub cause: Option<Cause>,
}

impl Failure {
    /// The ranks that the error blames.
    pub fn blamed(&self) -> Vec<usize> {
        self.cause.as_ref().map(Cause::ranks).unwrap_or_default()
    }

    /// Panics unless the message contains `text`.
    #[track_caller]
    pub fn assert_says(&self, text: &str) -> &Self {
        assert!(self.message.contains(text), "expected {text:?} in: {}", self.message);
        self
    }
}

impl From<&Error> for Failure {
    fn from(error: &Error) -> Self {
        Self { message: error.to_string(), cause: error.cause().cloned() }
    }
}

impl<T> Report<T> {
    /// Every rank's value. Panics unless all returned one.
    #[track_caller]
    pub fn values(self) -> Vec<T> {
        let all_returned =
            self.ranks.iter().all(|rank| matches!(rank.outcome, Outcome::Returned(_)));
        assert!(all_returned, "not every rank succeeded:\n{self}");
        let value = |rank: RankReport<T>| match rank.outcome {
            Outcome::Returned(value) => Some(value),
            _ => None,
        };
        self.ranks.into_iter().filter_map(value).collect()
    }

    /// The value that `rank` returned. Panics if it ended otherwise.
    #[track_caller]
    pub fn value(&self, rank: usize) -> &T {
        match self.outcome(rank) {
            Outcome::Returned(value) => value,
            _ => panic!("rank {rank} should have succeeded:\n{self}"),
        }
    }

    /// The error that `rank` returned. Panics if it ended otherwise.
    #[track_caller]
    pub fn failure(&self, rank: usize) -> &Failure {
        match self.outcome(rank) {
            Outcome::Failed(failure) => failure,
            _ => panic!("rank {rank} should have returned an error:\n{self}"),
        }
    }

    /// How `rank` ended.
    pub fn outcome(&self, rank: usize) -> &Outcome<T> {
        &self.ranks[rank].outcome
    }

    pub(super) fn map<U>(self, convert: impl Fn(T) -> U) -> Report<U> {
        let map = |RankReport { outcome, stdout, stderr }| {
            let outcome = match outcome {
                Outcome::Returned(value) => Outcome::Returned(convert(value)),
                Outcome::Failed(failure) => Outcome::Failed(failure),
                Outcome::Panicked(message) => Outcome::Panicked(message),
                Outcome::Exited(code) => Outcome::Exited(code),
                Outcome::Killed(signal) => Outcome::Killed(signal),
                Outcome::Frozen => Outcome::Frozen,
                Outcome::Omitted => Outcome::Omitted,
                Outcome::Hung(place) => Outcome::Hung(place),
            };
            RankReport { outcome, stdout, stderr }
        };
        Report { ranks: self.ranks.into_iter().map(map).collect() }
    }
}

impl<T> fmt::Display for Report<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (rank, report) in self.ranks.iter().enumerate() {
            write!(f, "  rank {rank} ")?;
            match &report.outcome {
                Outcome::Returned(_) => writeln!(f, "succeeded"),
                Outcome::Failed(failure) => writeln!(f, "failed: {}", failure.message),
                Outcome::Panicked(message) => writeln!(f, "panicked: {message}"),
                Outcome::Exited(code) => writeln!(f, "exited with code {code}"),
                Outcome::Killed(signal) => {
                    writeln!(f, "ended on {}", ExitStatus::from_raw(*signal))
                }
                Outcome::Frozen => writeln!(f, "was frozen"),
                Outcome::Omitted => writeln!(f, "was omitted"),
                Outcome::Hung(place) => writeln!(f, "had not ended: {place}"),
            }?;
        }
        Ok(())
    }
}
