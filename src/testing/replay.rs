//! How a new process finds its way to a test's body.
//!
//! A closure cannot be sent to another program. So a rank's process runs the same test from its
//! start. At each earlier run it is handed the result that the test got, and at its own run it
//! becomes the rank.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ffi::OsString;
use std::{env, fs, thread};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::link::{decode, encode};

/// Names the file with the earlier results, in a rank's process.
pub(super) const HISTORY: &str = "ALLHANDS_TEST_HISTORY";

thread_local! {
    /// In the test, the results so far. In a rank's process, those still to be handed out.
    static RESULTS: RefCell<VecDeque<Vec<u8>>> = RefCell::new(match env::var_os(HISTORY) {
        Some(path) => decode(&fs::read(path).expect("the test's history should be readable")),
        None => VecDeque::new(),
    });
}

/// A value that is the same in a test and in the processes of its later runs.
///
/// Those processes run the test again from its start, so a temporary directory, a random seed or
/// a port would differ in each. `make` runs only in the test itself, and must start no run.
pub fn shared<T: Serialize + DeserializeOwned>(make: impl FnOnce() -> T) -> T {
    once(make).expect("a test must make the same calls, in one order, in every process")
}

/// Like [`shared`], but `None` in a rank's process that has caught up with the test.
pub(super) fn once<T: Serialize + DeserializeOwned>(make: impl FnOnce() -> T) -> Option<T> {
    if is_replaying() {
        return RESULTS.with_borrow_mut(VecDeque::pop_front).map(|bytes| decode(&bytes));
    }
    let value = make();
    RESULTS.with_borrow_mut(|results| results.push_back(encode(&value)));
    Some(value)
}

pub(super) fn is_replaying() -> bool {
    env::var_os(HISTORY).is_some()
}

pub(super) fn history() -> Vec<u8> {
    RESULTS.with_borrow(encode)
}

/// The command line that runs the current test alone, or a program without the test runner again.
pub(super) fn command_line() -> Vec<OsString> {
    let program = env::current_exe().expect("the test's program should exist").into_os_string();
    // The test runner names each test's thread after it.
    let arguments: Vec<OsString> = match thread::current().name() {
        Some("main") => env::args_os().skip(1).collect(),
        Some(test) => [test, "--exact", "--include-ignored", "--nocapture"].map(Into::into).into(),
        None => panic!("a run of processes must start on the test's own thread"),
    };
    [program].into_iter().chain(arguments).collect()
}
