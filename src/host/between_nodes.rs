//! Collectives among the nodes' leaders, over any links.
//!
//! Every call starts with recursive doubling, whose pattern does not depend on the call, so ranks
//! that differ find out instead of waiting for each other. The algorithms are those of Thakur,
//! Rabenseifner and Gropp, "Optimization of Collective Communication Operations in MPICH" (2005).

use std::ops::Range;

use super::Op;
use super::chunks::{Blocks, share};
use super::link::Body;
use super::mesh::Mesh;
use crate::error::Result;
use crate::simd::Reducer;

/// A leader's view of the others.
pub(super) struct Leaders<'a> {
    pub(super) mesh: &'a Mesh,
    pub(super) node: usize,
    pub(super) scratch: &'a mut Vec<u8>,
}

impl Leaders<'_> {
    /// Checks the call, unless that has been done.
    pub(super) fn agree(&mut self, op: &mut Op<'_>) -> Result<()> {
        if op.agreed { Ok(()) } else { self.all_reduce_by_doubling(op, None, &mut []) }
    }

    /// Checks the call and reduces all of `data` in about log2(nodes) exchanges.
    pub(super) fn all_reduce_by_doubling(
        &mut self,
        op: &mut Op<'_>,
        reducer: Option<Reducer>,
        data: &mut [u8],
    ) -> Result<()> {
        self.in_hypercube(op, reducer, data, |leaders, op, data| {
            for bit in 0..leaders.mesh.nodes.count().ilog2() {
                let partner = leaders.node ^ (1 << bit);
                let theirs = grown(leaders.scratch, data.len());
                exchange(leaders.mesh, op, partner, Some(data), Some(theirs))?;
                // Both put the lower node first, and so get the same bits.
                if let Some(reducer) = reducer {
                    reducer.reduce(data, Some(usize::from(leaders.node > partner)), 2, &|_| theirs);
                }
            }
            Ok(())
        })
    }

    /// Moves as little as a ring, but a value passes through about log2(nodes) partial results, where
    /// a ring has one for each node.
    pub(super) fn all_reduce_by_halving(
        &mut self,
        op: &mut Op<'_>,
        reducer: Reducer,
        data: &mut [u8],
    ) -> Result<()> {
        self.in_hypercube(op, Some(reducer), data, |leaders, op, data| {
            leaders.halve(op, reducer, data, 0)
        })
    }

    fn halve(
        &mut self,
        op: &mut Op<'_>,
        reducer: Reducer,
        data: &mut [u8],
        bit: u32,
    ) -> Result<()> {
        if bit == self.mesh.nodes.count().ilog2() {
            return Ok(());
        }
        let partner = self.node ^ (1 << bit);
        let (low, high) = data.split_at_mut(share(data.len(), reducer.unit(), 2, 0).len());
        let (kept, given) = if self.node < partner { (low, high) } else { (high, low) };
        let theirs = grown(self.scratch, kept.len());
        exchange(self.mesh, op, partner, Some(given), Some(theirs))?;
        reducer.reduce(kept, Some(0), 2, &|_| theirs);
        self.halve(op, reducer, kept, bit + 1)?;
        exchange(self.mesh, op, partner, Some(kept), Some(given))
    }

    /// Runs `steps` on the largest power of two of the nodes. Each of the rest hands its data to one
    /// of those, and gets the result back.
    fn in_hypercube(
        &mut self,
        op: &mut Op<'_>,
        reducer: Option<Reducer>,
        data: &mut [u8],
        steps: impl FnOnce(&mut Self, &mut Op<'_>, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let (mesh, node, count) = (self.mesh, self.node, self.mesh.nodes.count());
        let core = 1 << count.ilog2();
        op.agreed = true;
        if node >= core {
            exchange(mesh, op, node - core, Some(data), None)?;
            return exchange(mesh, op, node - core, None, Some(data));
        }
        if node + core >= count {
            return steps(self, op, data);
        }
        let theirs = grown(self.scratch, data.len());
        exchange(mesh, op, node + core, None, Some(theirs))?;
        if let Some(reducer) = reducer {
            reducer.reduce(data, Some(0), 2, &|_| theirs);
        }
        steps(self, op, data)?;
        exchange(mesh, op, node + core, Some(data), None)
    }

    /// Leaves each node with the result for its `share` of `data`.
    pub(super) fn reduce_scatter_by_ring(
        &mut self,
        op: &mut Op<'_>,
        reducer: Reducer,
        data: &mut [u8],
        share: &dyn Fn(usize) -> Range<usize>,
    ) -> Result<()> {
        for step in 1..self.mesh.nodes.count() {
            let (sent, received) = (share(self.behind(step)), share(self.behind(step + 1)));
            let (next, previous) = self.ring_neighbours();
            let theirs = grown(self.scratch, received.len());
            let mut flows = [
                self.mesh.flow(next, None, Body::Out(&data[sent])),
                self.mesh.flow(previous, None, Body::In(theirs)),
            ];
            self.mesh.run(&mut flows, &mut op.watch)?;
            reducer.reduce(&mut data[received], Some(1), 2, &|_| theirs);
        }
        Ok(())
    }

    /// Spreads `data`, which is `count` blocks of which each is on the node that `owner` gives.
    pub(super) fn all_gather_by_ring(
        &self,
        op: &mut Op<'_>,
        data: &mut [u8],
        (blocks, count): (Blocks<'_>, usize),
        owner: &dyn Fn(usize) -> usize,
    ) -> Result<()> {
        let (next, previous) = self.ring_neighbours();
        for step in 1..self.mesh.nodes.count() {
            let (sent, received) = (self.behind(step - 1), self.behind(step));
            let flows = blocks.split(data, count).enumerate().filter_map(|(index, block)| {
                match owner(index) {
                    node if node == sent => Some(self.mesh.flow(next, None, Body::Out(block))),
                    node if node == received => {
                        Some(self.mesh.flow(previous, None, Body::In(block)))
                    }
                    _ => None,
                }
            });
            self.mesh.run(&mut flows.collect::<Vec<_>>(), &mut op.watch)?;
        }
        Ok(())
    }

    /// Passes `data` along the ring from `root`. Nothing comes back, so successive calls form a pipeline.
    pub(super) fn broadcast_by_chain(
        &self,
        op: &mut Op<'_>,
        data: &mut [u8],
        root: usize,
    ) -> Result<()> {
        let (next, previous) = self.ring_neighbours();
        if self.node != root {
            self.mesh.run(&mut [self.mesh.flow(previous, None, Body::In(data))], &mut op.watch)?;
        }
        if next != self.mesh.nodes.leader(root) {
            self.mesh.run(&mut [self.mesh.flow(next, None, Body::Out(data))], &mut op.watch)?;
        }
        Ok(())
    }

    fn behind(&self, steps: usize) -> usize {
        let count = self.mesh.nodes.count();
        (self.node + count - steps) % count
    }

    /// The ranks of the next leader and the previous one.
    fn ring_neighbours(&self) -> (usize, usize) {
        let nodes = &self.mesh.nodes;
        (nodes.leader((self.node + 1) % nodes.count()), nodes.leader(self.behind(1)))
    }
}

/// Sends to and receives from the leader of `node`, each behind the call as its header.
fn exchange(
    mesh: &Mesh,
    op: &mut Op<'_>,
    node: usize,
    sent: Option<&[u8]>,
    received: Option<&mut [u8]>,
) -> Result<()> {
    let flow = |body: Option<_>, empty| {
        let header = body.is_some().then_some(op.call);
        mesh.flow(mesh.nodes.leader(node), header, body.unwrap_or(empty))
    };
    let mut flows = [
        flow(sent.map(Body::Out), Body::Out(&[])),
        flow(received.map(Body::In), Body::In(&mut [])),
    ];
    mesh.run(&mut flows, &mut op.watch)
}

/// The first `len` bytes of `buffer`, which keeps its size from call to call.
pub(super) fn grown(buffer: &mut Vec<u8>, len: usize) -> &mut [u8] {
    if buffer.len() < len {
        buffer.resize(len, 0);
    }
    &mut buffer[..len]
}
