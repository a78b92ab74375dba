//! Gradient averaging through fused buckets, written once over host and CUDA memory.

mod backward;
mod host;
mod layout;
mod memory;
mod step;
mod sync;

pub use backward::Backward;
pub use host::HostMemory;
pub use memory::{AnyGroup, Gradient, Memory};
pub use step::Step;
pub use sync::{GradSync, Wire};
