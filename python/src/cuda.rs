//! Runs calls on the memory of a GPU.

use std::any::Any;
use std::ptr;
use std::sync::{Arc, Mutex};

use allhands::cuda::RawBuffer;
use allhands::cuda::cudarc::driver::CudaStream;
use allhands::{CudaTransfer, Error, Result, Wire, Work};
use pyo3::prelude::*;

use crate::buffer::{Buffer, with_type};
use crate::call::{Averager, Between, Call, GradSync, InPlace, Operation, perform};
use crate::error::blocking;
use crate::group::duration;
use crate::interrupt::{self, Interrupt};
use crate::lock;
use crate::pending::{InFlight, Pending};

/// A `stream` is a handle of this group's device, which the caller keeps alive.
#[pyclass(frozen, module = "allhands._native")]
pub(crate) struct CudaGroup {
    cuda: allhands::CudaGroup,
    interrupt: Arc<Interrupt>,
    unfinished: Arc<Mutex<Vec<Call>>>,
}

#[pymethods]
impl CudaGroup {
    /// Queues calls on `stream`.
    fn start(
        &self,
        py: Python<'_>,
        calls: Vec<Call>,
        stream: usize,
        timeout: Option<f64>,
    ) -> PyResult<Pending> {
        let context = self.cuda.stream().context();
        // SAFETY: the caller promises that the stream is of this device, and outlives the calls.
        let stream = unsafe { context.wrap_borrowed_stream(ptr::without_provenance_mut(stream)) };
        let mut cuda = self.cuda.on(&stream);
        if let Some(seconds) = timeout {
            cuda = cuda.with_timeout(Some(duration(seconds)?));
        }
        interrupt::count_presses(py)?;
        self.interrupt.begin_call();
        // NCCL may wait for a peer while it queues.
        blocking(py, || {
            let checked = calls.iter().try_for_each(|call| call.0.check(Some(context.ordinal())));
            // Only collectives are counted: the other ranks know nothing of a refused transfer.
            checked.map_err(|reason| match calls.first().map(|call| &*call.0) {
                Some(Operation::Exchange(_)) => Error::InvalidArgument(reason),
                _ => cuda.group().reject(reason),
            })?;
            let unfinished = Arc::clone(&self.unfinished);
            let mut queued = Queued { works: Vec::new(), calls, unfinished };
            for call in &queued.calls {
                // SAFETY: it was just checked, and `queued` keeps its buffers.
                queued.works.push(unsafe { queue(&cuda, &call.0) }?);
            }
            Ok(Pending::new(queued))
        })
    }

    fn grad_sync(&self, py: Python<'_>, lengths: Vec<usize>) -> PyResult<GradSync> {
        self.interrupt.begin_call();
        let sync = blocking(py, || allhands::GradSync::new(&self.cuda, &lengths, Wire::F16))?;
        Ok(GradSync { averager: Averager::Cuda(Arc::new(Mutex::new(sync))), lengths })
    }
}

impl CudaGroup {
    pub(crate) fn new(cuda: allhands::CudaGroup, interrupt: Arc<Interrupt>) -> Self {
        Self { cuda, interrupt, unfinished: Arc::default() }
    }
}

struct Queued {
    /// Empty once all have succeeded.
    works: Vec<Work>,
    calls: Vec<Call>,
    unfinished: Arc<Mutex<Vec<Call>>>,
}

impl InFlight for Queued {
    fn is_done(&self) -> bool {
        self.works.iter().all(Work::is_done)
    }

    fn wait(mut self: Box<Self>) -> Result<()> {
        self.works.iter().try_for_each(Work::wait)?;
        self.works.clear();
        Ok(())
    }
}

impl Drop for Queued {
    /// A kernel may still be writing, after a failure too, so its buffers stay with the group.
    fn drop(&mut self) {
        if !self.works.is_empty() {
            lock(&self.unfinished).append(&mut self.calls);
        }
    }
}

/// # Safety
/// The operation passed its check for the group's device, and lives until the work is done.
unsafe fn queue(cuda: &allhands::CudaGroup, operation: &Operation) -> Result<Work> {
    let stream = cuda.stream();
    // SAFETY: every `raw` below is of a buffer of the operation, as the type that was checked.
    unsafe {
        match operation {
            Operation::Barrier => cuda.barrier(),
            Operation::InPlace(kind, data) => {
                with_type!(data.dtype, T => perform!(cuda, kind, &mut raw::<T>(stream, data)))
            }
            Operation::Between(kind, input, output) => with_type!(input.dtype, T => {
                perform!(cuda, kind, &raw::<T>(stream, input), &mut raw::<T>(stream, output))
            }),
            Operation::Exchange(transfers) => {
                let erased = |data: &Buffer| -> Box<dyn Any> {
                    with_type!(data.dtype, T => Box::new(raw::<T>(stream, data)))
                };
                let mut raws: Vec<_> = transfers.iter().map(|(_, data, _)| erased(data)).collect();
                let transfers = transfers.iter().zip(&mut raws).map(|((sending, data, peer), raw)| {
                    with_type!(data.dtype, T => {
                        let raw: &mut RawBuffer<T> = raw.downcast_mut().expect("made as this type");
                        match sending {
                            true => CudaTransfer::send(raw, *peer),
                            false => CudaTransfer::recv(raw, *peer),
                        }
                    })
                });
                cuda.exchange(&mut transfers.collect::<Vec<_>>())
            }
            Operation::Average(averager, gradients) => {
                let Averager::Cuda(sync) = averager else {
                    return Err(cuda.group().reject("this GradSync is for CPU tensors"));
                };
                let gradients = gradients.iter().map(|gradient| raw::<f32>(stream, gradient));
                let mut sync = lock(sync);
                sync.set_stream(stream);
                sync.start_average(&mut gradients.collect::<Vec<_>>())
            }
        }
    }
}

/// # Safety
/// As for [`RawBuffer::new`].
unsafe fn raw<T>(stream: &Arc<CudaStream>, buffer: &Buffer) -> RawBuffer<T> {
    // SAFETY: by the caller.
    unsafe { RawBuffer::new(stream, buffer.address as u64, buffer.count) }
}
