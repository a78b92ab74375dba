//! Trains a small network on several ranks, then evaluates it on one.
//!
//!     cargo run --release --example train
//!     cargo run --release --example train -- --ranks 4 --data /usr/share/datasets/fashion-mnist
//!     cargo run --release --example train -- --device cuda
//!
//! It starts its own ranks, unless a launcher already has.

mod common;

use std::path::PathBuf;
use std::process::ExitCode;

use allhands::train::{Metrics, Shard};
use allhands::{GradSync, Group, Step, Wire};
use clap::Parser;
use common::data::Dataset;
use common::model::{Model, Tensors};
use common::{Device, Result};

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
    /// Where the gradients are averaged. The model itself runs on the CPU.
    #[arg(long, default_value = "cpu")]
    device: Device,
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
    let model = train(&group, &training, epochs, options.device)?;
    group.destroy()?;

    // The other ranks are free to exit, however long this takes.
    if rank == 0 {
        let right =
            (0..test.len()).filter(|&row| model.predict(test.image(row)) == test.label(row));
        println!("test accuracy: {:.1}%", 100.0 * right.count() as f64 / test.len() as f64);
    }
    Ok(ExitCode::SUCCESS)
}

fn train(group: &Group, data: &Dataset, epochs: u64, device: Device) -> Result<Model> {
    // Each rank draws different weights, and then takes those of rank 0.
    let mut model = Model::new(data.features, SEED + group.rank() as u64);
    for tensor in &mut model.weights {
        group.broadcast(tensor, 0)?;
    }
    let mut average = match device {
        Device::Cpu => on_host(group, &model.lengths())?,
        Device::Cuda => on_gpu(group, &model.lengths())?,
    };
    let mut grads = model.zeros();

    for epoch in 0..epochs {
        let learning_rate = 0.1 * (1.0 - epoch as f32 / epochs as f32);
        let mut metrics = Metrics::new();
        for rows in Shard::shuffled(group, data.len(), SEED, epoch).batches(BATCH)? {
            metrics.add("loss", model.backward(data, rows, &mut grads), rows.len());
            let step = average(&mut grads, rows.len())?;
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

/// Turns this rank's mean gradient over some rows into the mean over the rows of all ranks.
type Average = Box<dyn FnMut(&mut Tensors, usize) -> allhands::Result<Step>>;

fn on_host(group: &Group, lengths: &[usize]) -> Result<Average> {
    let mut sync = GradSync::new(group, lengths, Wire::F16)?;
    Ok(Box::new(move |grads, rows| sync.average_weighted(grads, rows)))
}

/// The same call, through the fused kernels and NCCL. A model on the GPU would need no copies.
fn on_gpu(group: &Group, lengths: &[usize]) -> Result<Average> {
    let cuda = group.attach_cuda(group.local_rank())?;
    let mut sync = GradSync::new(&cuda, lengths, Wire::F16)?;
    let buffers = lengths.iter().map(|&len| cuda.stream().alloc_zeros::<f32>(len));
    let mut buffers = buffers.collect::<std::result::Result<Vec<_>, _>>()?;
    Ok(Box::new(move |grads, rows| {
        for (grad, buffer) in grads.iter().zip(&mut buffers) {
            cuda.stream().memcpy_htod(grad, buffer)?;
        }
        let step = sync.average_weighted(&mut buffers, rows)?;
        for (grad, buffer) in grads.iter_mut().zip(&buffers) {
            cuda.stream().memcpy_dtoh(buffer, grad)?;
        }
        cuda.stream().synchronize()?;
        Ok(step)
    }))
}
