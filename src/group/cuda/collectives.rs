//! The collectives. Their arguments mean what those of [`Group`](crate::Group)'s do.

use cudarc::driver::{DevicePtr, DevicePtrMut};

use super::check::Check;
use super::{CudaGroup, Work};
use crate::call::{Call, Kind};
use crate::cuda::{Operation, Reduction, Span, Target};
use crate::element::{DType, Element, Plain, ReduceOp};
use crate::error::Result;

impl CudaGroup {
    /// Holds the stream until every rank's stream has come to this call.
    pub fn barrier(&self) -> Result<Work> {
        self.submit(Call::new(Kind::Barrier), |queue| queue.barrier())
    }

    /// Reduces `data` over all ranks, element by element and in place.
    pub fn all_reduce<T: Element>(
        &self,
        data: &mut impl DevicePtrMut<T>,
        op: ReduceOp,
    ) -> Result<Work> {
        let call = Call::of::<T>(Kind::AllReduce, data.len());
        let data = self.write(call, data)?;
        self.reduction(call, (data.span, data.span), T::DTYPE, op, Target::All)
    }

    /// Like [`all_reduce`](Self::all_reduce), but only the `data` of `root` changes.
    pub fn reduce<T: Element>(
        &self,
        data: &mut impl DevicePtrMut<T>,
        op: ReduceOp,
        root: usize,
    ) -> Result<Work> {
        let call = self.group.rooted(Call::of::<T>(Kind::Reduce, data.len()), root)?;
        let data = self.write(call, data)?;
        self.reduction(call, (data.span, data.span), T::DTYPE, op, Target::Root(root))
    }

    /// Reduces `input`, which has a block for each rank, and gives each rank its block as `output`.
    /// Raw buffers may overlap only so that `output` is this rank's block of `input`.
    pub fn reduce_scatter<T: Element>(
        &self,
        input: &impl DevicePtr<T>,
        output: &mut impl DevicePtrMut<T>,
        op: ReduceOp,
    ) -> Result<Work> {
        let call = Call::of::<T>(Kind::ReduceScatter, output.len());
        self.group.check_blocks(call, "input", input.len(), output.len())?;
        let (input, output) = (self.read(call, input)?, self.write(call, output)?);
        self.check_apart(call, input.span, output.span, Some(self.rank() * output.span.bytes()))?;
        self.reduction(call, (input.span, output.span), T::DTYPE, op, Target::Scattered)
    }

    /// Copies the `data` of `root` to every other rank.
    pub fn broadcast<T: Plain>(
        &self,
        data: &mut impl DevicePtrMut<T>,
        root: usize,
    ) -> Result<Work> {
        let call = self.group.rooted(Call::of::<T>(Kind::Broadcast, data.len()), root)?;
        let data = self.write(call, data)?;
        self.run(call, &[Operation::Broadcast { from: data.span, to: data.span, root }])
    }

    /// Gives every rank all the ranks' `input`, one after another in `output`. Raw buffers may
    /// overlap only so that `input` is this rank's block of `output`.
    pub fn all_gather<T: Plain>(
        &self,
        input: &impl DevicePtr<T>,
        output: &mut impl DevicePtrMut<T>,
    ) -> Result<Work> {
        let call = Call::of::<T>(Kind::AllGather, input.len());
        self.group.check_blocks(call, "output", output.len(), input.len())?;
        let (input, output) = (self.read(call, input)?, self.write(call, output)?);
        self.check_apart(call, output.span, input.span, Some(self.rank() * input.span.bytes()))?;
        self.run(call, &[Operation::AllGather { from: input.span, to: output.span }])
    }

    /// Like [`all_gather`](Self::all_gather), where rank `r` gives `counts[r]` elements.
    pub fn all_gather_uneven<T: Plain>(
        &self,
        input: &impl DevicePtr<T>,
        output: &mut impl DevicePtrMut<T>,
        counts: &[usize],
    ) -> Result<Work> {
        let call = Call::of::<T>(Kind::AllGatherUneven, output.len());
        let offsets = self.group.offsets(call, "output", output.len(), counts, size_of::<T>())?;
        self.group.check_length(
            call,
            "input",
            input.len(),
            counts[self.rank()],
            "this rank's count",
        )?;
        let (input, output) = (self.read(call, input)?, self.write(call, output)?);
        self.check_apart(call, output.span, input.span, Some(offsets[self.rank()]))?;
        let blocks = uneven_blocks(output.span, &offsets).enumerate();
        let operations: Vec<_> =
            blocks.map(|(root, to)| Operation::Broadcast { from: input.span, to, root }).collect();
        let check = Check::AllGatherUneven(call, counts.to_vec());
        self.submit_checked(call.name(), check, |queue| queue.run(&operations))
    }

    /// Gives `root` all the ranks' `input`, one after another in `output`. The other ranks' `output`
    /// is not used, and may be empty.
    pub fn gather<T: Plain>(
        &self,
        input: &impl DevicePtr<T>,
        output: &mut impl DevicePtrMut<T>,
        root: usize,
    ) -> Result<Work> {
        let call = self.group.rooted(Call::of::<T>(Kind::Gather, input.len()), root)?;
        let input = self.read(call, input)?;
        let send = Operation::Send { from: input.span, peer: root };
        if self.rank() != root {
            return self.run(call, &[send]);
        }
        self.group.check_blocks(call, "output", output.len(), input.len)?;
        let output = self.write(call, output)?;
        self.check_apart(call, output.span, input.span, Some(root * input.span.bytes()))?;
        self.run(call, &receives(self.blocks(output.span)).chain([send]).collect::<Vec<_>>())
    }

