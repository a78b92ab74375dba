//! Calls that return at once, and own their buffers until they are waited for.

use std::panic::{self, AssertUnwindSafe};
use std::{fmt, thread};

use crossbeam::channel::{self, Receiver, RecvTimeoutError};

use super::background::Queue;
use super::{Group, GroupHandle};
use crate::deadline::SLICE;
use crate::error::{Error, Result};
use crate::membership::Watch;
use crate::sys::lock;

/// A call in the background. If it is dropped the call still runs, and its error, if any, comes from
/// [`Group::destroy`].
#[must_use = "the data and any error come back from `wait`"]
pub struct Pending<B> {
    group: GroupHandle,
    outcome: Receiver<Outcome<B>>,
}

struct Outcome<B> {
    group: GroupHandle,
    result: Option<thread::Result<Result<B>>>,
}

impl<B> Drop for Outcome<B> {
    fn drop(&mut self) {
        if let Some(Ok(Err(error))) = self.result.take()
            && !self.group.shared.origin.is_forked()
        {
            lock(&self.group.shared.background.unheard).get_or_insert(error);
        }
    }
}

impl<B> Pending<B> {
    /// Waits for the call, and gives its data back. A panic in the call goes on here.
    pub fn wait(self) -> Result<B> {
        let shared = &self.group.shared;
        self.wait_checking(|| {
            if shared.interrupt.as_ref().is_some_and(|interrupted| interrupted()) {
                shared.membership.abort("it was interrupted");
            }
            Ok(())
        })
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        self.group.shared.origin.is_forked() || !self.outcome.is_empty()
    }

    fn wait_checking(&self, mut check: impl FnMut() -> Result<()>) -> Result<B> {
        if self.group.shared.origin.is_forked() {
            return Err(Error::Forked);
        }
        loop {
            match self.outcome.recv_timeout(SLICE).map(|mut outcome| outcome.result.take()) {
                Ok(Some(result)) => {
                    return result.unwrap_or_else(|panic| panic::resume_unwind(panic));
                }
                Err(RecvTimeoutError::Timeout) => check()?,
                Ok(None) | Err(RecvTimeoutError::Disconnected) => return Err(Error::Destroyed),
            }
        }
    }
}

impl<B> fmt::Debug for Pending<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("is_done", &self.is_done()).finish()
    }
}

impl Group {
    /// Runs collectives on `data` on the group's progress thread, and returns at once.
    ///
    /// They keep their place in the order of calls: they follow what was started before, and a later
    /// blocking collective waits for them.
    ///
    /// ```
    /// use allhands::{Group, ReduceOp};
    ///
    /// let group = Group::from_env()?;
    /// let sum = group.start(vec![1.0_f32; 1000], |group, data| group.all_reduce(data, ReduceOp::Sum))?;
    /// // Compute something else here.
    /// assert_eq!(sum.wait()?[0], group.size() as f32);
    /// # Ok::<(), allhands::Error>(())
    /// ```
    pub fn start<B: Send + 'static>(
        &self,
        data: B,
        calls: impl FnOnce(&Self, &mut B) -> Result<()> + Send + 'static,
    ) -> Result<Pending<B>> {
        self.check_outside_section()?;
        self.start_on(Queue::Collectives, data, calls)
    }

    pub(super) fn start_on<B: Send + 'static>(
        &self,
        queue: Queue,
        mut data: B,
        calls: impl FnOnce(&Self, &mut B) -> Result<()> + Send + 'static,
    ) -> Result<Pending<B>> {
        let (sender, outcome) = channel::bounded(1);
        let group = self.handle();
        let job = move || {
            let result =
                panic::catch_unwind(AssertUnwindSafe(|| calls(&group, &mut data).map(|()| data)));
            if result.is_err() {
                group.shared.membership.abort("it panicked inside a call");
            }
            group.shared.background.job_has_run(queue);
            drop(sender.send(Outcome { group: group.clone(), result: Some(result) }));
            drop(sender);
            group.shared.background.job_has_ended();
        };
        // The other ranks are counting on this call, and must not pair theirs with the next.
        let abort = |error: &Error| self.abort_handle().abort(error.to_string());
        self.shared.background.submit(queue, Box::new(job)).inspect_err(abort)?;
        Ok(Pending { group: self.handle(), outcome })
    }

    #[inline]
    pub(super) fn has_started_calls(&self) -> bool {
        !self.shared.origin.is_forked() && self.shared.background.is_ahead_of_caller()
    }

    /// Waits, on the clock of the call that comes next, for the collectives started before it.
    #[inline]
    pub(super) fn finish_started(&self, watch: &mut Watch<'_>) -> Result<()> {
        if self.shared.background.is_ahead_of_caller() {
            self.wait_for_started(watch)
        } else {
            Ok(())
        }
    }

    #[cold]
    fn wait_for_started(&self, watch: &mut Watch<'_>) -> Result<()> {
        self.start_on(Queue::Collectives, (), |_, ()| Ok(()))?.wait_checking(|| {
            // Stall reports concern the call that is holding this one up.
            watch.call.number = Some(self.shared.membership.journal.next() - 1);
            watch.check()
        })
    }
}
