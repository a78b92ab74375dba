//! The group as users hold it: it checks arguments, numbers calls and comes apart.

mod arguments;
mod background;
mod builder;
mod collectives;
#[cfg(feature = "cuda")]
mod cuda;
mod messages;
mod nonblocking;
mod personalised;
mod subgroup;
mod teardown;

use std::fmt;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, TryLockError};
use std::time::Duration;

use crate::call::{Call, CallId};
use crate::error::{Error, Peer, Result};
use crate::host::{Engine, Mesh, Op, Segment};
use crate::membership::{Interrupt, Membership, Watch};
use crate::rendezvous::Settings;
use crate::sys::{Origin, lock};
use background::Background;

pub use builder::Builder;
#[cfg(feature = "cuda")]
pub use cuda::{CudaGroup, CudaTransfer, Work};
pub use messages::Transfer;
pub use nonblocking::Pending;
pub(crate) use teardown::Attachment;

/// A set of ranks that make the same collective calls in the same order.
///
/// Calls block, and run on the caller's thread. `Ok` means that this rank's result is right. Once a
/// call returns [`Error::Failed`] its outputs are unspecified, and every later call fails too.
/// Dropping a group [destroys](Self::destroy) it.
///
/// ```
/// use allhands::{Group, ReduceOp};
///
/// let group = Group::from_env()?;
/// let mut ranks = [1_u32];
/// group.all_reduce(&mut ranks, ReduceOp::Sum)?;
/// assert_eq!(ranks[0] as usize, group.size());
/// group.destroy()?;
/// # Ok::<(), allhands::Error>(())
/// ```
pub struct Group {
    shared: Arc<Shared>,
    timeout: Option<Duration>,
    /// False inside a [`GroupHandle`].
    is_owner: bool,
}

struct Shared {
    origin: Origin,
    membership: Membership,
    local_rank: usize,
    local_size: usize,
    /// What its sub-groups inherit.
    settings: Settings,
    interrupt: Option<Interrupt>,
    /// Held for the length of a collective. Destroy takes this and the mesh away.
    engine: Mutex<Option<Engine>>,
    mesh: Mutex<Option<Arc<Mesh>>>,
    /// Collectives rejected for their arguments since the last one that was not.
    rejected: AtomicU64,
    destroyed: AtomicBool,
    background: Background,
    attachments: Mutex<Vec<Arc<dyn Attachment>>>,
}

impl Group {
    /// Joins the group that the launcher's variables describe, or makes a group of one if there are
    /// none. It never loads CUDA.
    pub fn from_env() -> Result<Self> {
        Self::builder().build()
    }

    /// Settings for a group. What is not set comes from the environment.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// A group of this process alone, whatever the environment says.
    pub fn solo() -> Self {
        builder::alone(Settings::solo(), None)
    }

    fn new(
        membership: Membership,
        segment: Option<Segment>,
        settings: Settings,
        interrupt: Option<Interrupt>,
    ) -> Self {
        let mesh = Arc::new(Mesh::new(&membership, segment));
        let beside: Vec<_> = membership.roster.beside(membership.rank).collect();
        let timeout = settings.timeout;
        let shared = Shared {
            origin: Origin::here(),
            local_rank: beside.partition_point(|&rank| rank < membership.rank),
            local_size: beside.len(),
            membership,
            settings,
            interrupt,
            engine: Mutex::new(Some(Engine::new(Arc::clone(&mesh)))),
            mesh: Mutex::new(Some(mesh)),
            rejected: AtomicU64::new(0),
            destroyed: AtomicBool::new(false),
            background: Background::default(),
            attachments: Mutex::default(),
        };
        Self { shared: Arc::new(shared), timeout, is_owner: true }
    }

