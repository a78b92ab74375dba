//! Collectives among the nodes' leaders, over any links.
//!
//! Every call starts with recursive doubling, whose pattern does not depend on the call, so ranks
//! that differ find out instead of waiting for each other. The algorithms are those of Thakur,
//! Rabenseifner and Gropp, "Optimization of Collective Communication Operations in MPICH" (2005).

use std::ops::Range;

use super::Op;
use super::chunks::Blocks;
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

    /// Checks the call and reduces all of `data` in about log2(nodes) exchanges. Nodes beyond the
    /// largest power of two hand their data to a partner and get the result back.
    pub(super) fn all_reduce_by_doubling(
        &mut self,
        op: &mut Op<'_>,
        reducer: Option<Reducer>,
        data: &mut [u8],
    ) -> Result<()> {
        let (mesh, node, count) = (self.mesh, self.node, self.mesh.nodes.count());
        let header = Some(op.call);
        let core = 1 << count.ilog2();
        op.agreed = true;
        if node >= core {
            let partner = mesh.nodes.leader(node - core);
            mesh.run(&mut [mesh.flow(partner, header, Body::Out(data))], &mut op.watch)?;
            return mesh.run(&mut [mesh.flow(partner, header, Body::In(data))], &mut op.watch);
        }
        let theirs = grown(self.scratch, data.len());
        let extra = Some(node + core).filter(|&extra| extra < count);
        for partner in extra.into_iter().chain((0..count.ilog2()).map(|bit| node ^ (1 << bit))) {
            let peer = mesh.nodes.leader(partner);
            if partner >= core {
                mesh.run(&mut [mesh.flow(peer, header, Body::In(theirs))], &mut op.watch)?;
            } else {
                let mut flows = [
                    mesh.flow(peer, header, Body::Out(data)),
                    mesh.flow(peer, header, Body::In(theirs)),
                ];
                mesh.run(&mut flows, &mut op.watch)?;
            }
            // Both put the lower node first, and so get the same bits.
            if let Some(reducer) = reducer {
                reducer.reduce(data, Some(usize::from(node > partner)), 2, &|_| theirs);
            }
        }
        extra.map_or(Ok(()), |extra| {
            mesh.run(
                &mut [mesh.flow(mesh.nodes.leader(extra), header, Body::Out(data))],
                &mut op.watch,
            )
        })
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

/// The first `len` bytes of `buffer`, which keeps its size from call to call.
pub(super) fn grown(buffer: &mut Vec<u8>, len: usize) -> &mut [u8] {
    if buffer.len() < len {
        buffer.resize(len, 0);
    }
    &mut buffer[..len]
}
