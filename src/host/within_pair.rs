//! Faster forms for a node of two ranks, in which a slot has one reader, who can answer in place.
//!
//! Each cache line of a slot then changes hands once per step, and carries data both ways.

use super::Op;
use super::chunks::{chunks, share, whole_units, within};
use super::shm::Board;
use crate::error::Result;
use crate::simd::{self, Reducer};

/// Small enough to be still in cache when its slot is written again.
pub(super) const STEP: usize = 64 << 10;

/// Up to here, one step in which each rank reads everything is quicker than two.
pub(super) const WHOLE_READS: usize = 16 << 10;

/// Each rank reduces half of the data, and leaves the result in the slot that brought the input.
pub(super) fn all_reduce(
    board: &mut Board,
    op: &mut Op<'_>,
    reducer: Reducer,
    data: &mut [u8],
) -> Result<()> {
    let half = share(data.len(), reducer.unit(), 2, 0).len();
    let (low, high) = data.split_at_mut(half);
    let (mine, mut unsent) = if board.rank() == 0 { (low, high) } else { (high, low) };
    let mut sent: &mut [u8] = &mut [];
    for chunk in chunks(half, whole_units(STEP, reducer.unit())) {
        let next;
        (next, unsent) = unsent.split_at_mut(chunk.len().min(unsent.len()));
        simd::relay(sent, board.outbox(STEP), next, None);
        sent = next;
        board.meet(op)?;
        let range = within(0..mine.len(), &chunk);
        let input = &mut board.outbox(STEP)[..range.len()];
        simd::prefetch(input);
        reducer.reduce_pair(&mut mine[range], input);
        board.meet(op)?;
    }
    simd::copy(sent, &board.inbox(1 - board.rank(), STEP)[..sent.len()]);
    Ok(())
}

/// `mine` and `theirs` are the two blocks of the output.
pub(super) fn all_gather(
    board: &mut Board,
    op: &mut Op<'_>,
    input: &[u8],
    mine: &mut [u8],
    theirs: &mut [u8],
) -> Result<()> {
    let mut awaited = 0..0;
    for chunk in chunks(mine.len().max(theirs.len()), STEP) {
        let next = within(0..input.len(), &chunk);
        simd::relay(
            &mut theirs[awaited],
            board.outbox(STEP),
            &input[next.clone()],
            Some(&mut mine[next]),
        );
        awaited = within(0..theirs.len(), &chunk);
        board.meet(op)?;
    }
    simd::copy(&mut theirs[awaited.clone()], &board.inbox(1 - board.rank(), STEP)[..awaited.len()]);
    Ok(())
}
