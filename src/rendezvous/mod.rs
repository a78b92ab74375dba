//! From a launcher's variables to an authenticated roster.

pub(crate) mod environment;
mod file_store;
mod hostlist;
pub(crate) mod launchers;
mod lookup;
mod store;
mod tcp_store;
pub(crate) mod variables;

pub(crate) use environment::{Explicit, Place, Settings, resolve};
pub(crate) use file_store::FileStore;
pub(crate) use lookup::lookup;
pub use store::Store;
