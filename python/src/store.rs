//! Meeting through a `torch.distributed.Store`.

use std::io;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyBytes;

/// It never waits for a key. Each request is bounded by the timeout that torch gave the store.
pub(crate) struct TorchStore(pub(crate) Py<PyAny>);

impl TorchStore {
    fn request<T>(&self, request: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> io::Result<T> {
        Python::attach(|py| {
            request(self.0.bind(py)).map_err(|error| io::Error::other(error.to_string()))
        })
    }
}

impl allhands::Store for TorchStore {
    fn set(&self, key: &str, value: &[u8], _: Duration) -> io::Result<()> {
        self.request(|store| {
            store.call_method1("set", (key, PyBytes::new(store.py(), value))).map(drop)
        })
    }

    fn get(&self, key: &str, _: Duration) -> io::Result<Option<Vec<u8>>> {
        self.request(|store| {
            let is_set = store.call_method1("check", ([key],))?.is_truthy()?;
            is_set.then(|| store.call_method1("get", (key,))?.extract()).transpose()
        })
    }
}
