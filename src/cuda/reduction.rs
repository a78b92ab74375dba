//! Queues NCCL's operations in stream order, and makes its reductions keep the numeric contract.

use super::buffer::Span;
use super::communicator::{Communicator, Operation};
use super::device::{Bound, Event, Memory, Stream};
use super::kernels::{Form, Restated, THREADS};
use crate::element::{DType, ReduceOp};
use crate::error::{CudaError, Result};

const SCRATCH_BYTES: usize = 8 << 20;

/// Which ranks get a reduction's result.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Target {
    All,
    Root(usize),
    /// Each rank gets its own piece.
    Scattered,
}

impl Target {
    /// How many times longer the input is than the output.
    pub(super) fn pieces(self, ranks: usize) -> usize {
        if self == Self::Scattered { ranks } else { 1 }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Reduction {
    pub(crate) from: Span,
    pub(crate) to: Span,
    pub(crate) dtype: DType,
    pub(crate) op: ReduceOp,
    pub(crate) target: Target,
}

/// A communicator's working memory, of a fixed size.
pub(crate) struct Scratch {
    memory: Memory,
    /// Calls may come on any stream, so each use follows the last.
    last_use: Event,
}

impl Scratch {
    pub(crate) fn new(device: &Bound<'_>) -> Result<Self, CudaError> {
        Ok(Self { memory: device.allocate(SCRATCH_BYTES)?, last_use: device.event()? })
    }
}

/// What one call queues its work through.
pub(crate) struct Queue<'a> {
    pub(crate) device: &'a Bound<'a>,
    pub(crate) stream: Stream,
    pub(crate) communicator: &'a Communicator,
    pub(crate) scratch: &'a Scratch,
    /// Waits until the communicator is ready.
    pub(crate) settle: &'a mut dyn FnMut() -> Result<()>,
}

impl Queue<'_> {
    /// Runs the operations as one. NCCL launches from a thread of its own, so nothing else may go
    /// on the stream until it has.
    pub(crate) fn run(&mut self, operations: &[Operation]) -> Result<()> {
        if self.communicator.start(operations, self.stream)? { Ok(()) } else { (self.settle)() }
    }

    /// Holds the stream until every rank's has come as far.
    pub(crate) fn barrier(&mut self) -> Result<()> {
        self.with_scratch(|queue, scratch| {
            let byte = scratch.slice(0, 1);
            queue.reduce_as_it_is(Reduction {
                from: byte,
                to: byte,
                dtype: DType::U8,
                op: ReduceOp::Max,
                target: Target::All,
            })
        })
    }

    /// NCCL connects each algorithm on first use, and makes the host wait for the peers when it
    /// does. This has it do so now, for those that a small and a large message take.
    pub(crate) fn warm_up(&mut self) -> Result<()> {
        self.with_scratch(|queue, scratch| {
            let sizes = [4, 128 << 10, 1 << 20];
            queue.device.zero(scratch.slice(0, sizes[2]), queue.stream)?;
            for bytes in sizes {
                let span = scratch.slice(0, bytes);
                queue.reduce_as_it_is(Reduction {
                    from: span,
                    to: span,
                    dtype: DType::F32,
                    op: ReduceOp::Sum,
                    target: Target::All,
                })?;
            }
            let from = scratch.slice(queue.communicator.rank, 1);
            queue.run(&[Operation::AllGather { from, to: scratch }])
        })
    }

