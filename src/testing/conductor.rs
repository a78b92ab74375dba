//! The test's side of a run: starts the ranks, causes the faults they ask for, and ends a hang.

use std::collections::BTreeSet;
use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde::{Deserialize, Serialize};

use super::link::{self, Action, Notice, Request};
use super::network::Network;
use super::rank::{Body, Rank, Seat};
use super::report::{Outcome, RankReport, Report};
use crate::deadline::Deadline;
use crate::launch::children::Children;

/// How long hung ranks get to say where they are, and hung threads to end once aborted.
const LAST_CALL: Duration = Duration::from_secs(5);

/// How a rank is started.
pub(super) enum Entrance {
    Thread(Box<Seat>, Arc<Body>),
    Process(Box<Command>),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Finale {
    pub(super) report: Report<Vec<u8>>,
    /// The ranks whose process exited without reaching the body.
    pub(super) absent: Vec<usize>,
}

enum Event {
    Request(Request),
    Exited,
    /// The link has closed, so all requests have been seen.
    Silent,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Cue {
    Start,
    Thaw,
}

#[derive(Default)]
struct Player {
    /// None for an omitted rank.
    link: Option<Arc<UnixStream>>,
    entrance: Option<Entrance>,
    threads: Vec<JoinHandle<()>>,
    is_process: bool,
    has_started: bool,
    is_frozen: bool,
    is_silent: bool,
    has_exited: bool,
    whereabouts: Option<String>,
    /// What the body gave, or else how the process ended.
    outcome: Option<Outcome<Vec<u8>>>,
}

impl Player {
    fn has_ended(&self) -> bool {
        self.link.is_none() || (self.has_exited && self.is_silent)
    }

    fn tell(&self, notice: &Notice) {
        if let (Some(link), false) = (&self.link, self.has_exited) {
            link::send(link, notice);
        }
    }

    fn hang_up(&self) {
        if let Some(link) = &self.link {
            let _ = link.shutdown(Shutdown::Both);
        }
    }
}

pub(super) struct Conductor {
    players: Vec<Player>,
    children: Option<Children>,
    network: Option<Network>,
    cues: BTreeSet<(Instant, Cue, usize)>,
    sender: Sender<(usize, Event)>,
    events: Receiver<(usize, Event)>,
}

impl Conductor {
    pub(super) fn new(size: usize, network: Option<Network>) -> Self {
        let (sender, events) = mpsc::channel();
        let players = (0..size).map(|_| Player::default()).collect();
        Self { players, children: None, network, cues: BTreeSet::new(), sender, events }
    }

    pub(super) fn schedule(
        &mut self,
        rank: usize,
        delay: Duration,
        link: UnixStream,
        entrance: Entrance,
    ) {
        // A frozen rank reads nothing, and must not stop the test.
        let _ = link.set_write_timeout(Some(LAST_CALL));
        let player = &mut self.players[rank];
        player.is_process = matches!(entrance, Entrance::Process(_));
        (player.link, player.entrance) = (Some(Arc::new(link)), Some(entrance));
        self.cues.insert((Instant::now() + delay, Cue::Start, rank));
    }

    pub(super) fn run(mut self, timeout: Duration) -> io::Result<Finale> {
        let is_over = |this: &Self| {
            let thaws = |rank| this.cues.iter().any(|&(_, _, cued)| cued == rank);
            let mut players = this.players.iter().enumerate();
            players.all(|(rank, player)| player.has_ended() || (player.is_frozen && !thaws(rank)))
        };
        let is_hung = !self.serve(timeout, is_over)?;
        if is_hung {
            self.cues.clear();
            self.players.iter().for_each(|player| player.tell(&Notice::Where));
            let is_placed = |player: &Player| {
                player.has_ended()
                    || player.is_frozen
                    || player.entrance.is_some()
                    || player.whereabouts.is_some()
            };
            self.serve(LAST_CALL, |this| this.players.iter().all(is_placed))?;
        }
        let finale = self.finale(is_hung);
        if is_hung && self.children.is_none() {
            // A thread cannot be killed. One that an abort does not end is left behind.
            self.players.iter().for_each(|player| player.tell(&Notice::Abort));
            self.players.iter().for_each(Player::hang_up);
            let is_gone = |player: &Player| player.has_ended() || player.entrance.is_some();
            self.serve(LAST_CALL, |this| this.players.iter().all(is_gone))?;
        }
        Ok(finale)
    }

    fn finale(&mut self, is_hung: bool) -> Finale {
        let never_began = |player: &Player| {
            !player.has_started && matches!(player.outcome, Some(Outcome::Exited(_)))
        };
        let absent =
            (0..self.players.len()).filter(|&rank| never_began(&self.players[rank])).collect();
        let report = |player: &mut Player| {
            let outcome = match player.outcome.take() {
                _ if player.link.is_none() => Outcome::Omitted,
                Some(outcome) if player.has_ended() => outcome,
                _ if player.is_frozen && !is_hung => Outcome::Frozen,
                _ if player.is_frozen => Outcome::Hung("it was frozen".to_owned()),
                Some(_) => Outcome::Hung("its body had ended, but it did not exit".to_owned()),
                None if !player.has_started => {
                    Outcome::Hung("it had not reached the body".to_owned())
                }
                None => Outcome::Hung(
                    player.whereabouts.take().unwrap_or("it did not answer".to_owned()),
                ),
            };
            RankReport { outcome, stdout: String::new(), stderr: String::new() }
        };
        Finale { report: Report { ranks: self.players.iter_mut().map(report).collect() }, absent }
    }

