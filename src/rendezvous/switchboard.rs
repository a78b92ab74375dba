//! Listens, dials and shakes hands on any number of connections, none of which can delay another.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};
use serde::Serialize;

use super::frame::{self, Decoder};
use super::handshake::{Claim, Credentials, Handshake, Rejection};
use super::secret::random;
use crate::error::Refusal;
use crate::sys::{Endpoint, Socket};

/// Connections that have proved nothing yet, beyond one for each rank. The oldest makes room.
const SPARE_STRANGERS: usize = 128;
const FLOOD: usize = 16;
/// A dial that was taken for a stranger and dropped is made again this many times.
const REDIALS: u32 = 8;
/// Accepts in one turn, so that a flood leaves time for the other connections.
const ACCEPTS_PER_TURN: usize = 64;

const WAKER: Token = Token(0);
const LISTENER: Token = Token(1);

/// Names a connection. Later ones are greater, and none is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Line(usize);

#[derive(Debug)]
pub(crate) enum Event {
    /// A dialler proved the secret.
    Accepted(Claim),
    /// The listener that we dialled proved the secret.
    Connected,
    Frame(Vec<u8>),
    Closed(Hangup),
    /// Connections cannot be accepted, for want of descriptors or memory. It belongs to no line, and
    /// comes once; every turn tries again.
    Starved(io::Error),
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Hangup {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("something that is not allhands answered")]
    Junk,
    #[error("another group answered")]
    Stale,
    #[error("{0}")]
    Refused(Refusal),
}

impl Hangup {
    /// Whether the other end's host said that the process is not there, rather than saying nothing.
    pub(crate) fn is_absence(&self) -> bool {
        use ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof};
        let Self::Io(error) = self else { return true };
        matches!(error.kind(), UnexpectedEof | ConnectionRefused | ConnectionReset | BrokenPipe)
    }
}

struct Dial {
    endpoint: Endpoint,
    credentials: Credentials,
    claim: Claim,
    redials: u32,
}

enum Phase {
    Shaking(Box<Handshake>, Option<Dial>),
    Framed,
    /// Waiting for [`Switchboard::detach`].
    Raw,
}

struct Connection {
    socket: Socket,
    phase: Phase,
    decoder: Decoder,
    output: Vec<u8>,
}

pub(crate) struct Switchboard {
    poll: Poll,
    ready: Events,
    listeners: Vec<(Socket, Credentials)>,
    backlog: bool,
    starved: bool,
    connections: HashMap<Line, Connection>,
    strangers: BTreeSet<Line>,
    most_strangers: usize,
    next_line: usize,
    events: VecDeque<(Line, Event)>,
}

impl Switchboard {
    pub(crate) fn new(ranks: usize) -> io::Result<Self> {
        Ok(Self {
            poll: Poll::new()?,
            ready: Events::with_capacity(64),
            listeners: Vec::new(),
            backlog: false,
            starved: false,
            connections: HashMap::new(),
            strangers: BTreeSet::new(),
            most_strangers: ranks + SPARE_STRANGERS,
            next_line: LISTENER.0 + 1,
            events: VecDeque::new(),
        })
    }

    /// Lets another thread end a [`Self::wait`]. Only one may be made.
    pub(crate) fn waker(&self) -> io::Result<Waker> {
        Waker::new(self.poll.registry(), WAKER)
    }

    pub(crate) fn listen(&mut self, listener: Socket, credentials: Credentials) -> io::Result<()> {
        self.register(&listener, LISTENER)?;
        self.listeners.push((listener, credentials));
        Ok(())
    }

    pub(crate) fn stop_listening(&mut self) {
        self.listeners.clear();
    }

    /// The line reports [`Event::Connected`] or [`Event::Closed`].
    pub(crate) fn dial(
        &mut self,
        endpoint: Endpoint,
        credentials: Credentials,
        claim: Claim,
    ) -> Line {
        let line = self.new_line();
        self.start_dial(line, Dial { endpoint, credentials, claim, redials: REDIALS });
        line
    }

