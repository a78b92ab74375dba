//! Cross-validation: twelve groups, one after another, in the same three processes.
//!
//!     cargo run --release --example folds

mod common;

use std::process::ExitCode;

use allhands::train::{Metrics, Shard};
use allhands::{GradSync, Group, Result, Wire};
use common::data::Dataset;
use common::model::Model;

const FOLDS: usize = 12;

fn main() -> Result<ExitCode> {
    if let Some(code) = allhands::launch::rerun(3)? {
        return Ok(code);
    }
    let digits = Dataset::digits();
    let mut overall = Metrics::new();
    for fold in 0..FOLDS {
        let (training, test) = digits.split(fold, FOLDS);

        let group = Group::from_env()?;
        let model = train(&group, &training)?;
        let shard = Shard::new(&group, test.len());
        let ours = shard.rows().iter().map(|&row| model.predict(test.image(row))).collect();
        let predictions = shard.gather(&group, ours)?;
        let rank = group.rank();
        group.destroy()?;

        let right = (0..test.len()).filter(|&row| predictions[row] == test.label(row)).count();
        overall.add("accuracy", right as f64, test.len());
        if rank == 0 {
            println!(
                "fold {:2}/{FOLDS}: {right} of {} right; so far {overall}",
                fold + 1,
                test.len()
            );
        }
    }
    assert_eq!(overall.count("accuracy"), digits.len() as u64, "each row is predicted once");
    assert!(overall.mean("accuracy") > Some(0.95), "{overall} is too low");
    Ok(ExitCode::SUCCESS)
}

fn train(group: &Group, data: &Dataset) -> Result<Model> {
    // One seed gives every rank the same weights.
    let mut model = Model::new(data.features, 1);
    let mut sync = GradSync::new(group, &model.lengths(), Wire::F16)?;
    let mut grads = model.zeros();
    for epoch in 0..8 {
        for rows in Shard::shuffled(group, data.len(), 1, epoch).batches(64)? {
            model.backward(data, rows, &mut grads);
            if sync.average_weighted(&mut grads, rows.len())?.is_finite() {
                model.update(&grads, 0.1);
            }
        }
    }
    Ok(model)
}
