//! A call in flight.

use std::sync::{Mutex, TryLockError};

use allhands::Result;
use pyo3::prelude::*;

use crate::error::{Error, blocking};
use crate::lock;

/// Owns the call's buffers, so they live until it is done.
pub(crate) trait InFlight: Send {
    fn is_done(&self) -> bool;

    fn wait(self: Box<Self>) -> Result<()>;
}

impl<B: Send> InFlight for allhands::Pending<B> {
    fn is_done(&self) -> bool {
        self.is_done()
    }

    fn wait(self: Box<Self>) -> Result<()> {
        (*self).wait().map(drop)
    }
}

#[pyclass(frozen, module = "allhands._native")]
pub(crate) struct Pending(Mutex<State>);

struct State {
    call: Option<Box<dyn InFlight>>,
    failure: Option<String>,
}

impl Pending {
    pub(crate) fn new(call: impl InFlight + 'static) -> Self {
        Self(Mutex::new(State { call: Some(Box::new(call)), failure: None }))
    }
}

#[pymethods]
impl Pending {
    /// A second wait has the same outcome.
    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        let earlier_failure = blocking(py, || {
            let mut state = lock(&self.0);
            if let Some(call) = state.call.take() {
                call.wait().inspect_err(|error| state.failure = Some(error.to_string()))?;
            }
            Ok(state.failure.clone())
        })?;
        earlier_failure.map_or(Ok(()), |message| Err(Error::new_err(message)))
    }

    fn is_done(&self) -> bool {
        match self.0.try_lock() {
            Ok(state) => state.call.as_ref().is_none_or(|call| call.is_done()),
            Err(error) => matches!(error, TryLockError::Poisoned(_)),
        }
    }
}
