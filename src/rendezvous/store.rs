//! Where rank 0 tells the others how to reach it.

use std::io;
use std::time::Duration;

/// A key-value store that every rank can reach.
///
/// Rank 0 overwrites one key with its address, and the others poll that key. A value left by an
/// earlier job does no harm, so a store needs no counters and no clean-up.
pub trait Store: Send + Sync {
    /// Sets or replaces the value of `key`, giving up after `timeout`.
    fn set(&self, key: &str, value: &[u8], timeout: Duration) -> io::Result<()>;

    /// The value of `key`, or `None` at once if it has none. Gives up after `timeout`.
    fn get(&self, key: &str, timeout: Duration) -> io::Result<Option<Vec<u8>>>;
}

/// The longest value that the built-in stores read.
pub(super) const MAX_VALUE: u64 = 1 << 20;
