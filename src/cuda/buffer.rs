//! Runs of device memory.

use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop};

/// Device memory that something other than cudarc owns, such as a torch tensor. It goes wherever
/// a cudarc slice does.
#[derive(Debug)]
pub struct RawBuffer<T> {
    stream: Arc<CudaStream>,
    address: CUdeviceptr,
    len: usize,
    element: PhantomData<T>,
}

impl<T> RawBuffer<T> {
    /// Describes `len` elements at `address`, on the device of `stream`.
    ///
    /// # Safety
    /// The memory must be such an allocation, and must stay allocated until the stream has
    /// finished every call that was given this buffer. Nothing orders those calls after work on
    /// other streams: that is left to the caller.
    pub unsafe fn new(stream: &Arc<CudaStream>, address: u64, len: usize) -> Self {
        Self { stream: Arc::clone(stream), address, len, element: PhantomData }
    }
}

impl<T> DeviceSlice<T> for RawBuffer<T> {
    fn len(&self) -> usize {
        self.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }
}

impl<T> DevicePtr<T> for RawBuffer<T> {
    fn device_ptr<'a>(&'a self, _: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        (self.address, SyncOnDrop::Record(None))
    }
}

impl<T> DevicePtrMut<T> for RawBuffer<T> {
    fn device_ptr_mut<'a>(&'a mut self, _: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        (self.address, SyncOnDrop::Record(None))
    }
}

/// Bytes of device memory. Only this module makes one, from memory that is known to be there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub(super) address: CUdeviceptr,
    pub(super) bytes: usize,
}

impl Span {
    pub(crate) fn slice(self, start: usize, bytes: usize) -> Self {
        assert!(start + bytes <= self.bytes, "lengths are checked before anything is queued");
        Self { address: self.address + start as u64, bytes }
    }

    pub(crate) fn overlaps(self, other: Self) -> bool {
        let end = |span: Self| span.address.saturating_add(span.bytes as u64);
        self.address.max(other.address) < end(self).min(end(other))
    }

    pub(crate) fn bytes(self) -> usize {
        self.bytes
    }
}

/// A caller's buffer for the length of one call. cudarc orders the stream after the buffer's
/// earlier users when the lease begins, and its later users after the stream when it ends.
pub(crate) struct Lease<'a> {
    pub(crate) span: Span,
    pub(crate) len: usize,
    _order: SyncOnDrop<'a>,
}

impl<'a> Lease<'a> {
    /// The error says what is wrong with the buffer.
    pub(crate) fn read<T>(
        buffer: &'a impl DevicePtr<T>,
        stream: &'a CudaStream,
    ) -> Result<Self, String> {
        let len = same_device(buffer, stream)?;
        Self::new::<T>(buffer.device_ptr(stream), len)
    }

    pub(crate) fn write<T>(
        buffer: &'a mut impl DevicePtrMut<T>,
        stream: &'a CudaStream,
    ) -> Result<Self, String> {
        let len = same_device(buffer, stream)?;
        Self::new::<T>(buffer.device_ptr_mut(stream), len)
    }

    fn new<T>((address, order): (CUdeviceptr, SyncOnDrop<'a>), len: usize) -> Result<Self, String> {
        let bytes = len.checked_mul(size_of::<T>());
        let bytes = bytes.ok_or_else(|| format!("no buffer has {len} elements"))?;
        if bytes > 0 && (address == 0 || address % align_of::<T>() as u64 != 0) {
            return Err(format!(
                "the address {address:#x} is null or not aligned for its elements"
            ));
        }
        Ok(Self { span: Span { address, bytes }, len, _order: order })
    }
}

/// Gives the buffer's length.
fn same_device<T>(buffer: &impl DeviceSlice<T>, stream: &CudaStream) -> Result<usize, String> {
    let (theirs, ours) = (buffer.stream().context(), stream.context());
    if theirs.cu_ctx() == ours.cu_ctx() {
        return Ok(buffer.len());
    }
    let (theirs, ours) = (theirs.ordinal(), ours.ordinal());
    Err(format!("the buffer is on device {theirs}, outside this rank's context on device {ours}"))
}
