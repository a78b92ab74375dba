//! Machines joined by streams that behave like TCP: ordered, with loss showing as delay.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::error::Cause;
use crate::membership::doubt;
use crate::membership::machine::{Departure, Machine, Message, Output, first_links};
use crate::rendezvous::{Member, Roster, this_process};

pub(super) const TIMEOUT: Duration = Duration::from_secs(60);
const RETRANSMISSION: Duration = Duration::from_millis(200);

#[derive(Clone, Copy)]
pub(super) struct Weather {
    /// The longest that a packet takes.
    pub(super) delay: Duration,
    pub(super) loss_percent: usize,
    pub(super) machines: u32,
}

/// What happens at one end of a line. The handshake's listener is ready before its dialler.
enum Packet {
    Knock,
    Welcome,
    Message(Message),
    Close,
}

enum Event {
    Tick,
    Packet { line: usize, from: usize, packet: Packet },
}

struct End {
    peer: usize,
    is_open: bool,
    /// When the last packet sent from here arrives.
    clear_at: Duration,
}

pub(super) struct Rank {
    /// None once the process has ended.
    machine: Option<Machine>,
    lines: BTreeMap<usize, End>,
    resumes_at: Duration,
    is_cut_off: bool,
    pub(super) failure: Option<Cause>,
    pub(super) warnings: Vec<String>,
    pub(super) in_doubt_until: Duration,
    pub(super) departures: BTreeMap<usize, Departure>,
    pub(super) answered: BTreeMap<usize, u64>,
}

pub(super) struct World {
    pub(super) ranks: Vec<Rank>,
    pub(super) exit_on_failure: bool,
    seed: u64,
    random: Cell<u64>,
    weather: Weather,
    epoch: Instant,
    pub(super) now: Duration,
    heals_at: Duration,
    /// By time, then by the order in which they were made.
    events: BTreeMap<(Duration, usize), (usize, Event)>,
    serial: usize,
}

impl World {
    pub(super) fn new(size: usize, seed: u64, weather: Weather) -> Self {
        let member = |rank| Member {
            machine: rank as u32 % weather.machines,
            host_name: 0,
            pid: 1,
            shares_memory: false,
            address: None,
        };
        let members = (0..size).map(member).collect();
        let roster = Arc::new(Roster { members, heartbeat_timeout: TIMEOUT, ..Roster::solo() });
        let epoch = Instant::now();
        let rank = |rank| Rank {
            machine: Some(Machine::new(rank, Arc::clone(&roster), Arc::default(), TIMEOUT, epoch)),
            lines: BTreeMap::new(),
            resumes_at: Duration::ZERO,
            is_cut_off: false,
            failure: None,
            warnings: Vec::new(),
            in_doubt_until: Duration::ZERO,
            departures: BTreeMap::new(),
            answered: BTreeMap::new(),
        };
        let mut world = Self {
            ranks: (0..size).map(rank).collect(),
            exit_on_failure: false,
            seed,
            random: Cell::new(seed.wrapping_mul(0x9E37_79B9_7F4A_7C15)),
            weather,
            epoch,
            now: Duration::ZERO,
            heals_at: Duration::ZERO,
            events: BTreeMap::new(),
            serial: 0,
        };
        for rank in 0..size {
            for peer in first_links(rank, size) {
                let line = world.next_serial();
                world.add_end(rank, line, peer, true);
                world.add_end(peer, line, rank, true);
            }
            world.schedule(Duration::ZERO, rank, Event::Tick);
        }
        world
    }

    pub(super) fn size(&self) -> usize {
        self.ranks.len()
    }

