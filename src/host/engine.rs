//! Chooses and combines the algorithms: at the board within a node, through leaders between nodes.

use std::ops::Range;
use std::sync::Arc;

use super::between_nodes::{Leaders, grown};
use super::chunks::{Blocks, chunks, share, whole_units, within};
use super::link::Body;
use super::mesh::Mesh;
use super::shm::Board;
use super::{Op, Staged, within_node};
use crate::element::{DType, ReduceOp};
use crate::error::Result;
use crate::simd::{self, Reducer};

/// Up to here a message between nodes is bound by latency, and goes whole in every exchange.
const SMALL: usize = 64 << 10;
/// What a leader sends in one step of a ring.
const RING_PIECE: usize = 512 << 10;
/// Gradients are rounded at each hop, and in a longer ring the last terms would be lost in the sum.
const LONGEST_ROUNDING_RING: usize = 8;
/// Bounds the scratch memory at any number of nodes.
const LONGEST_SEGMENT: usize = 16 << 20;

/// Runs one collective at a time.
pub(crate) struct Engine {
    mesh: Arc<Mesh>,
    /// None for a rank that is alone in its node.
    board: Option<Board>,
    node: usize,
    received: Vec<u8>,
    widened: Vec<u8>,
    staged: Vec<u8>,
}

/// Who needs the result of a reduction between nodes.
#[derive(Clone, Copy)]
enum Audience {
    Everyone,
    /// The data is an equal piece for each rank, node by node.
    Owners,
}

impl Engine {
    pub(crate) fn new(mesh: Arc<Mesh>) -> Self {
        let (node, place) = (mesh.nodes.node_of(mesh.rank), mesh.nodes.place_of(mesh.rank));
        let board = mesh
            .segment
            .clone()
            .map(|segment| Board::new(segment, place, mesh.nodes.members(node).to_vec()));
        Self { mesh, board, node, received: Vec::new(), widened: Vec::new(), staged: Vec::new() }
    }

