//! Destroy, which returns within 5 s whatever the peers and the devices do.

use std::sync::atomic::Ordering;
use std::sync::{Arc, TryLockError};
use std::thread;
use std::time::Duration;

use super::{Group, Shared};
use crate::call::CallId;
use crate::deadline::Deadline;
use crate::error::{Error, Result, warn};
use crate::sys::lock;

/// For this rank's calls in flight to finish.
const FINISH_TIME: Duration = Duration::from_secs(3);
/// For everything but the goodbye, which is quick.
const CLOSE_TIME: Duration = Duration::from_millis(4400);
const GOODBYE_TIME: Duration = Duration::from_millis(500);
const POLL: Duration = Duration::from_micros(200);

/// Something with resources of its own that lives and ends with a group.
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
pub(crate) trait Attachment: Send + Sync {
    /// The group has failed, or a rank has left. It must not block.
    fn wake(&self);

    /// Starts to finish its work, or to abort it if the group has failed. It must not block.
    fn begin_close(&self, deadline: Deadline);

    /// Returns by the deadline.
    fn finish_close(&self, deadline: Deadline) -> Result<()>;
}

impl Group {
    /// Leaves the group and frees what it holds. It waits for no peer, and slower ranks can still
    /// finish every call that this one has finished.
    ///
    /// This rank's calls in flight get 3 s, and are then aborted. The error is that abort, the failure
    /// of a call that nobody waited for, or a device that would not stop; the group is gone either way.
    pub fn destroy(mut self) -> Result<()> {
        self.close()
    }

    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub(crate) fn attach(&self, attachment: Arc<dyn Attachment>) -> Result<()> {
        let mut attachments = lock(&self.shared.attachments);
        self.check_usable()?;
        let weak = Arc::downgrade(&attachment);
        self.shared
            .membership
            .on_change(Box::new(move || weak.upgrade().iter().for_each(|alive| alive.wake())));
        attachments.push(attachment);
        Ok(())
    }

    fn close(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.is_owner) {
            return Ok(());
        }
        if self.shared.origin.is_forked() {
            // Its locks and threads are the parent's, so nothing of it may ever be dropped here.
            std::mem::forget(Arc::clone(&self.shared));
            return Ok(());
        }
        self.shared.close()
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if let Err(error) = self.close()
            && !thread::panicking()
        {
            warn(format_args!("rank {}: dropping the group: {error}", self.rank()));
        }
    }
}

impl Shared {
    fn close(&self) -> Result<()> {
        let [finished_by, deadline, gone_by] =
            [FINISH_TIME, CLOSE_TIME, CLOSE_TIME + GOODBYE_TIME].map(Deadline::after);
        let membership = &self.membership;
        if thread::panicking() {
            membership.abort("it panicked");
        }
        let attachments = std::mem::take(&mut *lock(&self.attachments));
        attachments.iter().for_each(|attachment| attachment.begin_close(deadline));

        let mut outcome = Ok(());
        if !self.take_engine_when_idle(finished_by) {
            let cause = membership.abort("it destroyed the group with a call in flight");
            outcome = Err(Error::Failed { call: CallId::unnumbered("destroy"), cause });
            self.take_engine_when_idle(deadline);
        }
        for attachment in attachments {
            // A device that is unusable matters more than how the calls ended.
            outcome = attachment.finish_close(deadline).and(outcome);
        }

        self.destroyed.store(true, Ordering::Relaxed);
        membership.leave(membership.rank, gone_by);
        lock(&self.mesh).take();
        membership.release();
        self.background.stop();
        outcome.and(lock(&self.background.unheard).take().map_or(Ok(()), Err))
    }

    fn take_engine_when_idle(&self, deadline: Deadline) -> bool {
        loop {
            let engine = self.background.is_idle().then(|| match self.engine.try_lock() {
                Ok(engine) => Some(engine),
                Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
                Err(TryLockError::WouldBlock) => None,
            });
            if let Some(mut engine) = engine.flatten() {
                engine.take();
                return true;
            }
            if deadline.has_passed() {
                return false;
            }
            thread::sleep(POLL);
        }
    }
}