    /// A seeded number below `bound`, from a linear congruential generator.
    pub(super) fn below(&self, bound: usize) -> usize {
        self.random.set(self.random.get().wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
        (self.random.get() >> 33) as usize % bound
    }

    pub(super) fn up_to(&self, longest: Duration) -> Duration {
        longest * self.below(1001) as u32 / 1000
    }

    pub(super) fn run_for(&mut self, span: Duration) {
        let end = self.now + span;
        while let Some(next) = self.events.first_entry().filter(|next| next.key().0 <= end) {
            let ((time, serial), (rank, event)) = next.remove_entry();
            self.now = time;
            match self.ranks[rank].resumes_at {
                later if later > time => drop(self.events.insert((later, serial), (rank, event))),
                _ => self.handle(rank, event),
            }
        }
        self.now = end;
    }

    /// The kernel closes a dead process's connections.
    pub(super) fn crash(&mut self, rank: usize) {
        self.ranks[rank].machine = None;
        for line in Vec::from_iter(self.ranks[rank].lines.keys().copied()) {
            self.hang_up(rank, line);
        }
    }

    pub(super) fn leave(&mut self, rank: usize) {
        self.drive(rank, |machine| machine.leave(rank));
        self.crash(rank);
    }

    pub(super) fn abort(&mut self, rank: usize) {
        let cause = Cause::Aborted { peer: this_process(rank), reason: String::new() };
        self.drive(rank, |machine| machine.fail(cause));
    }

    pub(super) fn suspend(&mut self, rank: usize, span: Duration) {
        self.ranks[rank].resumes_at = self.now + span;
    }

    /// Holds back what is sent between `side` and the rest.
    pub(super) fn partition(&mut self, side: &[usize], span: Duration) {
        side.iter().for_each(|&rank| self.ranks[rank].is_cut_off = true);
        self.heals_at = self.now + span;
    }

    pub(super) fn survey(&mut self, rank: usize, number: u64) {
        self.drive(rank, |machine| machine.join_survey(number));
    }

    pub(super) fn most_lines(&self) -> usize {
        self.ranks.iter().map(|rank| rank.lines.len()).max().unwrap_or(0)
    }

    /// Checks every rank that is running.
    #[track_caller]
    pub(super) fn assert_everyone(&self, holds: impl Fn(&Rank) -> bool) {
        let is_running = |rank: &Rank| rank.machine.is_some() && rank.resumes_at <= self.now;
        assert!(self.ranks.iter().any(is_running), "{self}: nobody is left");
        for (number, rank) in self.ranks.iter().enumerate().filter(|(_, rank)| is_running(rank)) {
            let Rank { failure, warnings, departures, .. } = rank;
            assert!(
                holds(rank),
                "{self}, rank {number}: {failure:?}, {warnings:?}, {departures:?}"
            );
        }
    }

    fn handle(&mut self, rank: usize, event: Event) {
        let Event::Packet { line, from, packet } = event else {
            self.drive(rank, |_| {});
            if let Some(machine) = &self.ranks[rank].machine {
                self.schedule(machine.poll_timeout() - self.epoch, rank, Event::Tick);
            }
            return;
        };
        match (packet, self.ranks[rank].lines.get_mut(&line)) {
            (Packet::Knock, _) => {
                self.add_end(rank, line, from, true);
                if self.ranks[rank].machine.is_none() {
                    return self.hang_up(rank, line);
                }
                self.send(rank, line, Packet::Welcome);
                self.drive(rank, |machine| machine.handle_link_up(from));
            }
            (_, None) => {}
            (Packet::Welcome, Some(end)) => {
                end.is_open = true;
                self.drive(rank, |machine| machine.handle_link_up(from));
            }
            (Packet::Message(message), _) => {
                self.drive(rank, |machine| machine.handle_message(from, message))
            }
            (Packet::Close, _) => {
                self.ranks[rank].lines.remove(&line);
                if self.ranks[rank].lines.values().all(|end| end.peer != from) {
                    self.drive(rank, |machine| machine.handle_link_down(from, None));
                }
            }
        }
    }

    /// Does what the driver does around each input.
    fn drive(&mut self, rank: usize, input: impl FnOnce(&mut Machine)) {
        let Some(machine) = &mut self.ranks[rank].machine else { return };
        machine.handle_timeout(self.epoch + self.now);
        input(machine);
        for output in Vec::from_iter(std::iter::from_fn(|| machine.poll_output())) {
            let state = &mut self.ranks[rank];
            match output {
                Output::Send(peer, message) => {
                    let lines =
                        state.lines.iter().filter(|(_, end)| end.peer == peer && end.is_open);
                    for line in Vec::from_iter(lines.map(|(&line, _)| line)) {
                        self.send(rank, line, Packet::Message(message.clone()));
                    }
                }
                Output::Dial(peer) => {
                    let line = self.next_serial();
                    self.add_end(rank, line, peer, false);
                    self.send(rank, line, Packet::Knock);
                }
                Output::Failed(cause) => state.failure = Some(cause),
                Output::Departed(departure) => {
                    state.departures.insert(departure.rank, departure);
                }
                Output::Answered(answer) => drop(state.answered.insert(answer.rank, answer.survey)),
                Output::Doubt => state.in_doubt_until = self.now + doubt::LIFETIME,
                Output::Warn(warning) => state.warnings.push(warning),
            }
        }
        if self.exit_on_failure && self.ranks[rank].failure.is_some() {
            self.crash(rank);
        }
    }

    fn add_end(&mut self, rank: usize, line: usize, peer: usize, is_open: bool) {
        self.ranks[rank].lines.insert(line, End { peer, is_open, clear_at: self.now });
    }

    fn hang_up(&mut self, rank: usize, line: usize) {
        self.send(rank, line, Packet::Close);
        self.ranks[rank].lines.remove(&line);
    }

    fn send(&mut self, from: usize, line: usize, packet: Packet) {
        let End { peer, clear_at, .. } = self.ranks[from].lines[&line];
        let is_held = self.ranks[from].is_cut_off != self.ranks[peer].is_cut_off;
        let losses = (0..4).take_while(|_| self.below(100) < self.weather.loss_percent).count();
        let travel = self.up_to(self.weather.delay) + RETRANSMISSION * ((1 << losses) - 1);
        let leaves_at = if is_held { self.now.max(self.heals_at) } else { self.now };
        let clear_at = clear_at.max(leaves_at + travel);
        self.ranks[from].lines.entry(line).and_modify(|end| end.clear_at = clear_at);
        self.schedule(clear_at, peer, Event::Packet { line, from, packet });
    }

    fn schedule(&mut self, time: Duration, rank: usize, event: Event) {
        let serial = self.next_serial();
        self.events.insert((time, serial), (rank, event));
    }

    fn next_serial(&mut self) -> usize {
        self.serial += 1;
        self.serial
    }
}

impl fmt::Display for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ranks with seed {} at {:?}", self.size(), self.seed, self.now)
    }
}
