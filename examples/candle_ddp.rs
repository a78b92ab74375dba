//! A candle network on Fashion-MNIST: trained on two ranks, then again on one to compare.
//!
//!     cargo run --release --features candle --example candle_ddp

mod common;

use std::path::PathBuf;
use std::process::ExitCode;

use allhands::train::candle::Replica;
use allhands::train::{Metrics, Shard};
use allhands::{Group, Wire};
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Module, Tensor, Var};
use candle_nn::{AdamW, Optimizer, VarBuilder, VarMap, linear, loss, seq};
use clap::Parser;
use common::Result;
use common::data::{CLASSES, Dataset};
use common::model::{HIDDEN, Model};

const BATCH: usize = 256;
const EPOCHS: u64 = 2;

/// Trains a candle network on Fashion-MNIST.
#[derive(Parser)]
struct Options {
    /// How many ranks to start.
    #[arg(long, default_value_t = 2)]
    ranks: usize,
    /// The directory of its four files, which Debian's dataset-fashion-mnist installs.
    #[arg(long, value_name = "DIR", default_value = "/usr/share/datasets/fashion-mnist")]
    data: PathBuf,
}

fn main() -> ExitCode {
    common::exit(run(&Options::parse()))
}

fn run(options: &Options) -> Result<ExitCode> {
    if let Some(code) = allhands::launch::rerun(options.ranks)? {
        return Ok(code);
    }
    let (training, test) = Dataset::fashion_mnist(&options.data)?;
    let group = Group::from_env()?;
    let rank = group.rank();
    let together = train(&group, &training, &test)?;
    group.destroy()?;

    if rank == 0 {
        let alone = train(&Group::solo(), &training, &test)?;
        println!("test accuracy: {together:.1}% together, {alone:.1}% in one process");
        assert!(together > 80.0 && (together - alone).abs() < 0.5, "the runs should agree");
    }
    Ok(ExitCode::SUCCESS)
}

/// Gives the accuracy on `test`, in percent.
fn train(group: &Group, training: &Dataset, test: &Dataset) -> Result<f64> {
    let vars = seeded_weights(training.features, group.rank() as u64)?;
    let builder = VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu);
    let model = seq()
        .add(linear(training.features, HIDDEN, builder.pp("hidden"))?)
        .add_fn(Tensor::relu)
        .add(linear(HIDDEN, CLASSES, builder.pp("output"))?);
    let mut optimizer = AdamW::new_lr(vars.all_vars(), 0.0)?;
    // From here on every rank has the weights of rank 0.
    let mut replica = Replica::new(group, &vars, Wire::F16)?;

    for epoch in 0..EPOCHS {
        optimizer.set_learning_rate(5e-3 / 10f64.powi(epoch as i32));
        let mut metrics = Metrics::new();
        for rows in Shard::shuffled(group, training.len(), 1, epoch).batches(BATCH)? {
            let mut grads = GradStore::default();
            if !rows.is_empty() {
                let (images, labels) = batch(training, rows)?;
                let loss = loss::cross_entropy(&model.forward(&images)?, &labels)?;
                metrics.add("loss", loss.to_scalar::<f32>()? * rows.len() as f32, rows.len());
                grads = loss.backward()?;
            }
            if replica.average_weighted(&mut grads, rows.len())?.is_finite() {
                optimizer.step(&grads)?;
            }
        }
        let metrics = metrics.merged(group)?;
        if group.rank() == 0 {
            println!("{} rank(s), epoch {}/{EPOCHS}: {metrics}", group.size(), epoch + 1);
        }
    }

    let mut metrics = Metrics::new();
    for rows in Shard::new(group, test.len()).rows().chunks(BATCH) {
        let (images, labels) = batch(test, rows)?;
        let right = model.forward(&images)?.argmax(1)?.eq(&labels)?.to_dtype(DType::U32)?;
        metrics.add("accuracy", right.sum_all()?.to_scalar::<u32>()?, rows.len());
    }
    Ok(100.0 * metrics.merged(group)?.mean("accuracy").unwrap_or(0.0))
}

/// candle cannot seed its generator on the CPU, and the two runs should start alike.
fn seeded_weights(features: usize, seed: u64) -> Result<VarMap> {
    let (vars, weights) = (VarMap::new(), Model::new(features, seed).weights);
    for (layer, [weight, bias]) in ["hidden", "output"].into_iter().zip(weights.as_chunks().0) {
        let weight =
            Tensor::from_slice(weight, ((), bias.len()), &Device::Cpu)?.t()?.contiguous()?;
        let mut vars = vars.data().lock().expect("no other thread has it");
        vars.insert(format!("{layer}.weight"), Var::from_tensor(&weight)?);
        vars.insert(format!("{layer}.bias"), Var::new(&bias[..], &Device::Cpu)?);
    }
    Ok(vars)
}

fn batch(data: &Dataset, rows: &[usize]) -> Result<(Tensor, Tensor)> {
    let images: Vec<_> = rows.iter().map(|&row| data.image(row)).collect();
    let images = Tensor::from_vec(images.concat(), (rows.len(), data.features), &Device::Cpu)?;
    let labels = rows.iter().map(|&row| data.label(row) as u32);
    Ok((images, Tensor::from_iter(labels, &Device::Cpu)?))
}
