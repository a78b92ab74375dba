//! One GPU, and everything that this crate holds on it.
//!
//! Freeing device memory can wait for the whole device, and so for a kernel that a dead peer has
//! left spinning. Therefore a dropped handle is only noted,
//! and [`Device::release`] frees everything once NCCL has been stopped.

use std::ffi::c_void;
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, TryLockError};
use std::{mem, ptr};

use cudarc::driver::sys::{self, CUcontext, CUdeviceptr, CUevent, CUstream};
use cudarc::driver::{CudaContext, CudaStream};

use super::buffer::Span;
use super::driver::{Driver, cu};
use super::kernels::Kernels;
use super::survey::uuid_text;
use crate::error::{CudaError, Error, Result};
use crate::sys::lock;

/// Opens a GPU, makes it this thread's current one, and gives its default stream.
///
/// Unlike cudarc's `CudaContext::new`, it returns an error when there is no driver.
pub fn open(ordinal: usize) -> Result<Arc<CudaStream>> {
    let count = Driver::get()?.device_count()?;
    if ordinal >= count {
        return Err(CudaError::NoDevice { ordinal, count }.into());
    }
    Ok(CudaContext::new(ordinal)?.default_stream())
}

/// Where a group's calls are queued: a cudarc stream, or a GPU's ordinal for its default stream.
pub trait IntoStream {
    /// The stream.
    fn into_stream(self) -> Result<Arc<CudaStream>>;
}

impl IntoStream for usize {
    fn into_stream(self) -> Result<Arc<CudaStream>> {
        open(self)
    }
}

impl IntoStream for Arc<CudaStream> {
    fn into_stream(self) -> Result<Arc<CudaStream>> {
        Ok(self)
    }
}

impl IntoStream for &Arc<CudaStream> {
    fn into_stream(self) -> Result<Arc<CudaStream>> {
        Ok(Arc::clone(self))
    }
}

/// A stream's handle.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stream(usize);

