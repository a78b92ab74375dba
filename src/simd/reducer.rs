//! An element type and an operation, turned into a function on bytes.

use super::fold::{Avg, Max, Min, Parts, Product, Sum, fold};
use super::format::{Bf16Pairs, F16, Format, Native};
use super::widening::Widening;
use crate::element::{DType, ReduceOp};

pub(super) type Kernel = fn(&Parts<'_>);

/// Combines runs of fixed-size units, given as bytes of any alignment.
#[derive(Clone, Copy)]
pub(crate) struct Reducer {
    kernel: Kernel,
    unit: u16,
    /// What it reduces, unless its units are safe to combine hop by hop whatever they hold.
    elements: Option<(DType, ReduceOp)>,
}

impl Reducer {
    /// `None` for the mean of `bool`.
    #[inline]
    pub(crate) fn new(dtype: DType, op: ReduceOp) -> Option<Self> {
        // Lane counts fill about four 32-byte registers.
        let kernel = match dtype {
            DType::F16 => float::<F16, 32>(op),
            DType::Bf16 => float::<Bf16Pairs, 32>(op),
            DType::F32 => float::<Native<f32>, 32>(op),
            DType::F64 => float::<Native<f64>, 16>(op),
            DType::I8 => integer::<Native<i8>, Native<u8>, Native<i8, i32>, 64>(op),
            DType::U8 => integer::<Native<u8>, Native<u8>, Native<u8, u32>, 64>(op),
            DType::I32 => integer::<Native<i32>, Native<u32>, Native<i32, i64>, 32>(op),
            DType::U32 => integer::<Native<u32>, Native<u32>, Native<u32, u64>, 32>(op),
            DType::I64 => integer::<Native<i64>, Native<u64>, Native<i64, i128>, 16>(op),
            DType::U64 => integer::<Native<u64>, Native<u64>, Native<u64, i128>, 16>(op),
            DType::Bool => match op {
                ReduceOp::Sum | ReduceOp::Max => fold::<Native<u8>, Max, 64>,
                ReduceOp::Product | ReduceOp::Min => fold::<Native<u8>, Min, 64>,
                ReduceOp::Avg => return None,
            },
        };
        Some(Self { kernel, unit: dtype.size() as u16, elements: Some((dtype, op)) })
    }

    /// A reducer that is applied hop by hop as it is.
    pub(super) const fn of_units(unit: usize, kernel: Kernel) -> Self {
        Self { kernel, unit: unit as u16, elements: None }
    }

    /// Whether its units are a codec's, whose partial results are rounded like any other.
    pub(crate) fn is_codec(self) -> bool {
        self.elements.is_none()
    }

    /// Bytes in a unit: at most 256, and not always a power of two.
    #[inline]
    pub(crate) fn unit(self) -> usize {
        self.unit.into()
    }

    /// Sets `out` to `part(0) op part(1) ... op part(count - 1)`, in that order.
    ///
    /// If `own` is `Some(i)`, part `i` is `out` itself and `part(i)` is never called. NaN payloads
    /// aside, the bits depend neither on `own` nor on where a run is cut.
    #[inline]
    pub(crate) fn reduce<'a>(
        self,
        out: &mut [u8],
        own: Option<usize>,
        count: usize,
        part: &dyn Fn(usize) -> &'a [u8],
    ) {
        debug_assert!(out.len().is_multiple_of(self.unit()));
        #[cfg(test)]
        super::count_read(out.len() * count);
        Parts::with(out, own, count, part, self.kernel);
    }

    /// Sets both to `first op second`, in one pass.
    pub(crate) fn reduce_pair(self, first: &mut [u8], second: &mut [u8]) {
        Parts::with_pair(first, second, self.kernel);
    }

    /// The wider form that partial results need, if any, when `ranks` values meet in several hops.
    pub(crate) fn widening(self, ranks: usize) -> Option<Widening> {
        self.elements.and_then(|(dtype, op)| Widening::new(dtype, op, ranks))
    }
}

#[inline]
fn float<F: Format, const N: usize>(op: ReduceOp) -> Kernel {
    match op {
        ReduceOp::Sum => fold::<F, Sum, N>,
        ReduceOp::Product => fold::<F, Product, N>,
        ReduceOp::Min => fold::<F, Min, N>,
        ReduceOp::Max => fold::<F, Max, N>,
        ReduceOp::Avg => fold::<F, Avg, N>,
    }
}

/// Wrapping arithmetic is the same with or without a sign, so both share its loops.
#[inline]
fn integer<F: Format, Unsigned: Format, Wide: Format, const N: usize>(op: ReduceOp) -> Kernel {
    match op {
        ReduceOp::Sum => fold::<Unsigned, Sum, N>,
        ReduceOp::Product => fold::<Unsigned, Product, N>,
        ReduceOp::Min => fold::<F, Min, N>,
        ReduceOp::Max => fold::<F, Max, N>,
        ReduceOp::Avg => fold::<Wide, Avg, 4>,
    }
}
