//! Gradient averaging through fused buckets, written once over host and CUDA memory.

mod backward;
#[cfg(feature = "cuda")]
mod cuda;
mod host;
mod layout;
mod memory;
mod step;
mod sync;

pub use backward::Backward;
#[cfg(feature = "cuda")]
pub use cuda::CudaMemory;
pub use host::HostMemory;
pub use memory::{AnyGroup, Gradient, Memory};
pub use step::Step;
pub use sync::{GradSync, Wire};
