//! Collectives among the ranks of one node, in steps at the board. Ranks are numbered within it.

use std::ops::Range;

use super::chunks::{chunks, share, whole_units, within};
use super::shm::{Board, LONGEST_BROADCAST_STEP};
use super::{Op, within_pair};
use crate::error::Result;
use crate::simd::{self, Reducer};

/// A shorter step of a pipeline costs more than the overlap gains.
const SHORTEST_STEP: usize = 8 << 10;
/// Reading this much from the others is cheaper than the second step that dividing the work takes.
const WHOLE_READS: usize = 32 << 10;
const CACHE_LINE: usize = 64;

/// The bytes that a rank writes in one step.
#[inline]
pub(super) fn step_size(board: &Board) -> usize {
    if board.size() == 2 { within_pair::STEP } else { board.capacity() }
}

#[inline]
pub(super) fn all_reduce(
    board: &mut Board,
    op: &mut Op<'_>,
    reducer: Reducer,
    data: &mut [u8],
) -> Result<()> {
    let limit = if board.size() == 2 { within_pair::WHOLE_READS } else { WHOLE_READS };
    if data.len().saturating_mul(board.size() - 1) <= limit {
        reduce_whole(board, op, reducer, data, true)
    } else if board.size() == 2 {
        within_pair::all_reduce(board, op, reducer, data)
    } else {
        all_reduce_split(board, op, reducer, data)
    }
}

/// Every rank posts all of its data, and those that want the result reduce it all, in rank order.
#[inline]
pub(super) fn reduce_whole(
    board: &mut Board,
    op: &mut Op<'_>,
    reducer: Reducer,
    data: &mut [u8],
    wanted: bool,
) -> Result<()> {
    for chunk in chunks(data.len(), whole_units(step_size(board), reducer.unit())) {
        let (len, chunk) = (chunk.len(), &mut data[chunk]);
        simd::copy(board.outbox(len), chunk);
        board.meet(op)?;
        if wanted {
            let others = (0..board.size()).filter(|&rank| rank != board.rank());
            others.take(8).for_each(|rank| simd::prefetch(board.inbox(rank, len)));
            reducer.reduce(chunk, Some(board.rank()), board.size(), &|rank| board.inbox(rank, len));
        }
    }
    Ok(())
}

/// Reduce-scatter and all-gather in one pipeline, so that a rank moves the same bytes at any number
/// of ranks. Its outbox has a cell for each rank: input for the others' shares, and in its own cell
/// the result that it worked out a step ago.
fn all_reduce_split(
    board: &mut Board,
    op: &mut Op<'_>,
    reducer: Reducer,
    data: &mut [u8],
) -> Result<()> {
    let (me, size, len, unit) = (board.rank(), board.size(), data.len(), reducer.unit());
    let longest = share(len, unit, size, 0).len();
    let block = |rank: usize| (rank * longest).min(len)..((rank + 1) * longest).min(len);
    let cells = Cells::new(board, unit, longest);
    let mut reduced = 0..0;
    for fresh in chunks(longest, cells.payload).chain(std::iter::once(0..0)) {
        for rank in 0..size {
            let piece = &data[within(block(rank), if rank == me { &reduced } else { &fresh })];
            board.fill_outbox(cells.total, cells.start(rank), piece, rank);
        }
        board.meet(op)?;
        for rank in (me + 1..size).chain(0..me) {
            let piece = &mut data[within(block(rank), &reduced)];
            simd::copy(piece, &board.inbox(rank, cells.total)[cells.of(rank, piece.len())]);
        }
        let mine = &mut data[within(block(me), &fresh)];
        let cell = cells.of(me, mine.len());
        reducer.reduce(mine, Some(me), size, &|rank| &board.inbox(rank, cells.total)[cell.clone()]);
        reduced = fresh;
    }
    Ok(())
}

