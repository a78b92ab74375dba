//! The data and the model that the examples share. Nothing here knows about ranks.

// Each example uses a part of it.
#![allow(dead_code)]

pub mod data;
pub mod model;

/// Any error, from any thread.
pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;
