//! What a step of averaging found.

/// The report of one step of a [`GradSync`](super::GradSync). It is the same on every rank, bit for
/// bit, so all ranks take the same branch on it.
#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    pub(crate) squares: f64,
    pub(super) samples: u64,
    pub(super) unused: Vec<usize>,
}

impl Step {
    /// Whether every averaged gradient is finite. If not they are unspecified: skip the update.
    pub fn is_finite(&self) -> bool {
        self.squares.is_finite()
    }

    /// The L2 norm of all averaged gradients together, or infinity after a non-finite step.
    pub fn norm(&self) -> f64 {
        if self.is_finite() { self.squares.sqrt() } else { f64::INFINITY }
    }

    /// What to multiply the gradients by, so that their norm is at most `max_norm`.
    pub fn clip_factor(&self, max_norm: f32) -> f32 {
        (f64::from(max_norm) / self.norm()).min(1.0) as f32
    }

    /// The sum of all ranks' sample counts. In a step without weights each rank counts as one.
    pub fn samples(&self) -> u64 {
        self.samples
    }

    /// The tensors that no rank had a gradient for, in order. Their gradients are now zero.
    pub fn unused(&self) -> &[usize] {
        &self.unused
    }
}
