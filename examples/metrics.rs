//! Evaluation on three ranks that gives the one-process figures, with rows that do not divide by
//! three and with fewer rows than ranks.
//!
//!     cargo run --example metrics

use std::process::ExitCode;

use allhands::train::{Metrics, Shard};
use allhands::{Group, Result};

const LABELS: [u8; 10] = [0, 1, 1, 0, 1, 0, 0, 1, 1, 1];
const SCORES: [f32; 10] = [0.25, 0.375, 0.875, 0.125, 0.75, 0.625, 0.0, 1.0, 0.75, 0.25];

fn main() -> Result<ExitCode> {
    if let Some(code) = allhands::launch::rerun(3)? {
        return Ok(code);
    }
    let group = Group::from_env()?;
    for rows in [10, 2] {
        let (metrics, predictions) = evaluate(&group, rows)?;
        assert_eq!((metrics.clone(), predictions.clone()), evaluate(&Group::solo(), rows)?);
        if group.rank() == 0 {
            println!(
                "{rows} rows on {} ranks: {metrics}; predictions {predictions:?}",
                group.size()
            );
        }
    }
    group.destroy()?;
    Ok(ExitCode::SUCCESS)
}

fn evaluate(group: &Group, rows: usize) -> Result<(Metrics, Vec<u8>)> {
    let shard = Shard::new(group, rows);
    let mut metrics = Metrics::new();
    let mut predictions = Vec::new();
    for &row in shard.rows() {
        let prediction = u8::from(SCORES[row] > 0.5);
        metrics.record("accuracy", prediction == LABELS[row]);
        // A rank with no positive row never sees this name.
        if LABELS[row] == 1 {
            metrics.record("recall", prediction == 1);
        }
        predictions.push(prediction);
    }
    Ok((metrics.merged(group)?, shard.gather(group, predictions)?))
}
