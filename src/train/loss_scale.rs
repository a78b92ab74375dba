//! Dynamic loss scaling, for models whose backward pass runs in f16.

use serde::{Deserialize, Serialize};

use crate::Step;

/// Keeps the scale usable however long steps keep failing, or succeeding.
const LIMITS: (f32, f32) = (1.0 / (1u64 << 24) as f32, (1u64 << 48) as f32);

/// Halves its scale after a non-finite step, and doubles it after a run of finite ones.
///
/// It decides from the [`Step`] alone, which is the same on every rank, so it needs no
/// communication. Serialize it with a checkpoint. A ranged [`Wire::F16`](crate::Wire::F16) needs no
/// loss scaling for its own sake.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LossScaler {
    scale: f32,
    growth_interval: u32,
    finite_steps: u32,
}

impl LossScaler {
    /// Starts at two to the power `exponent`, and grows after `growth_interval` finite steps in a
    /// row. The scale stays between 2^-24 and 2^48.
    pub fn new(exponent: i32, growth_interval: u32) -> Self {
        let scale = 2f32.powi(exponent).clamp(LIMITS.0, LIMITS.1);
        Self { scale, growth_interval, finite_steps: 0 }
    }

    /// What to multiply the loss by, and to give to
    /// [`GradSync::set_loss_scale`](crate::GradSync::set_loss_scale).
    pub fn scale(&self) -> f32 {
        self.scale
    }

    /// Adjusts the scale, and says whether to apply this step's gradients.
    #[must_use = "the gradients of a non-finite step must not be applied"]
    pub fn update(&mut self, step: &Step) -> bool {
        if step.is_finite() {
            self.finite_steps += 1;
            if self.finite_steps >= self.growth_interval {
                self.rescale(2.0);
            }
        } else {
            self.rescale(0.5);
        }
        step.is_finite()
    }

    fn rescale(&mut self, factor: f32) {
        self.scale = (self.scale * factor).clamp(LIMITS.0, LIMITS.1);
        self.finite_steps = 0;
    }
}

/// Starts at 65,536, and grows every 2,000 finite steps.
impl Default for LossScaler {
    fn default() -> Self {
        Self::new(16, 2000)
    }
}
