//! Mean and variance across ranks, by the pairwise update of Chan, Golub and LeVeque. Unlike sums
//! of squares, it stays accurate when the mean is far larger than the spread.

use std::iter;

use crate::{Error, Group, Result};

/// The mean and variance of each channel over some rows, as synchronised batch norm needs them.
#[derive(Clone, Debug, PartialEq)]
pub struct Moments {
    count: usize,
    mean: Vec<f64>,
    variance: Vec<f64>,
}

impl Moments {
    /// From the mean and biased variance of `count` rows. With no rows, only their length matters.
    pub fn new<T: Copy + Into<f64>>(count: usize, mean: &[T], variance: &[T]) -> Result<Self> {
        if mean.len() != variance.len() {
            let (means, variances) = (mean.len(), variance.len());
            return Err(Error::InvalidArgument(format!(
                "{means} means, but {variances} variances"
            )));
        }
        let mut moments = Self::of_no_rows(mean.len());
        moments.absorb(count, mean.iter().zip(variance).map(|(&m, &v)| (m.into(), v.into())));
        Ok(moments)
    }

    /// From `values`: any number of rows, one after another, of `channels` values each.
    pub fn of<T: Copy + Into<f64>>(values: &[T], channels: usize) -> Result<Self> {
        if channels == 0 || !values.len().is_multiple_of(channels) {
            let message = format!("{} values are not rows of {channels} channels", values.len());
            return Err(Error::InvalidArgument(message));
        }
        let mut moments = Self::of_no_rows(channels);
        for row in values.chunks_exact(channels) {
            moments.absorb(1, row.iter().map(|&value| (value.into(), 0.0)));
        }
        Ok(moments)
    }

    /// The moments of all ranks' rows together, with the same bits on each, in one collective.
    pub fn merged(&self, group: &Group) -> Result<Self> {
        let ours = [&[self.count as f64][..], &self.mean, &self.variance].concat();
        let mut all = vec![0.0; ours.len() * group.size()];
        group.all_gather(&ours, &mut all)?;
        let mut merged = Self::of_no_rows(self.mean.len());
        for theirs in all.chunks_exact(ours.len()) {
            let (mean, variance) = theirs[1..].split_at(self.mean.len());
            merged.absorb(theirs[0] as usize, iter::zip(mean, variance).map(|(&m, &v)| (m, v)));
        }
        Ok(merged)
    }

    /// The number of rows.
    pub fn count(&self) -> usize {
        self.count
    }

    /// Each channel's mean; zero if there are no rows.
    pub fn mean(&self) -> &[f64] {
        &self.mean
    }

    /// Each channel's biased variance, which divides by the count; zero if there are no rows.
    pub fn variance(&self) -> &[f64] {
        &self.variance
    }

    fn of_no_rows(channels: usize) -> Self {
        Self { count: 0, mean: vec![0.0; channels], variance: vec![0.0; channels] }
    }

    /// Takes in `count` more rows, given each channel's mean and variance over them.
    fn absorb(&mut self, count: usize, channels: impl Iterator<Item = (f64, f64)>) {
        if count == 0 {
            return;
        }
        self.count += count;
        let theirs = count as f64 / self.count as f64;
        let ours = 1.0 - theirs;
        let totals = iter::zip(&mut self.mean, &mut self.variance);
        for ((mean, variance), (their_mean, their_variance)) in totals.zip(channels) {
            let gap = their_mean - *mean;
            *mean += gap * theirs;
            *variance = ours * *variance + theirs * their_variance + ours * theirs * gap * gap;
        }
    }
}
