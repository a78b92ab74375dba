//! Collective communication for trainers.

mod call;
mod deadline;
mod element;
mod error;
mod rendezvous;
mod simd;

pub use call::CallId;
pub use element::{DType, Element, Plain, ReduceOp};
pub use error::{Cause, CudaError, Error, Peer, Refusal, Result};
pub use half::{bf16, f16};
pub use rendezvous::Store;
