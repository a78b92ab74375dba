//! Vector loops: each written once, and dispatched at run time to the best instruction set.

mod blocks;
mod copy;
mod fold;
mod format;
mod isa;
mod prefetch;
mod reducer;
#[cfg(test)]
mod tests;
mod widening;

pub(crate) use blocks::{BLOCK, Codec};
pub(crate) use copy::{copy, copy_past_cache, copy_twice, relay};
pub(crate) use prefetch::{claim, prefetch, prefetch_at};
pub(crate) use reducer::Reducer;

#[cfg(test)]
thread_local! {
    /// The bytes that plain copies and `Reducer::reduce` have read on this thread.
    pub(crate) static BYTES_READ: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

#[cfg(test)]
fn count_read(bytes: usize) {
    BYTES_READ.set(BYTES_READ.get() + bytes);
}