    /// A failure to write is ignored: the line reports it after the frames that are still unread.
    pub(crate) fn send(&mut self, line: Line, message: &impl Serialize) {
        self.send_encoded(line, &frame::encode(message));
    }

    pub(crate) fn send_encoded(&mut self, line: Line, frame: &[u8]) {
        if let Some(connection) = self.connections.get_mut(&line) {
            connection.output.extend_from_slice(frame);
            connection.flush();
        }
    }

    /// Sends to every connection that carries frames.
    pub(crate) fn send_to_all(&mut self, frame: &[u8]) {
        let framed =
            self.connections.iter().filter(|(_, open)| matches!(open.phase, Phase::Framed));
        let lines: Vec<_> = framed.map(|(&line, _)| line).collect();
        lines.into_iter().for_each(|line| self.send_encoded(line, frame));
    }

    pub(crate) fn socket(&self, line: Line) -> Option<&Socket> {
        self.connections.get(&line).map(|connection| &connection.socket)
    }

    /// Takes a connection out. Dropping it hangs up.
    pub(crate) fn detach(&mut self, line: Line) -> Option<Socket> {
        self.remove(line).map(|connection| connection.socket)
    }

    pub(crate) fn next_event(&mut self) -> Option<(Line, Event)> {
        self.events.pop_front()
    }

    /// Puts events back, ahead of the others, for the switchboard's next owner.
    pub(crate) fn put_back(&mut self, events: Vec<(Line, Event)>) {
        events.into_iter().rev().for_each(|event| self.events.push_front(event));
    }

    /// Serves the connections that are ready, after sleeping up to `timeout` if there is nothing to do.
    pub(crate) fn wait(&mut self, timeout: Duration) {
        let idle = self.events.is_empty() && !self.backlog;
        // Only a signal makes this fail, and that merely ends the sleep.
        let _ = self.poll.poll(&mut self.ready, Some(if idle { timeout } else { Duration::ZERO }));
        let tokens: Vec<Token> = self.ready.iter().map(mio::event::Event::token).collect();
        let knocked = tokens.contains(&LISTENER);
        tokens.into_iter().for_each(|token| self.serve(Line(token.0)));
        if knocked || self.backlog || self.starved {
            self.accept();
        }
    }

    fn accept(&mut self) {
        let was_starved = std::mem::take(&mut self.starved);
        self.backlog = false;
        for listener in 0..self.listeners.len() {
            match (0..ACCEPTS_PER_TURN).try_for_each(|_| self.accept_one(listener)) {
                Ok(()) => self.backlog = true,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => {
                    if !std::mem::replace(&mut self.starved, true) && !was_starved {
                        self.events.push_back((Line(LISTENER.0), Event::Starved(error)));
                    }
                }
            }
        }
    }

