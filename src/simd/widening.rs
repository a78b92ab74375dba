//! Wider forms of partial results, for reductions that take several hops.

use bytemuck::{Pod, bytes_of, pod_read_unaligned};

use super::fold::{HEADROOM, Product, Sum, fold};
use super::format::{Bf16, F16, Format, Native, Number, map};
use super::isa::dispatch;
use super::reducer::{Kernel, Reducer};
use crate::element::{DType, ReduceOp};

/// Converts elements to a form that loses nothing hop by hop, and the result back.
#[derive(Clone, Copy)]
pub(crate) struct Widening {
    reducer: Reducer,
    widen: fn(&mut [u8], &[u8], f32),
    narrow: fn(&mut [u8], &[u8], f32, usize),
    /// A power of two that halves are multiplied by while they are wide.
    scale: f32,
    divisor: usize,
}

impl Widening {
    pub(super) fn new(dtype: DType, op: ReduceOp, ranks: usize) -> Option<Self> {
        let of_f32: Kernel = match op {
            ReduceOp::Min | ReduceOp::Max => return None,
            ReduceOp::Product => fold::<Native<f32>, Product, 32>,
            ReduceOp::Sum | ReduceOp::Avg => fold::<Native<f32>, Sum, 32>,
        };
        let (sum_u32, sum_u64) = (fold::<Native<u32>, Sum, 32>, fold::<Native<u64>, Sum, 16>);
        let (sum_i128, sum_f64) = (fold::<Native<i128>, Sum, 4>, fold::<Native<f64>, Sum, 16>);
        let widening = match (dtype, op) {
            (DType::F16, _) => Self::of_halves::<F16>(of_f32, 1.0),
            // bf16 has f32's range, but 16 spare bits below it: this scaling is always exact.
            (DType::Bf16, ReduceOp::Avg) => {
                Self::of_halves::<Bf16>(of_f32, 1.0 / ranks.next_power_of_two() as f32)
            }
            (DType::Bf16, _) => Self::of_halves::<Bf16>(of_f32, 1.0),
            (_, ReduceOp::Sum | ReduceOp::Product) | (DType::Bool, _) => return None,
            (DType::F32, _) => Self::of_means::<f32>(sum_f64),
            (DType::F64, _) => Self::of_means::<f64>(sum_f64),
            (DType::I8, _) => Self::of_means::<i8>(sum_u32),
            (DType::U8, _) => Self::of_means::<u8>(sum_u32),
            (DType::I32, _) => Self::of_means::<i32>(sum_u64),
            (DType::U32, _) => Self::of_means::<u32>(sum_u64),
            (DType::I64, _) => Self::of_means::<i64>(sum_i128),
            (DType::U64, _) => Self::of_means::<u64>(sum_i128),
        };
        Some(Self { divisor: if op == ReduceOp::Avg { ranks } else { 1 }, ..widening })
    }

    fn of_halves<F: Format<Stored = u16, Value = f32>>(kernel: Kernel, scale: f32) -> Self {
        Self {
            reducer: Reducer::of_units(size_of::<f32>(), kernel),
            widen: |wide, from, scale| {
                dispatch!(isa => convert(wide, from, #[inline(always)] |halves| {
                    map(F::load(isa, halves), |value| value * scale)
                }))
            },
            narrow: |to, wide, scale, divisor| {
                let divisor = divisor as f32 * scale;
                dispatch!(isa => convert(to, wide, #[inline(always)] |sums| {
                    F::store(isa, map(sums, |sum: f32| sum / divisor))
                }))
            },
            scale,
            divisor: 1,
        }
    }

    fn of_means<T: Mean>(kernel: Kernel) -> Self {
        Self {
            reducer: Reducer::of_units(size_of::<T::Sum>(), kernel),
            widen: |wide, from, _| dispatch!(isa => convert(wide, from, #[inline(always)] |terms| map(terms, T::widen))),
            narrow: |to, wide, _, divisor| {
                dispatch!(isa => convert(to, wide, #[inline(always)] |sums| {
                    map(sums, |sum| T::mean(sum, divisor))
                }))
            },
            scale: 1.0,
            divisor: 1,
        }
    }

    /// Combines wide units, one for each element.
    pub(crate) fn reducer(self) -> Reducer {
        self.reducer
    }

    /// Fills `wide` with one unit for each element of `from`.
    pub(crate) fn widen(self, wide: &mut [u8], from: &[u8]) {
        (self.widen)(wide, from, self.scale);
    }

    /// Turns the result of the last hop into elements. For a mean, it divides too.
    pub(crate) fn narrow(self, to: &mut [u8], wide: &[u8]) {
        (self.narrow)(to, wide, self.scale, self.divisor);
    }
}

/// Maps elements of any alignment, eight at a time; the last few are padded with zeros.
#[inline(always)]
fn convert<A: Pod, B: Pod>(to: &mut [u8], from: &[u8], f: impl Fn([A; 8]) -> [B; 8]) {
    assert_eq!(to.len() / size_of::<B>(), from.len() / size_of::<A>());
    let mut outputs = to.chunks_exact_mut(size_of::<[B; 8]>());
    let mut inputs = from.chunks_exact(size_of::<[A; 8]>());
    for (to, from) in outputs.by_ref().zip(&mut inputs) {
        to.copy_from_slice(bytes_of(&f(pod_read_unaligned(from))));
    }
    let (to, from) = (outputs.into_remainder(), inputs.remainder());
    if !from.is_empty() {
        let mut padded = [A::zeroed(); 8];
        bytemuck::bytes_of_mut(&mut padded)[..from.len()].copy_from_slice(from);
        to.copy_from_slice(&bytes_of(&f(padded))[..to.len()]);
    }
}

/// A type whose sums over any number of ranks fit in `Sum`.
trait Mean: Pod {
    type Sum: Pod;
    fn widen(self) -> Self::Sum;
    fn mean(sum: Self::Sum, count: usize) -> Self;
}

macro_rules! means {
    ($($type:ty: $sum:ty),*) => {$(
        impl Mean for $type {
            type Sum = $sum;
            #[inline(always)]
            fn widen(self) -> $sum { self.into() }
            #[inline(always)]
            fn mean(sum: $sum, count: usize) -> Self { sum.divide(count) as Self }
        }
    )*};
}
means!(f32: f64, i8: i32, u8: u32, i32: i64, u32: u64, i64: i128, u64: i128);

/// No type is wider, so two sums travel: the plain one, and one too small to overflow.
impl Mean for f64 {
    type Sum = [f64; 2];

    #[inline(always)]
    fn widen(self) -> [f64; 2] {
        [self, self.divide(HEADROOM)]
    }

    #[inline(always)]
    fn mean([plain, small]: [f64; 2], count: usize) -> Self {
        if plain.is_finite() { plain.divide(count) } else { small.divide(count) * HEADROOM as f64 }
    }
}
