//! From a launcher's variables to an authenticated roster.

mod coordinator;
pub(crate) mod environment;
mod file_store;
mod formation;
mod frame;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod handshake;
mod hostlist;
pub(crate) mod launchers;
mod lookup;
mod protocol;
mod roster;
mod search;
mod secret;
mod store;
mod switchboard;
mod tcp_store;
pub(crate) mod variables;
mod venue;

pub(crate) use environment::{Explicit, Place, Settings, resolve};
pub(crate) use file_store::FileStore;
pub(crate) use formation::{Arrival, Needs, form};
pub(crate) use frame::{decode, encode};
pub(crate) use handshake::{Claim, Credentials, Lane};
pub(crate) use lookup::lookup;
#[cfg(test)]
pub(crate) use roster::Member;
pub(crate) use roster::{Roster, this_process};
pub(crate) use secret::digest;
pub use store::Store;
pub(crate) use switchboard::{Event, Hangup, Line, Switchboard};
pub(crate) use venue::Venue;
