//! Metrics that merge to the one-process answer, because they are kept as sums and counts.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Group, Result};

/// Sums and counts by name. It displays as `accuracy 0.9500, loss 0.1234`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Metrics(BTreeMap<String, Total>);

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Total {
    sum: f64,
    count: u64,
}

impl Metrics {
    /// No metrics.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds one row's value. A `bool` counts as 0 or 1.
    pub fn record(&mut self, name: &str, value: impl Into<f64>) {
        self.add(name, value, 1);
    }

    /// Adds the sum of `count` rows. With no rows it does nothing, even if `sum` is NaN.
    pub fn add(&mut self, name: &str, sum: impl Into<f64>, count: usize) {
        if count > 0 {
            let total = match self.0.get_mut(name) {
                Some(total) => total,
                None => self.0.entry(name.to_owned()).or_default(),
            };
            total.sum += sum.into();
            total.count += count as u64;
        }
    }

    /// The metrics of all ranks together, with the same bits on each. Ranks may hold different
    /// names, or none.
    pub fn merged(&self, group: &Group) -> Result<Self> {
        let mut merged = Self::new();
        for (name, total) in group.all_gather_values(self)?.into_iter().flat_map(|rank| rank.0) {
            merged.add(&name, total.sum, total.count as usize);
        }
        Ok(merged)
    }

    /// The mean over rows, or `None` if `name` has none.
    pub fn mean(&self, name: &str) -> Option<f64> {
        self.0.get(name).map(Total::mean)
    }

    /// The sum over rows.
    pub fn sum(&self, name: &str) -> f64 {
        self.0.get(name).map_or(0.0, |total| total.sum)
    }

    /// The number of rows.
    pub fn count(&self, name: &str) -> u64 {
        self.0.get(name).map_or(0, |total| total.count)
    }

    /// Each name with its mean, in order of name.
    pub fn means(&self) -> impl Iterator<Item = (&str, f64)> {
        self.0.iter().map(|(name, total)| (name.as_str(), total.mean()))
    }
}

impl Total {
    fn mean(&self) -> f64 {
        self.sum / self.count as f64
    }
}

impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = f.precision().unwrap_or(4);
        let means: Vec<_> =
            self.means().map(|(name, mean)| format!("{name} {mean:.digits$}")).collect();
        f.write_str(&means.join(", "))
    }
}
