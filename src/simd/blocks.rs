//! The wire form of gradients on the host: blocks of 64 values, each block one unit of a reducer.
//!
//! A ranged block is a header and 64 halves. The header bounds the magnitude of the values, and the
//! halves are scaled so that the bound lies in [2^14, 2^15). Bounds add up as blocks do, so a sum
//! needs no search for its largest value and can never overflow, in one hop or in many.

use std::hint::black_box;

use bytemuck::{Pod, Zeroable, bytes_of, bytes_of_mut, pod_read_unaligned};
use half::{bf16, f16};

use super::fold::{Parts, Sum, fold};
use super::format::{Bf16, Bf16Pairs, F16, Format, Native, map};
use super::isa::{Isa, dispatch};
use super::prefetch::prefetch_ahead;
use super::reducer::{Kernel, Reducer};
use crate::element::DType;

/// Values in a block.
pub(crate) const BLOCK: usize = 64;

type Values = [f32; BLOCK];

/// Packs gradients of one type into blocks of one kind, and back. Zero bytes are a block of zeros.
#[derive(Clone, Copy)]
pub(crate) struct Codec {
    pack: fn(&mut [u8], &[u8], f32),
    unpack: fn(&mut [u8], &[u8], f64, f64, &mut f64),
    reducer: Reducer,
    /// The largest finite gradient.
    limit: f64,
}

impl Codec {
    /// Each type is f16, bf16 or f32. Only an f16 wire can be `ranged`.
    pub(crate) fn new(gradient: DType, wire: DType, ranged: bool) -> Self {
        match wire {
            DType::F16 if ranged => Self::to::<Ranged>(gradient, add_ranged),
            DType::F16 => Self::to::<F16>(gradient, fold::<F16, Sum, 32>),
            DType::Bf16 => Self::to::<Bf16>(gradient, fold::<Bf16Pairs, Sum, 32>),
            _ => Self::to::<Native<f32>>(gradient, fold::<Native<f32>, Sum, 32>),
        }
    }

    fn to<E: Encoding>(gradient: DType, sum: Kernel) -> Self {
        match gradient {
            DType::F16 => Self::of::<F16, E>(sum, f16::MAX.into()),
            DType::Bf16 => Self::of::<Bf16, E>(sum, bf16::MAX.into()),
            _ => Self::of::<Native<f32>, E>(sum, f32::MAX.into()),
        }
    }

    fn of<G: Format<Value = f32>, E: Encoding>(sum: Kernel, limit: f64) -> Self {
        let reducer = Reducer::of_units(size_of::<E::Block>(), sum);
        Self { pack: pack::<G, E>, unpack: unpack::<G, E>, reducer, limit }
    }

    /// Adds blocks.
    pub(crate) fn reducer(self) -> Reducer {
        self.reducer
    }

    /// Bytes in a block.
    pub(crate) fn unit(self) -> usize {
        self.reducer.unit()
    }

    /// Fills `wire` with `gradient * factor`, and pads the last block with zeros.
    pub(crate) fn pack(self, wire: &mut [u8], gradient: &[u8], factor: f32) {
        (self.pack)(wire, gradient, factor);
    }

    /// Sets `gradient` to `wire * factor` and adds its squares to `squares`, which stays finite
    /// only if the gradient is. Those bits depend neither on the processor nor on where runs end.
    pub(crate) fn unpack(self, gradient: &mut [u8], wire: &[u8], factor: f64, squares: &mut f64) {
        (self.unpack)(gradient, wire, factor, self.limit, squares);
    }
}

/// A kind of block.
trait Encoding {
    type Block: Pod;
    /// What must be known about all values before any can be encoded.
    type Survey: Copy;
    fn survey(values: Values, factor: f32) -> Self::Survey;
    fn encode(isa: impl Isa, values: Values, factor: f32, survey: Self::Survey) -> Self::Block;
    /// Values, and the power of two that they are to be multiplied by.
    fn decode(isa: impl Isa, block: Self::Block) -> (Values, f64);
}

impl<F: Format<Value = f32>> Encoding for F {
    type Block = [F::Stored; BLOCK];
    type Survey = ();

    #[inline(always)]
    fn survey(_: Values, _: f32) {}

    #[inline(always)]
    fn encode(isa: impl Isa, values: Values, factor: f32, (): ()) -> Self::Block {
        F::store(isa, map(values, |value| value * factor))
    }

