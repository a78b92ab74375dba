//! Which tensors travel together. It depends on their lengths alone, so all ranks agree on it.

use std::ops::Range;

/// Smaller buckets cost more in latency than they gain in overlap.
const MIN_BUCKET: usize = 1 << 18;
/// Elements whose gradients and wire form still fit a GPU's L2 cache together.
const MAX_BUCKET: usize = 1 << 22;
/// The last bucket overlaps with nothing, so a model is cut into about this many at least.
const MIN_BUCKETS: usize = 8;
/// More elements than any memory holds, and few enough that no size in bytes overflows.
const MAX_ELEMENTS: usize = 1 << 48;

/// The tensors of a model, cut into buckets.
pub struct Layout {
    lengths: Vec<usize>,
    elements: usize,
    buckets: Vec<Range<usize>>,
}

impl Layout {
    /// `None` if the lengths add up to more than any memory holds.
    pub(crate) fn new(lengths: &[usize]) -> Option<Self> {
        let elements = lengths.iter().try_fold(0usize, |sum, &len| sum.checked_add(len));
        let elements = elements.filter(|&elements| elements <= MAX_ELEMENTS)?;
        let capacity = (elements / MIN_BUCKETS).clamp(MIN_BUCKET, MAX_BUCKET);
        let mut buckets = Vec::<Range<usize>>::new();
        let mut filled = 0;
        for (tensor, &len) in lengths.iter().enumerate().rev() {
            match buckets.last_mut() {
                Some(bucket) if filled == 0 || len == 0 || filled + len <= capacity => {
                    bucket.start = tensor;
                    filled += len;
                }
                _ => {
                    buckets.push(tensor..tensor + 1);
                    filled = len;
                }
            }
        }
        Some(Self { lengths: lengths.to_vec(), elements, buckets })
    }

    /// Elements in each tensor. Some may be zero.
    pub(crate) fn lengths(&self) -> &[usize] {
        &self.lengths
    }

    /// Elements in all tensors.
    pub(crate) fn elements(&self) -> usize {
        self.elements
    }

    /// The tensors of each bucket, in the order of sending: the last tensors go first, as a
    /// backward pass yields them. A tensor is never split.
    pub(crate) fn buckets(&self) -> &[Range<usize>] {
        &self.buckets
    }

    pub(crate) fn bucket_of(&self, tensor: usize) -> usize {
        self.buckets.partition_point(|bucket| bucket.start > tensor)
    }
}

/// A hash that is the same in every process and release of Rust.
pub(super) fn digest(words: impl IntoIterator<Item = u64>) -> u64 {
    words.into_iter().fold(1, |hash, word| {
        let product = u128::from(hash ^ word) * 0x9e37_79b9_7f4a_7c15;
        (product as u64 ^ (product >> 64) as u64).wrapping_add(1)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_cover_every_tensor_once_from_the_last_to_the_first() {
        let lengths = [0, 10, MAX_BUCKET * 9, 0, MAX_BUCKET / 2, MAX_BUCKET / 2, 1, 0];
        let layout = Layout::new(&lengths).unwrap();
        assert_eq!(layout.buckets(), [5..8, 3..5, 2..3, 0..2]);
        let buckets: Vec<_> = (0..lengths.len()).map(|tensor| layout.bucket_of(tensor)).collect();
        assert_eq!(buckets, [3, 3, 2, 1, 1, 0, 0, 0]);
    }

    #[test]
    fn impossible_lengths_are_refused() {
        assert!(Layout::new(&[usize::MAX, 2]).is_none());
        assert!(Layout::new(&[usize::MAX / 2]).is_none());
    }
}
