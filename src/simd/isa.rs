//! The instruction sets that loops are compiled for, and the f16 conversions of each.
//!
//! Loops are plain Rust over small arrays, which the compiler keeps in vector registers. Whatever
//! they call is `#[inline(always)]`, because only inlined code gets the set's instructions.

use fearless_simd::{Level, Simd};

/// Proof that an instruction set is present.
pub(super) trait Isa: Simd {
    fn f16_to_f32(self, halves: [u16; 8]) -> [f32; 8];
    /// Rounds to nearest, ties to even.
    fn f32_to_f16(self, floats: [f32; 8]) -> [u16; 8];
}

/// Compiles `$body` once for each instruction set, and runs the best that this processor has.
macro_rules! dispatch {
    ($isa:ident => $body:expr) => {
        match $crate::simd::isa::best() {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::isa::Best::Avx2($isa) => dispatch!(@on $isa, $body),
            $crate::simd::isa::Best::Baseline($isa) => dispatch!(@on $isa, $body),
        }
    };
    (@on $isa:ident, $body:expr) => {
        fearless_simd::Simd::vectorize($isa, #[inline(always)] move || $body)
    };
}
pub(super) use dispatch;

pub(super) enum Best {
    /// With F16C.
    #[cfg(target_arch = "x86_64")]
    Avx2(fearless_simd::Avx2),
    Baseline(arch::Baseline),
}

#[cfg(test)]
thread_local! {
    /// Lets a test run the loops that an older processor would.
    pub(super) static BASELINE_ONLY: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

#[inline(always)]
pub(super) fn best() -> Best {
    #[cfg(test)]
    if BASELINE_ONLY.get() {
        return Best::Baseline(arch::baseline());
    }
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = Level::new().as_avx2() {
        return Best::Avx2(avx2);
    }
    Best::Baseline(arch::baseline())
}

#[cfg(target_arch = "x86_64")]
mod arch {
    use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};

    use bytemuck::cast;
    use fearless_simd::Avx2;
    pub(super) use fearless_simd::Sse2 as Baseline;
    use half::f16;

    use super::{Isa, Level};

    #[inline(always)]
    pub(super) fn baseline() -> Baseline {
        Level::baseline().as_sse2().expect("SSE2 is part of x86-64")
    }

    impl Isa for Avx2 {
        #[inline(always)]
        fn f16_to_f32(self, halves: [u16; 8]) -> [f32; 8] {
            // SAFETY: an `Avx2` exists only where F16C was detected.
            cast(unsafe { _mm256_cvtph_ps(cast(halves)) })
        }

        #[inline(always)]
        fn f32_to_f16(self, floats: [f32; 8]) -> [u16; 8] {
            // SAFETY: an `Avx2` exists only where F16C was detected.
            cast(unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(floats)) })
        }
    }

    // Not inlined: in software each conversion is long, and this path is rare.
    impl Isa for Baseline {
        #[inline(never)]
        fn f16_to_f32(self, halves: [u16; 8]) -> [f32; 8] {
            halves.map(|bits| f16::from_bits(bits).to_f32_const())
        }

        #[inline(never)]
        fn f32_to_f16(self, floats: [f32; 8]) -> [u16; 8] {
            floats.map(|value| f16::from_f32_const(value).to_bits())
        }
    }
}

#[cfg(target_arch = "aarch64")]
mod arch {
    use std::arch::aarch64::{float32x4_t, uint16x8_t};
    use std::arch::asm;

    use bytemuck::cast;
    pub(super) use fearless_simd::Neon as Baseline;

    use super::{Isa, Level};

    #[inline(always)]
    pub(super) fn baseline() -> Baseline {
        Level::baseline().as_neon().expect("NEON is part of aarch64")
    }

    // In assembly, because the intrinsics need a newer Rust than this crate does.
    impl Isa for Baseline {
        #[inline(always)]
        fn f16_to_f32(self, halves: [u16; 8]) -> [f32; 8] {
            let (low, high): (float32x4_t, float32x4_t);
            // SAFETY: both instructions are part of NEON and touch only the named registers.
            unsafe {
                asm!(
                    "fcvtl {low:v}.4s, {halves:v}.4h",
                    "fcvtl2 {high:v}.4s, {halves:v}.8h",
                    halves = in(vreg) cast::<_, uint16x8_t>(halves),
                    low = out(vreg) low,
                    high = lateout(vreg) high,
                    options(pure, nomem, nostack),
                );
            }
            cast([low, high])
        }

        #[inline(always)]
        fn f32_to_f16(self, floats: [f32; 8]) -> [u16; 8] {
            let [low, high]: [float32x4_t; 2] = cast(floats);
            let halves: uint16x8_t;
            // SAFETY: both instructions are part of NEON and touch only the named registers.
            unsafe {
                asm!(
                    "fcvtn {halves:v}.4h, {low:v}.4s",
                    "fcvtn2 {halves:v}.8h, {high:v}.4s",
                    low = in(vreg) low,
                    high = in(vreg) high,
                    halves = out(vreg) halves,
                    options(pure, nomem, nostack),
                );
            }
            cast(halves)
        }
    }
}
