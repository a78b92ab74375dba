//! From the crate's errors to Python's exceptions.

use allhands::Cause;
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;

use crate::interrupt;

pyo3::create_exception!(
    allhands,
    Error,
    PyRuntimeError,
    "A group failed or could not be formed. The message names the rank and the cause."
);

const SOLO_HINT: &str = "\nTo go on with this rank alone, do that work inside \
                         `with allhands.solo():`, and make any Trainer there too.";

pub(crate) fn exception(error: allhands::Error) -> PyErr {
    match &error {
        allhands::Error::InvalidArgument(message) => PyValueError::new_err(message.clone()),
        allhands::Error::Failed { cause: Cause::Left { .. }, .. } => {
            Error::new_err(format!("{error}{SOLO_HINT}"))
        }
        _ => Error::new_err(error.to_string().replace("Group::solo()", "allhands.solo()")),
    }
}

/// Runs a call that may wait, and lets other Python threads run meanwhile.
pub(crate) fn blocking<T: Send>(
    py: Python<'_>,
    call: impl FnOnce() -> allhands::Result<T> + Send,
) -> PyResult<T> {
    let result = py.detach(call);
    interrupt::take_raised().map_or_else(|| result.map_err(exception), Err)
}
