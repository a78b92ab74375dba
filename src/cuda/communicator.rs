//! A non-blocking NCCL communicator, which is the only kind that another thread may abort.

use std::ffi::{c_char, c_int, c_uint};
use std::sync::Mutex;
use std::{mem, ptr};

use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t};

use super::buffer::Span;
use super::device::{Bound, Stream};
use super::nccl::{Nccl, Version};
use super::reduction::{Reduction, Target};
use crate::element::{DType, ReduceOp};
use crate::error::CudaError;
use crate::sys::lock;

/// `ncclUniqueId`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct UniqueId(pub(crate) [u8; 128]);

/// The start of `ncclConfig_t`. NCCL copies `size` bytes over its defaults, so this suits every
/// release. It cannot end sooner: 2.26 would read the padding as `traffic_class`.
#[repr(C)]
pub(super) struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    cga_cluster_size: c_int,
    min_ctas: c_int,
    max_ctas: c_int,
    net_name: *const c_char,
    split_share: c_int,
    traffic_class: c_int,
}

const UNSET: c_int = c_int::MIN;
const NON_BLOCKING: Config = Config {
    size: size_of::<Config>(),
    magic: 0xcafe_beef,
    version: 21800,
    blocking: 0,
    cga_cluster_size: UNSET,
    min_ctas: UNSET,
    max_ctas: UNSET,
    net_name: ptr::null(),
    split_share: UNSET,
    traffic_class: UNSET,
};

/// One call of NCCL's.
#[derive(Clone, Copy)]
pub(crate) enum Operation {
    Reduce(Reduction),
    AllGather {
        from: Span,
        to: Span,
    },
    /// `from` counts only on the root.
    Broadcast {
        from: Span,
        to: Span,
        root: usize,
    },
    Send {
        from: Span,
        peer: usize,
    },
    Receive {
        to: Span,
        peer: usize,
    },
}

enum State {
    Starting,
    Open(usize),
    /// It never opened, or it has been destroyed or aborted.
    Closed(CudaError),
}

pub(crate) struct Communicator {
    nccl: &'static Nccl,
    pub(super) rank: usize,
    pub(super) size: usize,
    /// NCCL allows one thread at a time, even to poll. Nothing that waits is called under this lock.
    state: Mutex<State>,
}

impl Communicator {
    /// It is in progress until [`Self::open`] has been called and has finished.
    pub(crate) fn new(nccl: &'static Nccl, rank: usize, size: usize) -> Self {
        Self { nccl, rank, size, state: Mutex::new(State::Starting) }
    }

    /// Starts to connect. [`Self::is_ready`] gives the outcome.
    pub(crate) fn open(&self, _device: &Bound<'_>, id: UniqueId) {
        let (mut raw, mut config) = (ptr::null_mut(), NON_BLOCKING);
        let (size, rank) = (self.size as c_int, self.rank as c_int);
        // SAFETY: NCCL writes the handle and copies the configuration before it returns.
        let code = unsafe {
            (self.nccl.api.ncclCommInitRankConfig)(&mut raw, size, id, rank, &mut config)
        };
        *lock(&self.state) = match self.nccl.check("ncclCommInitRankConfig", code) {
            // With a handle, the failure is the communicator's state, and it has yet to be aborted.
            Err(error) if raw.is_null() => State::Closed(error),
            _ => State::Open(raw as usize),
        };
    }

    /// Whether the last call has been queued on its stream, so that another may follow.
    pub(crate) fn is_ready(&self) -> Result<bool, CudaError> {
        self.with(|raw| {
            let mut code = 0;
            // SAFETY: the communicator is open, and the call writes one integer.
            let own = unsafe { (self.nccl.api.ncclCommGetAsyncError)(raw, &mut code) };
            self.nccl.check("ncclCommGetAsyncError", own)?;
            let is_ready = self.nccl.check("an NCCL operation", code)?;
            if is_ready && self.keeps_state_in_threads() {
                // SAFETY: as above. Like any real call, it first clears away the last one.
                let code = unsafe { (self.nccl.api.ncclCommCount)(raw, &mut 0) };
                return self.nccl.check("an NCCL operation", code);
            }
            Ok(is_ready)
        })
    }

