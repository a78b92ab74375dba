//! A byte stream to one peer on one lane, and the transfers that take turns on it.

use std::io::{IoSlice, IoSliceMut};
use std::sync::Arc;

use super::shm::Pipes;
use crate::call::Call;
use crate::membership::Membership;
use crate::rendezvous::Lane;
use crate::sys::Socket;

pub(super) enum Transport {
    Pipes(Pipes),
    Socket(Arc<Socket>),
    /// Connections open on first use. The lower rank dials.
    Unopened {
        dialled: bool,
    },
    Broken(String),
}

pub(super) struct Link {
    pub(super) transport: Transport,
    /// By direction: the turns handed out, and the turn that has the stream now.
    issued: [u64; 2],
    serving: [u64; 2],
}

/// A place in the queue for one direction of a link.
#[derive(Clone, Copy)]
pub(crate) struct Turn {
    pub(super) peer: usize,
    pub(super) lane: Lane,
    number: u64,
}

pub(crate) enum Body<'a> {
    Out(&'a [u8]),
    In(&'a mut [u8]),
}

impl Body<'_> {
    /// Indexes what a link keeps for each direction.
    pub(super) fn direction(&self) -> usize {
        usize::from(matches!(self, Self::In(_)))
    }
}

/// Bytes on their way to or from a peer, after a header if there is one.
pub(crate) struct Flow<'a> {
    pub(super) turn: Turn,
    /// Sent ahead of the body, or expected ahead of it.
    pub(super) header: Option<Call>,
    pub(super) body: Body<'a>,
    received: Call,
    moved: usize,
    pub(super) finished: bool,
}

impl<'a> Flow<'a> {
    pub(super) fn new(turn: Turn, header: Option<Call>, body: Body<'a>) -> Self {
        Self { turn, header, body, received: Call::default(), moved: 0, finished: false }
    }

    /// The header that came, if it is not the one expected.
    pub(super) fn unexpected_header(&self) -> Option<Call> {
        let has_come = matches!(self.body, Body::In(_)) && self.moved >= size_of::<Call>();
        self.header.filter(|&expected| has_come && expected != self.received).map(|_| self.received)
    }

    fn header_len(&self) -> usize {
        self.header.map_or(0, |_| size_of::<Call>())
    }

    fn len(&self) -> usize {
        self.header_len()
            + match &self.body {
                Body::Out(bytes) => bytes.len(),
                Body::In(bytes) => bytes.len(),
            }
    }
}

impl Link {
    pub(super) fn new(transport: Transport) -> Self {
        Self { transport, issued: [0; 2], serving: [0; 2] }
    }

    pub(super) fn next_turn(&mut self, peer: usize, lane: Lane, direction: usize) -> Turn {
        self.issued[direction] += 1;
        Turn { peer, lane, number: self.issued[direction] - 1 }
    }

    pub(super) fn is_serving(&self, flow: &Flow<'_>) -> bool {
        self.serving[flow.body.direction()] == flow.turn.number
    }

    /// Moves what it can without waiting, and returns whether that was anything.
    pub(super) fn advance(&mut self, flow: &mut Flow<'_>, membership: &Membership) -> bool {
        if !self.is_serving(flow) {
            return false;
        }
        let mut count = 0;
        if flow.moved < flow.len() {
            self.open(flow.turn, membership);
            count = self.transfer(flow).unwrap_or_else(|error| {
                self.transport = Transport::Broken(error.to_string());
                0
            });
            flow.moved += count;
        }
        flow.finished = flow.moved == flow.len();
        self.serving[flow.body.direction()] += u64::from(flow.finished);
        count > 0 || flow.finished
    }

    fn open(&mut self, Turn { peer, lane, .. }: Turn, membership: &Membership) {
        let Transport::Unopened { dialled } = &mut self.transport else { return };
        if membership.rank < peer && !std::mem::replace(dialled, true) {
            membership.connect(peer, lane);
        }
        if let Some(opened) = membership.collect(peer, lane) {
            self.transport =
                opened.map_or_else(Transport::Broken, |socket| Transport::Socket(socket.into()));
        }
    }

    fn transfer(&mut self, flow: &mut Flow<'_>) -> std::io::Result<usize> {
        let header_left = flow.moved.min(flow.header_len())..flow.header_len();
        let body_moved = flow.moved - header_left.start;
        match &mut flow.body {
            Body::Out(body) => {
                let header = flow.header.unwrap_or_default();
                let parts = [&bytemuck::bytes_of(&header)[header_left], &body[body_moved..]]
                    .map(IoSlice::new);
                match &mut self.transport {
                    Transport::Pipes(pipes) => Ok(pipes.write(&parts)),
                    Transport::Socket(socket) => socket.write(&parts),
                    _ => Ok(0),
                }
            }
            Body::In(body) => {
                let header = &mut bytemuck::bytes_of_mut(&mut flow.received)[header_left];
                let mut parts = [header, &mut body[body_moved..]].map(IoSliceMut::new);
                match &mut self.transport {
                    Transport::Pipes(pipes) => Ok(pipes.read(&mut parts)),
                    Transport::Socket(socket) => socket.read(&mut parts),
                    _ => Ok(0),
                }
            }
        }
    }
}
