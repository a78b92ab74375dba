//! Gradients in host memory. The wire is a run of blocks, each from a single tensor.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;

use super::layout::Layout;
use super::memory::{Engine, Float, Gradients, Plan};
use super::{AnyGroup, Gradient, Wire};
use crate::host::Staged;
use crate::simd::{BLOCK, Codec};
use crate::{DType, Group, GroupHandle, Pending, Result};

/// The [`Memory`](super::Memory) of gradients on the host.
pub struct HostMemory {
    group: GroupHandle,
    /// Where each tensor's blocks start, and where the last one's end.
    first_block: Vec<usize>,
    /// Each bucket's wire form. Only a step that overlaps fills them.
    buffers: Vec<Vec<u8>>,
    in_flight: VecDeque<Pending<Vec<u8>>>,
}

impl AnyGroup for Group {
    type Memory = HostMemory;

    fn host(&self) -> &Group {
        self
    }

    fn memory(&self, layout: &Layout, _: Wire) -> Result<HostMemory> {
        let ends = layout.lengths().iter().scan(0, |end, len| {
            *end += len.div_ceil(BLOCK);
            Some(*end)
        });
        Ok(HostMemory {
            group: self.handle(),
            first_block: [0].into_iter().chain(ends).collect(),
            buffers: vec![Vec::new(); layout.buckets().len()],
            in_flight: VecDeque::new(),
        })
    }
}

impl AnyGroup for GroupHandle {
    type Memory = HostMemory;

    fn host(&self) -> &Group {
        self
    }

    fn memory(&self, layout: &Layout, wire: Wire) -> Result<HostMemory> {
        Group::memory(self, layout, wire)
    }
}

macro_rules! gradients {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        impl<T: Float, $($generics)*> Gradient<HostMemory> for $type {
            const DTYPE: DType = T::DTYPE;

            fn elements(&self) -> usize {
                self.len()
            }

            fn view(&mut self) -> &mut [u8] {
                bytemuck::cast_slice_mut(&mut self[..])
            }
        }
    )*};
}
gradients!([] &mut [T], [] Vec<T>, [] &mut Vec<T>, [] Box<[T]>, [const N: usize] [T; N]);

impl Engine for HostMemory {
    type View<'a> = &'a mut [u8];

    /// Packs at once, while the gradient is likely still in cache.
    fn ready(&mut self, plan: &Plan, tensor: usize, grads: &mut dyn Gradients<Self>) -> Result<()> {
        let bucket = plan.layout.bucket_of(tensor);
        let mut blocks = Blocks::new(&self.first_block, plan, grads);
        let (all, own) =
            (blocks.of(&plan.layout.buckets()[bucket]), blocks.of(&(tensor..tensor + 1)));
        let (buffer, unit) = (&mut self.buffers[bucket], blocks.codec.unit());
        buffer.resize(all.len() * unit, 0);
        let wire = &mut buffer[(own.start - all.start) * unit..][..own.len() * unit];
        blocks.fill(own, wire);
        Ok(())
    }

    fn send(&mut self, plan: &Plan, bucket: usize, _: &mut dyn Gradients<Self>) -> Result<()> {
        let (call, reducer) = (plan.call(bucket), codec(plan).reducer());
        let buffer = mem::take(&mut self.buffers[bucket]);
        let pending = self.group.start(buffer, move |group: &Group, buffer: &mut Vec<u8>| {
            group.all_reduce_bytes(call, reducer, buffer)
        })?;
        self.in_flight.push_back(pending);
        Ok(())
    }

    fn finish(&mut self, plan: &Plan, grads: &mut dyn Gradients<Self>) -> Result<f64> {
        let mut blocks = Blocks::new(&self.first_block, plan, grads);
        for (bucket, pending) in self.in_flight.drain(..).enumerate() {
            self.buffers[bucket] = pending.wait()?;
            blocks.drain(blocks.of(&plan.layout.buckets()[bucket]), &self.buffers[bucket]);
        }
        Ok(blocks.squares)
    }

    fn abandon(&mut self) {
        self.in_flight.clear();
    }

    /// Needs no bucket: each segment is packed, reduced and unpacked while it is in cache.
    fn average(&mut self, plan: &Plan, grads: &mut dyn Gradients<Self>) -> Result<f64> {
        let mut blocks = Blocks::new(&self.first_block, plan, grads);
        let units = blocks.of(&(0..plan.present.len())).len();
        self.group.all_reduce_staged(
            plan.whole_call(),
            blocks.codec.reducer(),
            units,
            &mut blocks,
        )?;
        Ok(blocks.squares)
    }
}

fn codec(plan: &Plan) -> Codec {
    Codec::new(plan.dtype, plan.wire.dtype(), plan.ranged)
}

/// A step's gradients, seen as the blocks of the wire.
struct Blocks<'a> {
    first_block: &'a [usize],
    plan: &'a Plan,
    codec: Codec,
    grads: &'a mut dyn Gradients<HostMemory>,
    /// Of all that has been unpacked.
    squares: f64,
}

impl<'a> Blocks<'a> {
    fn new(
        first_block: &'a [usize],
        plan: &'a Plan,
        grads: &'a mut dyn Gradients<HostMemory>,
    ) -> Self {
        Self { first_block, plan, codec: codec(plan), grads, squares: 0.0 }
    }

    fn of(&self, tensors: &Range<usize>) -> Range<usize> {
        self.first_block[tensors.start]..self.first_block[tensors.end]
    }

    /// Cuts `blocks` where tensors end. Gives each tensor, its bytes, and their bytes on the wire.
    fn pieces(
        &self,
        blocks: Range<usize>,
    ) -> impl Iterator<Item = (usize, Range<usize>, Range<usize>)> + use<'a> {
        let (first_block, lengths) = (self.first_block, self.plan.layout.lengths());
        let (size, unit) = (self.plan.dtype.size(), self.codec.unit());
        let first = first_block.partition_point(|&block| block <= blocks.start) - 1;
        let tensors = (first..lengths.len()).take_while(move |&at| first_block[at] < blocks.end);
        tensors.map(move |tensor| {
            let base = first_block[tensor];
            let (start, end) = (base.max(blocks.start), first_block[tensor + 1].min(blocks.end));
            let byte = |block: usize| ((block - base) * BLOCK).min(lengths[tensor]) * size;
            let wire = (start - blocks.start) * unit..(end - blocks.start) * unit;
            (tensor, byte(start)..byte(end), wire)
        })
    }
}

impl Staged for Blocks<'_> {
    fn fill(&mut self, blocks: Range<usize>, wire: &mut [u8]) {
        for (tensor, bytes, on_wire) in self.pieces(blocks) {
            let (wire, gradient) = (&mut wire[on_wire], &self.grads.view(tensor)[bytes]);
            match self.plan.present[tensor] {
                true => self.codec.pack(wire, gradient, self.plan.before),
                false => wire.fill(0),
            }
        }
    }

    fn drain(&mut self, blocks: Range<usize>, wire: &[u8]) {
        for (tensor, bytes, on_wire) in self.pieces(blocks) {
            let gradient = &mut self.grads.view(tensor)[bytes];
            self.codec.unpack(gradient, &wire[on_wire], self.plan.after, &mut self.squares);
        }
    }
}
