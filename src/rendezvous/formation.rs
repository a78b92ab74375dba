//! One rank's way from its settings to a formed group.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use super::coordinator::Coordinator;
use super::handshake::{Claim, Credentials};
use super::protocol::{Applicant, Notice, Plan, Report};
use super::roster::{self, Roster};
use super::search::Seat;
use super::secret::random;
use super::switchboard::{Event, Hangup, Line, Switchboard};
use super::venue::{self, Card, Opening, Venue};
use super::{Place, Settings, frame};
use crate::call::CallId;
use crate::deadline::{Deadline, SLICE};
use crate::error::{Cause, Context, Error, Result};
use crate::sys::{self, PrivateFd, SharedMemory, Socket};

const RENDEZVOUS: CallId = CallId::unnumbered("rendezvous");
/// How long the coordinator gets to answer a report that ends the rendezvous.
const VERDICT_TIMEOUT: Duration = Duration::from_secs(2);

/// A process that is starting a child shares its last group's listener with it until the `exec`.
const REBIND_TIME: Duration = Duration::from_secs(1);

/// What the layers below need set up before the group counts as formed.
pub(crate) struct Needs<'a> {
    /// The ranks to which this one opens a control connection.
    pub(crate) neighbours: Vec<usize>,
    /// The bytes of shared memory for so many ranks.
    pub(crate) memory_size: fn(usize) -> usize,
    /// What tells a neighbour, on a control connection, that the group has failed.
    pub(crate) failure_frame: fn(Cause) -> Vec<u8>,
    /// Asked regularly. An error ends the rendezvous.
    pub(crate) interrupt: &'a dyn Fn() -> Result<()>,
}

/// How this rank comes to the rendezvous.
pub(crate) enum Arrival<'a> {
    /// Through the place in its settings, to the group of this name.
    Named(&'a str),
    /// As rank 0, having handed the venue's card to the others.
    Hosting(Venue),
    Invited(Card),
}

pub(crate) struct Formed {
    pub(crate) roster: Roster,
    /// Listens at this rank's doors. Neighbours that dialled us are among its events.
    pub(crate) switchboard: Switchboard,
    pub(crate) credentials: Credentials,
    /// The control connections that this rank opened.
    pub(crate) dialled: Vec<(usize, Line)>,
    pub(crate) memory: Memory,
}

/// This machine's memory, and the number of ranks that it was sized for.
type Memory = Option<(SharedMemory, usize)>;

/// If it fails on one rank, then on every other it fails too, or the group fails at once.
pub(crate) fn form(settings: &Settings, arrival: Arrival<'_>, needs: &Needs<'_>) -> Result<Formed> {
    let mut formation = Formation::new(settings, needs)?;
    let deadline = formation.deadline;
    match arrival {
        Arrival::Hosting(venue) => formation.host(venue),
        Arrival::Invited(card) => formation.attend(&|| Ok(card.clone())),
        Arrival::Named(name) if settings.rank > 0 => {
            formation.attend(&|| venue::read_card(settings, name, deadline))
        }
        Arrival::Named(name) => {
            if matches!(settings.place, Place::Store { .. })
                && let Ok(card) = venue::read_card(settings, name, deadline)
            {
                formation.yield_to_holder(&card)?;
            }
            let venue = formation.open_venue(settings, name)?;
            let formed = formation.host(venue);
            venue::withdraw_card(settings, name);
            formed
        }
    }
}

pub(super) struct Formation<'a> {
    pub(super) switchboard: Switchboard,
    pub(super) applicant: Applicant,
    pub(super) token: Option<&'a [u8]>,
    pub(super) started: Instant,
    pub(super) deadline: Deadline,
    needs: &'a Needs<'a>,
    interface: Option<IpAddr>,
    /// Events from ranks that are a step ahead of this one.
    early: Vec<(Line, Event)>,
    /// Control connections that are opening, and that are open.
    dials: HashMap<Line, usize>,
    dialled: Vec<(usize, Line)>,
}

