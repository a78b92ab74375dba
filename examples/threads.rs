//! One process that drives two devices: each round runs two ranks as threads, in a group of its own.
//!
//!     cargo run --example threads
//!     cargo run --example threads -- --device cuda

mod common;

use allhands::{GradSync, Group, Result, Wire};
use clap::Parser;
use common::Device;

const ROUNDS: usize = 10;
const LEN: usize = 100_000;

/// Averages gradients between two threads, round after round.
#[derive(Parser)]
struct Options {
    /// With cuda, rank 0 takes GPU 0 and rank 1 takes GPU 1.
    #[arg(long, default_value = "cpu")]
    device: Device,
}

fn main() -> Result<()> {
    let device = Options::parse().device;
    for round in 1..=ROUNDS {
        let means = allhands::spawn(2, |group| {
            let gradient = vec![(round + group.rank()) as f32; LEN];
            match device {
                Device::Cpu => on_host(group, gradient),
                Device::Cuda => on_gpu(group, &gradient),
            }
        })?;
        // The group is gone, and this thread has the process and both devices to itself.
        assert!(means.iter().all(|mean| *mean == [round as f32 + 0.5; LEN]), "a mean is wrong");
        println!("round {round:2}/{ROUNDS}: both ranks hold {}", means[0][0]);
    }
    Ok(())
}

fn on_host(group: &Group, mut gradient: Vec<f32>) -> Result<Vec<f32>> {
    GradSync::new(group, &[LEN], Wire::F16)?.average(&mut [&mut gradient])?;
    Ok(gradient)
}

fn on_gpu(group: &Group, gradient: &[f32]) -> Result<Vec<f32>> {
    let cuda = group.attach_cuda(group.rank())?;
    let mut gradient = cuda.stream().clone_htod(gradient)?;
    GradSync::new(&cuda, &[LEN], Wire::F16)?.average(&mut [&mut gradient])?;
    Ok(cuda.stream().clone_dtoh(&gradient)?)
}
