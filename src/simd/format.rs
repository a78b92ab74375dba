//! How each element type is stored, and the type that its arithmetic is done in.

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};

use super::isa::Isa;

/// Converts `N` elements at a time between memory and arithmetic.
pub(super) trait Format {
    type Stored: Pod;
    type Value: Number;
    fn load<const N: usize>(isa: impl Isa, stored: [Self::Stored; N]) -> [Self::Value; N];
    fn store<const N: usize>(isa: impl Isa, values: [Self::Value; N]) -> [Self::Stored; N];
}

/// `array::map`, but certain to be inlined.
#[inline(always)]
pub(super) fn map<A: Copy, B: Pod, const N: usize>(from: [A; N], f: impl Fn(A) -> B) -> [B; N] {
    let mut to = [B::zeroed(); N];
    for lane in 0..N {
        to[lane] = f(from[lane]);
    }
    to
}

/// Stored as `S` and computed as `V`, which is the same type or a wider integer.
pub(super) struct Native<S, V = S>(PhantomData<(S, V)>);

impl<S: Pod + TryFrom<V>, V: Number + From<S>> Format for Native<S, V> {
    type Stored = S;
    type Value = V;

    #[inline(always)]
    fn load<const N: usize>(_: impl Isa, stored: [S; N]) -> [V; N] {
        map(stored, V::from)
    }

    #[inline(always)]
    fn store<const N: usize>(_: impl Isa, values: [V; N]) -> [S; N] {
        // Only means are narrowed, and a mean always fits.
        map(values, |value| S::try_from(value).unwrap_or(S::zeroed()))
    }
}

/// f16, computed as f32.
pub(super) struct F16;

impl Format for F16 {
    type Stored = u16;
    type Value = f32;

    #[inline(always)]
    fn load<const N: usize>(isa: impl Isa, stored: [u16; N]) -> [f32; N] {
        if N >= 16 {
            return in_vectors(
                stored,
                #[inline(always)]
                |halves| isa.f16_to_f32_x16(halves),
            );
        }
        in_vectors(
            stored,
            #[inline(always)]
            |halves| isa.f16_to_f32(halves),
        )
    }

    #[inline(always)]
    fn store<const N: usize>(isa: impl Isa, values: [f32; N]) -> [u16; N] {
        if N >= 16 {
            return in_vectors(
                values,
                #[inline(always)]
                |floats| isa.f32_to_f16_x16(floats),
            );
        }
        in_vectors(
            values,
            #[inline(always)]
            |floats| isa.f32_to_f16(floats),
        )
    }
}

#[inline(always)]
fn in_vectors<A: Pod, B: Pod, const N: usize, const LANES: usize>(
    from: [A; N],
    f: impl Fn([A; LANES]) -> [B; LANES],
) -> [B; N] {
    const { assert!(N == 1 || N == 8 || N.is_multiple_of(16)) };
    let mut to = [Zeroable::zeroed(); N];
    if N == 1 {
        to[0] = f([from[0]; LANES])[0];
    }
    for vector in 0..N / LANES {
        to.as_chunks_mut().0[vector] = f(from.as_chunks().0[vector]);
    }
    to
}

/// bf16, computed as f32.
pub(super) struct Bf16;

impl Format for Bf16 {
    type Stored = u16;
    type Value = f32;

    #[inline(always)]
    fn load<const N: usize>(_: impl Isa, stored: [u16; N]) -> [f32; N] {
        map(stored, |bits| f32::from_bits(u32::from(bits) << 16))
    }

    #[inline(always)]
    fn store<const N: usize>(_: impl Isa, values: [f32; N]) -> [u16; N] {
        map(values, |value| {
            // Rounding could carry a NaN's payload into its sign, leaving zero.
            let bits = if value.is_nan() { f32::NAN } else { value }.to_bits();
            (bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16
        })
    }
}

/// Two bf16 in a word. Masks and shifts part them faster than shuffles would, but leave the values
/// out of order: the low halves first, then the high ones. `store` puts them back.
pub(super) struct Bf16Pairs;

impl Format for Bf16Pairs {
    type Stored = u16;
    type Value = f32;

    #[inline(always)]
    fn load<const N: usize>(isa: impl Isa, stored: [u16; N]) -> [f32; N] {
        if N == 1 {
            return Bf16::load(isa, stored);
        }
        let mut values = [0.0; N];
        for pair in 0..N / 2 {
            let word: u32 = bytemuck::cast(stored.as_chunks::<2>().0[pair]);
            values[pair] = f32::from_bits(word << 16);
            values[N / 2 + pair] = f32::from_bits(word & 0xffff_0000);
        }
        values
    }

    /// Needs no test for NaN: one computed from bf16 values has no low bits to carry.
    #[inline(always)]
    fn store<const N: usize>(isa: impl Isa, values: [f32; N]) -> [u16; N] {
        if N == 1 {
            return Bf16::store(isa, values);
        }
        let (mut kept, mut dropped) = ([0u16; N], [0u16; N]);
        for pair in 0..N / 2 {
            let (low, high) = (values[pair].to_bits(), values[N / 2 + pair].to_bits());
            kept.as_chunks_mut::<2>().0[pair] = bytemuck::cast(low >> 16 | high & 0xffff_0000);
            dropped.as_chunks_mut::<2>().0[pair] = bytemuck::cast(low & 0xffff | high << 16);
        }
        let mut stored = [0; N];
        for lane in 0..N {
            // Up from half way if what is kept is odd, and only past half way if it is even.
            let carry = dropped[lane].saturating_sub(!kept[lane] & 1) >> 15;
            stored[lane] = kept[lane].wrapping_add(carry);
        }
        stored
    }
}

/// Arithmetic under the numeric contract. Every operation gives the same bits either way round.
pub(super) trait Number: Pod {
    fn add(self, other: Self) -> Self;
    fn multiply(self, other: Self) -> Self;
    fn least(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;
    fn divide(self, count: usize) -> Self;
    fn is_finite(self) -> bool;
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Number for $type {
            #[inline(always)]
            fn add(self, other: Self) -> Self { self.wrapping_add(other) }
            #[inline(always)]
            fn multiply(self, other: Self) -> Self { self.wrapping_mul(other) }
            #[inline(always)]
            fn least(self, other: Self) -> Self { self.min(other) }
            #[inline(always)]
            fn greatest(self, other: Self) -> Self { self.max(other) }
            #[inline(always)]
            fn divide(self, count: usize) -> Self { self / count as Self }
            #[inline(always)]
            fn is_finite(self) -> bool { true }
        }
    )*};
}
integers!(i8, u8, i32, u32, i64, u64, i128);

macro_rules! floats {
    ($($type:ty),*) => {$(
        impl Number for $type {
            #[inline(always)]
            fn add(self, other: Self) -> Self { self + other }
            #[inline(always)]
            fn multiply(self, other: Self) -> Self { self * other }
            /// The two picks differ only for a NaN or for zeros of both signs, and then their
            /// union is a NaN or -0.
            #[inline(always)]
            fn least(self, other: Self) -> Self {
                let pick = |a: Self, b: Self| (if a < b { a } else { b }).to_bits();
                Self::from_bits(pick(self, other) | pick(other, self))
            }
            #[inline(always)]
            fn greatest(self, other: Self) -> Self { -(-self).least(-other) }
            #[inline(always)]
            fn divide(self, count: usize) -> Self { self / count as u32 as Self }
            #[inline(always)]
            fn is_finite(self) -> bool { self.abs() < Self::INFINITY }
        }
    )*};
}
floats!(f32, f64);
