//! A step that overlaps with the backward pass.

use std::fmt;

use super::sync::Share;
use super::{GradSync, Gradient, HostMemory, Memory, Step};
use crate::call::Kind;
use crate::{Error, ReduceOp, Result};

/// A step in progress, from [`GradSync::begin`]. It lends out each gradient until that is marked
/// ready, and sends full buckets in a fixed order while the backward pass goes on.
///
/// - Gradients may become ready in any order, and in different orders on different ranks.
/// - To accumulate, add into [`gradient`](Self::gradient) batch after batch, and mark it ready in
///   the last. Nothing is sent before that.
/// - A gradient that is neither borrowed nor marked ready is missing on this rank. It counts as
///   zero whatever it holds, and receives the mean like the others.
///
/// Make no other collective call until [`finish`](Self::finish): ranks may be at different buckets.
/// If the step is dropped instead, the gradients are unspecified.
///
/// ```
/// use allhands::{GradSync, Group, Wire};
///
/// let group = Group::from_env()?;
/// let mut grads = vec![vec![0.0f32; 4], vec![0.0; 2], vec![0.0; 3]];
/// let mut sync = GradSync::new(&group, &[4, 2, 3], Wire::F16)?;
///
/// let mut backward = sync.begin(&mut grads)?;
/// for layer in [2, 0] {
///     backward.gradient(layer)?.fill(1.0);
///     backward.ready(layer)?;
/// }
/// assert_eq!(backward.finish()?.unused(), [1]);
/// # Ok::<(), allhands::Error>(())
/// ```
#[must_use = "the gradients are averaged only by `finish`"]
pub struct Backward<'a, G: Gradient<M>, M: Memory = HostMemory> {
    sync: &'a mut GradSync<M>,
    grads: &'a mut [G],
    share: Share,
    sent: usize,
    /// An error has left the buckets in no known state.
    broken: bool,
}

impl<'a, G: Gradient<M>, M: Memory> Backward<'a, G, M> {
    pub(super) fn new(sync: &'a mut GradSync<M>, grads: &'a mut [G], share: Share) -> Self {
        sync.plan.present.fill(false);
        sync.ready.fill(false);
        for (awaited, tensors) in sync.awaited.iter_mut().zip(sync.plan.layout.buckets()) {
            *awaited = tensors.len();
        }
        Self { sync, grads, share, sent: 0, broken: false }
    }

    /// The gradient of `tensor`, to write or add to. From now on it counts as present.
    pub fn gradient(&mut self, tensor: usize) -> Result<&mut G> {
        self.check_open(tensor)?;
        self.sync.plan.present[tensor] = true;
        Ok(&mut self.grads[tensor])
    }

    /// Declares the gradient of `tensor` final, and sends every bucket that can now go.
    pub fn ready(&mut self, tensor: usize) -> Result<()> {
        self.settle(tensor, true)
    }

    /// Declares that this rank has no gradient for `tensor`, so that its bucket and the later ones
    /// need not wait for `finish`.
    pub fn missing(&mut self, tensor: usize) -> Result<()> {
        self.settle(tensor, false)
    }

    /// Sends what is left, and waits until every gradient holds its mean.
    pub fn finish(mut self) -> Result<Step> {
        self.check_unbroken()?;
        for tensor in (0..self.grads.len()).rev() {
            if !self.sync.ready[tensor] {
                self.settle(tensor, self.sync.plan.present[tensor])?;
            }
        }
        let GradSync { group, memory, plan, .. } = &mut *self.sync;
        let squares = memory.finish(plan, &mut self.grads)?;
        group.all_reduce_as(Kind::Gradients, &mut plan.present, ReduceOp::Max)?;
        let unused = (0..plan.present.len()).filter(|&tensor| !plan.present[tensor]).collect();
        Ok(Step { squares, samples: self.share.total, unused })
    }

    fn settle(&mut self, tensor: usize, present: bool) -> Result<()> {
        self.check_open(tensor)?;
        let GradSync { memory, plan, ready, awaited, .. } = &mut *self.sync;
        let (given, len) = (self.grads[tensor].elements(), plan.layout.lengths()[tensor]);
        if given != len {
            let message = format!("gradient {tensor} was resized from {len} elements to {given}");
            return Err(Error::InvalidArgument(message));
        }
        plan.present[tensor] = present && self.share.samples > 0;
        ready[tensor] = true;
        awaited[plan.layout.bucket_of(tensor)] -= 1;

        self.broken = true;
        memory.ready(plan, tensor, &mut self.grads)?;
        while awaited.get(self.sent) == Some(&0) {
            memory.send(plan, self.sent, &mut self.grads)?;
            self.sent += 1;
        }
        self.broken = false;
        Ok(())
    }

    fn check_open(&self, tensor: usize) -> Result<()> {
        self.check_unbroken()?;
        let message = match self.sync.ready.get(tensor) {
            Some(false) => return Ok(()),
            Some(true) => format!("gradient {tensor} is already final in this step"),
            None => format!("there is no gradient {tensor} among {}", self.grads.len()),
        };
        Err(Error::InvalidArgument(message))
    }

    fn check_unbroken(&self) -> Result<()> {
        if self.broken {
            self.sync.group.check()?;
            return Err(Error::InvalidArgument("this step has already failed".to_owned()));
        }
        Ok(())
    }
}

impl<G: Gradient<M>, M: Memory> Drop for Backward<'_, G, M> {
    fn drop(&mut self) {
        self.sync.memory.abandon();
    }
}

impl<G: Gradient<M>, M: Memory> fmt::Debug for Backward<'_, G, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Backward").field("buckets_sent", &self.sent).finish_non_exhaustive()
    }
}
