//! The collectives that reduce or spread the same data to every rank.

use super::Group;
use super::arguments::bytes;
use crate::call::{Call, Kind};
use crate::element::{Element, Plain, ReduceOp};
use crate::error::{Cause, Result};
use crate::host::{Blocks, Engine, Op, Staged};
use crate::simd::Reducer;
use crate::sys::BytesMut;

impl Group {
    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        self.run(Call::new(Kind::Barrier), Engine::agree).map(drop)
    }

    /// Reduces `data` over all ranks, element by element and in place. Every rank gets the same bits.
    #[inline]
    pub fn all_reduce<T: Element>(&self, data: &mut [T], op: ReduceOp) -> Result<()> {
        self.all_reduce_as(Kind::AllReduce, data, op)
    }

    /// An all-reduce that is part of another `kind` of call, and so cannot pair with a user's own.
    #[inline]
    pub(crate) fn all_reduce_as<T: Element>(
        &self,
        kind: Kind,
        data: &mut [T],
        op: ReduceOp,
    ) -> Result<()> {
        let call = Call::of::<T>(kind, data.len()).op(op);
        self.all_reduce_bytes(call, self.reducer(call, T::DTYPE, op)?, BytesMut::new(data).get())
    }

    /// Like [`all_reduce`](Self::all_reduce), but only the `data` of `root` changes.
    pub fn reduce<T: Element>(&self, data: &mut [T], op: ReduceOp, root: usize) -> Result<()> {
        let call = self.rooted(Call::of::<T>(Kind::Reduce, data.len()).op(op), root)?;
        self.reduce_bytes(call, self.reducer(call, T::DTYPE, op)?, BytesMut::new(data).get(), root)
    }

    /// Reduces `input`, which has a block for each rank, and gives each rank its block as `output`.
    pub fn reduce_scatter<T: Element>(
        &self,
        input: &[T],
        output: &mut [T],
        op: ReduceOp,
    ) -> Result<()> {
        let call = Call::of::<T>(Kind::ReduceScatter, output.len()).op(op);
        self.check_blocks(call, "input", input.len(), output.len())?;
        let reducer = self.reducer(call, T::DTYPE, op)?;
        self.reduce_scatter_bytes(call, reducer, bytes(input), BytesMut::new(output).get())
    }

    /// Copies the `data` of `root` to every other rank.
    #[inline]
    pub fn broadcast<T: Plain>(&self, data: &mut [T], root: usize) -> Result<()> {
        let call = self.rooted(Call::of::<T>(Kind::Broadcast, data.len()), root)?;
        self.broadcast_bytes(call, BytesMut::new(data).get(), root)
    }

    /// Gives every rank all the ranks' `input`, one after another in `output`.
    #[inline]
    pub fn all_gather<T: Plain>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        let call = Call::of::<T>(Kind::AllGather, input.len());
        self.check_blocks(call, "output", output.len(), input.len())?;
        self.all_gather_bytes(call, bytes(input), BytesMut::new(output).get())
    }

    /// Like [`all_gather`](Self::all_gather), where rank `r` gives `counts[r]` elements.
    pub fn all_gather_uneven<T: Plain>(
        &self,
        input: &[T],
        output: &mut [T],
        counts: &[usize],
    ) -> Result<()> {
        let call = Call::of::<T>(Kind::AllGatherUneven, output.len());
        let offsets = self.offsets(call, "output", output.len(), counts, size_of::<T>())?;
        self.check_length(call, "input", input.len(), counts[self.rank()], "this rank's count")?;
        self.all_gather_uneven_bytes(
            call,
            counts,
            bytes(input),
            BytesMut::new(output).get(),
            &offsets,
        )
    }

    pub(crate) fn all_reduce_bytes(
        &self,
        call: Call,
        reducer: Reducer,
        data: &mut [u8],
    ) -> Result<()> {
        self.run(call, |engine, op| engine.all_reduce(op, reducer, data)).map(drop)
    }

    /// One all-reduce of `units` units, which `data` converts in cache on their way in and out.
    pub(crate) fn all_reduce_staged(
        &self,
        call: Call,
        reducer: Reducer,
        units: usize,
        data: &mut dyn Staged,
    ) -> Result<()> {
        self.run(call, |engine, op| engine.all_reduce_staged(op, reducer, units, data)).map(drop)
    }

    fn reduce_bytes(
        &self,
        call: Call,
        reducer: Reducer,
        data: &mut [u8],
        root: usize,
    ) -> Result<()> {
        self.run(call, |engine, op| engine.reduce(op, reducer, data, root)).map(drop)
    }

    fn reduce_scatter_bytes(
        &self,
        call: Call,
        reducer: Reducer,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<()> {
        self.run(call, |engine, op| engine.reduce_scatter(op, reducer, input, output)).map(drop)
    }

    fn broadcast_bytes(&self, call: Call, data: &mut [u8], root: usize) -> Result<()> {
        self.run(call, |engine, op| engine.broadcast(op, data, root)).map(drop)
    }

    pub(super) fn all_gather_bytes(
        &self,
        call: Call,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<()> {
        self.run(call, |engine, op| engine.all_gather(op, input, output, Blocks::Even(input.len())))
            .map(drop)
    }

    /// With no bytes and `offsets` of zero, it only compares the call and its counts.
    pub(crate) fn all_gather_uneven_bytes(
        &self,
        call: Call,
        counts: &[usize],
        input: &[u8],
        output: &mut [u8],
        offsets: &[usize],
    ) -> Result<()> {
        let run = self.run(call, |engine, op| {
            let mut given = vec![0_usize; counts.len()];
            let (mine, all) =
                (bytemuck::bytes_of(&counts[self.rank()]), bytemuck::cast_slice_mut(&mut given));
            engine.all_gather(op, mine, all, Blocks::Even(mine.len()))?;
            self.compare_counts(op, &given, counts)?;
            engine.all_gather(op, input, output, Blocks::Uneven(offsets))
        });
        run.map(drop)
    }

    /// Fails the group unless each rank gives this one what it expects. The steps after it check the
    /// call again, so no rank can finish once one has failed here.
    pub(super) fn compare_counts(
        &self,
        op: &mut Op<'_>,
        given: &[usize],
        expected: &[usize],
    ) -> Result<()> {
        op.forget_agreement();
        let Some(peer) = given.iter().zip(expected).position(|(given, expected)| given != expected)
        else {
            return Ok(());
        };
        let (watch, rank) = (op.watch(), self.rank());
        let name = watch.call.name;
        let theirs = format!("{name}(giving {} elements to rank {rank})", given[peer]);
        let ours = format!("{name}(expecting {} elements from rank {peer})", expected[peer]);
        Err(watch.fail(Cause::mismatch(watch.call.number, [(peer, theirs), (rank, ours)])))
    }
}