impl Stream {
    pub(super) fn raw(self) -> CUstream {
        self.0 as CUstream
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Resource {
    Memory(CUdeviceptr),
    HostMemory(usize),
    Event(usize),
    Stream(Stream),
}

#[derive(Default)]
struct Ledger {
    all: Vec<Resource>,
    spare_events: Vec<usize>,
    dropped: Vec<Resource>,
}

/// An event from the device's pool, to which it returns.
pub(crate) struct Event {
    raw: usize,
    ledger: Arc<Mutex<Ledger>>,
}

impl Drop for Event {
    fn drop(&mut self) {
        lock(&self.ledger).spare_events.push(self.raw);
    }
}

/// An allocation that kernels can reach.
pub(crate) struct Memory {
    pub(crate) span: Span,
    resource: Resource,
    ledger: Arc<Mutex<Ledger>>,
}

impl Drop for Memory {
    fn drop(&mut self) {
        lock(&self.ledger).dropped.push(self.resource);
    }
}

pub(crate) struct Device {
    driver: &'static Driver,
    context: Arc<CudaContext>,
    ledger: Arc<Mutex<Ledger>>,
    /// None once released. Every use of a handle holds this lock, shared.
    kernels: RwLock<Option<Kernels>>,
}

impl Device {
    /// Loads the kernels now, because loading can wait for the device.
    pub(crate) fn new(context: &Arc<CudaContext>) -> Result<Self> {
        let driver = Driver::get()?;
        if !context.is_primary() {
            let advice = "NCCL works in a device's primary context; make it with CudaContext::new";
            return Err(Error::InvalidArgument(advice.to_owned()));
        }
        let _current = Current::set(driver, context)?;
        let kernels = RwLock::new(Some(Kernels::load(driver)?));
        Ok(Self { driver, context: Arc::clone(context), ledger: Arc::default(), kernels })
    }

    pub(crate) fn ordinal(&self) -> usize {
        self.context.ordinal()
    }

    pub(crate) fn uuid(&self) -> Result<String> {
        Ok(uuid_text(self.driver.uuid(self.context.cu_device())?))
    }

    /// Makes the device current on this thread, and keeps it from being released meanwhile.
    pub(crate) fn bind(&self) -> Result<Bound<'_>> {
        let kernels = self.kernels.read().unwrap_or_else(PoisonError::into_inner);
        if kernels.is_none() {
            return Err(Error::Destroyed);
        }
        let _current = Current::set(self.driver, &self.context)?;
        Ok(Bound { driver: self.driver, device: self, kernels, _current })
    }

    /// Frees everything, unless the device is bound somewhere. No queued work may still use any
    /// of it. Errors are ignored: after one, the context is past use and takes it all along.
    pub(crate) fn release(&self) -> bool {
        let kernels = match self.kernels.try_write() {
            Ok(mut kernels) => kernels.take(),
            Err(TryLockError::Poisoned(kernels)) => kernels.into_inner().take(),
            Err(TryLockError::WouldBlock) => return false,
        };
        if let Some(kernels) = kernels
            && let Ok(_current) = Current::set(self.driver, &self.context)
        {
            let all = mem::take(&mut lock(&self.ledger).all);
            all.into_iter().for_each(|resource| self.free(resource));
            kernels.unload(self.driver);
        }
        true
    }

    fn free(&self, resource: Resource) {
        let driver = self.driver;
        // SAFETY: the resource has left the ledger, so it is freed once, and no `Bound` reaches it.
        unsafe {
            match resource {
                Resource::Memory(address) => (driver.cuMemFree_v2)(address),
                Resource::HostMemory(pointer) => (driver.cuMemFreeHost)(pointer as *mut c_void),
                Resource::Event(event) => (driver.cuEventDestroy_v2)(event as CUevent),
                Resource::Stream(stream) => (driver.cuStreamDestroy_v2)(stream.raw()),
            };
        }
    }
}

/// For a device that never had a communicator. Any other has been released by now.
impl Drop for Device {
    fn drop(&mut self) {
        self.release();
    }
}

/// Puts back the thread's former context, which the caller's framework relies on.
struct Current {
    driver: &'static Driver,
    former: Option<CUcontext>,
}

impl Current {
    fn set(driver: &'static Driver, context: &CudaContext) -> Result<Self, CudaError> {
        let mut former = ptr::null_mut();
        // SAFETY: one call writes a handle, and the other is given a live context.
        unsafe {
            cu!(driver, cuCtxGetCurrent(&mut former))?;
            if former == context.cu_ctx() {
                return Ok(Self { driver, former: None });
            }
            cu!(driver, cuCtxSetCurrent(context.cu_ctx()))?;
        }
        Ok(Self { driver, former: Some(former) })
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        if let Some(former) = self.former {
            // SAFETY: it was this thread's context a moment ago, or null.
            unsafe { (self.driver.cuCtxSetCurrent)(former) };
        }
    }
}

/// A device that is current on this thread, and whose handles are all alive.
pub(crate) struct Bound<'a> {
    pub(super) driver: &'static Driver,
    device: &'a Device,
    kernels: RwLockReadGuard<'a, Option<Kernels>>,
    _current: Current,
}