    /// Gives each rank its block of the `input` of `root`. The other ranks' `input` is not used, and
    /// may be empty.
    pub fn scatter<T: Plain>(
        &self,
        input: &impl DevicePtr<T>,
        output: &mut impl DevicePtrMut<T>,
        root: usize,
    ) -> Result<Work> {
        let call = self.group.rooted(Call::of::<T>(Kind::Scatter, output.len()), root)?;
        let output = self.write(call, output)?;
        let receive = Operation::Receive { to: output.span, peer: root };
        if self.rank() != root {
            return self.run(call, &[receive]);
        }
        self.group.check_blocks(call, "input", input.len(), output.len)?;
        let input = self.read(call, input)?;
        self.check_apart(call, input.span, output.span, Some(root * output.span.bytes()))?;
        self.run(call, &sends(self.blocks(input.span)).chain([receive]).collect::<Vec<_>>())
    }

    /// Sends block `r` of `input` to rank `r`, and puts what rank `r` sends in block `r` of `output`.
    pub fn all_to_all<T: Plain>(
        &self,
        input: &impl DevicePtr<T>,
        output: &mut impl DevicePtrMut<T>,
    ) -> Result<Work> {
        let call = Call::of::<T>(Kind::AllToAll, input.len());
        let block = input.len().div_ceil(self.size());
        self.group.check_blocks(call, "input", input.len(), block)?;
        self.group.check_blocks(call, "output", output.len(), block)?;
        let (input, output) = (self.read(call, input)?, self.write(call, output)?);
        self.check_apart(call, input.span, output.span, None)?;
        let operations = sends(self.blocks(input.span)).chain(receives(self.blocks(output.span)));
        self.run(call, &operations.collect::<Vec<_>>())
    }

    /// Like [`all_to_all`](Self::all_to_all), with `send_counts[r]` elements to rank `r` and
    /// `receive_counts[r]` from it.
    pub fn all_to_all_uneven<T: Plain>(
        &self,
        input: &impl DevicePtr<T>,
        send_counts: &[usize],
        output: &mut impl DevicePtrMut<T>,
        receive_counts: &[usize],
    ) -> Result<Work> {
        let call = Call::of::<T>(Kind::AllToAllUneven, 0);
        let sent = self.group.offsets(call, "input", input.len(), send_counts, size_of::<T>())?;
        let received =
            self.group.offsets(call, "output", output.len(), receive_counts, size_of::<T>())?;
        let (input, output) = (self.read(call, input)?, self.write(call, output)?);
        self.check_apart(call, input.span, output.span, None)?;
        let operations = sends(uneven_blocks(input.span, &sent))
            .chain(receives(uneven_blocks(output.span, &received)));
        let mut operations: Vec<_> = operations.collect();
        if send_counts[self.rank()] != receive_counts[self.rank()] {
            // NCCL would copy past the shorter one. The check reports it.
            operations.clear();
        }
        let check = Check::AllToAllUneven(call, [send_counts.to_vec(), receive_counts.to_vec()]);
        self.submit_checked(call.name(), check, |queue| queue.run(&operations))
    }

    fn run(&self, call: Call, operations: &[Operation]) -> Result<Work> {
        self.submit(call, |queue| queue.run(operations))
    }

    fn reduction(
        &self,
        call: Call,
        (from, to): (Span, Span),
        dtype: DType,
        op: ReduceOp,
        target: Target,
    ) -> Result<Work> {
        // The host's reducer exists for exactly the pairs that the contract allows.
        self.group.reducer(call, dtype, op)?;
        self.submit(call.op(op), |queue| queue.reduce(Reduction { from, to, dtype, op, target }))
    }

    /// Raw buffers can overlap, which NCCL gets right only where `part` starts at `in_place`.
    fn check_apart(
        &self,
        call: Call,
        whole: Span,
        part: Span,
        in_place: Option<usize>,
    ) -> Result<()> {
        if !whole.overlaps(part)
            || in_place.is_some_and(|start| whole.slice(start, part.bytes()) == part)
        {
            return Ok(());
        }
        let unless =
            if in_place.is_some() { ", and one is not this rank's block of the other" } else { "" };
        Err(self.reject(call, &format!("the input and the output overlap{unless}")))
    }

    fn blocks(&self, whole: Span) -> impl Iterator<Item = Span> {
        let bytes = whole.bytes() / self.size();
        (0..self.size()).map(move |rank| whole.slice(rank * bytes, bytes))
    }
}

fn uneven_blocks(whole: Span, offsets: &[usize]) -> impl Iterator<Item = Span> {
    offsets.windows(2).map(move |ends| whole.slice(ends[0], ends[1] - ends[0]))
}

fn sends(blocks: impl Iterator<Item = Span>) -> impl Iterator<Item = Operation> {
    blocks.enumerate().map(|(peer, from)| Operation::Send { from, peer })
}

fn receives(blocks: impl Iterator<Item = Span>) -> impl Iterator<Item = Operation> {
    blocks.enumerate().map(|(peer, to)| Operation::Receive { to, peer })
}
