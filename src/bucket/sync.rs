//! `GradSync`: checks a step's arguments, and works out its plan.

use std::fmt;

use super::layout::{Layout, digest};
use super::memory::Plan;
use super::{AnyGroup, Backward, Gradient, HostMemory, Memory, Step};
use crate::call::Kind;
use crate::error::{Ranks, group_ranks};
use crate::{DType, Error, Group, GroupHandle, ReduceOp, Result};

/// The type that gradients travel in, whatever type they have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Wire {
    /// 11 significant bits in two bytes. It is ranged: scaled by powers of two that follow the
    /// gradients, so that finite ones never overflow and small ones do not vanish.
    #[default]
    F16,
    /// 8 significant bits in two bytes, with the range of `f32`.
    Bf16,
    /// 24 significant bits in four bytes.
    F32,
}

impl Wire {
    const ALL: [Self; 3] = [Self::F16, Self::Bf16, Self::F32];

    /// The element type of the same name.
    pub const fn dtype(self) -> DType {
        match self {
            Self::F16 => DType::F16,
            Self::Bf16 => DType::Bf16,
            Self::F32 => DType::F32,
        }
    }
}

impl fmt::Display for Wire {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.dtype().fmt(f)
    }
}

/// Averages a model's gradients across ranks, on the host or on CUDA.
///
/// It holds a handle to its group, not a borrow: after `destroy` its steps return errors.
///
/// ```
/// use allhands::{GradSync, Group, Wire};
///
/// let group = Group::from_env()?;
/// let (mut weights, mut bias) = ([3.0f32, 0.0], [4.0f32]);
/// let mut sync = GradSync::new(&group, &[2, 1], Wire::F16)?;
///
/// let step = sync.average(&mut [&mut weights[..], &mut bias[..]])?;
/// assert!(step.is_finite());
/// assert_eq!(step.norm(), 5.0);
/// # Ok::<(), allhands::Error>(())
/// ```
pub struct GradSync<M: Memory = HostMemory> {
    pub(super) group: GroupHandle,
    pub(super) memory: M,
    pub(super) plan: Plan,
    /// Which tensors of a [`Backward`] are final.
    pub(super) ready: Vec<bool>,
    /// How many tensors each bucket of a [`Backward`] still waits for.
    pub(super) awaited: Vec<usize>,
    layout_digest: u64,
    fixed_scale: Option<f32>,
    loss_scale: f32,
    steps: u64,
}

/// This rank's weight in a step, and the sum of all ranks' weights.
#[derive(Clone, Copy)]
pub(super) struct Share {
    pub(super) samples: u64,
    pub(super) total: u64,
}

impl<M: Memory> GradSync<M> {
    /// Prepares to average tensors of these lengths, listed in the order of the forward pass.
    ///
    /// Every rank calls it. If they differ in `lengths` or `wire`, all get an error.
    pub fn new(group: &impl AnyGroup<Memory = M>, lengths: &[usize], wire: Wire) -> Result<Self> {
        let host = group.host();
        let layout = Layout::new(lengths).ok_or_else(|| {
            host.reject("GradSync: the lengths add up to more than any memory holds".to_owned())
        })?;
        let layout_digest = digest(lengths.iter().map(|&len| len as u64));
        compare(
            host,
            [lengths.len() as u64, layout.elements() as u64, layout_digest, wire as u64],
        )?;
        Ok(Self {
            group: host.handle(),
            memory: group.memory(&layout, wire)?,
            ready: vec![false; lengths.len()],
            awaited: vec![0; layout.buckets().len()],
            plan: Plan {
                layout,
                wire,
                dtype: DType::F32,
                ranged: false,
                before: 1.0,
                after: 1.0,
                present: vec![false; lengths.len()],
                digest: 0,
            },
            layout_digest,
            fixed_scale: None,
            loss_scale: 1.0,
            steps: 0,
        })
    }

    /// Replaces each gradient by its mean over the ranks.
    ///
    /// To accumulate over several batches, add into `grads` and call this after the last.
    pub fn average<G: Gradient<M>>(&mut self, grads: &mut [G]) -> Result<Step> {
        self.average_by(grads, None)
    }

    /// Like [`average`](Self::average), for batches of different sizes: `grads` is this rank's mean
    /// over `samples` samples, and becomes the mean over the samples of all ranks.
    ///
    /// A rank with no samples counts as zero, whatever its gradients hold. So ranks that have run
    /// out of batches can keep in step, until [`Step::samples`] tells that all have.
    pub fn average_weighted<G: Gradient<M>>(
        &mut self,
        grads: &mut [G],
        samples: usize,
    ) -> Result<Step> {
        self.average_by(grads, Some(samples))
    }

