//! The collectives in which each pair of ranks has data of its own.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use super::Group;
use super::arguments::bytes;
use crate::call::{Call, Kind};
use crate::element::{DType, Plain, ReduceOp};
use crate::error::Result;
use crate::host::Blocks;
use crate::simd::Reducer;
use crate::sys::BytesMut;

impl Group {
    /// Gives `root` all the ranks' `input`, one after another in `output`. The other ranks' `output`
    /// is not used, and may be empty.
    pub fn gather<T: Plain>(&self, input: &[T], output: &mut [T], root: usize) -> Result<()> {
        let call = self.rooted(Call::of::<T>(Kind::Gather, input.len()), root)?;
        let block = size_of_val(input);
        let mut received = Blocks::Even(0);
        if self.rank() == root {
            self.check_blocks(call, "output", output.len(), input.len())?;
            received = Blocks::Even(block);
        }
        self.route(
            call,
            (bytes(input), Blocks::Only(root, block)),
            (BytesMut::new(output).get(), received),
        )
    }

    /// Gives each rank its block of the `input` of `root`. The other ranks' `input` is not used, and
    /// may be empty.
    pub fn scatter<T: Plain>(&self, input: &[T], output: &mut [T], root: usize) -> Result<()> {
        let call = self.rooted(Call::of::<T>(Kind::Scatter, output.len()), root)?;
        let block = size_of_val(output);
        let mut sent = Blocks::Even(0);
        if self.rank() == root {
            self.check_blocks(call, "input", input.len(), output.len())?;
            sent = Blocks::Even(block);
        }
        self.route(
            call,
            (bytes(input), sent),
            (BytesMut::new(output).get(), Blocks::Only(root, block)),
        )
    }

    /// Sends block `r` of `input` to rank `r`, and puts what rank `r` sends in block `r` of `output`.
    pub fn all_to_all<T: Plain>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        let call = Call::of::<T>(Kind::AllToAll, input.len());
        let block = input.len().div_ceil(self.size());
        self.check_blocks(call, "input", input.len(), block)?;
        self.check_blocks(call, "output", output.len(), block)?;
        let blocks = Blocks::Even(block * size_of::<T>());
        self.route(call, (bytes(input), blocks), (BytesMut::new(output).get(), blocks))
    }

    /// Like [`all_to_all`](Self::all_to_all), with `send_counts[r]` elements to rank `r` and
    /// `receive_counts[r]` from it.
    pub fn all_to_all_uneven<T: Plain>(
        &self,
        input: &[T],
        send_counts: &[usize],
        output: &mut [T],
        receive_counts: &[usize],
    ) -> Result<()> {
        let call = Call::of::<T>(Kind::AllToAllUneven, 0);
        let sent = self.offsets(call, "input", input.len(), send_counts, size_of::<T>())?;
        let received =
            self.offsets(call, "output", output.len(), receive_counts, size_of::<T>())?;
        let mut output = BytesMut::new(output);
        let (input, output) =
            ((bytes(input), Blocks::Uneven(&sent)), (output.get(), Blocks::Uneven(&received)));
        self.route_counted(call, [send_counts, receive_counts], input, output)
    }

    fn route(
        &self,
        call: Call,
        input: (&[u8], Blocks<'_>),
        output: (&mut [u8], Blocks<'_>),
    ) -> Result<()> {
        self.run(call, |engine, op| engine.all_to_all(op, input, output)).map(drop)
    }

    /// With empty blocks, it only compares the call and its counts.
    pub(crate) fn route_counted(
        &self,
        call: Call,
        [send_counts, receive_counts]: [&[usize]; 2],
        input: (&[u8], Blocks<'_>),
        output: (&mut [u8], Blocks<'_>),
    ) -> Result<()> {
        let run = self.run(call, |engine, op| {
            // Each pair's count is added by its sender and taken away by its receiver. Only when some
            // differ do all pairs have to talk, to find out which.
            let (rank, mut balance) = (self.rank(), 0_u64);
            let hash =
                |pair| BuildHasherDefault::<DefaultHasher>::new().hash_one::<[usize; 3]>(pair);
            for (peer, (&sent, &received)) in send_counts.iter().zip(receive_counts).enumerate() {
                balance = balance
                    .wrapping_add(hash([rank, peer, sent]))
                    .wrapping_sub(hash([peer, rank, received]));
            }
            let sum = Reducer::new(DType::U64, ReduceOp::Sum).expect("integers have a sum");
            engine.all_reduce(op, sum, bytemuck::bytes_of_mut(&mut balance))?;
            if balance != 0 {
                let (mut given, words) =
                    (vec![0_usize; self.size()], Blocks::Even(size_of::<usize>()));
                let given_bytes = bytemuck::cast_slice_mut(&mut given);
                engine.all_to_all(op, (bytes(send_counts), words), (given_bytes, words))?;
                self.compare_counts(op, &given, receive_counts)?;
            }
            engine.all_to_all(op, input, output)
        });
        run.map(drop)
    }
}
