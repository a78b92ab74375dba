//! Data parallelism for [candle](candle_core) models. Tensors on a GPU travel through host memory.

use std::mem;

use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor, Var};
use candle_nn::VarMap;

use crate::{Error, GradSync, Group, Result, Step, Wire};

/// One rank's copy of a model, kept equal to the others.
///
/// ```
/// use allhands::train::candle::Replica;
/// use allhands::{Group, Wire};
/// use candle_core::{DType, Device, Module, Tensor};
/// use candle_nn::{Optimizer, SGD, VarBuilder, VarMap};
///
/// let group = Group::from_env()?;
/// let vars = VarMap::new();
/// let model = candle_nn::linear(4, 1, VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu))?;
/// let mut optimizer = SGD::new(vars.all_vars(), 0.1)?;
/// let mut replica = Replica::new(&group, &vars, Wire::F16)?;
///
/// let batch = Tensor::ones((8, 4), DType::F32, &Device::Cpu)?;
/// let mut grads = model.forward(&batch)?.sqr()?.mean_all()?.backward()?;
/// if replica.average(&mut grads)?.is_finite() {
///     optimizer.step(&grads)?;
/// }
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Debug)]
pub struct Replica {
    names: Vec<String>,
    vars: Vec<Var>,
    buffers: Vec<Vec<f32>>,
    sync: GradSync,
}

impl Replica {
    /// Gives every rank the weights of rank 0, and prepares to average the gradients of the
    /// variables that `vars` holds now.
    pub fn new(group: &Group, vars: &VarMap, wire: Wire) -> Result<Self> {
        broadcast(group, vars, 0)?;
        let (names, vars): (Vec<_>, Vec<_>) = sorted(vars).into_iter().unzip();
        let lengths: Vec<_> = vars.iter().map(|var| var.elem_count()).collect();
        let buffers = lengths.iter().map(|&len| vec![0.0; len]).collect();
        Ok(Self { names, vars, buffers, sync: GradSync::new(group, &lengths, wire)? })
    }

    /// Replaces each variable's gradient by its mean over the ranks. One that this rank lacks counts
    /// as zero and is added to `grads`, unless all ranks lack it.
    pub fn average(&mut self, grads: &mut GradStore) -> Result<Step> {
        self.average_by(grads, None)
    }

    /// Like [`average`](Self::average), weighted as in [`GradSync::average_weighted`]. A rank with
    /// no samples can pass an empty `GradStore`.
    pub fn average_weighted(&mut self, grads: &mut GradStore, samples: usize) -> Result<Step> {
        self.average_by(grads, Some(samples))
    }

    /// The names of the variables, sorted. [`Step::unused`] indexes this list.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// See [`GradSync::set_loss_scale`].
    pub fn set_loss_scale(&mut self, scale: f32) -> Result<()> {
        self.sync.set_loss_scale(scale)
    }

    fn average_by(&mut self, grads: &mut GradStore, samples: Option<usize>) -> Result<Step> {
        let mut backward = match samples {
            Some(samples) => self.sync.begin_weighted(&mut self.buffers, samples)?,
            None => self.sync.begin(&mut self.buffers)?,
        };
        for (tensor, var) in self.vars.iter().enumerate().rev() {
            match grads.get(var) {
                Some(grad) => {
                    let values =
                        grad.to_dtype(DType::F32).and_then(|grad| grad.flatten_all()?.to_vec1());
                    let values = values.map_err(failure(&self.names[tensor]))?;
                    if values.len() != var.elem_count() {
                        return Err(failure(&self.names[tensor])("its gradient has another shape"));
                    }
                    *backward.gradient(tensor)? = values;
                    backward.ready(tensor)?;
                }
                None => backward.missing(tensor)?,
            }
        }
        let mut step = backward.finish()?;
        for (tensor, var) in self.vars.iter().enumerate() {
            if step.unused().binary_search(&tensor).is_ok() {
                grads.remove(var);
                continue;
            }
            let mean = mem::replace(&mut self.buffers[tensor], vec![0.0; var.elem_count()]);
            // The means were finite in f32, and every rank has the same ones.
            let overflows = |mean: &f32| match var.dtype() {
                DType::F16 => crate::f16::from_f32(*mean).is_infinite(),
                DType::BF16 => crate::bf16::from_f32(*mean).is_infinite(),
                _ => false,
            };
            if step.norm() > f64::from(crate::f16::MAX) && mean.iter().any(overflows) {
                step.squares = f64::INFINITY;
            }
            let mean = Tensor::from_vec(mean, var.shape(), var.device())
                .and_then(|mean| mean.to_dtype(var.dtype()));
            grads.insert(var, mean.map_err(failure(&self.names[tensor]))?);
        }
        Ok(step)
    }
}

/// Sets every variable to its value on `root`, bit for bit. If the ranks differ in any variable's
/// name, type or shape, all get an error and nothing changes.
pub fn broadcast(group: &Group, vars: &VarMap, root: usize) -> Result<()> {
    let vars = sorted(vars);
    let describe =
        |(name, var): &(String, Var)| format!("{name} ({:?} {:?})", var.dtype(), var.dims());
    let models = group.all_gather_values(&vars.iter().map(describe).collect::<Vec<_>>())?;
    if let Some(rank) = models.iter().position(|model| *model != models[0]) {
        let at = models[0].iter().zip(&models[rank]).take_while(|(a, b)| a == b).count();
        let [first, other] =
            [0, rank].map(|rank| models[rank].get(at).map_or("no more variables", |var| var));
        let message = format!("models differ: rank 0 has {first} where rank {rank} has {other}");
        return Err(Error::InvalidArgument(message));
    }
    for (name, var) in &vars {
        let mut bytes = Vec::new();
        var.write_bytes(&mut bytes).map_err(failure(name))?;
        group.broadcast(&mut bytes, root)?;
        let value = Tensor::from_raw_buffer(&bytes, var.dtype(), var.dims(), var.device());
        value.and_then(|value| var.set(&value)).map_err(failure(name))?;
    }
    Ok(())
}

/// A `VarMap` is a hash map, whose order differs from process to process.
fn sorted(vars: &VarMap) -> Vec<(String, Var)> {
    let vars = vars.data().lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    let mut vars: Vec<_> = vars.iter().map(|(name, var)| (name.clone(), var.clone())).collect();
    vars.sort_by(|a, b| a.0.cmp(&b.0));
    vars
}

fn failure<E: std::fmt::Display>(name: &str) -> impl Fn(E) -> Error {
    move |error| Error::InvalidArgument(format!("variable {name}: {error}"))
}

/// Lets `?` carry this crate's errors through a function that returns candle's.
impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        Self::wrap(error)
    }
}
