//! Links to every peer, opened where needed, and batches of transfers over them that all advance
//! together and so cannot deadlock. Any number of threads may run batches at once.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use super::backoff::Backoff;
use super::link::{Body, Flow, Link, Transport, Turn};
use super::nodes::Nodes;
use super::shm::{Pipes, Segment};
use crate::call::Call;
use crate::deadline::SLICE;
use crate::error::{Cause, Error, Result};
use crate::membership::{Membership, Watch};
use crate::rendezvous::Lane;
use crate::sys::{Socket, lock};

const LANES: [Lane; 3] = [Lane::Collectives, Lane::Outgoing, Lane::Incoming];
const SHORTEST_NAP: Duration = Duration::from_micros(50);

pub(crate) struct Mesh {
    pub(super) rank: usize,
    pub(super) nodes: Nodes,
    pub(super) segment: Option<Arc<Segment>>,
    links: Vec<OnceLock<Box<[Mutex<Link>; 3]>>>,
}

impl Mesh {
    pub(crate) fn new(membership: &Membership, segment: Option<Segment>) -> Self {
        let (rank, nodes) = (membership.rank, Nodes::new(&membership.roster));
        let segment =
            segment.filter(|_| nodes.members(nodes.node_of(rank)).len() > 1).map(Arc::new);
        if let Some(segment) = segment.clone() {
            let place = nodes.place_of(rank);
            membership.on_change(Box::new(move || segment.wake(place)));
        }
        Self { rank, segment, links: (0..nodes.ranks()).map(|_| OnceLock::new()).collect(), nodes }
    }

