//! Ranks as threads of this process.

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread;

use super::layout::random_name;
use crate::call::MAX_RANKS;
use crate::error::{Context, Error, Result};
use crate::group::{Builder, Group};

/// Runs `body` on `size` ranks, each a thread, and gives their results in rank order.
///
/// It suits one process that owns several devices. If ranks fail or panic, the error or panic of
/// the first is passed on, not those of the ranks that it brought down.
///
/// ```
/// use allhands::ReduceOp;
///
/// let sums = allhands::spawn(3, |group| -> allhands::Result<_> {
///     let mut value = [group.rank() as u32];
///     group.all_reduce(&mut value[..], ReduceOp::Sum)?;
///     Ok(value[0])
/// })?;
/// assert_eq!(sums, [3, 3, 3]);
/// # Ok::<(), allhands::Error>(())
/// ```
pub fn spawn<T, E>(size: usize, body: impl Fn(&Group) -> Result<T, E> + Sync) -> Result<Vec<T>, E>
where
    T: Send,
    E: From<Error> + Send,
{
    let builders = builders(size)?;
    let first_to_fail = OnceLock::new();
    // Ranks still at the rendezvous would otherwise wait for one that never comes.
    let incomplete = Arc::new(AtomicBool::new(false));
    let give_up = |rank| {
        first_to_fail.get_or_init(|| rank);
        incomplete.store(true, Ordering::Relaxed);
    };
    let run = |rank: usize, builder: Builder| {
        let incomplete = Arc::clone(&incomplete);
        let builder = builder.interrupt(move || incomplete.load(Ordering::Relaxed));
        let group = builder.build().inspect_err(|_| give_up(rank))?;
        // The failure is noted while the group still stands, so before any peer can see it.
        let result = panic::catch_unwind(AssertUnwindSafe(|| body(&group)));
        if !matches!(result, Ok(Ok(_))) {
            first_to_fail.get_or_init(|| rank);
        }
        let value = result.unwrap_or_else(|payload| panic::resume_unwind(payload))?;
        group.destroy()?;
        Ok(value)
    };
    let mut results: Vec<thread::Result<Result<T, E>>> = thread::scope(|scope| {
        let start = |(rank, builder)| {
            let thread = thread::Builder::new().name(format!("rank {rank}"));
            thread.spawn_scoped(scope, move || run(rank, builder)).inspect_err(|_| give_up(rank))
        };
        let threads: Vec<_> = builders.into_iter().enumerate().map(start).collect();
        let join = |thread: std::io::Result<thread::ScopedJoinHandle<'_, _>>| {
            thread
                .context("start a rank's thread")
                .map_or_else(|error| Ok(Err(error.into())), |thread| thread.join())
        };
        threads.into_iter().map(join).collect()
    });
    results.swap(0, first_to_fail.get().copied().unwrap_or(0));
    results
        .into_iter()
        .map(|result| result.unwrap_or_else(|payload| panic::resume_unwind(payload)))
        .collect()
}

/// A builder for each rank of a new job inside this process, which no launcher's variables affect.
pub(crate) fn builders(size: usize) -> Result<Vec<Builder>> {
    if !(1..=MAX_RANKS).contains(&size) {
        return Err(Error::Config(format!("a group has 1 to {MAX_RANKS} ranks, not {size}")));
    }
    // Every rank's descriptors are in this one process.
    crate::sys::make_room_for_files(4 * size);
    let (job, secret) = (random_name()?, random_name()?);
    let builder =
        |rank| Group::builder().rank(rank).size(size).local().job(&job).token(secret.as_str());
    Ok((0..size).map(builder).collect())
}
