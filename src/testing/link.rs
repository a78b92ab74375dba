//! What a rank and the test that runs it say to each other, apart from any group.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::report::Outcome;

/// From a rank to the test.
#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// The body is about to run.
    Started,
    /// Answered with [`Notice::Done`].
    Act(Action),
    Whereabouts(String),
    Finished(Outcome<Vec<u8>>),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Action {
    Post(String),
    Kill(usize),
    Freeze(Vec<usize>, Option<Duration>),
    Thaw(usize),
    Cut(usize),
}

/// From the test to a rank.
#[derive(Serialize, Deserialize)]
pub(super) enum Notice {
    Done,
    Posted(String),
    Where,
    Abort,
}

pub(super) fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("a rank's value must be serialisable")
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> T {
    postcard::from_bytes(bytes)
        .expect("a test must make the same calls, in one order, in every process")
}

/// A closed link is no error: the other side may have been killed on purpose.
pub(super) fn send(mut link: &UnixStream, message: &impl Serialize) {
    let bytes = encode(message);
    let _ = link.write_all(&[&bytes.len().to_ne_bytes()[..], &bytes].concat());
}

pub(super) fn receive<T: DeserializeOwned>(mut link: &UnixStream) -> Option<T> {
    let mut length = [0; size_of::<usize>()];
    link.read_exact(&mut length).ok()?;
    let mut bytes = vec![0; usize::from_ne_bytes(length)];
    link.read_exact(&mut bytes).ok()?;
    Some(decode(&bytes))
}

/// The event that is posted when a rank ends.
pub(super) fn end_of(rank: usize) -> String {
    format!("the end of rank {rank}")
}
