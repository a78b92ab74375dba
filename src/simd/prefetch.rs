//! Hints that bring cache lines from another core or from memory early. They do nothing on aarch64.

pub(super) const LINE: usize = 64;
/// Enough lines on their way to cover the time that one takes from another die.
const AHEAD: usize = 64 * LINE;

/// Asks for the first lines of `bytes` all at once. A loop that does much with each line would meet
/// their misses a few at a time, before the processor's own prefetcher has started.
#[inline]
pub(crate) fn prefetch(bytes: &[u8]) {
    prefetch_at(bytes.as_ptr().addr(), bytes.len());
}

/// For memory that may not be borrowed yet.
#[inline]
pub(crate) fn prefetch_at(address: usize, len: usize) {
    for offset in (0..len.min(AHEAD)).step_by(LINE) {
        prefetch_line(std::ptr::without_provenance(address + offset));
    }
}

/// Goes on from [`prefetch`], for a loop that has come to the `len` bytes at `at`.
#[inline(always)]
pub(super) fn prefetch_ahead(at: *const u8, len: usize, end: *const u8) {
    if at.wrapping_add(AHEAD) < end {
        for offset in (0..len).step_by(LINE) {
            prefetch_line(at.wrapping_add(AHEAD + offset));
        }
    }
}

#[inline(always)]
fn prefetch_line(line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: SSE is part of x86-64, and a prefetch changes nothing, whatever its address.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(line.cast()) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = line;
}

/// Asks for the lines at `start` for writing, which takes them out of every other cache.
#[inline]
pub(crate) fn claim(start: *const u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in (0..len).step_by(LINE).map(|offset| start.wrapping_add(offset)) {
        // SAFETY: a prefetch changes nothing, whatever its address. Processors without this one
        // skip it. Its intrinsic needs a feature that Rust cannot enable yet.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) line, options(readonly, nostack, preserves_flags));
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (start, len);
}
