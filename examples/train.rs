//! Trains a small network on several ranks, then evaluates it on one.
//!
//!     cargo run --release --example train
//!     cargo run --release --example train -- --ranks 4 --data /usr/share/datasets/fashion-mnist
//!
//! It starts its own ranks, unless a launcher already has.

mod common;

use std::path::PathBuf;
use std::process::ExitCode;

use allhands::train::{Metrics, Shard};
use allhands::{GradSync, Group, Wire};
use clap::Parser;
use common::Result;
use common::data::Dataset;
use common::model::Model;

/// Rows in a step, over all ranks. The result therefore does not depend on their number.
const BATCH: usize = 64;
const SEED: u64 = 1;

/// Trains on the UCI handwritten digits, or on Fashion-MNIST.
#[derive(Parser)]
struct Options {
    /// How many ranks to start.
    #[arg(long, default_value_t = 2)]
    ranks: usize,
    /// The directory of Fashion-MNIST's four files.
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
}

fn main() -> ExitCode {
    common::exit(run(&Options::parse()))
}

fn run(options: &Options) -> Result<ExitCode> {
    if let Some(code) = allhands::launch::rerun(options.ranks)? {
        return Ok(code);
    }
    let ((training, test), epochs) = match &options.data {
        Some(directory) => (Dataset::fashion_mnist(directory)?, 4),
        None => (Dataset::digits().split(0, 5), 20),
    };

    let group = Group::from_env()?;
    let rank = group.rank();
    let model = train(&group, &training, epochs)?;
    group.destroy()?;

    // The other ranks are free to exit, however long this takes.
    if rank == 0 {
        let right =
            (0..test.len()).filter(|&row| model.predict(test.image(row)) == test.label(row));
        println!("test accuracy: {:.1}%", 100.0 * right.count() as f64 / test.len() as f64);
    }
    Ok(ExitCode::SUCCESS)
}

fn train(group: &Group, data: &Dataset, epochs: u64) -> Result<Model> {
    // Each rank draws different weights, and then takes those of rank 0.
    let mut model = Model::new(data.features, SEED + group.rank() as u64);
    for tensor in &mut model.weights {
        group.broadcast(tensor, 0)?;
    }
    let mut sync = GradSync::new(group, &model.lengths(), Wire::F16)?;
    let mut grads = model.zeros();

    for epoch in 0..epochs {
        let learning_rate = 0.1 * (1.0 - epoch as f32 / epochs as f32);
        let mut metrics = Metrics::new();
        for rows in Shard::shuffled(group, data.len(), SEED, epoch).batches(BATCH)? {
            metrics.add("loss", model.backward(data, rows, &mut grads), rows.len());
            let step = sync.average_weighted(&mut grads, rows.len())?;
            if step.is_finite() {
                model.update(&grads, learning_rate);
            }
        }
        let metrics = metrics.merged(group)?;
        if group.rank() == 0 {
            println!("epoch {:2}/{epochs}: {metrics}", epoch + 1);
        }
    }
    Ok(model)
}
