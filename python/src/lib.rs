//! The extension module of the allhands Python package. It knows memory, not tensors: the package
//! turns torch's calls into these, and the `allhands` crate does the work.

mod buffer;
mod call;
mod cuda;
mod error;
mod forming;
mod group;
mod host;
mod interrupt;
mod pending;
mod store;
mod train;

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use allhands::{DType, ReduceOp};
use pyo3::prelude::*;

/// Runs the `allhands` command. `program` is how it starts another copy of itself.
#[pyfunction]
fn main(py: Python<'_>, program: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| allhands::cli::main(&program, arguments))
}

/// Adds a site-packages folder to the places where NCCL is sought.
#[pyfunction]
fn search_for_nccl_in(folder: PathBuf) {
    allhands::cuda::search_for_nccl_in(folder);
}

/// The seconds for which the environment lets a rank be frozen.
#[pyfunction]
fn heartbeat_timeout() -> PyResult<f64> {
    let alone = allhands::Group::builder().rank(0).size(1).build().map_err(error::exception)?;
    Ok(alone.heartbeat_timeout().as_secs_f64())
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("DTYPES", DType::ALL.map(DType::name))?;
    module.add("OPS", ReduceOp::ALL.map(ReduceOp::name))?;
    module.add("Error", module.py().get_type::<error::Error>())?;
    module.add_class::<buffer::Buffer>()?;
    module.add_class::<call::Call>()?;
    module.add_class::<call::GradSync>()?;
    module.add_class::<cuda::CudaGroup>()?;
    module.add_class::<group::Group>()?;
    module.add_class::<group::Section>()?;
    module.add_class::<pending::Pending>()?;
    module.add_class::<train::Metrics>()?;
    module.add_function(wrap_pyfunction!(search_for_nccl_in, module)?)?;
    module.add_function(wrap_pyfunction!(heartbeat_timeout, module)?)?;
    module.add_function(wrap_pyfunction!(main, module)?)
}

/// A panic inside a call fails its group, so what a poisoned lock guards can do no more harm.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
