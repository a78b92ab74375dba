//! Cutting buffers into pieces, alike on every rank.

use std::ops::Range;

/// Consecutive ranges of at most `size`. Nothing gives one empty range, because a call with no data
/// still has to be checked.
#[inline]
pub(super) fn chunks(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    let first = 0..len.min(size);
    std::iter::successors(Some(first), move |last| {
        (last.end < len).then(|| last.end..len.min(last.end + size))
    })
}

/// The largest multiple of `unit` within `limit`.
#[inline]
pub(super) fn whole_units(limit: usize, unit: usize) -> usize {
    if unit.is_power_of_two() { limit & !(unit - 1) } else { limit - limit % unit }
}

/// Share `index` of `len` bytes divided among `count`, in whole units. The first is the longest.
pub(super) fn share(len: usize, unit: usize, count: usize, index: usize) -> Range<usize> {
    let size = (len / unit).div_ceil(count) * unit;
    (index * size).min(len)..((index + 1) * size).min(len)
}

/// The part of `block` that `part`, counted from its start, covers.
#[inline]
pub(super) fn within(block: Range<usize>, part: &Range<usize>) -> Range<usize> {
    (block.start + part.start).min(block.end)..(block.start + part.end).min(block.end)
}

/// How a buffer is divided among the ranks, in rank order.
#[derive(Clone, Copy)]
pub(crate) enum Blocks<'a> {
    /// This many bytes each.
    Even(usize),
    /// Where each starts, and then where the last ends.
    Uneven(&'a [usize]),
    /// This rank has this many bytes, and the others none.
    Only(usize, usize),
}

impl Blocks<'_> {
    #[inline]
    pub(super) fn of(self, rank: usize) -> Range<usize> {
        match self {
            Self::Even(size) => rank * size..(rank + 1) * size,
            Self::Uneven(offsets) => offsets[rank]..offsets[rank + 1],
            Self::Only(owner, size) => 0..if rank == owner { size } else { 0 },
        }
    }

    /// The blocks of `buffer`, for `ranks` ranks.
    pub(super) fn split(
        self,
        mut buffer: &mut [u8],
        ranks: usize,
    ) -> impl Iterator<Item = &mut [u8]> {
        (0..ranks).map_while(move |rank| buffer.split_off_mut(..self.of(rank).len()))
    }
}