    /// Before 2.27 a call's state is in its caller's thread-local storage until the communicator's
    /// next call. Ending that thread, or using another communicator on it, would corrupt it.
    pub(crate) fn keeps_state_in_threads(&self) -> bool {
        self.nccl.version < Version(22700)
    }

    /// Starts the operations as one, on a ready communicator. Gives whether it is known to be ready again.
    pub(super) fn start(
        &self,
        operations: &[Operation],
        stream: Stream,
    ) -> Result<bool, CudaError> {
        let (nccl, api) = (self.nccl, &self.nccl.api);
        let is_ready = self.with(|raw| match operations {
            [] => Ok(true),
            [only] => self.call(raw, *only, stream),
            _ => {
                // SAFETY: it takes no arguments.
                nccl.check("ncclGroupStart", unsafe { (api.ncclGroupStart)() })?;
                let calls =
                    operations.iter().try_for_each(|&each| self.call(raw, each, stream).map(drop));
                // SAFETY: it ends the group begun above, as it must after an error too.
                let end = unsafe { (api.ncclGroupEnd)() };
                calls.and_then(|()| nccl.check("ncclGroupEnd", end))
            }
        });
        Ok(is_ready? && !self.keeps_state_in_threads())
    }

    fn call(
        &self,
        raw: ncclComm_t,
        operation: Operation,
        stream: Stream,
    ) -> Result<bool, CudaError> {
        const BYTES: c_int = ncclDataType_t::ncclUint8 as c_int;
        let (api, stream) = (&self.nccl.api, stream.raw());
        // SAFETY: the communicator is open, and no call reaches beyond its spans: `slice` checks
        // those whose length the count does not come from.
        let (name, code) = unsafe {
            match operation {
                // NCCL drops empty collectives itself, but would connect and launch for these.
                Operation::Send { from: span, .. } | Operation::Receive { to: span, .. }
                    if span.bytes == 0 =>
                {
                    return Ok(true);
                }
                Operation::Reduce(Reduction { from, to, dtype, op, target }) => {
                    let from = from.slice(0, to.bytes * target.pieces(self.size)).address;
                    let (to, count) = (to.address, to.bytes / dtype.size());
                    let (dtype, op) = (data_type(dtype) as c_int, reduction_op(op) as c_int);
                    match target {
                        Target::All => (
                            "ncclAllReduce",
                            (api.ncclAllReduce)(from, to, count, dtype, op, raw, stream),
                        ),
                        Target::Root(root) => (
                            "ncclReduce",
                            (api.ncclReduce)(
                                from,
                                to,
                                count,
                                dtype,
                                op,
                                root as c_int,
                                raw,
                                stream,
                            ),
                        ),
                        Target::Scattered => (
                            "ncclReduceScatter",
                            (api.ncclReduceScatter)(from, to, count, dtype, op, raw, stream),
                        ),
                    }
                }
                Operation::AllGather { from, to } => {
                    let to = to.slice(0, from.bytes * self.size).address;
                    (
                        "ncclAllGather",
                        (api.ncclAllGather)(from.address, to, from.bytes, BYTES, raw, stream),
                    )
                }
                Operation::Broadcast { from, to, root } => {
                    let from = if root == self.rank { from.slice(0, to.bytes) } else { to }.address;
                    (
                        "ncclBroadcast",
                        (api.ncclBroadcast)(
                            from,
                            to.address,
                            to.bytes,
                            BYTES,
                            root as c_int,
                            raw,
                            stream,
                        ),
                    )
                }
                Operation::Send { from, peer } => (
                    "ncclSend",
                    (api.ncclSend)(from.address, from.bytes, BYTES, peer as c_int, raw, stream),
                ),
                Operation::Receive { to, peer } => (
                    "ncclRecv",
                    (api.ncclRecv)(to.address, to.bytes, BYTES, peer as c_int, raw, stream),
                ),
            }
        };
        self.nccl.check(name, code)
    }