    #[inline(always)]
    fn decode(isa: impl Isa, block: Self::Block) -> (Values, f64) {
        (F::load(isa, block), 1.0)
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Ranged {
    bound: Bound,
    halves: [u16; BLOCK],
}

/// The high word of an f64, whose range covers any f32 times any weight.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
struct Bound(u32);

impl Bound {
    #[inline(always)]
    fn new(bound: f64) -> Self {
        Self((bound.to_bits() >> 32) as u32)
    }

    #[inline(always)]
    fn get(self) -> f64 {
        f64::from_bits(u64::from(self.0) << 32)
    }

    /// The halves are the values divided by two to this power. At the lower limit a half still
    /// holds the least f32 exactly.
    #[inline(always)]
    fn exponent(self) -> i32 {
        ((self.0 >> 20) as i32 - 1023 - 14).clamp(-126, 126)
    }
}

#[inline(always)]
fn two_to(exponent: i32) -> f32 {
    f32::from_bits(((exponent + 127) as u32) << 23)
}

impl Encoding for Ranged {
    type Block = Self;
    type Survey = Bound;

    #[inline(always)]
    fn survey(values: Values, factor: f32) -> Bound {
        Bound::new(f64::from(largest(values)) * f64::from(factor))
    }

    #[inline(always)]
    fn encode(isa: impl Isa, values: Values, factor: f32, bound: Bound) -> Self {
        let halves = F16::encode(isa, values, factor * two_to(-bound.exponent()), ());
        Self { bound, halves }
    }

    #[inline(always)]
    fn decode(isa: impl Isa, block: Self) -> (Values, f64) {
        (F16::load(isa, block.halves), two_to(block.bound.exponent()).into())
    }
}

/// The largest magnitude. As integers, magnitudes keep their order and NaN is above them all.
#[inline(always)]
fn largest(values: Values) -> f32 {
    let mut largest = 0;
    for value in values {
        largest = largest.max(value.to_bits() & 0x7fff_ffff);
    }
    f32::from_bits(largest)
}

fn add_ranged(parts: &Parts<'_>) {
    dispatch!(isa => match parts.count() {
        2 => add_ranged_parts(isa, parts, 2),
        count => add_ranged_parts(isa, parts, count),
    })
}

#[inline(always)]
fn add_ranged_parts(isa: impl Isa, parts: &Parts<'_>, count: usize) {
    for at in 0..parts.len::<Ranged>() {
        let bound =
            Bound::new((0..count).map(|part| parts.get::<Ranged>(part, at).bound.get()).sum());
        let mut total = [-0.0; BLOCK];
        for part in 0..count {
            let block = parts.get::<Ranged>(part, at);
            // Any smaller factor would round to nothing as well, but slowly.
            let factor = two_to((block.bound.exponent() - bound.exponent()).clamp(-64, 0));
            let values = F16::load(isa, block.halves);
            for lane in 0..BLOCK {
                total[lane] += values[lane] * factor;
            }
        }
        parts.set(at, Ranged { bound, halves: F16::store(isa, total) });
    }
}

fn pack<G: Format<Value = f32>, E: Encoding>(wire: &mut [u8], gradient: &[u8], factor: f32) {
    dispatch!(isa => {
        let span = size_of::<[G::Stored; BLOCK]>();
        let (whole, rest) = gradient.split_at(gradient.len() / span * span);
        let mut padded = [G::Stored::zeroed(); BLOCK];
        bytes_of_mut(&mut padded)[..rest.len()].copy_from_slice(rest);
        let stored = |at: usize| whole.get(at * span..(at + 1) * span).unwrap_or(bytes_of(&padded));
        let end = whole.as_ptr_range().end;

        let mut survey = E::survey(G::load(isa, pod_read_unaligned(stored(0))), factor);
        for (at, block) in wire.chunks_exact_mut(size_of::<E::Block>()).enumerate() {
            prefetch_ahead(whole.as_ptr().wrapping_add(at * span), span, end);
            // A survey is a long chain of dependent steps, so it runs a block ahead.
            let next = E::survey(G::load(isa, pod_read_unaligned(stored(at + 1))), factor);
            let values = G::load(isa, pod_read_unaligned(stored(at)));
            block.copy_from_slice(bytes_of(&E::encode(isa, values, factor, survey)));
            survey = next;
        }
    })
}

fn unpack<G: Format<Value = f32>, E: Encoding>(
    gradient: &mut [u8],
    wire: &[u8],
    factor: f64,
    limit: f64,
    squares: &mut f64,
) {
    dispatch!(isa => {
        let mut total = *squares;
        let mut whole = gradient.chunks_exact_mut(size_of::<[G::Stored; BLOCK]>());
        let mut padded = [G::Stored::zeroed(); BLOCK];
        for block in wire.chunks_exact(size_of::<E::Block>()) {
            let stored = whole.next().unwrap_or(bytes_of_mut(&mut padded));
            let (values, scale) = E::decode(isa, pod_read_unaligned(block));
            let factor = factor * scale;
            let raw = sum_of_squares(values);
            let scaled = f64::from(raw) * (factor * factor);
            // f32 serves unless squares have vanished, or something has left its range.
            let values = if raw > 1e-30 && scaled < limit * limit && (factor as f32).is_normal() {
                total += scaled;
                map(values, |value| value * factor as f32)
            } else if largest(values) == 0.0 {
                values
            } else {
                // Decoded again, so that the common case need not keep its values in memory.
                let (values, _) = E::decode(isa, pod_read_unaligned(black_box(block)));
                let (values, scaled) = scale_in_f64(values, factor, limit);
                total += scaled;
                values
            };
            stored.copy_from_slice(bytes_of(&G::store(isa, values)));
        }
        let rest = whole.into_remainder();
        rest.copy_from_slice(&bytes_of(&padded)[..rest.len()]);
        *squares = total;
    })
}

/// Adds in one fixed order, which suits vectors of any width.
#[inline(always)]
fn sum_of_squares(values: Values) -> f32 {
    let mut terms = map(values, |value| value * value);
    for half in [32, 16, 8, 4, 2, 1] {
        for lane in 0..half {
            terms[lane] += terms[lane + half];
        }
    }
    terms[0]
}

/// The scaled values and the sum of their squares, for a block at the edge of a range.
#[cold]
fn scale_in_f64(values: Values, factor: f64, limit: f64) -> (Values, f64) {
    let scaled = values.map(|value| match f64::from(value) * factor {
        // The mean of finite gradients fits their type: only the wire's rounding took it past.
        value if value.abs() <= limit * 1.02 => value.clamp(-limit, limit),
        _ => f64::NAN,
    });
    (scaled.map(|value| value as f32), scaled.iter().map(|value| value * value).sum())
}

#[cfg(test)]
mod tests;