impl Bound<'_> {
    pub(super) fn kernels(&self) -> &Kernels {
        self.kernels.as_ref().expect("a released device cannot be bound")
    }

    /// Takes a caller's stream, or says why calls cannot be queued on it.
    pub(crate) fn accept(&self, stream: &CudaStream) -> Result<Stream, String> {
        const PER_THREAD: usize = 2;
        let (theirs, ours) = (stream.context(), &self.device.context);
        if theirs.cu_ctx() != ours.cu_ctx() {
            let (theirs, ours) = (theirs.ordinal(), ours.ordinal());
            return Err(format!(
                "the stream is on device {theirs}, but this rank attached device {ours}"
            ));
        }
        if stream.cu_stream() as usize == PER_THREAD {
            return Err(
                "the per-thread stream cannot be used: NCCL launches from a thread of its own"
                    .into(),
            );
        }
        let mut capture = 0;
        // SAFETY: the stream is alive, and the call writes one integer.
        unsafe { cu!(self.driver, cuStreamIsCapturing(stream.cu_stream(), &mut capture)) }
            .map_err(|error| error.to_string())?;
        if capture != 0 {
            return Err(
                "the stream is capturing a CUDA graph, whose replays could not be checked".into()
            );
        }
        Ok(Stream(stream.cu_stream() as usize))
    }

    /// Otherwise, polling an event on this thread would spoil a CUDA graph that another is capturing.
    pub(crate) fn ignore_graph_captures(&self) {
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as _;
        // SAFETY: it swaps one integer with a setting of this thread's.
        unsafe { (self.driver.cuThreadExchangeStreamCaptureMode)(&mut mode) };
    }

    /// A stream of the highest priority, so that communication is not starved by computation.
    pub(crate) fn new_stream(&self) -> Result<Stream, CudaError> {
        let (mut least, mut greatest, mut raw) = (0, 0, ptr::null_mut());
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as _;
        // SAFETY: the calls write only their outputs.
        unsafe {
            cu!(self.driver, cuCtxGetStreamPriorityRange(&mut least, &mut greatest))?;
            cu!(self.driver, cuStreamCreateWithPriority(&mut raw, flags, greatest))?;
        }
        let stream = Stream(raw as usize);
        lock(&self.device.ledger).all.push(Resource::Stream(stream));
        Ok(stream)
    }

    pub(crate) fn event(&self) -> Result<Event, CudaError> {
        let ledger = Arc::clone(&self.device.ledger);
        let spare = lock(&ledger).spare_events.pop();
        if let Some(raw) = spare {
            return Ok(Event { raw, ledger });
        }
        let (mut raw, flags) = (ptr::null_mut(), sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as _);
        // SAFETY: it writes one handle.
        unsafe { cu!(self.driver, cuEventCreate(&mut raw, flags)) }?;
        lock(&ledger).all.push(Resource::Event(raw as usize));
        Ok(Event { raw: raw as usize, ledger })
    }

    pub(crate) fn record(&self, event: &Event, stream: Stream) -> Result<(), CudaError> {
        // SAFETY: the event is alive while the device is bound, and so is an accepted stream.
        unsafe { cu!(self.driver, cuEventRecord(event.raw as CUevent, stream.raw())) }
    }

    /// Makes `stream` wait for the event's latest recording. The host does not wait.
    pub(crate) fn follow(&self, stream: Stream, event: &Event) -> Result<(), CudaError> {
        // SAFETY: as in `record`.
        unsafe { cu!(self.driver, cuStreamWaitEvent(stream.raw(), event.raw as CUevent, 0)) }
    }

    pub(crate) fn is_reached(&self, event: &Event) -> Result<bool, CudaError> {
        // SAFETY: the event is alive while the device is bound.
        match unsafe { (self.driver.cuEventQuery)(event.raw as CUevent) } {
            code if code == sys::CUresult::CUDA_ERROR_NOT_READY as i32 => Ok(false),
            code => self.driver.check("cuEventQuery", code).map(|()| true),
        }
    }

    pub(crate) fn allocate(&self, bytes: usize) -> Result<Memory, CudaError> {
        let mut address = 0;
        // SAFETY: it writes one address.
        unsafe { cu!(self.driver, cuMemAlloc_v2(&mut address, bytes.max(1))) }?;
        Ok(self.own(Resource::Memory(address), Span { address, bytes }))
    }

    /// Pinned host memory. With unified addressing, kernels reach it at the same address.
    pub(super) fn allocate_on_host(&self, bytes: usize) -> Result<Memory, CudaError> {
        let (mut pointer, flags) = (ptr::null_mut(), sys::CU_MEMHOSTALLOC_DEVICEMAP);
        // SAFETY: it writes one pointer.
        unsafe { cu!(self.driver, cuMemHostAlloc(&mut pointer, bytes, flags)) }?;
        Ok(self
            .own(Resource::HostMemory(pointer as usize), Span { address: pointer as u64, bytes }))
    }

    fn own(&self, resource: Resource, span: Span) -> Memory {
        lock(&self.device.ledger).all.push(resource);
        Memory { span, resource, ledger: Arc::clone(&self.device.ledger) }
    }

    /// Frees the memory that has been dropped so far. No queued work may still use it.
    pub(crate) fn free_dropped(&self) {
        let mut ledger = lock(&self.device.ledger);
        let dropped = mem::take(&mut ledger.dropped);
        ledger.all.retain(|resource| !dropped.contains(resource));
        drop(ledger);
        dropped.into_iter().for_each(|resource| self.device.free(resource));
    }

    pub(crate) fn zero(&self, span: Span, stream: Stream) -> Result<(), CudaError> {
        // SAFETY: a span is device memory.
        unsafe { cu!(self.driver, cuMemsetD8Async(span.address, 0, span.bytes, stream.raw())) }
    }

    pub(super) fn upload(&self, to: Span, from: &[u8], stream: Stream) -> Result<(), CudaError> {
        if from.is_empty() {
            return Ok(());
        }
        let (to, from) = (to.slice(0, from.len()), from.as_ptr().cast());
        // SAFETY: the span is long enough, and the driver has read pageable memory when it returns.
        unsafe { cu!(self.driver, cuMemcpyHtoDAsync_v2(to.address, from, to.bytes, stream.raw())) }
    }
}
