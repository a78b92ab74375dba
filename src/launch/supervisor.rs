//! Waits for the ranks, ends them all when one fails or a signal comes, and finds who failed first.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Signal, getpid, kill_process};

use super::children::Children;
use super::layout::random_name;
use super::outcome::Outcome;
use crate::deadline::Deadline;
use crate::error::{Context, Ranks, Result, warn};
use crate::rendezvous::launchers::run;
use crate::sys::spawn::CaughtSignals;
use crate::sys::timespec;

/// After a failure, how long the others get to print their own errors and exit unasked.
const LAST_WORDS: Duration = Duration::from_secs(1);
/// A process that survives SIGKILL for this long is stuck in a driver or on a disk.
const UNKILLABLE: Duration = Duration::from_secs(30);

const ENDING: [Signal; 4] = [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT];
const PASSING: [Signal; 3] = [Signal::TSTP, Signal::USR1, Signal::USR2];

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    /// A rank has failed, and the others have not been signalled yet.
    Failing,
    Signalled,
    Killed,
}

pub(super) struct Supervisor {
    children: Children,
    ranks: Range<usize>,
    pids: Vec<u32>,
    grace: Duration,
    signals: Option<CaughtSignals>,
    /// Carries the slot of each rank that exits, in order.
    exits: (PipeReader, Arc<PipeWriter>),
    /// Where a rank says that its group failed because of another rank, and that socket's name.
    excuses: (UnixDatagram, String),
    excused: Vec<bool>,
    /// The ranks that failed before any signal from here, in order.
    failures: Vec<(usize, ExitStatus)>,
    interrupted: Option<Signal>,
    phase: Phase,
    phase_ends: Deadline,
}

impl Supervisor {
    pub(super) fn new(ranks: Range<usize>, grace: Duration) -> Result<Self> {
        let (exits, exited) = io::pipe().context("make a pipe")?;
        let name = format!("allhands/{}", random_name()?);
        let excuses = listen(&name).context("open the launcher's socket")?;
        Ok(Self {
            children: Children::new(ranks.len()).context("start /bin/sh to guard the ranks")?,
            signals: CaughtSignals::install(&[&ENDING[..], &PASSING].concat())
                .context("catch signals")?,
            pids: Vec::new(),
            grace,
            exits: (exits, Arc::new(exited)),
            excuses: (excuses, name),
            excused: vec![false; ranks.len()],
            failures: Vec::new(),
            interrupted: None,
            phase: Phase::Running,
            phase_ends: Deadline::after(Duration::MAX),
            ranks,
        })
    }

    /// Ranks must be started in order.
    pub(super) fn start(&mut self, rank: usize, mut command: Command) -> Result<()> {
        let slot = self.pids.len();
        let program = command.get_program().to_owned();
        command.env(run::SOCKET, &self.excuses.1);
        let exited = Arc::clone(&self.exits.1);
        let on_exit = move || drop((&*exited).write_all(&slot.to_ne_bytes()));
        let started = self.children.start(slot, command, on_exit);
        self.pids.push(started.context(format_args!("start {program:?} as rank {rank}"))?);
        Ok(())
    }

    pub(super) fn wait(&mut self) -> Result<Outcome> {
        while self.running().next().is_some() {
            let has_exit = self.sleep();
            self.read_excuses();
            for signal in self.signals.as_ref().map(CaughtSignals::take).unwrap_or_default() {
                self.on_signal(signal);
            }
            if has_exit {
                self.on_exit().context("wait for a rank")?;
            } else if self.phase_ends.has_passed() {
                self.escalate();
            }
        }
        // From here on Ctrl-C must end this process, even if it is blocked on its output.
        self.signals = None;
        let first = self.culprit().or(self.failures.first());
        Ok(match (first, self.interrupted) {
            (Some(&(slot, status)), _) => {
                Outcome::Failed { rank: self.ranks.start + slot, pid: self.pids[slot], status }
            }
            (None, Some(signal)) => Outcome::Interrupted { signal: signal.as_raw() },
            (None, None) => Outcome::Success,
        })
    }

