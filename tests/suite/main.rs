//! The integration tests, as one program so that they link once.

mod allocation;
#[cfg(feature = "cli")]
mod bench;
mod collectives;
#[cfg(feature = "cli")]
mod command;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "cli")]
mod doctor;
mod faults;
mod gradients;
mod harness;
#[cfg(feature = "cli")]
mod launchers;

mod reference;
#[cfg(feature = "cli")]
mod run;
mod threads;
mod trainer;
