//! Starts ranks as processes, and sees them to their end.
//!
//! A program that starts its own ranks needs one statement:
//!
//! ```no_run
//! use std::process::ExitCode;
//!
//! fn main() -> allhands::Result<ExitCode> {
//!     if let Some(code) = allhands::launch::rerun(4)? {
//!         return Ok(code);
//!     }
//!     allhands::Group::from_env()?.barrier()?;
//!     Ok(ExitCode::SUCCESS)
//! }
//! ```

pub(crate) mod children;
pub(crate) mod layout;
mod outcome;
mod output;
mod supervisor;
pub(crate) mod threads;

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::{self, IsTerminal};
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use self::layout::Layout;
pub use self::outcome::Outcome;
use self::output::Relay;
use self::supervisor::Supervisor;
use crate::error::{Context, Result};
use crate::rendezvous::launchers::Launcher;
use crate::rendezvous::variables::Variables;

/// Runs this program again as `ranks` ranks, with the same arguments, and gives the code to exit
/// with once they have ended. In a process that is already a rank, of any launcher, it gives `None`.
///
/// On a terminal rank 0 writes to it directly, so that progress bars work.
pub fn rerun(ranks: usize) -> Result<Option<ExitCode>> {
    if is_rank() {
        return Ok(None);
    }
    let program = env::current_exe().context("find this program")?;
    let arguments: Vec<_> = env::args_os().skip(1).collect();
    Ok(Some(rerun_as(ranks, program.as_os_str(), &arguments)?.into()))
}

/// [`rerun`], for a program that is started by another, as `python -m allhands` is.
pub(crate) fn rerun_as(ranks: usize, program: &OsStr, arguments: &[OsString]) -> Result<u8> {
    let launch = Launch { share_terminal: io::stderr().is_terminal(), ..Launch::new(ranks) };
    let outcome = launch.run(|_| {
        let mut command = Command::new(program);
        command.args(arguments);
        command
    })?;
    Ok(outcome.report())
}

/// Whether a launcher has given this process a rank.
pub fn is_rank() -> bool {
    !Launcher::detect(Variables::of_process()).is_empty()
}

/// The ranks to start on this host. It is what `allhands run` uses.
///
/// Each rank gets the variables for [`Group::from_env`](crate::Group::from_env), and torchrun's.
/// When one fails the rest are ended. Neither they nor their children outlive this process, even
/// if it is killed.
#[derive(Clone, Debug)]
#[must_use]
pub struct Launch {
    layout: Layout,
    tag: bool,
    grace: Duration,
    share_terminal: bool,
}

impl Launch {
    /// A job of `ranks` ranks, all on this host.
    pub fn new(ranks: usize) -> Self {
        Self::across(&[ranks], 0)
    }

    /// The part on host number `node` of a job that has `ranks[i]` ranks on host `i`. With several
    /// hosts it needs [`master`](Self::master) or `ALLHANDS_FILE`.
    pub fn across(ranks: &[usize], node: usize) -> Self {
        let layout = Layout { ranks: ranks.to_vec(), node, host: None, port: 0 };
        Self { layout, tag: false, grace: Duration::from_secs(5), share_terminal: false }
    }

    /// The address of host 0, and a free port on it. On one host, port 0 picks one.
    pub fn master(mut self, host: Option<String>, port: u16) -> Self {
        (self.layout.host, self.layout.port) = (host, port);
        self
    }

    /// Whether each line of output starts with its rank.
    pub fn tag(mut self, tag: bool) -> Self {
        self.tag = tag;
        self
    }

    /// How long ranks get to end after a signal, before they are killed. The default is 5 s.
    pub fn grace(mut self, grace: Duration) -> Self {
        self.grace = grace;
        self
    }

    /// Starts `command(rank)` for each rank of this host, and waits for all of them.
    ///
    /// Their output is passed on in whole lines, and rank 0 gets the standard input. Meanwhile
    /// Ctrl-C, Ctrl-Z, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1 and SIGUSR2 go to the ranks.
    pub fn run(&self, mut command: impl FnMut(usize) -> Command) -> Result<Outcome> {
        Ok(self.supervise(&mut command, false)?.0)
    }

    /// Like [`run`](Self::run), but gives back each rank's standard output instead of showing it.
    pub fn capture(
        &self,
        mut command: impl FnMut(usize) -> Command,
    ) -> Result<(Outcome, Vec<String>)> {
        self.supervise(&mut command, true)
    }

    fn supervise(
        &self,
        command: &mut dyn FnMut(usize) -> Command,
        capture: bool,
    ) -> Result<(Outcome, Vec<String>)> {
        let plan = self.layout.plan()?;
        let mut supervisor = Supervisor::new(plan.ranks(), self.grace)?;
        let mut relay = Relay::new(self.tag, capture);
        for rank in plan.ranks() {
            let mut command = command(rank);
            plan.describe(rank, &mut command);
            if rank != 0 {
                command.stdin(Stdio::null());
            }
            if rank != 0 || !self.share_terminal {
                relay.connect(rank, &mut command).context("make a pipe for a rank's output")?;
            }
            supervisor.start(rank, command)?;
        }
        let relay = relay.start().context("start a thread")?;
        let outcome = supervisor.wait()?;
        let captured = relay.finish(|| drop(supervisor))?;
        Ok((outcome, captured))
    }
}
