//! What [`GradSync`](super::GradSync) needs from a kind of memory.

use std::sync::Arc;

use half::{bf16, f16};

use super::Wire;
use super::layout::{Layout, digest};
use crate::call::{Call, Kind};
use crate::{DType, Group, Result};

/// Where gradients live: on the host, or on a CUDA device.
pub trait Memory: Engine {}

impl<M: Engine> Memory for M {}

/// A group that can average gradients: a [`Group`] or a `CudaGroup`, however it is held.
pub trait AnyGroup {
    /// Where its gradients live.
    type Memory: Memory;

    #[doc(hidden)]
    fn host(&self) -> &Group;

    /// Called on all ranks once they have agreed on `layout` and `wire`.
    #[doc(hidden)]
    fn memory(&self, layout: &Layout, wire: Wire) -> Result<Self::Memory>;
}

macro_rules! pointers {
    ($($pointer:ty),*) => {$(
        impl<G: AnyGroup> AnyGroup for $pointer {
            type Memory = G::Memory;

            fn host(&self) -> &Group {
                G::host(self)
            }

            fn memory(&self, layout: &Layout, wire: Wire) -> Result<G::Memory> {
                G::memory(self, layout, wire)
            }
        }
    )*};
}
pointers!(&G, &mut G, Box<G>, Arc<G>);

/// One tensor's gradient in memory `M`, of `f32`, `f16` or `bf16`.
///
/// On the host that is a `&mut [T]`, a `Vec<T>` or an array.
pub trait Gradient<M: Memory> {
    #[doc(hidden)]
    const DTYPE: DType;

    #[doc(hidden)]
    fn elements(&self) -> usize;

    #[doc(hidden)]
    fn view(&mut self) -> M::View<'_>;
}

/// The element types of gradients.
pub trait Float: crate::Element + bytemuck::Pod {}

impl Float for f32 {}
impl Float for f16 {}
impl Float for bf16 {}

/// The gradients of a step with their type erased, which keeps each [`Engine`] free of generics.
pub trait Gradients<M: Engine> {
    /// The gradient of `tensor`. Its length and type have been checked against the [`Plan`].
    fn view(&mut self, tensor: usize) -> M::View<'_>;
}

impl<M: Engine, G: Gradient<M>> Gradients<M> for &mut [G] {
    fn view(&mut self, tensor: usize) -> M::View<'_> {
        self[tensor].view()
    }
}

/// Packs, reduces and unpacks buckets in one kind of memory.
///
/// A step is one `average`, or else: `ready` once for each tensor, in any order; `send` once for
/// each bucket, in order, after all its tensors; and `finish`. One that ends early, by an error
/// too, gets `abandon`. The gradients stay borrowed throughout, and a ready one is not touched.
///
/// Each result is `plan.after * sum over ranks(plan.before * gradient)`. Where `plan.present` is
/// false the gradient counts as zero whatever its memory holds, and still receives the result.
pub trait Engine: Send + Sized + 'static {
    /// One gradient, without its type.
    type View<'a>;

    /// Tells that `tensor` is final.
    fn ready(&mut self, _: &Plan, _tensor: usize, _: &mut dyn Gradients<Self>) -> Result<()> {
        Ok(())
    }

    /// Starts to average `bucket` as `plan.call(bucket)`, and waits for no peer.
    fn send(&mut self, plan: &Plan, bucket: usize, grads: &mut dyn Gradients<Self>) -> Result<()>;

    /// Waits until every gradient holds its result. Returns the sum of their squares, with the same
    /// bits on every rank. It is finite if and only if all results are.
    fn finish(&mut self, plan: &Plan, grads: &mut dyn Gradients<Self>) -> Result<f64>;

    /// Lets go of the gradients, and makes ready for another step. It may be called at any time.
    fn abandon(&mut self);

    /// A whole step.
    fn average(&mut self, plan: &Plan, grads: &mut dyn Gradients<Self>) -> Result<f64> {
        for (bucket, tensors) in plan.layout.buckets().iter().enumerate() {
            tensors.clone().try_for_each(|tensor| self.ready(plan, tensor, grads))?;
            self.send(plan, bucket, grads)?;
        }
        self.finish(plan, grads)
    }
}

/// What to do in the current step.
pub struct Plan {
    pub(crate) layout: Layout,
    pub(crate) wire: Wire,
    /// The type of the gradients: f32, f16 or bf16.
    pub(crate) dtype: DType,
    /// The wire is f16, and is scaled by powers of two that follow the gradients' magnitude.
    pub(crate) ranged: bool,
    /// Applied in f32 before narrowing. The ranks' factors add up to at most 1, times any fixed
    /// scale, and are powers of two unless the step is weighted.
    pub(crate) before: f32,
    /// Applied after widening. It is the same on all ranks.
    pub(crate) after: f64,
    /// Which gradients this rank has. An entry is settled once its tensor is ready.
    pub(crate) present: Vec<bool>,
    /// Covers all that the ranks must agree on in this step.
    pub(super) digest: u64,
}

impl Plan {
    /// The call that averages `bucket`.
    pub(crate) fn call(&self, bucket: usize) -> Call {
        let tensors = self.layout.buckets()[bucket].clone();
        self.call_on(self.layout.lengths()[tensors].iter().sum(), bucket as u64)
    }

    /// The call that averages all buckets as one.
    pub(super) fn whole_call(&self) -> Call {
        self.call_on(self.layout.elements(), u64::MAX)
    }

    fn call_on(&self, elements: usize, part: u64) -> Call {
        let call = match self.dtype {
            DType::F16 => Call::of::<f16>(Kind::Gradients, elements),
            DType::Bf16 => Call::of::<bf16>(Kind::Gradients, elements),
            _ => Call::of::<f32>(Kind::Gradients, elements),
        };
        call.digest(digest([self.digest, part]))
    }
}
