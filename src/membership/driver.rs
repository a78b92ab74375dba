//! The thread that connects the membership machine to sockets and the clock, and keeps the doors.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, Sender};

use super::bulletin::Bulletin;
use super::doubt;
use super::machine::{Machine, Output};
use crate::error::{Cause, warn};
use crate::rendezvous::{
    Claim, Credentials, Event, Hangup, Lane, Line, Roster, Switchboard, decode,
};
use crate::sys::lock;

pub(super) enum Command {
    Fail(Cause),
    /// Ends the thread.
    Leave {
        because_of: usize,
    },
    Survey(u64),
    /// Reads whatever has arrived.
    #[cfg(feature = "cuda")]
    CatchUp,
    Connect(usize, Lane),
}

/// The sender is dropped once the command's messages have gone out.
pub(super) type Request = (Command, Sender<()>);

#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Control { rank: usize, open: bool },
    Data(usize, Lane),
}

pub(super) struct Driver {
    pub(super) rank: usize,
    pub(super) roster: Arc<Roster>,
    pub(super) machine: Machine,
    pub(super) switchboard: Switchboard,
    pub(super) credentials: Credentials,
    pub(super) bulletin: Arc<Bulletin>,
    pub(super) lines: HashMap<Line, Purpose>,
    pub(super) keep_alive: Duration,
}

impl Driver {
    pub(super) fn run(mut self, requests: &Receiver<Request>) {
        loop {
            self.machine.handle_timeout(Instant::now());
            // Events come first, so that a goodbye goes to every rank that has been let in.
            self.handle_events();
            for (command, _done) in requests.try_iter() {
                let leaving = matches!(command, Command::Leave { .. });
                self.obey(command);
                self.send_outputs();
                if leaving {
                    // The doors close before the caller hears that this rank has left.
                    return drop(self);
                }
            }
            self.send_outputs();
            self.switchboard
                .wait(self.machine.poll_timeout().saturating_duration_since(Instant::now()));
        }
    }

    pub(super) fn open_link(&mut self, line: Line, rank: usize) {
        self.lines.insert(line, Purpose::Control { rank, open: true });
        self.machine.handle_link_up(rank);
    }

    fn handle_events(&mut self) {
        while let Some((line, event)) = self.switchboard.next_event() {
            self.handle(line, event);
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Fail(cause) => self.machine.fail(cause),
            Command::Leave { because_of } => self.machine.leave(because_of),
            Command::Survey(number) => self.machine.join_survey(number),
            #[cfg(feature = "cuda")]
            Command::CatchUp => {
                self.switchboard.wait(Duration::ZERO);
                self.machine.handle_timeout(Instant::now());
                self.handle_events();
            }
            Command::Connect(peer, lane) => {
                let claim = Claim::Data { rank: self.rank, lane };
                let line = self.switchboard.dial(
                    self.roster.data_door(peer),
                    self.credentials.clone(),
                    claim,
                );
                self.lines.insert(line, Purpose::Data(peer, lane));
            }
        }
    }

    fn handle(&mut self, line: Line, event: Event) {
        let size = self.roster.size();
        match (event, self.lines.get(&line).copied()) {
            (Event::Accepted(Claim::Control { rank }), _) if rank < size => {
                self.open_link(line, rank)
            }
            (Event::Accepted(Claim::Data { rank, lane }), _) if rank < size => {
                self.deliver(line, rank, lane.reversed())
            }
            (Event::Connected, Some(Purpose::Control { rank, .. })) => self.open_link(line, rank),
            (Event::Connected, Some(Purpose::Data(rank, lane))) => self.deliver(line, rank, lane),
            (Event::Frame(body), Some(Purpose::Control { rank, .. })) => {
                if let Some(message) = decode(&body) {
                    self.machine.handle_message(rank, message);
                }
            }
            (Event::Closed(hangup), Some(purpose)) => {
                self.lines.remove(&line);
                self.closed(purpose, &hangup);
            }
            // The rank that dialled would wait for its answer until the call's deadline.
            (Event::Starved(error), _) => {
                let reason = format!("it could not accept a connection: {error}");
                self.machine.fail(Cause::Aborted { peer: self.roster.peer(self.rank), reason });
            }
            _ => drop(self.switchboard.detach(line)),
        }
    }

    fn closed(&mut self, purpose: Purpose, hangup: &Hangup) {
        match purpose {
            // Two ranks that dialled each other at once have two lines, and the other may hold a goodbye.
            Purpose::Control { rank, .. } if self.control_lines(rank).next().is_some() => {}
            Purpose::Control { rank, .. } => {
                self.machine
                    .handle_link_down(rank, (!hangup.is_absence()).then(|| hangup.to_string()));
            }
            Purpose::Data(rank, lane) => {
                lock(&self.bulletin.mailbox).insert((rank, lane), Err(hangup.to_string()));
            }
        }
    }

    fn deliver(&mut self, line: Line, rank: usize, lane: Lane) {
        self.lines.remove(&line);
        if let Some(socket) = self.switchboard.detach(line) {
            if self.roster.share_a_machine(self.rank, rank) {
                socket.stop_pacing();
            }
            let ready = socket
                .keep_alive(self.keep_alive)
                .map(|()| socket)
                .map_err(|error| error.to_string());
            lock(&self.bulletin.mailbox).insert((rank, lane), ready);
        }
    }

    fn send_outputs(&mut self) {
        while let Some(output) = self.machine.poll_output() {
            match output {
                Output::Send(rank, message) => {
                    // With two lines each carries everything, so that each keeps the order of news.
                    let open: Vec<_> = self.control_lines(rank).filter(|&(_, open)| open).collect();
                    open.into_iter().for_each(|(line, _)| self.switchboard.send(line, &message));
                }
                Output::Dial(rank) => {
                    let door = self.roster.control_door(self.rank, rank);
                    let claim = Claim::Control { rank: self.rank };
                    let line = self.switchboard.dial(door, self.credentials.clone(), claim);
                    self.lines.insert(line, Purpose::Control { rank, open: false });
                }
                Output::Failed(cause) => {
                    tracing::debug!(target: "allhands", rank = self.rank, "the group failed: {cause}");
                    self.bulletin.post_failure(cause);
                }
                Output::Departed(departure) if departure.rank == self.rank => {}
                Output::Departed(departure) => self.bulletin.post_departure(departure),
                Output::Answered(answer) => self.bulletin.post_answer(answer),
                Output::Doubt => {
                    *lock(&self.bulletin.in_doubt_until) = Some(Instant::now() + doubt::LIFETIME);
                }
                Output::Warn(message) => warn(format_args!("{message}")),
            }
        }
    }

    fn control_lines(&self, peer: usize) -> impl Iterator<Item = (Line, bool)> {
        self.lines.iter().filter_map(move |(&line, purpose)| match *purpose {
            Purpose::Control { rank, open } if rank == peer => Some((line, open)),
            _ => None,
        })
    }
}
