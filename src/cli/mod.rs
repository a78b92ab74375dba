//! The `allhands` command, as a function, so that the Python package can offer it too.

mod accelerate;
mod bench;
mod doctor;
mod gpus;
mod run;

use std::ffi::OsString;
use std::io::{self, Write};

use clap::Parser;

use crate::error::Error;

/// Starts and checks jobs of allhands, a collective communication runtime.
#[derive(Parser)]
#[command(name = "allhands", version)]
enum Command {
    /// Start a program as several ranks
    Run(run::Arguments),
    /// Time collectives and check their results
    ///
    /// It starts its own ranks, or joins those of any launcher. Each rank rewrites its buffer, all
    /// meet at a barrier, and one call is timed; the figure is the median of the slowest rank.
    Bench(bench::Arguments),
    /// Show what this process would do and why, and run a self-test
    ///
    /// Under a launcher it checks the whole group.
    Doctor {
        #[arg(long, hide = true)]
        probe: bool,
    },
}

/// Runs the command with `arguments`, which leave out the program's name, and gives its exit code.
///
/// `itself` is the command line that starts this command again, such as `python -m allhands`.
pub fn main(itself: &[OsString], arguments: Vec<OsString>) -> u8 {
    let again = [itself, &arguments].concat();
    let result =
        match Command::try_parse_from([OsString::from("allhands")].into_iter().chain(arguments)) {
            Ok(Command::Run(arguments)) => run::run(arguments),
            Ok(Command::Bench(arguments)) => bench::bench(&arguments, &again),
            Ok(Command::Doctor { probe }) => doctor::doctor(itself, probe),
            Err(usage) => {
                let _ = usage.print();
                Ok(usage.exit_code() as u8)
            }
        };
    result.unwrap_or_else(|error| {
        note(&error.to_string());
        if matches!(error, Error::Config(_)) { 2 } else { 1 }
    })
}

/// Writes one whole line to standard error.
fn note(message: &str) {
    let _ = io::stderr().write_all(format!("allhands: {message}\n").as_bytes());
}