    fn running(&self) -> impl Iterator<Item = usize> {
        (0..self.pids.len()).filter(|&slot| self.children.is_running(slot))
    }

    /// The first rank to fail that did not blame another. A rank often takes longer to exit than
    /// those that it brought down, so the order of exits alone would mislead.
    fn culprit(&self) -> Option<&(usize, ExitStatus)> {
        self.failures.iter().find(|(slot, _)| !self.excused[*slot])
    }

    /// Sleeps until something happens, and says whether a rank has exited.
    fn sleep(&self) -> bool {
        let bell = self.signals.as_ref().map(|signals| signals.bell().as_fd());
        let sources = [self.exits.0.as_fd(), self.excuses.0.as_fd()].into_iter().chain(bell);
        let mut fds: Vec<_> =
            sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let _ = poll(&mut fds, Some(&timespec(self.phase_ends.remaining())));
        !fds[0].revents().is_empty()
    }

    fn read_excuses(&mut self) {
        let mut text = [0; 8];
        while let Ok(length) = self.excuses.0.recv(&mut text) {
            let rank = String::from_utf8_lossy(&text[..length]).parse().ok();
            if let Some(rank) = rank.filter(|rank| self.ranks.contains(rank)) {
                self.excused[rank - self.ranks.start] = true;
            }
        }
    }

    fn on_exit(&mut self) -> io::Result<()> {
        let mut slot = [0; size_of::<usize>()];
        self.exits.0.read_exact(&mut slot)?;
        let slot = usize::from_ne_bytes(slot);
        let status = self.children.reap(slot)?;
        if !status.success() && matches!(self.phase, Phase::Running | Phase::Failing) {
            let had_culprit = self.culprit().is_some();
            self.failures.push((slot, status));
            match self.culprit() {
                Some(_) if !had_culprit => self.enter(Phase::Failing, LAST_WORDS.min(self.grace)),
                // The rank that it blames may still be on its way out, with the status that matters.
                None if self.phase == Phase::Running => self.enter(Phase::Failing, self.grace),
                _ => {}
            }
        }
        Ok(())
    }

    fn on_signal(&mut self, signal: Signal) {
        if signal == Signal::TSTP {
            self.children.signal_all(signal);
            let _ = kill_process(getpid(), Signal::STOP);
            self.children.signal_all(Signal::CONT);
        } else if PASSING.contains(&signal) {
            // Not to their helpers, such as data loaders, which these signals would kill.
            self.running().for_each(|slot| self.children.signal(slot, signal));
        } else if self.interrupted.is_none() {
            self.interrupted = Some(signal);
            self.ask_to_end(signal);
        } else if signal == Signal::INT {
            // Only a second Ctrl-C hurries: `timeout` and schedulers send SIGTERM twice at once.
            self.kill();
        }
    }

    fn escalate(&mut self) {
        match self.phase {
            Phase::Running | Phase::Failing => self.ask_to_end(Signal::TERM),
            Phase::Signalled => self.kill(),
            Phase::Killed => {
                let stuck: Vec<_> = self.running().map(|slot| self.ranks.start + slot).collect();
                warn(format_args!("SIGKILL did not end {}: stuck in the kernel", Ranks(&stuck)));
                self.children.abandon();
            }
        }
    }

    fn ask_to_end(&mut self, signal: Signal) {
        self.children.signal_all(signal);
        // A stopped rank would not act on it.
        self.children.signal_all(Signal::CONT);
        self.enter(Phase::Signalled, self.grace);
    }

    fn kill(&mut self) {
        self.children.signal_all(Signal::KILL);
        self.enter(Phase::Killed, UNKILLABLE);
    }

    fn enter(&mut self, phase: Phase, lasting: Duration) {
        (self.phase, self.phase_ends) = (phase, Deadline::after(lasting));
    }
}

fn listen(name: &str) -> io::Result<UnixDatagram> {
    let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}