    /// Handles cues and events until `is_done` or the timeout, and says whether it is done.
    fn serve(&mut self, timeout: Duration, is_done: impl Fn(&Self) -> bool) -> io::Result<bool> {
        let deadline = Deadline::after(timeout);
        while !is_done(self) {
            if deadline.has_passed() {
                return Ok(false);
            }
            let next =
                self.cues.first().map(|(at, ..)| at.saturating_duration_since(Instant::now()));
            if next == Some(Duration::ZERO) {
                match self.cues.pop_first() {
                    Some((_, Cue::Start, rank)) => self.start(rank)?,
                    Some((_, Cue::Thaw, rank)) => self.set_frozen(rank, false),
                    None => {}
                }
            } else if let Ok((rank, event)) =
                self.events.recv_timeout(deadline.remaining().min(next.unwrap_or(Duration::MAX)))
            {
                self.handle(rank, event)?;
            }
        }
        Ok(true)
    }

    fn start(&mut self, rank: usize) -> io::Result<()> {
        let size = self.players.len();
        let player = &mut self.players[rank];
        let (Some(link), Some(entrance)) = (player.link.clone(), player.entrance.take()) else {
            return Ok(());
        };
        let sender = self.sender.clone();
        player.threads.push(thread::Builder::new().spawn(move || {
            while let Some(request) = link::receive(&link) {
                let _ = sender.send((rank, Event::Request(request)));
            }
            let _ = sender.send((rank, Event::Silent));
        })?);
        let sender = self.sender.clone();
        let on_exit = move || drop(sender.send((rank, Event::Exited)));
        match entrance {
            Entrance::Thread(seat, body) => {
                player.threads.push(thread::Builder::new().name(format!("rank {rank}")).spawn(
                    move || {
                        Rank::perform(*seat, &*body);
                        on_exit();
                    },
                )?);
            }
            Entrance::Process(command) => {
                let children = self.children.take().map_or_else(|| Children::new(size), Ok)?;
                self.children.insert(children).start(rank, *command, on_exit)?;
            }
        }
        Ok(())
    }

    fn handle(&mut self, rank: usize, event: Event) -> io::Result<()> {
        let player = &mut self.players[rank];
        match event {
            Event::Request(Request::Started) => player.has_started = true,
            Event::Request(Request::Whereabouts(place)) => player.whereabouts = Some(place),
            Event::Request(Request::Finished(outcome)) => {
                // Word of the exit can overtake this.
                if matches!(player.outcome, None | Some(Outcome::Exited(0))) {
                    player.outcome = Some(outcome);
                }
            }
            Event::Request(Request::Act(action)) => {
                self.act(action)?;
                self.players[rank].tell(&Notice::Done);
            }
            Event::Silent => player.is_silent = true,
            Event::Exited => {
                (player.has_exited, player.is_frozen) = (true, false);
                // Its forked children may hold the link open. What it sent can still be read.
                player.hang_up();
                if let (Some(children), true) = (&mut self.children, player.is_process) {
                    let status = children.reap(rank)?;
                    // A crash on the way out counts, even after the body has returned.
                    if !status.success() || player.outcome.is_none() {
                        let killed = Outcome::Killed(status.signal().unwrap_or_default());
                        player.outcome = Some(status.code().map_or(killed, Outcome::Exited));
                    }
                }
                self.act(Action::Post(link::end_of(rank)))?;
            }
        }
        Ok(())
    }

    fn act(&mut self, action: Action) -> io::Result<()> {
        match action {
            Action::Post(event) => {
                let notice = Notice::Posted(event);
                self.players.iter().for_each(|player| player.tell(&notice));
            }
            Action::Kill(rank) => {
                self.players[rank].is_frozen = false;
                self.signal(rank, Signal::KILL);
            }
            Action::Freeze(ranks, duration) => {
                ranks.iter().for_each(|&rank| self.set_frozen(rank, true));
                if let Some(children) = &self.children {
                    let deadline = Deadline::after(LAST_CALL);
                    ranks.iter().for_each(|&rank| children.await_stop(rank, deadline));
                }
                if let Some(end) = duration.map(|duration| Instant::now() + duration) {
                    self.cues.extend(ranks.into_iter().map(|rank| (end, Cue::Thaw, rank)));
                }
            }
            Action::Thaw(rank) => self.set_frozen(rank, false),
            Action::Cut(host) => {
                self.network
                    .as_ref()
                    .ok_or_else(|| io::Error::other("this run has no network to cut"))?
                    .cut(host)?;
            }
        }
        Ok(())
    }

    fn set_frozen(&mut self, rank: usize, is_frozen: bool) {
        let is_running = self.children.as_ref().is_some_and(|children| children.is_running(rank));
        self.players[rank].is_frozen = is_frozen && is_running;
        self.signal(rank, if is_frozen { Signal::STOP } else { Signal::CONT });
    }

    fn signal(&self, rank: usize, signal: Signal) {
        if let Some(children) = &self.children {
            children.signal(rank, signal);
        }
    }
}

impl Drop for Conductor {
    fn drop(&mut self) {
        self.children = None;
        for player in &mut self.players {
            player.hang_up();
            if player.is_process || player.has_exited {
                player.threads.drain(..).for_each(|thread| drop(thread.join()));
            }
        }
    }
}
