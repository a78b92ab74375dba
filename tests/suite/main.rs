//! The integration tests, as one program so that they link once.

mod harness;
#[allow(dead_code)]
mod reference;
mod threads;
