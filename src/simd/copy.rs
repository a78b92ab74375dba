//! Copying. glibc's `memcpy` turns to `rep movsb` for a few KiB and more, which on some processors
//! is many times slower than a vector loop when the buffers start at nearly the same page offset.

use super::isa::dispatch;

const LINE: usize = 64;

/// Copies between slices of one length and any alignment.
#[inline]
pub(crate) fn copy(to: &mut [u8], from: &[u8]) {
    assert_eq!(to.len(), from.len());
    match from.len() {
        0 => {}
        1 => to[0] = from[0],
        2..4 => copy_ends::<2>(to, from),
        4..8 => copy_ends::<4>(to, from),
        8..16 => copy_ends::<8>(to, from),
        16..32 => copy_ends::<16>(to, from),
        32..=LINE => copy_ends::<32>(to, from),
        _ => copy_lines(to, from),
    }
}

/// Copies the first and the last `N` bytes, which may overlap.
#[inline(always)]
fn copy_ends<const N: usize>(to: &mut [u8], from: &[u8]) {
    let last = from.len() - N;
    to[..N].copy_from_slice(&from[..N]);
    to[last..][..N].copy_from_slice(&from[last..]);
}

fn copy_lines(to: &mut [u8], from: &[u8]) {
    dispatch!(isa => {
        // The ends go on their own, so that each store between them stays within a cache line.
        let head = to.as_ptr().addr().wrapping_neg() % LINE;
        let lines = to[head..].as_chunks_mut::<LINE>().0.iter_mut();
        for (to, from) in lines.zip(from[head..].as_chunks::<LINE>().0) {
            *to = *from;
            // Emits nothing, but keeps the compiler from turning the loop into a `memcpy` call.
            std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::Release);
        }
        copy_ends::<LINE>(to, from);
    })
}
