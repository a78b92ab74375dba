//! Copying. glibc's `memcpy` turns to `rep movsb` for a few KiB and more, which on some processors
//! is many times slower than a vector loop when the buffers start at nearly the same page offset.

use super::isa::dispatch;
use super::prefetch::{LINE, prefetch, prefetch_ahead};

/// Copies between slices of one length and any alignment.
#[inline]
pub(crate) fn copy(to: &mut [u8], from: &[u8]) {
    assert_eq!(to.len(), from.len());
    #[cfg(test)]
    super::count_read(from.len());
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
        for (to, from) in lines_mut(&mut to[head..]).zip(lines(&from[head..])) {
            *to = *from;
            keep_loop();
        }
        copy_ends::<LINE>(to, from);
    })
}

/// Copies to two places in one pass.
#[inline]
pub(crate) fn copy_twice(first: &mut [u8], second: &mut [u8], from: &[u8]) {
    assert!(first.len() == from.len() && second.len() == from.len());
    let whole = from.len() - from.len() % LINE;
    if whole > 0 {
        let (first, second) = (&mut *first, &mut *second);
        dispatch!(isa => {
            for ((first, second), &line) in lines_mut(first).zip(lines_mut(second)).zip(lines(from)) {
                (*first, *second) = (line, line);
                keep_loop();
            }
        });
    }
    copy(&mut first[whole..], &from[whole..]);
    copy(&mut second[whole..], &from[whole..]);
}

/// Empties the start of `slot` into `received` and refills it from `next`, a line at a time, while
/// that line is at hand. `next` also goes to `kept`, if there is one.
pub(crate) fn relay(
    received: &mut [u8],
    slot: &mut [u8],
    next: &[u8],
    mut kept: Option<&mut [u8]>,
) {
    let fused = received.len().min(next.len()) / LINE * LINE;
    {
        let (received, slot, kept) = (&mut received[..fused], &mut *slot, kept.as_deref_mut());
        let end = slot[..fused].as_ptr_range().end;
        prefetch(&slot[..fused]);
        dispatch!(isa => {
            let triples = lines_mut(received).zip(lines_mut(slot)).zip(lines(next));
            match kept {
                None => for ((received, slot), &next) in triples {
                    prefetch_ahead(slot.as_ptr(), LINE, end);
                    (*received, *slot) = (*slot, next);
                    keep_loop();
                },
                Some(kept) => for (((received, slot), &next), kept) in triples.zip(lines_mut(kept)) {
                    prefetch_ahead(slot.as_ptr(), LINE, end);
                    (*received, *slot, *kept) = (*slot, next, next);
                    keep_loop();
                },
            }
        });
    }
    let rest = fused..received.len();
    copy(&mut received[rest.clone()], &slot[rest]);
    match kept {
        Some(kept) => copy_twice(&mut slot[fused..next.len()], &mut kept[fused..], &next[fused..]),
        None => copy(&mut slot[fused..next.len()], &next[fused..]),
    }
}

/// Copies straight to memory, without first fetching the lines from whichever cache has them.
#[cfg(target_arch = "x86_64")]
pub(crate) fn copy_past_cache(to: &mut [u8], from: &[u8]) {
    use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};

    assert_eq!(to.len(), from.len());
    let (head, vectors, tail) = bytemuck::pod_align_to_mut::<u8, __m128i>(to);
    #[cfg(test)]
    super::count_read(size_of_val(vectors));
    let (from_head, rest) = from.split_at(head.len());
    let (from_vectors, from_tail) = rest.as_chunks::<16>();
    // SAFETY: SSE2 is part of x86-64, and each store goes to an aligned vector that is borrowed
    // exclusively. The fence orders them before any later access.
    unsafe {
        for (to, &from) in vectors.iter_mut().zip(from_vectors) {
            _mm_stream_si128(to, bytemuck::cast(from));
        }
        _mm_sfence();
    }
    copy(head, from_head);
    copy(tail, from_tail);
}

/// These cores notice whole-line writes by themselves.
#[cfg(target_arch = "aarch64")]
pub(crate) use copy as copy_past_cache;

#[inline(always)]
fn lines(bytes: &[u8]) -> std::slice::Iter<'_, [u8; LINE]> {
    bytes.as_chunks().0.iter()
}

#[inline(always)]
fn lines_mut(bytes: &mut [u8]) -> std::slice::IterMut<'_, [u8; LINE]> {
    bytes.as_chunks_mut().0.iter_mut()
}

/// Emits nothing, but keeps the compiler from turning a loop into a `memcpy` call.
#[inline(always)]
fn keep_loop() {
    std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::Release);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fused_and_streaming_copies_move_every_byte_and_no_other() {
        let pattern =
            |seed: usize, len: usize| (0..len).map(|at| (at * seed + 1) as u8).collect::<Vec<_>>();
        for (len, next_len, skew) in
            [(0, 0, 0), (1, 70, 1), (64, 64, 0), (200, 0, 3), (333, 129, 17), (129, 333, 5)]
        {
            let (old, next) = (pattern(3, 400), pattern(7, next_len));
            let (mut received, mut slot, mut kept) = (vec![0; len], old.clone(), vec![0; next_len]);
            relay(&mut received, &mut slot[skew..], &next, (skew % 2 == 1).then_some(&mut kept));
            assert_eq!(received, old[skew..][..len]);
            let expected = [&old[..skew], &next, &old[skew + next_len..]].concat();
            assert_eq!(slot, expected);
            assert_eq!(kept, if skew % 2 == 1 { next.clone() } else { vec![0; next_len] });

            let mut streamed = old;
            copy_past_cache(&mut streamed[skew..][..next_len], &next);
            assert_eq!(streamed, expected);
        }
    }
}