impl<'a> Formation<'a> {
    fn new(settings: &'a Settings, needs: &'a Needs<'a>) -> Result<Self> {
        sys::make_room_for_files(settings.size);
        let applicant = Applicant {
            job: settings.job.clone(),
            size: settings.size,
            peer: roster::this_process(settings.rank),
            ticket: random(),
            machine: roster::machine_id(),
            shares_memory: settings.shared_memory,
            heartbeat_timeout: settings.heartbeat_timeout,
        };
        Ok(Self {
            switchboard: Switchboard::new(settings.size).context("start the rendezvous")?,
            applicant,
            token: settings.token.as_deref(),
            started: Instant::now(),
            deadline: Deadline::after(settings.rendezvous_timeout),
            needs,
            interface: settings.interface.as_deref().map(venue::interface_address).transpose()?,
            early: Vec::new(),
            dials: HashMap::new(),
            dialled: Vec::new(),
        })
    }

    fn open_venue(&mut self, settings: &Settings, name: &str) -> Result<Venue> {
        let mut rebind_by = None;
        loop {
            match Venue::open(settings, name, self.deadline)? {
                Opening::Open(venue) => return Ok(venue),
                Opening::NotOurTurn if self.deadline.has_passed() => {
                    return Err(Error::Busy("another group is still forming on this port".into()));
                }
                Opening::Taken(advice)
                    if rebind_by.get_or_insert(self.deadline.at_most(REBIND_TIME)).has_passed() =>
                {
                    return Err(Error::Config(advice));
                }
                _ => drop(self.next_event(SLICE)?),
            }
        }
    }

    fn host(self, venue: Venue) -> Result<Formed> {
        let Venue { listeners, card, turn: _turn } = venue;
        let credentials = card.credentials(self.token)?;
        let listening = Switchboard::new(self.applicant.size).and_then(|mut switchboard| {
            listeners
                .into_iter()
                .try_for_each(|listener| switchboard.listen(listener, credentials.clone()))?;
            Ok(switchboard)
        });
        let listening = listening.context("start the rendezvous")?;
        let _coordinator =
            Coordinator::start(listening, self.applicant.clone(), self.deadline.remaining())?;
        self.attend(&|| Ok(Card { addresses: Vec::new(), ..card.clone() }))
    }

    fn attend(mut self, read_card: &dyn Fn() -> io::Result<Card>) -> Result<Formed> {
        let seat = self.find_seat(read_card)?;
        let (roster, credentials, memory) =
            self.see_through(&seat).inspect_err(|error| self.explain(&seat, error))?;
        let Self { mut switchboard, early, dialled, .. } = self;
        switchboard.detach(seat.line);
        switchboard.put_back(early);
        Ok(Formed { roster, switchboard, credentials, dialled, memory })
    }

    /// Says why this rank is about to hang up, so that nobody takes that for its death.
    fn explain(&mut self, seat: &Seat, error: &Error) {
        let cause = match error {
            Error::Failed { call: RENDEZVOUS, cause } => cause.clone(),
            _ => Cause::Aborted { peer: self.applicant.peer.clone(), reason: error.to_string() },
        };
        self.switchboard.send(seat.line, &Report::Failed(cause.clone()));
        self.switchboard.detach(seat.line);
        self.switchboard.send_to_all(&(self.needs.failure_frame)(cause));
    }

