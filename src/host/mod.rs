//! Collectives on host memory: shared memory within a node, TCP between nodes.

mod backoff;
mod between_nodes;
mod chunks;
mod engine;
mod link;
mod mesh;
mod nodes;
mod shm;
mod within_node;
mod within_pair;

use std::ops::Range;

use crate::call::Call;
use crate::membership::Watch;

pub(crate) use chunks::Blocks;
pub(crate) use engine::Engine;
pub(crate) use link::{Body, Turn};
pub(crate) use mesh::Mesh;
pub(crate) use shm::Segment;

/// A collective in progress.
pub(crate) struct Op<'a> {
    call: Call,
    watch: Watch<'a>,
    /// Whether the leaders have compared it yet.
    agreed: bool,
}

impl<'a> Op<'a> {
    #[inline]
    pub(crate) fn new(call: Call, watch: Watch<'a>) -> Self {
        Self { call, watch, agreed: false }
    }

    /// Has the next steps wait for every rank again.
    pub(crate) fn forget_agreement(&mut self) {
        self.agreed = false;
    }

    pub(crate) fn watch(&self) -> &Watch<'a> {
        &self.watch
    }
}

/// Data that is converted to and from its form on the wire a segment at a time, in order.
pub(crate) trait Staged {
    fn fill(&mut self, units: Range<usize>, wire: &mut [u8]);
    fn drain(&mut self, units: Range<usize>, wire: &[u8]);
}