    /// Starts to flush a ready communicator. When it is ready again it can be destroyed.
    pub(crate) fn finalize(&self) -> Result<bool, CudaError> {
        self.with(|raw| {
            // SAFETY: the communicator is open.
            self.nccl.check("ncclCommFinalize", unsafe { (self.nccl.api.ncclCommFinalize)(raw) })
        })
    }

    /// Frees a finalized communicator. It may wait for the other ranks on this host to do so.
    pub(crate) fn destroy(&self) {
        self.close(self.nccl.api.ncclCommDestroy);
    }

    /// Makes the communicator's kernels exit over garbage, and frees it. It may never return.
    pub(crate) fn abort(&self) {
        self.close(self.nccl.api.ncclCommAbort);
    }

    fn close(&self, end: unsafe extern "C" fn(ncclComm_t) -> c_int) {
        let closed = CudaError::Nccl {
            call: "an NCCL operation",
            code: 0,
            message: "the communicator is closed".into(),
        };
        let former = mem::replace(&mut *lock(&self.state), State::Closed(closed));
        if let State::Open(raw) = former {
            // SAFETY: no other thread is in the communicator, and none can reach it any more.
            unsafe { end(raw as ncclComm_t) };
        }
    }

    fn with(
        &self,
        call: impl FnOnce(ncclComm_t) -> Result<bool, CudaError>,
    ) -> Result<bool, CudaError> {
        match &*lock(&self.state) {
            State::Starting => Ok(false),
            State::Open(raw) => call(*raw as ncclComm_t),
            State::Closed(error) => Err(error.clone()),
        }
    }
}

fn data_type(dtype: DType) -> ncclDataType_t {
    match dtype {
        DType::F16 => ncclDataType_t::ncclFloat16,
        DType::Bf16 => ncclDataType_t::ncclBfloat16,
        DType::F32 => ncclDataType_t::ncclFloat32,
        DType::F64 => ncclDataType_t::ncclFloat64,
        DType::I8 => ncclDataType_t::ncclInt8,
        DType::U8 | DType::Bool => ncclDataType_t::ncclUint8,
        DType::I32 => ncclDataType_t::ncclInt32,
        DType::U32 => ncclDataType_t::ncclUint32,
        DType::I64 => ncclDataType_t::ncclInt64,
        DType::U64 => ncclDataType_t::ncclUint64,
    }
}

fn reduction_op(op: ReduceOp) -> ncclRedOp_t {
    match op {
        ReduceOp::Sum => ncclRedOp_t::ncclSum,
        ReduceOp::Product => ncclRedOp_t::ncclProd,
        ReduceOp::Min => ncclRedOp_t::ncclMin,
        ReduceOp::Max => ncclRedOp_t::ncclMax,
        ReduceOp::Avg => ncclRedOp_t::ncclAvg,
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use cudarc::nccl::sys::{ncclConfig_t, ncclUniqueId};

    use super::*;

    #[test]
    fn the_structs_lie_as_in_nccls_header() {
        assert_eq!(offset_of!(Config, blocking), offset_of!(ncclConfig_t, blocking));
        assert_eq!(offset_of!(Config, net_name), offset_of!(ncclConfig_t, netName));
        assert_eq!(offset_of!(Config, traffic_class), offset_of!(ncclConfig_t, trafficClass));
        assert_eq!(size_of::<Config>(), offset_of!(ncclConfig_t, commName));
        assert_eq!(size_of::<UniqueId>(), size_of::<ncclUniqueId>());
    }
}