    fn see_through(&mut self, seat: &Seat) -> Result<(Roster, Credentials, Memory)> {
        let Notice::Plan(plan) = self.notice(seat, None)? else { return Err(seat.lost()) };
        let credentials = Credentials { generation: plan.generation, ..seat.credentials.clone() };
        let address = self.open_doors(seat, &plan, &credentials)?;
        self.switchboard.send(seat.line, &Report::Listening(address));
        let Notice::Roster(mut roster) = self.notice(seat, None)? else { return Err(seat.lost()) };

        let rank = self.applicant.peer.rank;
        for &neighbour in &self.needs.neighbours {
            let door = roster.control_door(rank, neighbour);
            let line = self.switchboard.dial(door, credentials.clone(), Claim::Control { rank });
            self.dials.insert(line, neighbour);
        }
        let sharers: Vec<_> =
            roster.beside(rank).filter(|&rank| roster.members[rank].shares_memory).collect();
        let (memory, fd) = self.share_memory(&sharers, &roster, &credentials)?;
        let offer = Offer {
            fd: fd.as_ref(),
            roster: &roster,
            shares_memory: memory.is_some() || sharers == [rank],
        };
        let Notice::Go { unshared } = self.notice(seat, Some(&offer))? else {
            return Err(seat.lost());
        };
        unshared.into_iter().for_each(|rank| roster.members[rank].shares_memory = false);
        Ok((roster, credentials, memory.map(|memory| (memory, sharers.len()))))
    }

    /// A rank advertises the address with which it reached the coordinator.
    fn open_doors(
        &mut self,
        seat: &Seat,
        plan: &Plan,
        credentials: &Credentials,
    ) -> Result<Option<SocketAddr>> {
        Socket::listen(&roster::local_door(plan.generation, self.applicant.peer.rank))
            .and_then(|listener| self.switchboard.listen(listener, credentials.clone()))
            .context("listen on this host")?;
        if !plan.needs_tcp {
            return Ok(None);
        }
        let reached_with = self.switchboard.socket(seat.line).and_then(Socket::local_address);
        let reached_with = reached_with.map(|address| address.ip()).filter(|ip| !ip.is_loopback());
        let ip = self.interface.or(plan.gateway.map(|gateway| reached_with.unwrap_or(gateway)));
        let ip = ip.filter(|_| !plan.one_machine).unwrap_or(Ipv4Addr::LOCALHOST.into());
        let listener = venue::listen(ip, 0).context(format_args!("listen on {ip}"))?;
        let address = listener.local_address();
        self.switchboard.listen(listener, credentials.clone()).context("listen for ranks")?;
        Ok(address)
    }

    /// The first of `sharers` makes the memory. Getting its descriptor is the others' proof that they
    /// share it. A rank that gets none uses TCP.
    fn share_memory(
        &mut self,
        sharers: &[usize],
        roster: &Roster,
        credentials: &Credentials,
    ) -> Result<(Option<SharedMemory>, Option<PrivateFd>)> {
        let rank = self.applicant.peer.rank;
        if sharers.len() < 2 || !sharers.contains(&rank) {
            return Ok((None, None));
        }
        let size = (self.needs.memory_size)(sharers.len());
        let shared = if sharers[0] == rank {
            SharedMemory::create(size).map(|(memory, fd)| (Some(memory), Some(fd)))
        } else {
            let door = roster.control_door(rank, sharers[0]);
            let line = self.switchboard.dial(door, credentials.clone(), Claim::Memory);
            self.receive_fd(line)?.and_then(|fd| Ok((Some(SharedMemory::map(fd, size)?), None)))
        };
        Ok(shared.unwrap_or_else(|error| {
            tracing::warn!(target: "allhands", "rank {rank} has no shared memory: {error}");
            (None, None)
        }))
    }

