//! Gradients in GPU memory.

use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream, CudaViewMut, DevicePtrMut, DeviceSlice};

use super::layout::Layout;
use super::memory::{Engine, Float, Gradients, Plan};
use super::{AnyGroup, GradSync, Gradient, Step, Wire};
use crate::call::{Call, Kind};
use crate::cuda::{DeviceBuckets, Packing, RawBuffer, Span};
use crate::sys::Local;
use crate::{CudaGroup, DType, Error, Group, Result, Work};

/// Gradients on the GPU of a [`CudaGroup`]: cudarc slices, mutable views or raw buffers.
///
/// A step follows the work on the group's stream, where the gradients should have been computed.
/// The buckets of a [`Backward`](super::Backward) go on a side stream.
pub struct CudaMemory {
    cuda: CudaGroup,
    buckets: Local<DeviceBuckets>,
    /// The newest work of a step that nobody has waited for.
    pending: Option<Work>,
    /// Whether that comes from [`GradSync::start_average`].
    is_started: bool,
}

impl AnyGroup for CudaGroup {
    type Memory = CudaMemory;

    fn host(&self) -> &Group {
        self.group()
    }

    fn memory(&self, layout: &Layout, wire: Wire) -> Result<CudaMemory> {
        let (call, mut buckets) = (Call::new(Kind::GradSync), None);
        self.reclaim(call.name())?;
        let work = self.submit(call, |queue| {
            buckets =
                Some(DeviceBuckets::new(queue, layout.lengths(), layout.buckets(), wire.dtype())?);
            Ok(())
        });
        work?.wait()?;
        // Where ranks share a process, one's allocation can wait for a kernel that another has begun.
        self.group().barrier()?;
        let buckets = Local::new(buckets.expect("a call that was queued has run its closure"));
        Ok(CudaMemory { cuda: self.clone(), buckets, pending: None, is_started: false })
    }
}

/// A gradient without its type.
pub trait OnDevice {
    /// Where it is. cudarc takes it to be written by all that the group's stream now holds.
    fn lend(&mut self, cuda: &CudaGroup) -> Result<Span>;
}

macro_rules! gradients {
    ($($type:ty => |$own:ident| $buffer:expr),*) => {$(
        impl<T: Float> OnDevice for $type {
            fn lend(&mut self, cuda: &CudaGroup) -> Result<Span> {
                let $own = self;
                lend($buffer, cuda)
            }
        }

        impl<T: Float> Gradient<CudaMemory> for $type {
            const DTYPE: DType = T::DTYPE;

            fn elements(&self) -> usize {
                self.len()
            }

            fn view(&mut self) -> &mut dyn OnDevice {
                self
            }
        }
    )*};
}
gradients!(
    CudaSlice<T> => |own| own,
    &mut CudaSlice<T> => |own| *own,
    CudaViewMut<'_, T> => |own| own,
    RawBuffer<T> => |own| own
);

fn lend<T>(buffer: &mut impl DevicePtrMut<T>, cuda: &CudaGroup) -> Result<Span> {
    cuda.write(Call::new(Kind::Gradients), buffer).map(|lease| lease.span)
}

impl Engine for CudaMemory {
    type View<'a> = &'a mut dyn OnDevice;

    fn send(&mut self, plan: &Plan, bucket: usize, grads: &mut dyn Gradients<Self>) -> Result<()> {
        let (tensors, is_last) =
            (&plan.layout.buckets()[bucket], bucket + 1 == plan.layout.buckets().len());
        self.place(plan, tensors.clone(), grads)?;
        let work = self.cuda.submit_beside(plan.call(bucket), |queue| {
            self.buckets.average(queue, tensors.clone(), packing(plan))?;
            if is_last { self.buckets.add_squares(queue) } else { Ok(()) }
        });
        self.pending = Some(work?);
        Ok(())
    }

    fn finish(&mut self, _: &Plan, _: &mut dyn Gradients<Self>) -> Result<f64> {
        self.wait()
    }

    /// The gradients may be freed or rewritten next, so the stream has to wait for what is running.
    fn abandon(&mut self) {
        self.is_started = false;
        if let Some(work) = self.pending.take() {
            // It fails only with the group or the stream, and the next call says so.
            let _ = work.order(self.cuda.stream());
        }
    }

    fn average(&mut self, plan: &Plan, grads: &mut dyn Gradients<Self>) -> Result<f64> {
        self.start(plan, grads)?;
        self.wait()
    }
}

impl CudaMemory {
    fn place(
        &mut self,
        plan: &Plan,
        tensors: Range<usize>,
        grads: &mut dyn Gradients<Self>,
    ) -> Result<()> {
        for tensor in tensors {
            let span = grads.view(tensor).lend(&self.cuda)?;
            self.buckets.place(tensor, span, plan.dtype, plan.present[tensor]);
        }
        Ok(())
    }

    /// With nothing to overlap, a few large launches on the caller's stream beat many buckets.
    fn start(&mut self, plan: &Plan, grads: &mut dyn Gradients<Self>) -> Result<Work> {
        self.place(plan, 0..plan.present.len(), grads)?;
        let work = self.cuda.submit(plan.whole_call(), |queue| {
            self.buckets.average_all(queue, packing(plan))?;
            self.buckets.add_squares(queue)
        });
        Ok(self.pending.insert(work?).clone())
    }

    /// The calls of a step end in order, and a failure fails all later ones, so the last will do.
    fn wait(&mut self) -> Result<f64> {
        // A model without tensors sends no bucket.
        let Some(work) = &self.pending else { return Ok(0.0) };
        work.wait()?;
        (self.pending, self.is_started) = (None, false);
        Ok(self.buckets.squares(&self.cuda.bind("average_gradients")?))
    }
}

fn packing(plan: &Plan) -> Packing {
    Packing {
        gradient: plan.dtype,
        ranged: plan.ranged,
        before: plan.before,
        after: plan.after as f32,
    }
}

impl GradSync<CudaMemory> {
    /// Has later steps follow `stream` instead of the group's.
    pub fn set_stream(&mut self, stream: &Arc<CudaStream>) {
        self.memory.cuda = self.memory.cuda.on(stream);
    }

    /// Queues [`average`](Self::average) on the stream, and returns without waiting for the GPU.
    ///
    /// After a non-finite step, some gradient is infinite or NaN on every rank.
    pub fn start_average<G: Gradient<CudaMemory>>(&mut self, mut grads: &mut [G]) -> Result<Work> {
        self.prepare(grads, None)?;
        self.plan.present.fill(true);
        let work = self.memory.start(&self.plan, &mut grads)?;
        // Lending them again tells cudarc that the step is their last writer.
        self.memory.place(&self.plan, 0..grads.len(), &mut grads)?;
        self.memory.is_started = true;
        Ok(work)
    }

    /// Waits for the newest [`start_average`](Self::start_average), and gives its report.
    pub fn finish_average(&mut self) -> Result<Step> {
        if !self.memory.is_started {
            return Err(Error::InvalidArgument(
                "finish_average must follow start_average".to_owned(),
            ));
        }
        Ok(Step {
            squares: self.memory.wait()?,
            samples: self.group.size() as u64,
            unused: Vec::new(),
        })
    }
}
