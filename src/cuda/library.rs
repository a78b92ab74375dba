//! Tables of a shared library's entry points.
//!
//! cudarc panics on a missing library or symbol, and returns statuses as closed enums, which makes
//! a code newer than its bindings undefined behaviour. So the calls that this crate makes go
//! through tables of its own, with integer statuses.

use std::error::Error;
use std::ffi::{CStr, c_char};

/// Declares a struct of function pointers that return a status, and its `resolve`.
macro_rules! entry_points {
    ($table:ident { $($name:ident($($argument:ty),*) $(-> $result:ty)?;)* }) => {
        #[allow(non_snake_case)]
        pub(super) struct $table {
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) -> entry_points!(@ $($result)?),)*
        }

        impl $table {
            /// The library stays loaded for good. The error is the name of a missing symbol.
            fn resolve(library: libloading::os::unix::Library) -> Result<Self, &'static str> {
                let library = std::mem::ManuallyDrop::new(library);
                Ok(Self {$(
                    // SAFETY: the type is that of the vendor's header, and the code is never unloaded.
                    $name: *unsafe { library.get(stringify!($name)) }.map_err(|_| stringify!($name))?,
                )*})
            }
        }
    };
    (@) => { std::ffi::c_int };
    (@ $result:ty) => { $result };
}

pub(super) use entry_points;

/// What the dynamic loader said.
pub(super) fn loader_message(error: &libloading::Error) -> String {
    error.source().map_or_else(|| error.to_string(), ToString::to_string)
}

/// # Safety
/// `text` is null or a C string.
pub(super) unsafe fn text(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().trim().to_owned()
}
