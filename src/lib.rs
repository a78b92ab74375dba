//! Collective communication for trainers.

mod bucket;
mod call;
#[cfg(feature = "cli")]
pub mod cli;
#[cfg(feature = "cuda")]
pub mod cuda;
mod deadline;
mod element;
mod error;
mod group;
mod host;
pub mod launch;
mod membership;
mod rendezvous;
mod simd;
mod sys;
pub mod testing;
pub mod train;

#[cfg(feature = "cuda")]
pub use bucket::CudaMemory;
pub use bucket::{AnyGroup, Backward, GradSync, Gradient, HostMemory, Memory, Step, Wire};
pub use call::CallId;
pub use element::{DType, Element, Plain, ReduceOp};
pub use error::{Cause, CudaError, Error, Peer, Refusal, Result};
pub use group::{AbortHandle, Builder, Group, GroupHandle, Pending, Section, Transfer};
#[cfg(feature = "cuda")]
pub use group::{CudaGroup, CudaTransfer, Work};
pub use half::{bf16, f16};
pub use launch::threads::spawn;
pub use rendezvous::Store;
#[cfg(fuzzing)]
pub use rendezvous::fuzz;
