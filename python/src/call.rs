//! A call as a value, so that it can run now or in the background, on the host or on a device.

use std::sync::{Arc, Mutex};

use allhands::{CudaMemory, DType, HostMemory, ReduceOp};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::buffer::Buffer;

/// A collective that works on one buffer.
pub(crate) enum InPlace {
    AllReduce(ReduceOp),
    Reduce(ReduceOp, usize),
    Broadcast(usize),
}

/// A collective from an input to an output.
pub(crate) enum Between {
    AllGather,
    AllGatherUneven(Vec<usize>),
    Gather(usize),
    Scatter(usize),
    ReduceScatter(ReduceOp),
    AllToAll,
    AllToAllUneven(Vec<usize>, Vec<usize>),
}

/// Runs a collective on a `Group` or a `CudaGroup`, whose methods have the same names.
macro_rules! perform {
    ($group:expr, $kind:expr, $data:expr) => {
        match *$kind {
            InPlace::AllReduce(op) => $group.all_reduce($data, op),
            InPlace::Reduce(op, root) => $group.reduce($data, op, root),
            InPlace::Broadcast(root) => $group.broadcast($data, root),
        }
    };
    ($group:expr, $kind:expr, $input:expr, $output:expr) => {
        match $kind {
            Between::AllGather => $group.all_gather($input, $output),
            Between::AllGatherUneven(counts) => $group.all_gather_uneven($input, $output, counts),
            Between::Gather(root) => $group.gather($input, $output, *root),
            Between::Scatter(root) => $group.scatter($input, $output, *root),
            Between::ReduceScatter(op) => $group.reduce_scatter($input, $output, *op),
            Between::AllToAll => $group.all_to_all($input, $output),
            Between::AllToAllUneven(sent, received) => {
                $group.all_to_all_uneven($input, sent, $output, received)
            }
        }
    };
}
pub(crate) use perform;

pub(crate) enum Operation {
    Barrier,
    InPlace(InPlace, Buffer),
    Between(Between, Buffer, Buffer),
    /// Each transfer is: whether it is a send, its buffer, and the peer.
    Exchange(Vec<(bool, Buffer, usize)>),
    Average(Averager, Vec<Buffer>),
}

impl Operation {
    /// Says what keeps its buffers from being used on `device`.
    pub(crate) fn check(&self, device: Option<usize>) -> Result<(), String> {
        match self {
            Self::Barrier => Ok(()),
            Self::InPlace(_, data) => data.check(data.dtype, device),
            Self::Between(_, input, output) => {
                input.check(input.dtype, device).and(output.check(input.dtype, device))
            }
            Self::Exchange(transfers) => {
                transfers.iter().try_for_each(|(_, data, _)| data.check(data.dtype, device))
            }
            Self::Average(_, all) => all.iter().try_for_each(|one| one.check(DType::F32, device)),
        }
    }
}

/// An `op` is an index into `OPS`.
#[pyclass(frozen, from_py_object, module = "allhands._native")]
#[derive(Clone)]
pub(crate) struct Call(pub(crate) Arc<Operation>);

#[pymethods]
impl Call {
    #[staticmethod]
    fn barrier() -> Self {
        Self::new(Operation::Barrier)
    }

    #[staticmethod]
    fn all_reduce(data: Buffer, op: usize) -> PyResult<Self> {
        Ok(Self::in_place(InPlace::AllReduce(reduce_op(op)?), data))
    }

    #[staticmethod]
    fn reduce(data: Buffer, op: usize, root: usize) -> PyResult<Self> {
        Ok(Self::in_place(InPlace::Reduce(reduce_op(op)?, root), data))
    }

    #[staticmethod]
    fn broadcast(data: Buffer, root: usize) -> Self {
        Self::in_place(InPlace::Broadcast(root), data)
    }

    #[staticmethod]
    fn all_gather(input: Buffer, output: Buffer, counts: Option<Vec<usize>>) -> Self {
        Self::between(counts.map_or(Between::AllGather, Between::AllGatherUneven), input, output)
    }

    #[staticmethod]
    fn gather(input: Buffer, output: Buffer, root: usize) -> Self {
        Self::between(Between::Gather(root), input, output)
    }

    #[staticmethod]
    fn scatter(input: Buffer, output: Buffer, root: usize) -> Self {
        Self::between(Between::Scatter(root), input, output)
    }

    #[staticmethod]
    fn reduce_scatter(input: Buffer, output: Buffer, op: usize) -> PyResult<Self> {
        Ok(Self::between(Between::ReduceScatter(reduce_op(op)?), input, output))
    }

    #[staticmethod]
    fn all_to_all(input: Buffer, output: Buffer, counts: Option<(Vec<usize>, Vec<usize>)>) -> Self {
        let uneven = |(sent, received)| Between::AllToAllUneven(sent, received);
        Self::between(counts.map_or(Between::AllToAll, uneven), input, output)
    }

    #[staticmethod]
    fn exchange(transfers: Vec<(bool, Buffer, usize)>) -> Self {
        Self::new(Operation::Exchange(transfers))
    }
}

impl Call {
    fn new(operation: Operation) -> Self {
        Self(Arc::new(operation))
    }

    fn in_place(kind: InPlace, data: Buffer) -> Self {
        Self::new(Operation::InPlace(kind, data))
    }

    fn between(kind: Between, input: Buffer, output: Buffer) -> Self {
        Self::new(Operation::Between(kind, input, output))
    }
}

fn reduce_op(index: usize) -> PyResult<ReduceOp> {
    ReduceOp::ALL.get(index).copied().ok_or_else(|| PyValueError::new_err("no such op"))
}

#[derive(Clone)]
pub(crate) enum Averager {
    Host(Arc<Mutex<allhands::GradSync<HostMemory>>>),
    Cuda(Arc<Mutex<allhands::GradSync<CudaMemory>>>),
}

/// Averages f32 gradients of fixed lengths, with ranged fp16 on the wire. If any rank has a value
/// that is not finite, so does the result on every rank.
#[pyclass(frozen, module = "allhands._native")]
pub(crate) struct GradSync {
    pub(crate) averager: Averager,
    pub(crate) lengths: Vec<usize>,
}

#[pymethods]
impl GradSync {
    /// A step on gradients that do not overlap.
    fn average(&self, gradients: Vec<Buffer>) -> Call {
        Call::new(Operation::Average(self.averager.clone(), gradients))
    }

    /// A step on gradients that lie end to end.
    fn average_flat(&self, gradients: &Buffer) -> PyResult<Call> {
        let gradients = gradients.split(&self.lengths).ok_or_else(|| {
            PyValueError::new_err("the bucket's length is not the sum of its gradients' lengths")
        })?;
        Ok(self.average(gradients))
    }
}