    fn receive_fd(&mut self, line: Line) -> Result<io::Result<PrivateFd>> {
        let mut socket = None;
        while !self.deadline.has_passed() {
            let Some(socket) = &socket else {
                match self.next_event(SLICE)? {
                    Some((from, Event::Closed(hangup))) if from == line => {
                        return Ok(Err(io::Error::other(hangup)));
                    }
                    Some((from, _)) if from == line => socket = self.switchboard.detach(line),
                    other => self.early.extend(other),
                }
                continue;
            };
            match socket.receive_fd() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    Socket::wait([(socket, false)], SLICE)
                }
                received => return Ok(received),
            }
            (self.needs.interrupt)()?;
        }
        Ok(Err(ErrorKind::TimedOut.into()))
    }

    /// Waits for the coordinator's next word. With an `offer`, it also sees the last round through:
    /// it hands out the memory, and reports ready once every dial has connected.
    fn notice(&mut self, seat: &Seat, offer: Option<&Offer<'_>>) -> Result<Notice> {
        let mut unreported = offer.as_ref().map(|offer| offer.shares_memory);
        let mut giving_up: Option<Deadline> = None;
        if offer.is_some() {
            self.switchboard.put_back(std::mem::take(&mut self.early));
        }
        loop {
            if let Some(shares_memory) = unreported.take_if(|_| self.dials.is_empty()) {
                self.switchboard.send(seat.line, &Report::Ready { shares_memory });
            }
            match (self.next_event(SLICE)?, offer) {
                (Some((line, event)), _) if line == seat.line => {
                    let Event::Frame(body) = event else { return Err(seat.lost()) };
                    return match frame::decode(&body).ok_or_else(|| seat.lost())? {
                        Notice::Failed(cause) => Err(Self::failed(cause)),
                        notice => Ok(notice),
                    };
                }
                (Some((line, Event::Accepted(Claim::Memory))), Some(offer)) => {
                    if let (Some(socket), Some(fd)) = (self.switchboard.detach(line), offer.fd) {
                        // The other end learns of a failure from the hang-up.
                        let _ = socket.send_fd(fd.as_fd());
                    }
                }
                (Some((line, Event::Connected)), Some(_)) => {
                    self.dialled.extend(self.dials.remove(&line).map(|rank| (rank, line)));
                }
                (Some((line, Event::Closed(hangup))), Some(offer))
                    if self.dials.contains_key(&line) =>
                {
                    if let Some(cause) = self.unreachable(offer.roster, self.dials[&line], &hangup)
                    {
                        self.switchboard.send(seat.line, &Report::Failed(cause));
                    }
                }
                (other, _) => self.early.extend(other),
            }
            let waited = self.started.elapsed();
            match giving_up {
                None if self.deadline.has_passed() => {
                    self.switchboard.send(seat.line, &Report::OutOfTime { waited });
                    giving_up = Some(Deadline::after(VERDICT_TIMEOUT));
                }
                Some(deadline) if deadline.has_passed() => {
                    let peer = seat.coordinator.clone();
                    return Err(Self::failed(Cause::Unresponsive { peer, silence: waited }));
                }
                _ => {}
            }
        }
    }

    /// None for a rank that is surely gone, since the coordinator is about to learn why.
    fn unreachable(&self, roster: &Roster, rank: usize, hangup: &Hangup) -> Option<Cause> {
        let (from, peer) = (self.applicant.peer.rank, roster.peer(rank));
        if let Hangup::Io(error) = hangup
            && sys::is_out_of_files(error)
        {
            let reason = format!("could not open a connection: {error}");
            return Some(Cause::Aborted { peer: self.applicant.peer.clone(), reason });
        }
        if hangup.is_absence() && roster.members[from].machine == roster.members[rank].machine {
            return None;
        }
        let detail = format!("{hangup}; ALLHANDS_INTERFACE chooses the network that ranks use");
        Some(Cause::Unreachable { from, peer, detail })
    }

    pub(super) fn next_event(&mut self, timeout: Duration) -> Result<Option<(Line, Event)>> {
        let event = self.switchboard.next_event().or_else(|| {
            self.switchboard.wait(timeout.min(SLICE));
            self.switchboard.next_event()
        });
        match event {
            None => (self.needs.interrupt)().map(|()| None),
            Some((_, Event::Starved(error))) => Err(error).context("accept a connection"),
            event => Ok(event),
        }
    }

    pub(super) fn failed(cause: Cause) -> Error {
        Error::Failed { call: RENDEZVOUS, cause }
    }
}

/// What this rank brings to the last round.
struct Offer<'a> {
    fd: Option<&'a PrivateFd>,
    roster: &'a Roster,
    shares_memory: bool,
}

impl Seat {
    fn lost(&self) -> Error {
        Formation::failed(Cause::Died { peer: self.coordinator.clone() })
    }
}
