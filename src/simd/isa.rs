//! The instruction sets that loops are compiled for, and the f16 conversions of each.
//!
//! Loops are plain Rust over small arrays, which the compiler keeps in vector registers. Whatever
//! they call is `#[inline(always)]`, because only inlined code gets the set's instructions.

use bytemuck::cast;
use fearless_simd::{Level, Simd};

/// Proof that an instruction set is present.
pub(super) trait Isa: Simd {
    fn f16_to_f32(self, halves: [u16; 8]) -> [f32; 8];
    /// Rounds to nearest, ties to even.
    fn f32_to_f16(self, floats: [f32; 8]) -> [u16; 8];

    #[inline(always)]
    fn f16_to_f32_x16(self, halves: [u16; 16]) -> [f32; 16] {
        let [low, high] = cast(halves);
        cast([self.f16_to_f32(low), self.f16_to_f32(high)])
    }

    #[inline(always)]
    fn f32_to_f16_x16(self, floats: [f32; 16]) -> [u16; 16] {
        let [low, high] = cast(floats);
        cast([self.f32_to_f16(low), self.f32_to_f16(high)])
    }
}

/// Compiles `$body` once for each instruction set, and runs the best that this processor has.
macro_rules! dispatch {
    ($isa:ident => $body:expr) => {
        match $crate::simd::isa::best() {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::isa::Best::Avx512($isa) => dispatch!(@on $isa, $body),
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
    /// From Ice Lake and Zen 4 on. Earlier processors slow their clocks for it.
    #[cfg(target_arch = "x86_64")]
    Avx512(fearless_simd::Avx512),
    /// With F16C.
    #[cfg(target_arch = "x86_64")]
    Avx2(fearless_simd::Avx2),
    Baseline(arch::Baseline),
}

#[cfg(test)]
thread_local! {
    /// Lets a test run the loops that an older processor would: it passes over this many sets.
    pub(super) static SETS_SKIPPED: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

#[inline(always)]
pub(super) fn best() -> Best {
    #[cfg(target_arch = "x86_64")]
    {
        #[cfg(not(test))]
        let skipped = 0;
        #[cfg(test)]
        let skipped = SETS_SKIPPED.get();
        let level = Level::new();
        if let Some(avx512) = level.as_avx512().filter(|_| skipped < 1) {
            return Best::Avx512(avx512);
        }
        if let Some(avx2) = level.as_avx2().filter(|_| skipped < 2) {
            return Best::Avx2(avx2);
        }
    }
    Best::Baseline(arch::baseline())
}

#[cfg(target_arch = "x86_64")]
mod arch {
    use std::arch::x86_64::{
        _MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph, _mm512_cvtph_ps,
        _mm512_cvtps_ph,
    };

    use bytemuck::cast;
    pub(super) use fearless_simd::Sse2 as Baseline;
    use fearless_simd::{Avx2, Avx512};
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

    #[inline(always)]
    fn narrower(avx512: Avx512) -> Avx2 {
        Level::Avx512(avx512).as_avx2().expect("AVX-512 includes AVX2")
    }

    impl Isa for Avx512 {
        #[inline(always)]
        fn f16_to_f32(self, halves: [u16; 8]) -> [f32; 8] {
            narrower(self).f16_to_f32(halves)
        }

        #[inline(always)]
        fn f32_to_f16(self, floats: [f32; 8]) -> [u16; 8] {
            narrower(self).f32_to_f16(floats)
        }

        #[inline(always)]
        fn f16_to_f32_x16(self, halves: [u16; 16]) -> [f32; 16] {
            // SAFETY: an `Avx512` exists only where AVX-512F was detected.
            cast(unsafe { _mm512_cvtph_ps(cast(halves)) })
        }

        #[inline(always)]
        fn f32_to_f16_x16(self, floats: [f32; 16]) -> [u16; 16] {
            // SAFETY: an `Avx512` exists only where AVX-512F was detected.
            cast(unsafe { _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(floats)) })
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