    pub(crate) fn reduce(&mut self, reduction: Reduction) -> Result<()> {
        use DType::{Bf16, Bool, F16, F32, F64, I8, I32, I64, U8, U32, U64};
        use ReduceOp::{Avg, Max, Min, Product, Sum};
        let (form, wide, words) = match (reduction.dtype, reduction.op) {
            (Bool, Sum) => return self.reduce_as_it_is(Reduction { op: Max, ..reduction }),
            (Bool, Product) => return self.reduce_as_it_is(Reduction { op: Min, ..reduction }),
            (F16 | Bf16 | F32, Min) => (Form::Least, U32, 1),
            (F16 | Bf16 | F32, Max) => (Form::Greatest, U32, 1),
            (F64, Min) => (Form::Least, U64, 1),
            (F64, Max) => (Form::Greatest, U64, 1),
            (I8, Avg) => (Form::SignedMean, I32, 1),
            (U8, Avg) => (Form::UnsignedMean, I32, 1),
            (I32, Avg) => (Form::SignedMean, I64, 1),
            (U32, Avg) => (Form::UnsignedMean, I64, 1),
            (I64, Avg) => (Form::SignedMean, I64, 2),
            (U64, Avg) => (Form::UnsignedMean, I64, 2),
            _ => return self.reduce_as_it_is(reduction),
        };
        self.with_scratch(|queue, scratch| {
            queue.reduce_restated(reduction, form, (wide, words), scratch)
        })
    }

    fn reduce_as_it_is(&mut self, reduction: Reduction) -> Result<()> {
        self.run(&[Operation::Reduce(reduction)])
    }

    /// Turns each element into `words` integers of type `wide` in the scratch memory, reduces
    /// those, and turns them back. See `kernels/exact.cuh`.
    fn reduce_restated(
        &mut self,
        reduction: Reduction,
        form: Form,
        (wide, words): (DType, usize),
        scratch: Span,
    ) -> Result<()> {
        let Reduction { from, to, dtype, op, target } = reduction;
        let (device, rank, ranks) = (self.device, self.communicator.rank, self.communicator.size);
        let (pieces, width, total) =
            (target.pieces(ranks), wide.size() * words, to.bytes / dtype.size());
        let from = from.slice(0, to.bytes * pieces);
        let most = scratch.bytes / width / pieces;
        for start in (0..total).step_by(most) {
            let (count, offset) = (most.min(total - start), (start * dtype.size()) as u64);
            let all = scratch.slice(0, pieces * count * width);
            let own = all.slice(rank % pieces * count * width, count * width);
            let input = Restated {
                data: from.address + offset,
                wide: all.address,
                stride: total as u64,
                infinity: infinity(dtype),
                count: count as u32,
                pieces: pieces as u32,
                bytes: dtype.size() as u32,
                wide_bytes: wide.size() as u32,
                form,
                ranks: ranks as u32,
            };
            let blocks = (count * pieces).div_ceil(THREADS);
            // SAFETY: it reads `count` elements of each piece of `from`, and writes `all`.
            unsafe { device.launch(&device.kernels().restate, blocks, input, self.stream) }?;
            let op = if op == ReduceOp::Avg { ReduceOp::Sum } else { op };
            self.reduce_as_it_is(Reduction { from: all, to: own, dtype: wide, op, target })?;
            if !matches!(target, Target::Root(root) if root != rank) {
                let output = Restated { data: to.address + offset, wide: own.address, ..input };
                let blocks = count.div_ceil(THREADS);
                // SAFETY: it reads `own`, and writes `count` elements of `to`.
                unsafe { device.launch(&device.kernels().conclude, blocks, output, self.stream) }?;
            }
        }
        Ok(())
    }

    fn with_scratch(&mut self, work: impl FnOnce(&mut Self, Span) -> Result<()>) -> Result<()> {
        self.device.follow(self.stream, &self.scratch.last_use)?;
        work(self, self.scratch.memory.span)?;
        Ok(self.device.record(&self.scratch.last_use, self.stream)?)
    }
}

fn infinity(dtype: DType) -> u64 {
    match dtype {
        DType::F16 => half::f16::INFINITY.to_bits().into(),
        DType::Bf16 => half::bf16::INFINITY.to_bits().into(),
        DType::F32 => f32::INFINITY.to_bits().into(),
        _ => f64::INFINITY.to_bits(),
    }
}