    fn accept_one(&mut self, listener: usize) -> io::Result<()> {
        let (listener, credentials) = &self.listeners[listener];
        let credentials = credentials.clone();
        match listener.accept() {
            Ok(socket) => {
                if self.strangers.len() >= self.most_strangers {
                    self.drop_oldest_stranger();
                }
                let (line, mut output) = (self.new_line(), Vec::new());
                let handshake = Handshake::listen(credentials, random(), &mut output);
                self.add(line, socket, Phase::Shaking(handshake.into(), None), output)?;
                self.strangers.insert(line);
            }
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
            // A flood must not use up the descriptors, but a few strangers are likely to be ranks.
            Err(error) if error.kind() != ErrorKind::WouldBlock && self.strangers.len() > FLOOD => {
                self.drop_oldest_stranger();
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn drop_oldest_stranger(&mut self) {
        self.strangers.first().copied().map(|line| self.remove(line));
    }

    fn start_dial(&mut self, line: Line, dial: Dial) {
        let started = Socket::connect(&dial.endpoint).and_then(|socket| {
            let handshake = Handshake::dial(dial.credentials.clone(), random(), dial.claim);
            self.add(line, socket, Phase::Shaking(handshake.into(), Some(dial)), Vec::new())
        });
        if let Err(error) = started {
            self.events.push_back((line, Event::Closed(error.into())));
        }
    }

    fn add(&mut self, line: Line, socket: Socket, phase: Phase, output: Vec<u8>) -> io::Result<()> {
        self.register(&socket, Token(line.0))?;
        let mut connection = Connection { socket, phase, decoder: Decoder::default(), output };
        connection.flush();
        self.connections.insert(line, connection);
        Ok(())
    }

    fn serve(&mut self, line: Line) {
        let Some(connection) = self.connections.get_mut(&line) else { return };
        let served = connection.read(|event| self.events.push_back((line, event)));
        connection.flush();
        if !matches!(connection.phase, Phase::Shaking(..)) {
            self.strangers.remove(&line);
        }
        let Err(hangup) = served else { return };
        let dropped = matches!(&hangup, Hangup::Io(error)
            if matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset));
        match self.remove(line).map(|connection| connection.phase) {
            Some(Phase::Shaking(_, None)) => tracing::debug!("turned a stranger away: {hangup}"),
            Some(Phase::Shaking(_, Some(dial))) if dropped && dial.redials > 0 => {
                self.start_dial(line, Dial { redials: dial.redials - 1, ..dial });
            }
            _ => self.events.push_back((line, Event::Closed(hangup))),
        }
    }

    fn remove(&mut self, line: Line) -> Option<Connection> {
        self.strangers.remove(&line);
        let connection = self.connections.remove(&line)?;
        let fd = connection.socket.as_fd().as_raw_fd();
        let _ = self.poll.registry().deregister(&mut SourceFd(&fd));
        Some(connection)
    }

    fn register(&self, socket: &Socket, token: Token) -> io::Result<()> {
        let interest = Interest::READABLE | Interest::WRITABLE;
        self.poll.registry().register(&mut SourceFd(&socket.as_fd().as_raw_fd()), token, interest)
    }

    fn new_line(&mut self) -> Line {
        self.next_line += 1;
        Line(self.next_line)
    }
}

impl Connection {
    fn read(&mut self, mut emit: impl FnMut(Event)) -> Result<(), Hangup> {
        loop {
            let limit = match self.phase {
                Phase::Shaking(..) => frame::STRANGER_LIMIT,
                Phase::Framed => frame::MEMBER_LIMIT,
                Phase::Raw => return Ok(()),
            };
            let count = self.socket.read(&mut [IoSliceMut::new(self.decoder.space())])?;
            if count == 0 {
                return Ok(());
            }
            let Some(body) = self.decoder.advance(count, limit).map_err(|_| Hangup::Junk)? else {
                continue;
            };
            let Phase::Shaking(handshake, dial) = &mut self.phase else {
                emit(Event::Frame(body));
                continue;
            };
            match handshake.handle(&body, &mut self.output) {
                Ok(None) => {}
                Ok(Some(claim)) => {
                    emit(if dial.is_some() { Event::Connected } else { Event::Accepted(claim) });
                    self.phase = if claim.is_framed() { Phase::Framed } else { Phase::Raw };
                }
                Err(Rejection::Junk) => return Err(Hangup::Junk),
                Err(Rejection::Stale) => return Err(Hangup::Stale),
                Err(Rejection::Refused(refusal)) => return Err(Hangup::Refused(refusal)),
            }
        }
    }

    fn flush(&mut self) {
        while !self.output.is_empty() {
            match self.socket.write(&[IoSlice::new(&self.output)]) {
                Ok(0) => return,
                Ok(count) => drop(self.output.drain(..count)),
                Err(_) => self.output.clear(),
            }
        }
    }
}
