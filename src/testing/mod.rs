//! Runs a test body on several ranks from a plain `cargo test`, with faults on request.
//!
//! [`run`] is for bodies that should succeed everywhere:
//!
//! ```
//! use allhands::{ReduceOp, testing};
//!
//! let sums = testing::run(3, |group| {
//!     let mut value = [1u32];
//!     group.all_reduce(&mut value[..], ReduceOp::Sum)?;
//!     Ok(value[0])
//! });
//! assert_eq!(sums, [3, 3, 3]);
//! ```
//!
//! [`Harness`] adds real processes, settings, faults and each rank's own outcome:
//!
//! ```no_run
//! use allhands::testing::Harness;
//!
//! let report = Harness::processes(3).run(|me| {
//!     let group = me.join()?;
//!     if me.rank() == 1 {
//!         me.die();
//!     }
//!     group.barrier()
//! });
//! assert_eq!(report.failure(0).blamed(), [1]);
//! ```
//!
//! A run that passes its deadline fails the test, and says where each rank was.

mod conductor;
mod harness;
mod link;
mod network;
mod rank;
mod replay;
mod report;

use std::sync::mpsc;

pub use self::harness::Harness;
pub use self::network::Network;
pub use self::rank::Rank;
pub use self::replay::shared;
pub use self::report::{Failure, Outcome, RankReport, Report};
use crate::{Group, Result};

/// Runs `body` on `size` ranks as threads, and gives their values in rank order.
///
/// # Panics
/// If any rank fails, panics or hangs.
#[track_caller]
pub fn run<T: Send + 'static>(
    size: usize,
    body: impl Fn(&Group) -> Result<T> + Send + Sync + 'static,
) -> Vec<T> {
    let (sender, values) = mpsc::channel();
    Harness::threads(size).run_all(move |group| {
        let _ = sender.send((group.rank(), body(group)?));
        Ok(())
    });
    let mut values: Vec<_> = values.try_iter().collect();
    values.sort_by_key(|(rank, _)| *rank);
    values.into_iter().map(|(_, value)| value).collect()
}