    /// This rank's number, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.shared.membership.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.shared.membership.roster.size()
    }

    /// This rank's number among the group's ranks on its host. A container with a network of its own
    /// counts as a host.
    pub fn local_rank(&self) -> usize {
        self.shared.local_rank
    }

    /// The number of the group's ranks on this host.
    pub fn local_size(&self) -> usize {
        self.shared.local_size
    }

    /// The host and process of `rank`, if the group has that rank.
    pub fn peer(&self, rank: usize) -> Option<Peer> {
        (rank < self.size()).then(|| self.shared.membership.roster.peer(rank))
    }

    /// How long this rank lets another be frozen or cut off.
    pub fn heartbeat_timeout(&self) -> Duration {
        self.shared.settings.heartbeat_timeout
    }

    /// Shares the group with another owner or thread, without keeping it from being destroyed.
    pub fn handle(&self) -> GroupHandle {
        self.with_timeout(self.timeout)
    }

    /// A handle whose calls each have this deadline. With `None` they wait, without warnings, for as
    /// long as the other ranks live.
    pub fn with_timeout(&self, timeout: Option<Duration>) -> GroupHandle {
        GroupHandle(Self { shared: Arc::clone(&self.shared), timeout, is_owner: false })
    }

    /// Lets any thread fail the group, which ends every call that is blocked on any rank.
    pub fn abort_handle(&self) -> AbortHandle {
        AbortHandle(self.handle())
    }

    /// Fails if the group has failed. Long work between calls can use it to stop early.
    pub fn check(&self) -> Result<()> {
        self.check_usable()?;
        let failed = |cause| Err(Error::Failed { call: CallId::unnumbered("check"), cause });
        self.shared.membership.failure().cloned().map_or(Ok(()), failed)
    }

    /// Whether word has arrived that `rank` destroyed the group. That alone is no failure.
    pub fn has_left(&self, rank: usize) -> bool {
        self.check_usable().is_ok() && self.shared.membership.has_departed(rank)
    }

    /// Runs `work` as a section of this rank's own. Until it ends, no rank's call times out waiting,
    /// and a collective on this rank is [`Error::Busy`] rather than a deadlock.
    pub fn alone<R>(&self, work: impl FnOnce() -> R) -> Result<R> {
        self.enter_alone().map(|_section| work())
    }

    /// [`alone`](Self::alone) for work that is not a closure: it lasts until the result is dropped.
    pub fn enter_alone(&self) -> Result<Section> {
        self.check_usable()?;
        self.finish_started(&mut self.watch(CallId::unnumbered("section")))?;
        self.shared.membership.journal.enter_section();
        Ok(Section { group: self.handle() })
    }

    /// Gives the error for a collective whose arguments are wrong, for layers that check their own.
    ///
    /// The group keeps working if every rank rejects the call. If only some do, their next collective
    /// fails as a mismatch, instead of pairing with the one that the others are still in.
    #[cold]
    pub fn reject(&self, message: impl Into<String>) -> Error {
        let count = |group: &Self| group.shared.rejected.fetch_add(1, Ordering::Relaxed);
        if self.has_started_calls() {
            drop(self.start((), move |group, ()| Ok(_ = count(group))));
        } else {
            count(self);
        }
        Error::InvalidArgument(message.into())
    }

    /// This rank's current and last few calls.
    pub(crate) fn whereabouts(&self) -> String {
        self.shared.membership.journal.status().to_string()
    }

    /// What ends any wait on behalf of `call`.
    #[inline]
    pub(crate) fn watch(&self, call: CallId) -> Watch<'_> {
        Watch::new(&self.shared.membership, call, self.timeout, self.shared.interrupt.as_ref())
    }

    /// Gives a collective its number and runs it.
    #[inline]
    fn run(
        &self,
        call: Call,
        steps: impl FnOnce(&mut Engine, &mut Op<'_>) -> Result<()>,
    ) -> Result<CallId> {
        let Shared { membership, rejected, .. } = &*self.shared;
        self.check_outside_section()?;
        let mut watch = self.watch(CallId::unnumbered(call.name()));
        self.finish_started(&mut watch)?;
        let mut engine = match self.shared.engine.try_lock() {
            Ok(engine) => engine,
            Err(error) => return Err(self.unavailable(&error, watch)),
        };
        let engine = engine.as_mut().ok_or(Error::Destroyed)?;

        let number = membership.journal.next();
        let call = call.after_rejected(rejected.load(Ordering::Relaxed));
        rejected.store(0, Ordering::Relaxed);
        watch.call.number = Some(number);
        let id = watch.call;
        membership.journal.enter(number, call);
        watch.check_failure()?;
        steps(engine, &mut Op::new(call, watch))?;
        membership.journal.complete(number);
        Ok(id)
    }

    #[cold]
    fn unavailable<T>(&self, error: &TryLockError<T>, watch: Watch<'_>) -> Error {
        match error {
            TryLockError::Poisoned(_) => {
                watch.fail(self.shared.membership.abort("it panicked inside a call"))
            }
            TryLockError::WouldBlock => {
                // The other ranks cannot know that this call never took place.
                let reason =
                    "two threads called collectives on it at once; give each a group of its own";
                self.shared.membership.abort(reason);
                Error::Busy(format!("{} failed on a group: {reason}", watch.call))
            }
        }
    }

    #[inline]
    fn check_usable(&self) -> Result<()> {
        if self.shared.origin.is_forked() {
            Err(Error::Forked)
        } else if self.shared.destroyed.load(Ordering::Relaxed) {
            Err(Error::Destroyed)
        } else {
            Ok(())
        }
    }

    #[inline]
    fn check_outside_section(&self) -> Result<()> {
        self.check_usable()?;
        if self.shared.membership.journal.in_section() {
            Err(self.inside_section())
        } else {
            Ok(())
        }
    }

    #[cold]
    fn inside_section(&self) -> Error {
        Error::Busy(format!(
            "rank {} called a collective inside a section of its own, which the other ranks are \
             waiting out; use Group::solo() there",
            self.rank()
        ))
    }

    fn mesh(&self) -> Result<Arc<Mesh>> {
        self.check_usable()?;
        lock(&self.shared.mesh).clone().ok_or(Error::Destroyed)
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}

/// A [`Group`] that someone else owns. Once that is destroyed, calls give [`Error::Destroyed`].
#[derive(Debug)]
pub struct GroupHandle(Group);

impl Deref for GroupHandle {
    type Target = Group;

    #[inline]
    fn deref(&self) -> &Group {
        &self.0
    }
}

impl Clone for GroupHandle {
    fn clone(&self) -> Self {
        self.handle()
    }
}

/// A section of one rank's own, from [`Group::enter_alone`].
#[derive(Debug)]
#[must_use = "the section ends when this is dropped"]
pub struct Section {
    group: GroupHandle,
}

impl Drop for Section {
    fn drop(&mut self) {
        self.group.shared.membership.journal.leave_section();
        // The others are waiting with no deadline, and this process may live on.
        if std::thread::panicking() {
            self.group.abort_handle().abort("it panicked");
        }
    }
}

/// Fails a group from any thread.
#[derive(Clone, Debug)]
pub struct AbortHandle(GroupHandle);

impl AbortHandle {
    /// Every rank's current or next call fails with `reason`. It does nothing to a group that has
    /// failed already or been destroyed.
    pub fn abort(&self, reason: impl Into<String>) {
        if self.0.check_usable().is_ok() {
            self.0.shared.membership.abort(reason);
        }
    }
}