pub(super) fn reduce_scatter(
    board: &mut Board,
    op: &mut Op<'_>,
    reducer: Reducer,
    input: &[u8],
    output: &mut [u8],
) -> Result<()> {
    let (me, size, len) = (board.rank(), board.size(), output.len());
    let piece_for =
        |rank: usize, chunk: &Range<usize>| &input[within(rank * len..(rank + 1) * len, chunk)];
    // A rank leaves out its own cell.
    let cell_for = |reader: usize, writer: usize| reader - usize::from(reader > writer);
    let cells = Cells::with_count(board, size - 1, reducer.unit(), len);
    for chunk in chunks(len, cells.payload) {
        for rank in (0..size).filter(|&rank| rank != me) {
            let at = cells.start(cell_for(rank, me));
            board.fill_outbox(cells.total, at, piece_for(rank, &chunk), rank);
        }
        board.meet(op)?;
        reducer.reduce(&mut output[chunk.clone()], None, size, &|rank| match rank == me {
            true => piece_for(me, &chunk),
            false => &board.inbox(rank, cells.total)[cells.of(cell_for(me, rank), chunk.len())],
        });
    }
    Ok(())
}

/// Each rank's `input` goes to its `block` of everyone's `output`.
#[inline]
pub(super) fn all_gather(
    board: &mut Board,
    op: &mut Op<'_>,
    input: &[u8],
    output: &mut [u8],
    block: impl Fn(usize) -> Range<usize>,
) -> Result<()> {
    let (me, size) = (board.rank(), board.size());
    let longest = (0..size).map(|rank| block(rank).len()).max().unwrap_or(0);
    if size == 2
        && longest > within_pair::STEP
        && let Ok([mine, theirs]) = output.get_disjoint_mut([block(me), block(1 - me)])
    {
        return within_pair::all_gather(board, op, input, mine, theirs);
    }
    for chunk in chunks(longest, step_size(board)) {
        let mine = &input[within(0..input.len(), &chunk)];
        let kept = &mut output[within(block(me), &chunk)];
        if size == 2 {
            simd::copy_twice(&mut board.outbox(chunk.len())[..mine.len()], kept, mine);
        } else {
            board.fill_outbox(chunk.len(), 0, mine, me);
            simd::copy(kept, mine);
        }
        board.meet(op)?;
        for rank in (me + 1..size).chain(0..me) {
            let piece = &mut output[within(block(rank), &chunk)];
            simd::copy(piece, &board.inbox(rank, chunk.len())[..piece.len()]);
        }
    }
    Ok(())
}

#[inline]
pub(super) fn broadcast(
    board: &mut Board,
    op: &mut Op<'_>,
    data: &mut [u8],
    root: usize,
) -> Result<()> {
    // Several steps let the root write one part while the others read the last.
    let longest = if board.size() == 2 { within_pair::STEP } else { LONGEST_BROADCAST_STEP };
    let step = if board.size() == 2 {
        (data.len() / 4).next_multiple_of(SHORTEST_STEP).clamp(SHORTEST_STEP, longest)
    } else {
        longest
    };
    chunks(data.len(), step).try_for_each(|chunk| board.broadcast(op, &mut data[chunk], root))
}

/// An outbox divided into equal cells.
struct Cells {
    payload: usize,
    stride: usize,
    total: usize,
}

impl Cells {
    fn new(board: &Board, unit: usize, longest: usize) -> Self {
        Self::with_count(board, board.size(), unit, longest)
    }

    /// Cells for blocks of up to `longest` bytes. Those longer than a cache line start on one.
    fn with_count(board: &Board, count: usize, unit: usize, longest: usize) -> Self {
        let room = whole_units(step_size(board) / count, CACHE_LINE);
        let payload = whole_units(room, unit).min(longest);
        let stride =
            if payload < CACHE_LINE { payload } else { payload.next_multiple_of(CACHE_LINE) };
        Self { payload, stride, total: stride * count }
    }

    fn start(&self, index: usize) -> usize {
        index * self.stride
    }

    fn of(&self, index: usize, len: usize) -> Range<usize> {
        self.start(index)..self.start(index) + len
    }
}

#[cfg(test)]
mod tests {
    use crate::simd::BYTES_READ;
    use crate::{Error, ReduceOp};

    /// Once to post it, once to reduce its share from all ranks, and once to collect the result.
    #[test]
    fn in_a_large_all_reduce_a_rank_reads_the_message_three_times_at_any_size() {
        const BYTES: usize = 3 << 20;
        for size in [3, 4, 8, 32] {
            let reads = crate::spawn(size, |group| {
                group.all_reduce(&mut vec![1_u8; BYTES], ReduceOp::Sum)?;
                Ok::<_, Error>(BYTES_READ.get())
            });
            assert_eq!(reads.unwrap(), vec![3 * BYTES - BYTES / size; size]);
        }
    }
}