    /// Returns once every rank is known to be making this call.
    #[inline]
    pub(crate) fn agree(&mut self, op: &mut Op<'_>) -> Result<()> {
        self.at_board(|board| board.meet(op))?;
        if self.spans_nodes() {
            self.as_leader(|leaders| leaders.agree(op))?;
            self.at_board(|board| board.meet(op))?;
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn all_reduce(
        &mut self,
        op: &mut Op<'_>,
        reducer: Reducer,
        data: &mut [u8],
    ) -> Result<()> {
        if !self.spans_nodes() {
            return self.at_board(|board| within_node::all_reduce(board, op, reducer, data));
        }
        chunks(data.len(), self.segment_size(reducer)).try_for_each(|segment| {
            self.reduce_across(op, reducer, &mut data[segment], Audience::Everyone)
        })
    }

    /// An all-reduce of data that only ever exists one cache-sized segment at a time. Between nodes
    /// it takes the same steps as a plain one.
    pub(crate) fn all_reduce_staged(
        &mut self,
        op: &mut Op<'_>,
        reducer: Reducer,
        units: usize,
        data: &mut dyn Staged,
    ) -> Result<()> {
        let mut staged = std::mem::take(&mut self.staged);
        for units in chunks(units, self.segment_size(reducer) / reducer.unit()) {
            let wire = grown(&mut staged, units.len() * reducer.unit());
            data.fill(units.clone(), wire);
            match self.spans_nodes() {
                true => self.reduce_across(op, reducer, wire, Audience::Everyone)?,
                false => self.all_reduce(op, reducer, wire)?,
            }
            data.drain(units, wire);
        }
        self.staged = staged;
        Ok(())
    }

    /// Only the root's `data` changes.
    pub(crate) fn reduce(
        &mut self,
        op: &mut Op<'_>,
        reducer: Reducer,
        data: &mut [u8],
        root: usize,
    ) -> Result<()> {
        let is_root = self.mesh.rank == root;
        if !self.spans_nodes() {
            return self
                .at_board(|board| within_node::reduce_whole(board, op, reducer, data, is_root));
        }
        if is_root {
            return self.all_reduce(op, reducer, data);
        }
        let units = data.len() / reducer.unit();
        self.all_reduce_staged(op, reducer, units, &mut Contribution { data, unit: reducer.unit() })
    }

    pub(crate) fn reduce_scatter(
        &mut self,
        op: &mut Op<'_>,
        reducer: Reducer,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<()> {
        if !self.spans_nodes() {
            return match &mut self.board {
                Some(board) => within_node::reduce_scatter(board, op, reducer, input, output),
                None => {
                    simd::copy(output, input);
                    Ok(())
                }
            };
        }
        let (mesh, mut staged) = (Arc::clone(&self.mesh), std::mem::take(&mut self.staged));
        let (size, blocks) = (mesh.nodes.ranks(), Blocks::Even(output.len()));
        let by_node =
            || (0..mesh.nodes.count()).flat_map(|node| mesh.nodes.members(node).iter().copied());
        let position = mesh.nodes.ranks_before(self.node) + mesh.nodes.place_of(mesh.rank);
        let longest =
            whole_units(self.segment_size(reducer) / size, reducer.unit()).max(reducer.unit());
        for chunk in chunks(output.len(), longest) {
            let (pieces, wire) =
                (Blocks::Even(chunk.len()), grown(&mut staged, size * chunk.len()));
            for (piece, rank) in pieces.split(wire, size).zip(by_node()) {
                simd::copy(piece, &input[within(blocks.of(rank), &chunk)]);
            }
            self.reduce_across(op, reducer, wire, Audience::Owners)?;
            simd::copy(&mut output[chunk], &wire[pieces.of(position)]);
        }
        self.staged = staged;
        Ok(())
    }

    #[inline]
    pub(crate) fn broadcast(
        &mut self,
        op: &mut Op<'_>,
        data: &mut [u8],
        root: usize,
    ) -> Result<()> {
        if !self.spans_nodes() {
            return self.at_board(|board| within_node::broadcast(board, op, data, root));
        }
        if data.len() <= SMALL {
            if self.mesh.rank != root {
                data.fill(0);
            }
            return self.merge(op, data);
        }
        self.agree(op)?;
        let (root_node, root_place) =
            (self.mesh.nodes.node_of(root), self.mesh.nodes.place_of(root));
        for segment in chunks(data.len(), RING_PIECE) {
            let segment = &mut data[segment];
            if self.node == root_node {
                self.at_board(|board| within_node::broadcast(board, op, segment, root_place))?;
            }
            self.as_leader(|leaders| leaders.broadcast_by_chain(op, segment, root_node))?;
            if self.node != root_node {
                self.share_from_leader(op, segment)?;
            }
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn all_gather(
        &mut self,
        op: &mut Op<'_>,
        input: &[u8],
        output: &mut [u8],
        blocks: Blocks<'_>,
    ) -> Result<()> {
        let Self { mesh, board, node, .. } = self;
        if mesh.nodes.count() > 1 && output.len() <= SMALL {
            output.fill(0);
            simd::copy(&mut output[blocks.of(mesh.rank)], input);
            return self.merge(op, output);
        }
        let members = mesh.nodes.members(*node);
        match board {
            Some(board) => within_node::all_gather(board, op, input, output, |place| {
                blocks.of(members[place])
            })?,
            None => simd::copy(&mut output[blocks.of(mesh.rank)], input),
        }
        if self.spans_nodes() { self.all_gather_across(op, output, blocks) } else { Ok(()) }
    }

    /// Checks the call, then moves each block straight from its rank to its rank.
    pub(crate) fn all_to_all(
        &mut self,
        op: &mut Op<'_>,
        (input, sent): (&[u8], Blocks<'_>),
        (output, received): (&mut [u8], Blocks<'_>),
    ) -> Result<()> {
        self.agree(op)?;
        let (mesh, mut flows) = (&*self.mesh, Vec::new());
        for (peer, to) in received.split(output, mesh.nodes.ranks()).enumerate() {
            let from = &input[sent.of(peer)];
            if peer == mesh.rank {
                simd::copy(to, from);
                continue;
            }
            flows.extend((!from.is_empty()).then(|| mesh.flow(peer, None, Body::Out(from))));
            flows.extend((!to.is_empty()).then(|| mesh.flow(peer, None, Body::In(to))));
        }
        mesh.run(&mut flows, &mut op.watch)
    }

    fn all_gather_across(
        &mut self,
        op: &mut Op<'_>,
        output: &mut [u8],
        blocks: Blocks<'_>,
    ) -> Result<()> {
        let (mesh, node) = (Arc::clone(&self.mesh), self.node);
        let size = mesh.nodes.ranks();
        self.as_leader(|leaders| {
            leaders.agree(op)?;
            leaders.all_gather_by_ring(op, output, (blocks, size), &|rank| mesh.nodes.node_of(rank))
        })?;
        // The gaps between this node's own blocks are what came from other nodes.
        let mut start = 0;
        for own in mesh.nodes.members(node).iter().map(|&rank| blocks.of(rank)) {
            if start < own.start {
                self.share_from_leader(op, &mut output[start..own.start])?;
            }
            start = own.end;
        }
        self.share_from_leader(op, &mut output[start..])
    }

    /// Spreads small data of which each byte is zero on all ranks but one, in the exchanges that
    /// check the call anyway.
    fn merge(&mut self, op: &mut Op<'_>, data: &mut [u8]) -> Result<()> {
        let reducer = Reducer::new(DType::U8, ReduceOp::Max).expect("bytes have a maximum");
        self.reduce_across(op, reducer, data, Audience::Everyone)
    }

    /// Reduces one segment over several nodes, in a wider form where partial results need one.
    fn reduce_across(
        &mut self,
        op: &mut Op<'_>,
        reducer: Reducer,
        data: &mut [u8],
        audience: Audience,
    ) -> Result<()> {
        let Some(widening) = reducer.widening(self.mesh.nodes.ranks()) else {
            return self.reduce_in_hops(op, reducer, data, audience);
        };
        let mut widened = std::mem::take(&mut self.widened);
        let wide = grown(&mut widened, data.len() / reducer.unit() * widening.reducer().unit());
        widening.widen(wide, data);
        self.reduce_in_hops(op, widening.reducer(), wide, audience)?;
        widening.narrow(data, wide);
        self.widened = widened;
        Ok(())
    }

    fn reduce_in_hops(
        &mut self,
        op: &mut Op<'_>,
        reducer: Reducer,
        data: &mut [u8],
        audience: Audience,
    ) -> Result<()> {
        let mesh = Arc::clone(&self.mesh);
        let (len, count) = (data.len(), mesh.nodes.count());
        let share = |node: usize| match audience {
            Audience::Everyone => share(len, reducer.unit(), count, node),
            Audience::Owners => {
                let (piece, ranks) = (len / mesh.nodes.ranks(), mesh.nodes.ranks_before(node));
                ranks * piece..(ranks + mesh.nodes.members(node).len()) * piece
            }
        };
        self.at_board(|board| within_node::all_reduce(board, op, reducer, data))?;
        self.as_leader(|leaders| {
            // Between two nodes a ring sends as much as one exchange does. It halves the adding, for
            // a second step that only a long segment repays.
            let is_pair = count == 2 && matches!(audience, Audience::Everyone);
            if len <= if is_pair { RING_PIECE } else { SMALL } {
                return leaders.all_reduce_by_doubling(op, Some(reducer), data);
            }
            if count > LONGEST_ROUNDING_RING && reducer.is_codec() {
                return leaders.all_reduce_by_halving(op, reducer, data);
            }
            leaders.agree(op)?;
            leaders.reduce_scatter_by_ring(op, reducer, data, &share)?;
            match audience {
                Audience::Owners => Ok(()),
                Audience::Everyone => {
                    let offsets: Vec<_> =
                        (0..count).map(|node| share(node).start).chain([len]).collect();
                    leaders.all_gather_by_ring(
                        op,
                        data,
                        (Blocks::Uneven(&offsets), count),
                        &|node| node,
                    )
                }
            }
        })?;
        let needed = if matches!(audience, Audience::Owners) { share(self.node) } else { 0..len };
        self.share_from_leader(op, &mut data[needed])
    }

    fn share_from_leader(&mut self, op: &mut Op<'_>, data: &mut [u8]) -> Result<()> {
        self.at_board(|board| within_node::broadcast(board, op, data, 0))
    }

    fn segment_size(&self, reducer: Reducer) -> usize {
        let size = match (&self.board, self.mesh.nodes.count()) {
            (Some(board), 1) => board.capacity(),
            (None, 1) => SMALL,
            (_, count) => (count * RING_PIECE).min(LONGEST_SEGMENT),
        };
        whole_units(size, reducer.unit())
    }

    #[inline]
    fn spans_nodes(&self) -> bool {
        self.mesh.nodes.count() > 1
    }

    /// A rank that is alone in its node has nothing to do there.
    #[inline]
    fn at_board(&mut self, steps: impl FnOnce(&mut Board) -> Result<()>) -> Result<()> {
        self.board.as_mut().map_or(Ok(()), steps)
    }

    fn as_leader(&mut self, steps: impl FnOnce(&mut Leaders<'_>) -> Result<()>) -> Result<()> {
        if self.mesh.nodes.leader(self.node) != self.mesh.rank {
            return Ok(());
        }
        steps(&mut Leaders { mesh: &self.mesh, node: self.node, scratch: &mut self.received })
    }
}

/// Data that goes into a reduction whose result this rank does not want.
struct Contribution<'a> {
    data: &'a [u8],
    unit: usize,
}

impl Staged for Contribution<'_> {
    fn fill(&mut self, units: Range<usize>, wire: &mut [u8]) {
        simd::copy(wire, &self.data[units.start * self.unit..units.end * self.unit]);
    }

    fn drain(&mut self, _: Range<usize>, _: &[u8]) {}
}