    /// A part of a collective. Flows with one peer keep the order in which they were made.
    pub(super) fn flow<'a>(&self, peer: usize, header: Option<Call>, body: Body<'a>) -> Flow<'a> {
        let turn =
            self.link(peer, Lane::Collectives).next_turn(peer, Lane::Collectives, body.direction());
        Flow::new(turn, header, body)
    }

    /// Fixes a message's place among those to (`Outgoing`) or from (`Incoming`) `peer`.
    pub(crate) fn reserve(&self, peer: usize, lane: Lane) -> Turn {
        let mut link = self.link(peer, lane);
        link.next_turn(peer, lane, 0);
        link.next_turn(peer, lane, 1)
    }

    /// Both ends describe the message to each other, so both see a mismatch, and a send ends only
    /// once its receive has begun.
    pub(crate) fn message(turn: Turn, call: Call, body: Body<'_>) -> [Flow<'_>; 2] {
        let (outward, inward) = match body {
            Body::Out(_) => (body, Body::In(&mut [])),
            Body::In(_) => (Body::Out(&[]), body),
        };
        [outward, inward].map(|body| Flow::new(turn, Some(call), body))
    }

    pub(crate) fn run(&self, flows: &mut [Flow<'_>], watch: &mut Watch<'_>) -> Result<()> {
        let (mut backoff, mut idle_since) = (Backoff::new(), None);
        while flows.iter().any(|flow| !flow.finished) {
            if self.advance(flows, watch)? {
                (backoff, idle_since) = (Backoff::new(), None);
                if flows.iter().any(|flow| !flow.finished) {
                    watch.check_failure()?;
                }
            } else if !backoff.pause(|| self.is_in_the_way(flows)) {
                let idle = idle_since.get_or_insert_with(Instant::now).elapsed();
                if self.sleep(flows, watch, idle)? {
                    (backoff, idle_since) = (Backoff::new(), None);
                }
            }
        }
        Ok(())
    }

    /// Returns whether anything moved.
    fn advance(&self, flows: &mut [Flow<'_>], watch: &Watch<'_>) -> Result<bool> {
        let mut moved = false;
        for flow in flows.iter_mut().filter(|flow| !flow.finished) {
            moved |= self.link(flow.turn.peer, flow.turn.lane).advance(flow, watch.membership);
            if let (Some(ours), Some(theirs)) = (flow.header, flow.unexpected_header()) {
                return Err(self.mismatch(flow.turn, ours, theirs, watch));
            }
        }
        Ok(moved)
    }

    /// Nothing tells where a peer over TCP runs, and a yield costs no more than a look at a socket.
    fn is_in_the_way(&self, flows: &[Flow<'_>]) -> bool {
        let Some(segment) = &self.segment else { return true };
        let cpu = segment.note_cpu(self.nodes.place_of(self.rank));
        let mut peers = flows.iter().filter(|flow| !flow.finished).map(|flow| flow.turn.peer);
        peers.any(|peer| !self.is_beside(peer) || segment.may_need(self.nodes.place_of(peer), cpu))
    }

    /// Returns whether anything moved instead.
    fn sleep(&self, flows: &mut [Flow<'_>], watch: &mut Watch<'_>, idle: Duration) -> Result<bool> {
        let peers: Vec<_> =
            flows.iter().filter(|flow| !flow.finished).map(|flow| flow.turn.peer).collect();
        let (mut sockets, mut pipes, mut others, mut lost) = (Vec::new(), false, false, None);
        for (index, flow) in flows.iter().enumerate().filter(|(_, flow)| !flow.finished) {
            let Turn { peer, lane, .. } = flow.turn;
            let link = self.link(peer, lane);
            let queued_here = |earlier: &Flow<'_>| {
                !earlier.finished && (earlier.turn.peer, earlier.turn.lane) == (peer, lane)
            };
            match &link.transport {
                _ if !link.is_serving(flow) => {
                    others |= !flows[..index].iter().rev().any(queued_here)
                }
                // A peer that left may have sent its part first, and then the stream ends after it.
                Transport::Socket(socket) => {
                    sockets.push((Arc::clone(socket), matches!(flow.body, Body::Out(_))))
                }
                Transport::Broken(why) => lost = Some((peer, Some(why.clone()))),
                _ if watch.membership.has_departed(peer) => lost = Some((peer, None)),
                Transport::Pipes(_) => pipes = true,
                Transport::Unopened { .. } => others = true,
            }
        }
        // What a peer wrote before it left is there by now.
        if self.advance(flows, watch)? {
            return Ok(true);
        }
        watch.check_waiting_for(&|| peers.clone())?;
        if let Some((peer, why)) = &lost {
            watch.lost(*peer, why.as_deref())?;
        }

        // No one system call waits for all kinds, so a mixed batch naps for a share of its wait so far.
        let mixed = others || lost.is_some() || (pipes && !sockets.is_empty());
        let timeout = if mixed { (idle / 4).clamp(SHORTEST_NAP, SLICE) } else { SLICE };
        let mut moved = Ok(false);
        match &self.segment {
            Some(segment) if sockets.is_empty() => {
                let ready = || {
                    moved = self.advance(flows, watch);
                    !matches!(moved, Ok(false)) || watch.is_hopeless()
                };
                segment.bell_of(self.nodes.place_of(self.rank)).sleep_unless(ready, timeout);
            }
            _ => Socket::wait(sockets.iter().map(|(socket, write)| (&**socket, *write)), timeout),
        }
        moved
    }

    #[cold]
    fn mismatch(&self, turn: Turn, ours: Call, theirs: Call, watch: &Watch<'_>) -> Error {
        let sides = [(self.rank, ours), (turn.peer, theirs)];
        watch.fail(match turn.lane {
            // Only leaders compare collectives, each for a node that has agreed.
            Lane::Collectives => {
                let node_of = |leader| self.nodes.members(self.nodes.node_of(leader));
                let calls = sides.into_iter().flat_map(|(leader, call)| {
                    node_of(leader).iter().map(move |&rank| (rank, call))
                });
                Cause::mismatch(watch.call.number, calls)
            }
            Lane::Outgoing | Lane::Incoming => Cause::mismatch(None, sides),
        })
    }

    fn is_beside(&self, peer: usize) -> bool {
        self.nodes.node_of(peer) == self.nodes.node_of(self.rank)
    }

    fn link(&self, peer: usize, lane: Lane) -> MutexGuard<'_, Link> {
        let transport = |lane| match &self.segment {
            Some(segment) if self.is_beside(peer) => {
                let [rank, peer] = [self.rank, peer].map(|rank| self.nodes.place_of(rank));
                Transport::Pipes(Pipes::new(Arc::clone(segment), rank, peer, lane))
            }
            _ => Transport::Unopened { dialled: false },
        };
        let links = self.links[peer]
            .get_or_init(|| LANES.map(|lane| Mutex::new(Link::new(transport(lane)))).into());
        lock(&links[lane as usize])
    }
}
