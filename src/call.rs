//! The description of a call, which ranks compare before they trust each other's data.

use std::fmt;

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use crate::element::{DType, ReduceOp};

/// The most ranks in a group: a root has to fit its field in a [`Call`].
pub(crate) const MAX_RANKS: usize = 1 << 16;

macro_rules! kinds {
    ($($variant:ident: $name:literal),* $(,)?) => {
        /// Which operation a call is.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
        pub(crate) enum Kind { $($variant),* }

        const KIND_NAMES: &[&str] = &[$($name),*];
    };
}

kinds! {
    Barrier: "barrier",
    AllReduce: "all_reduce",
    AllGather: "all_gather",
    Broadcast: "broadcast",
    Reduce: "reduce",
    ReduceScatter: "reduce_scatter",
    Gather: "gather",
    Scatter: "scatter",
    AllToAll: "all_to_all",
    AllGatherUneven: "all_gather_uneven",
    AllToAllUneven: "all_to_all_uneven",
    Message: "message",
    Split: "split",
    Subgroup: "subgroup",
    Gradients: "average_gradients",
    AttachCuda: "attach_cuda",
    GradSync: "GradSync::new",
}

/// A call in 16 bytes, so that it shares a cache line with a ready flag and a small payload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub(crate) struct Call {
    count: u64,
    /// Bits 0-4: kind. 5-7: op + 1. 8: on a device. 9-25: root + 1. 26-31: calls rejected since
    /// the last one. 32-35: element type + 1. 36-63: element size or, with a type, a digest.
    fields: u64,
}

impl Call {
    #[inline]
    pub(crate) fn new(kind: Kind) -> Self {
        Self { count: 0, fields: kind as u64 }
    }

    /// A call on `count` elements of type `T`.
    #[inline]
    pub(crate) fn of<T: 'static>(kind: Kind, count: usize) -> Self {
        let call = Self { count: count as u64, ..Self::new(kind) };
        match DType::of::<T>() {
            Some(dtype) => call.set(32, 4, dtype as u64 + 1),
            None => call.set(36, 28, size_of::<T>() as u64),
        }
    }

    #[inline]
    pub(crate) fn op(self, op: ReduceOp) -> Self {
        self.set(5, 3, op as u64 + 1)
    }

    #[inline]
    pub(crate) fn root(self, root: usize) -> Self {
        self.set(9, 17, (root as u64).wrapping_add(1))
    }

    /// Marks a call on device memory, which must not pair with its twin on the host.
    #[cfg(feature = "cuda")]
    pub(crate) fn on_device(self) -> Self {
        self.set(8, 1, 1)
    }

    /// Tells apart calls on an element type that differ in something with no field of its own.
    pub(crate) fn digest(self, digest: u64) -> Self {
        self.set(36, 28, digest)
    }

    /// A call that only some ranks rejected would otherwise pair their next call with it.
    #[inline]
    pub(crate) fn after_rejected(self, calls: u64) -> Self {
        self.set(26, 6, calls.min(63))
    }

    pub(crate) fn name(self) -> &'static str {
        KIND_NAMES.get(self.get(0, 5)).unwrap_or(&"unknown")
    }

    #[inline]
    fn set(self, shift: u32, bits: u32, value: u64) -> Self {
        Self { fields: self.fields | (value & ((1 << bits) - 1)) << shift, ..self }
    }

    fn get(self, shift: u32, bits: u32) -> usize {
        (self.fields >> shift & ((1 << bits) - 1)) as usize
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let optional = |shift, bits| self.get(shift, bits).checked_sub(1);
        let mut arguments = Vec::new();
        match (optional(32, 4).and_then(|index| DType::ALL.get(index)), self.get(36, 28)) {
            (None, 0) => {}
            (None, size) => arguments.push(format!("{size}-byte value x {}", self.count)),
            (Some(dtype), 0) => arguments.push(format!("{dtype} x {}", self.count)),
            (Some(dtype), digest) => {
                arguments.push(format!("{dtype} x {}, layout={digest:x}", self.count));
            }
        }
        let op = optional(5, 3).and_then(|index| ReduceOp::ALL.get(index));
        arguments.extend(op.map(ReduceOp::to_string));
        arguments.extend(optional(9, 17).map(|root| format!("root={root}")));
        arguments.extend((self.get(8, 1) == 1).then(|| "cuda".to_owned()));
        write!(f, "{}({})", self.name(), arguments.join(", "))?;
        match self.get(26, 6) {
            0 => Ok(()),
            calls => write!(f, " after {calls} call(s) rejected for their arguments"),
        }
    }
}

/// Which call an error belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CallId {
    /// The operation, such as `all_reduce`.
    pub name: &'static str,
    /// Its place among the group's collectives, from 1. Sends and receives have none.
    pub number: Option<u64>,
}

impl CallId {
    pub(crate) const fn unnumbered(name: &'static str) -> Self {
        Self { name, number: None }
    }
}

impl fmt::Display for CallId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)?;
        self.number.map_or(Ok(()), |number| write!(f, " #{number}"))
    }
}