    /// Starts a step that overlaps with the backward pass, or in which gradients may be missing.
    pub fn begin<'a, G: Gradient<M>>(
        &'a mut self,
        grads: &'a mut [G],
    ) -> Result<Backward<'a, G, M>> {
        let share = self.prepare(grads, None)?;
        Ok(Backward::new(self, grads, share))
    }

    /// Like [`begin`](Self::begin), weighted as in [`average_weighted`](Self::average_weighted).
    /// It waits for all ranks, to add up their samples.
    pub fn begin_weighted<'a, G: Gradient<M>>(
        &'a mut self,
        grads: &'a mut [G],
        samples: usize,
    ) -> Result<Backward<'a, G, M>> {
        let share = self.prepare(grads, Some(samples))?;
        Ok(Backward::new(self, grads, share))
    }

    /// Declares that the loss was multiplied by `scale`. Later steps divide the gradients by it as
    /// they unpack, and report the norm after that. All ranks must set the same.
    pub fn set_loss_scale(&mut self, scale: f32) -> Result<()> {
        self.loss_scale = checked_scale("loss scale", scale)?;
        Ok(())
    }

    /// Makes [`Wire::F16`] carry gradients times `scale` instead of ranging them, which saves a
    /// pass for a caller that does its own loss scaling. A gradient that overflows then makes the
    /// step non-finite. `None` goes back to ranging. All ranks must set the same.
    pub fn set_fixed_scale(&mut self, scale: Option<f32>) -> Result<()> {
        if scale.is_some() && self.plan.wire != Wire::F16 {
            let wire = self.plan.wire;
            let message = format!("only an f16 wire has a scale to fix, and this one is {wire}");
            return Err(Error::InvalidArgument(message));
        }
        self.fixed_scale = scale.map(|scale| checked_scale("fixed scale", scale)).transpose()?;
        Ok(())
    }

    fn average_by<G: Gradient<M>>(
        &mut self,
        mut grads: &mut [G],
        samples: Option<usize>,
    ) -> Result<Step> {
        let share = self.prepare(grads, samples)?;
        self.plan.present.fill(share.samples > 0);
        let squares = self.memory.average(&self.plan, &mut grads);
        let squares = squares.inspect_err(|_| self.memory.abandon())?;
        let unused = if share.total == 0 { (0..grads.len()).collect() } else { Vec::new() };
        Ok(Step { squares, samples: share.total, unused })
    }

    pub(super) fn prepare<G: Gradient<M>>(
        &mut self,
        grads: &[G],
        samples: Option<usize>,
    ) -> Result<Share> {
        self.check_lengths(&mut grads.iter().map(G::elements))?;
        self.plan_step(G::DTYPE, samples)
    }

    fn check_lengths(&self, given: &mut dyn ExactSizeIterator<Item = usize>) -> Result<()> {
        let lengths = self.plan.layout.lengths();
        if given.len() != lengths.len() {
            let (tensors, given) = (lengths.len(), given.len());
            let message = format!("GradSync was made for {tensors} tensors, but was given {given}");
            return Err(self.group.reject(message));
        }
        match given.zip(lengths).enumerate().find(|(_, (given, len))| given != *len) {
            Some((tensor, (given, len))) => Err(self.group.reject(format!(
                "gradient {tensor} has {given} elements, but GradSync was made for {len}"
            ))),
            None => Ok(()),
        }
    }

    fn plan_step(&mut self, dtype: DType, samples: Option<usize>) -> Result<Share> {
        // In case the last step was leaked.
        self.memory.abandon();
        let share = match samples {
            None => Share { samples: 1, total: self.group.size() as u64 },
            Some(samples) if samples > MAX_SAMPLES => {
                let message = format!("{samples} samples are more than the limit of {MAX_SAMPLES}");
                return Err(self.group.reject(message));
            }
            Some(samples) => {
                let mut total = [samples as u64];
                self.group.all_reduce_as(Kind::Gradients, &mut total, ReduceOp::Sum)?;
                Share { samples: samples as u64, total: total[0] }
            }
        };
        // Dividing by a power of two first is exact, and keeps the sum from overflowing.
        let total = share.total.max(1);
        let scale = f64::from(self.fixed_scale.unwrap_or(1.0)) / total.next_power_of_two() as f64;
        let plan = &mut self.plan;
        plan.dtype = dtype;
        plan.ranged = plan.wire == Wire::F16 && self.fixed_scale.is_none();
        plan.before = (share.samples as f64 * scale) as f32;
        plan.after = 1.0 / (total as f64 * scale * f64::from(self.loss_scale));
        // With the step's number in it, a step that one rank dropped cannot pair with the next.
        self.steps += 1;
        let scales = [self.fixed_scale.unwrap_or(0.0), self.loss_scale].map(|s| s.to_bits().into());
        plan.digest =
            digest([self.layout_digest, plan.wire as u64, self.steps, scales[0], scales[1]]);
        Ok(share)
    }
}

/// The most samples on one rank in one step. All ranks' together then fit a `u64`.
const MAX_SAMPLES: usize = 1 << 40;

impl<M: Memory> fmt::Debug for GradSync<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GradSync")
            .field("tensors", &self.plan.layout.lengths().len())
            .field("buckets", &self.plan.layout.buckets().len())
            .field("wire", &self.plan.wire)
            .finish_non_exhaustive()
    }
}

fn checked_scale(name: &str, scale: f32) -> Result<f32> {
    match scale.is_normal() && scale > 0.0 {
        true => Ok(scale),
        false => Err(Error::InvalidArgument(format!(
            "a {name} must be positive and finite, not {scale:e}"
        ))),
    }
}

/// Fails on all ranks unless they have the same tensor count, element count, digest and wire.
fn compare(group: &Group, ours: [u64; 4]) -> Result<()> {
    let mut all = vec![ours; group.size()];
    group.all_gather(&[ours], &mut all)?;
    if all.iter().all(|theirs| *theirs == ours) {
        return Ok(());
    }
    let describe = |[tensors, elements, digest, wire]: [u64; 4]| {
        let wire = Wire::ALL.get(wire as usize).map_or("unknown", |wire| wire.dtype().name());
        format!("{tensors} tensors of {elements} elements in all (layout={digest:x}), wire {wire}")
    };
    let layouts: Vec<_> = group_ranks(all.into_iter().map(describe).enumerate())
        .iter()
        .map(|(ranks, layout)| format!("{} gave {layout}", Ranks(ranks)))
        .collect();
    Err(Error::InvalidArgument(format!("GradSync's layout differs: {}", layouts.join("; "))))
}
