//! Dealing a dataset out to the ranks, and gathering per-row results back.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Group, Result};

/// One rank's rows of a dataset. Each row goes to exactly one rank: none is repeated as padding, so
/// shards may differ in length by one, or be empty. Making one needs no communication.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shard {
    rows: Vec<usize>,
    total: usize,
    rank: usize,
    size: usize,
}

impl Shard {
    /// Deals rows `0..total` in order.
    pub fn new(group: &Group, total: usize) -> Self {
        Self::deal(group, 0..total)
    }

    /// Deals rows `0..total` in an order that depends on `seed` and `epoch` alone: not on the number
    /// of ranks, the machine, or the release of this crate.
    pub fn shuffled(group: &Group, total: usize, seed: u64, epoch: u64) -> Self {
        let mut state = mix(mix(seed).wrapping_add(epoch));
        let mut order: Vec<_> = (0..total).collect();
        for last in (1..total).rev() {
            state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
            let pick = (u128::from(mix(state)) * (last as u128 + 1)) >> 64;
            order.swap(last, pick as usize);
        }
        Self::deal(group, order.into_iter())
    }

    fn deal(group: &Group, order: impl ExactSizeIterator<Item = usize>) -> Self {
        let (total, rank, size) = (order.len(), group.rank(), group.size());
        Self { rows: order.skip(rank).step_by(size).collect(), total, rank, size }
    }

    /// This rank's rows, as indices into the dataset.
    pub fn rows(&self) -> &[usize] {
        &self.rows
    }

    /// This rank's part of each batch of `global_batch` rows. Every rank gets the same number of
    /// parts, some perhaps empty, and together they are the batches that one process would see.
    pub fn batches(&self, global_batch: usize) -> Result<impl ExactSizeIterator<Item = &[usize]>> {
        if global_batch == 0 {
            return Err(Error::InvalidArgument("a batch needs at least one row".to_owned()));
        }
        let ours_before = move |batch: usize| {
            let dealt = batch.saturating_mul(global_batch).min(self.total);
            dealt.saturating_sub(self.rank).div_ceil(self.size)
        };
        let batches = 0..self.total.div_ceil(global_batch);
        Ok(batches.map(move |batch| &self.rows[ours_before(batch)..ours_before(batch + 1)]))
    }

    /// Takes one result for each of [`rows`](Self::rows), and gives every rank the results of the
    /// whole dataset in its own order. If the ranks' shards do not fit together, all get an error.
    pub fn gather<T: Serialize + DeserializeOwned>(
        &self,
        group: &Group,
        results: Vec<T>,
    ) -> Result<Vec<T>> {
        let invalid = |message| Err(Error::InvalidArgument(message));
        let shards = group.all_gather_values(&(self.total, self.rows.clone(), results))?;
        let total = shards[0].0;
        let mut ordered: Vec<_> = (0..total).map(|_| None).collect();
        for (rank, (their_total, rows, results)) in shards.into_iter().enumerate() {
            if their_total != total {
                return invalid(format!(
                    "the dataset has {total} rows on rank 0, but {their_total} on rank {rank}"
                ));
            }
            if results.len() != rows.len() {
                let (results, rows) = (results.len(), rows.len());
                return invalid(format!("rank {rank} gave {results} results for its {rows} rows"));
            }
            for (row, result) in rows.into_iter().zip(results) {
                if ordered[row].replace(result).is_some() {
                    return invalid(format!(
                        "rank {rank} has row {row} too: shards differ in group, seed or epoch"
                    ));
                }
            }
        }
        match ordered.iter().position(Option::is_none) {
            Some(row) => {
                invalid(format!("no rank has row {row}: shards differ in group, seed or epoch"))
            }
            None => Ok(ordered.into_iter().flatten().collect()),
        }
    }
}

/// The output function of SplitMix64.
fn mix(word: u64) -> u64 {
    let word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 31
}
