//! Exact evaluation: shards and metrics.

use allhands::train::Shard;
use allhands::{Group, Result};
use pyo3::prelude::*;

/// Gathers each result's place instead of the result, which then travels as part of a tensor.
pub(crate) fn places(group: &Group, shard: &Shard, results: usize) -> Result<Vec<usize>> {
    let mut counts = vec![0; group.size()];
    group.all_gather(&[results], &mut counts)?;
    let first: usize = counts[..group.rank()].iter().sum();
    shard.gather(group, (first..first + results).collect())
}

#[pyclass(module = "allhands._native")]
pub(crate) struct Metrics(pub(crate) allhands::train::Metrics);

#[pymethods]
impl Metrics {
    #[new]
    fn new() -> Self {
        Self(allhands::train::Metrics::new())
    }

    fn add(&mut self, name: &str, sum: f64, count: usize) {
        self.0.add(name, sum, count);
    }
}
