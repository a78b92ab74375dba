//! Vector loops: each written once, and dispatched at run time to the best instruction set.

mod blocks;
mod copy;
mod fold;
mod format;
mod isa;
mod reducer;
#[cfg(test)]
mod tests;
mod widening;

pub(crate) use blocks::{BLOCK, Codec};
pub(crate) use copy::{copy, copy_past_cache, copy_twice, prefetch, relay};
pub(crate) use reducer::Reducer;
