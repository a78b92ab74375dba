//! A group's calls on GPU memory.
//!
//! A call checks its arguments, has its description compared with the other ranks' on the progress
//! thread, and meanwhile queues NCCL on the caller's stream. It is then a [`flight`], which succeeds
//! once both are through. The [`keeper`] thread aborts NCCL when that can no longer happen.

mod attach;
mod check;
mod collectives;
mod flight;
mod keeper;
mod messages;
mod session;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut};

use super::{AbortHandle, Group, GroupHandle};
use crate::call::Call;
use crate::cuda::{Bound, Lease, Queue};
use crate::error::{Error, Result};
use crate::sys::Local;
use check::Check;
use session::Session;

pub use flight::Work;
pub use messages::CudaTransfer;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/cuda.md")]
struct Manual;

/// A [`Group`]'s calls on the memory of one GPU, from [`Group::attach_cuda`].
///
/// Each call is queued on a stream, after the work already there, and returns a [`Work`]. Later
/// work on that stream may use the outputs, but only [`Work::wait`] tells that they are right.
/// The calls share one order with the group's calls on host memory, and one thread at a time may
/// make them.
///
/// This is a handle. The communicator lives until the group is destroyed, and calls then give
/// [`Error::Destroyed`].
///
/// ```no_run
/// use allhands::{Group, ReduceOp};
///
/// let group = Group::from_env()?;
/// let cuda = group.attach_cuda(group.local_rank())?;
/// let mut values = cuda.stream().clone_htod(&[1.0_f32; 1024])?;
/// cuda.all_reduce(&mut values, ReduceOp::Sum)?.wait()?;
/// assert_eq!(cuda.stream().clone_dtoh(&values)?[0], group.size() as f32);
/// group.destroy()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct CudaGroup {
    group: GroupHandle,
    session: Local<Arc<Session>>,
    stream: Local<Arc<CudaStream>>,
}

impl CudaGroup {
    /// The group, for its calls on host memory.
    pub fn group(&self) -> &GroupHandle {
        &self.group
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.group.rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.group.size()
    }

    /// See [`Group::local_rank`].
    pub fn local_rank(&self) -> usize {
        self.group.local_rank()
    }

    /// See [`Group::local_size`].
    pub fn local_size(&self) -> usize {
        self.group.local_size()
    }

    /// The stream on which calls are queued.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }

    /// A handle whose calls go on another stream of the same GPU. It is cheap to make.
    pub fn on(&self, stream: &Arc<CudaStream>) -> Self {
        Self { stream: Local::new(Arc::clone(stream)), ..self.clone() }
    }

    /// See [`Group::with_timeout`].
    pub fn with_timeout(&self, timeout: Option<Duration>) -> Self {
        Self { group: self.group.with_timeout(timeout), ..self.clone() }
    }

    /// See [`Group::abort_handle`]. An abort also frees a thread that waits for the stream.
    pub fn abort_handle(&self) -> AbortHandle {
        self.group.abort_handle()
    }

    /// Fails if the group has failed.
    pub fn check(&self) -> Result<()> {
        self.group.check().inspect_err(|_| self.session.note_heard())
    }

    /// [`Group::split`], with this GPU attached to the new group. Keep both: the first owns it.
    pub fn split(&self, color: Option<u64>, key: i64) -> Result<Option<(Group, Self)>> {
        self.group.split(color, key)?.map(|part| self.extend_to(part)).transpose()
    }

    /// [`Group::subgroup`], with this GPU attached to the new group. Keep both: the first owns it.
    pub fn subgroup(&self, members: &[usize]) -> Result<(Group, Self)> {
        self.extend_to(self.group.subgroup(members)?)
    }

    fn extend_to(&self, part: Group) -> Result<(Group, Self)> {
        let cuda = part.attach_cuda(self.stream())?;
        Ok((part, cuda))
    }

    /// Queues a collective on this handle's stream.
    pub(crate) fn submit(
        &self,
        call: Call,
        work: impl FnOnce(&mut Queue<'_>) -> Result<()>,
    ) -> Result<Work> {
        self.submit_checked(call.name(), Check::Call(call), work)
    }

    /// Queues a collective on the side stream, after the work that is on this handle's.
    pub(crate) fn submit_beside(
        &self,
        call: Call,
        work: impl FnOnce(&mut Queue<'_>) -> Result<()>,
    ) -> Result<Work> {
        self.submit(call, |queue| {
            let here = queue.device.event()?;
            queue.device.record(&here, queue.stream)?;
            queue.device.follow(self.session.side_stream, &here)?;
            queue.stream = self.session.side_stream;
            work(queue)
        })
    }

    fn submit_checked(
        &self,
        name: &'static str,
        check: Check,
        work: impl FnOnce(&mut Queue<'_>) -> Result<()>,
    ) -> Result<Work> {
        let device = self.bind(name)?;
        let stream = device.accept(&self.stream).map_err(|why| match check {
            Check::Messages(_) => Error::InvalidArgument(format!("{name}: {why}")),
            _ => self.group.reject(format!("{name}: {why}")),
        })?;
        let flight = self.session.submit(&self.group, name, check, (&device, stream), work)?;
        Ok(Work::new(&self.session, flight))
    }

    pub(crate) fn bind(&self, name: &'static str) -> Result<Bound<'_>> {
        self.session.bind(name)
    }

    /// Waits for every call in flight, and frees the memory of whatever was dropped before.
    pub(crate) fn reclaim(&self, name: &'static str) -> Result<()> {
        self.group.check_usable()?;
        self.session.flights().iter().try_for_each(|flight| self.session.wait(flight))?;
        self.bind(name).map(|device| device.free_dropped())
    }

    fn read<'a, T>(&'a self, call: Call, buffer: &'a impl DevicePtr<T>) -> Result<Lease<'a>> {
        self.group.check_usable()?;
        Lease::read(buffer, &self.stream).map_err(|why| self.reject(call, &why))
    }

    pub(crate) fn write<'a, T>(
        &'a self,
        call: Call,
        buffer: &'a mut impl DevicePtrMut<T>,
    ) -> Result<Lease<'a>> {
        self.group.check_usable()?;
        Lease::write(buffer, &self.stream).map_err(|why| self.reject(call, &why))
    }

    fn reject(&self, call: Call, why: &str) -> Error {
        self.group.reject(format!("{}: {why}", call.name()))
    }
}

impl fmt::Debug for CudaGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let device = self.stream.context().ordinal();
        f.debug_struct("CudaGroup")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .field("device", &device)
            .finish()
    }
}
