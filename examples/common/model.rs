//! A network with one hidden layer, its backward pass, and SGD with momentum.

use std::iter::zip;

use super::data::{CLASSES, Dataset};

pub const HIDDEN: usize = 128;
const MOMENTUM: f32 = 0.9;

/// The hidden layer's weights and bias, then the output layer's. Weights have a row for each input.
pub type Tensors = [Vec<f32>; 4];

pub struct Model {
    pub weights: Tensors,
    velocity: Tensors,
}

impl Model {
    pub fn new(features: usize, seed: u64) -> Self {
        let mut state = seed;
        let mut layer = |inputs: usize, outputs: usize| {
            let mut uniform = || {
                state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
                (state >> 40) as f32 / (1 << 23) as f32 - 1.0
            };
            (0..inputs * outputs).map(|_| uniform() * (6.0 / inputs as f32).sqrt()).collect()
        };
        let weights = [
            layer(features, HIDDEN),
            vec![0.0; HIDDEN],
            layer(HIDDEN, CLASSES),
            vec![0.0; CLASSES],
        ];
        Self { velocity: zeros_like(&weights), weights }
    }

    pub fn lengths(&self) -> [usize; 4] {
        self.weights.each_ref().map(Vec::len)
    }

    /// Room for the gradients.
    pub fn zeros(&self) -> Tensors {
        zeros_like(&self.weights)
    }

    /// Sets `grads` to the mean gradient of the cross-entropy over `rows`. Returns the summed loss.
    pub fn backward(&self, data: &Dataset, rows: &[usize], grads: &mut Tensors) -> f32 {
        grads.iter_mut().for_each(|grad| grad.fill(0.0));
        let [hidden_weights, hidden_bias, output_weights, output_bias] = grads;
        let mut loss = 0.0;
        for &row in rows {
            let (hidden, logits) = self.forward(data.image(row));
            let mut d_logits = softmax(logits);
            loss -= d_logits[data.label(row)].max(f32::MIN_POSITIVE).ln();
            d_logits[data.label(row)] -= 1.0;
            let d_logits = d_logits.map(|d| d / rows.len() as f32);
            let d_hidden: [f32; HIDDEN] = std::array::from_fn(|unit| match hidden[unit] > 0.0 {
                true => zip(&self.weights[2][unit * CLASSES..], d_logits).map(|(w, d)| w * d).sum(),
                false => 0.0,
            });
            linear_backward(&hidden, &d_logits, output_weights, output_bias);
            linear_backward(data.image(row), &d_hidden, hidden_weights, hidden_bias);
        }
        loss
    }

    pub fn update(&mut self, grads: &Tensors, learning_rate: f32) {
        for ((weights, velocity), grads) in zip(&mut self.weights, &mut self.velocity).zip(grads) {
            for ((weight, velocity), grad) in zip(weights, velocity).zip(grads) {
                // The velocity of an idle weight decays into subnormal numbers, which are slow.
                *velocity =
                    if velocity.abs() > 1e-20 { MOMENTUM * *velocity + grad } else { *grad };
                *weight -= learning_rate * *velocity;
            }
        }
    }

    pub fn predict(&self, image: &[f32]) -> usize {
        let (_, logits) = self.forward(image);
        (0..CLASSES).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap_or(0)
    }

    fn forward(&self, image: &[f32]) -> ([f32; HIDDEN], [f32; CLASSES]) {
        let [hidden_weights, hidden_bias, output_weights, output_bias] = &self.weights;
        let hidden = linear(image, hidden_weights, hidden_bias).map(|unit| unit.max(0.0));
        (hidden, linear(&hidden, output_weights, output_bias))
    }
}

fn linear<const N: usize>(inputs: &[f32], weights: &[f32], bias: &[f32]) -> [f32; N] {
    let mut outputs = std::array::from_fn(|output| bias[output]);
    for (&input, row) in zip(inputs, weights.as_chunks::<N>().0) {
        add_scaled(&mut outputs, input, row);
    }
    outputs
}

fn linear_backward(inputs: &[f32], d_outputs: &[f32], d_weights: &mut [f32], d_bias: &mut [f32]) {
    add_scaled(d_bias, 1.0, d_outputs);
    for (&input, row) in zip(inputs, d_weights.chunks_exact_mut(d_outputs.len())) {
        add_scaled(row, input, d_outputs);
    }
}

fn add_scaled(sums: &mut [f32], factor: f32, terms: &[f32]) {
    // Half of all pixels and hidden units are zero.
    if factor != 0.0 {
        zip(sums, terms).for_each(|(sum, term)| *sum += factor * term);
    }
}

fn softmax(logits: [f32; CLASSES]) -> [f32; CLASSES] {
    let largest = logits.into_iter().fold(f32::MIN, f32::max);
    let weights = logits.map(|logit| (logit - largest).exp());
    let total: f32 = weights.iter().sum();
    weights.map(|weight| weight / total)
}

fn zeros_like(tensors: &Tensors) -> Tensors {
    tensors.each_ref().map(|tensor| vec![0.0; tensor.len()])
}
