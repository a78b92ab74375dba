//! What the examples share: data, a model and options. Nothing here knows about ranks.

// Each example uses a part of it.
#![allow(dead_code)]

pub mod data;
pub mod model;

use std::process::ExitCode;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Device {
    Cpu,
    Cuda,
}

/// Any error, from any thread.
pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Shows an error as a sentence, where returning it from `main` would show its fields.
pub fn exit(result: Result<ExitCode>) -> ExitCode {
    result.unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}
