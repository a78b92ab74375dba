//! Collective communication for trainers: it never hangs, and it is never silently wrong.
//!
//! ```
//! use allhands::{GradSync, Group, ReduceOp, Wire};
//!
//! // Under `allhands run`, torchrun, mpirun or srun. With no launcher it is a group of one.
//! let group = Group::from_env()?;
//!
//! let mut weights = vec![0.5_f32; 1000];
//! group.broadcast(&mut weights, 0)?;
//!
//! let mut sync = GradSync::new(&group, &[weights.len()], Wire::F16)?;
//! let mut grads = [vec![0.25_f32; 1000]];
//! if sync.average(&mut grads)?.is_finite() {
//!     weights.iter_mut().zip(&grads[0]).for_each(|(weight, grad)| *weight -= 0.1 * grad);
//! }
//!
//! let mut rows = [64_u64];
//! group.all_reduce(&mut rows, ReduceOp::Sum)?;
//! group.destroy()?;
//! # Ok::<(), allhands::Error>(())
//! ```
//!
//! | For | See |
//! | --- | --- |
//! | Collectives on host memory, and on a GPU | [`Group`], and `CudaGroup` from `Group::attach_cuda` |
//! | Averaging gradients | [`GradSync`] |
//! | Shards, metrics, loss scaling, main-first work | [`train`] |
//! | Starting ranks | [`launch`], [`spawn`] |
//! | What can go wrong | [`Error`], [`Cause`] |
//! | Testing a trainer, faults included | [`testing`] |
//!
//! The default features are `cli` for the command, `cuda`, and `cuda-12000`, which chooses cudarc's
//! bindings unless you turn it off. `candle` adds data parallelism for candle models.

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

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/collectives.md")]
mod pages {}
