//! The one reduction loop: it combines every part in registers, and stores each result once.

use std::mem::MaybeUninit;
use std::ptr::NonNull;

use bytemuck::Pod;

use super::format::{Format, Number, map};
use super::isa::{Isa, dispatch};
use super::prefetch::prefetch_ahead;
use crate::call::MAX_RANKS;

/// How many parts have their address looked up only once.
const REMEMBERED: usize = 64;

/// Terms divided by this cannot overflow their sum, however many ranks there are.
pub(super) const HEADROOM: usize = MAX_RANKS;

/// The output and inputs of one reduction. Raw pointers, because an input may be the output.
pub(super) struct Parts<'a> {
    out: *mut u8,
    /// A second place for the same output. It is an input too, which comes from another core.
    mirror: Option<NonNull<u8>>,
    bytes: usize,
    count: usize,
    lookup: &'a dyn Fn(usize) -> *const u8,
    /// Set for each index below `count`.
    remembered: [MaybeUninit<*const u8>; REMEMBERED],
}

impl Parts<'_> {
    /// Runs `kernel` on the arguments of [`Reducer::reduce`](super::Reducer::reduce).
    #[inline]
    pub(super) fn with<'a>(
        out: &mut [u8],
        own: Option<usize>,
        count: usize,
        part: &dyn Fn(usize) -> &'a [u8],
        kernel: fn(&Parts<'_>),
    ) {
        assert!(count > 0);
        let (bytes, out) = (out.len(), out.as_mut_ptr());
        let lookup = |index| match own == Some(index) {
            true => out.cast_const(),
            false => part(index)[..bytes].as_ptr(),
        };
        Parts::run(out, None, bytes, count, &lookup, kernel);
    }

    /// Runs `kernel` on the arguments of [`Reducer::reduce_pair`](super::Reducer::reduce_pair).
    pub(super) fn with_pair(first: &mut [u8], second: &mut [u8], kernel: fn(&Parts<'_>)) {
        assert_eq!(first.len(), second.len());
        let (bytes, pair) = (first.len(), [first.as_mut_ptr(), second.as_mut_ptr()]);
        Parts::run(
            pair[0],
            NonNull::new(pair[1]),
            bytes,
            2,
            &|index| pair[index].cast_const(),
            kernel,
        );
    }

    #[inline(always)]
    fn run(
        out: *mut u8,
        mirror: Option<NonNull<u8>>,
        bytes: usize,
        count: usize,
        lookup: &dyn Fn(usize) -> *const u8,
        kernel: fn(&Parts<'_>),
    ) {
        let remembered = [const { MaybeUninit::uninit() }; REMEMBERED];
        let mut parts = Parts { out, mirror, bytes, count, lookup, remembered };
        for index in 0..count.min(REMEMBERED) {
            parts.remembered[index].write(lookup(index));
        }
        kernel(&parts);
    }

    #[inline(always)]
    pub(super) fn count(&self) -> usize {
        self.count
    }

    /// How many values of type `T` the output and each part hold.
    #[inline(always)]
    pub(super) fn len<T>(&self) -> usize {
        self.bytes / size_of::<T>()
    }

    /// Value `at` of part `index`.
    #[inline(always)]
    pub(super) fn get<T: Pod>(&self, index: usize, at: usize) -> T {
        assert!(at < self.len::<T>());
        // SAFETY: the value lies within the part, and any bits are a valid `T`.
        unsafe { self.start(index).cast::<T>().add(at).read_unaligned() }
    }

    /// Sets value `at` of the output.
    #[inline(always)]
    pub(super) fn set<T: Pod>(&self, at: usize, value: T) {
        assert!(at < self.len::<T>());
        // SAFETY: the value lies within the output.
        unsafe { self.write(at * size_of::<T>(), value) }
    }

    /// # Safety
    ///
    /// A `T` at `offset` bytes must lie within the output.
    #[inline(always)]
    unsafe fn write<T: Copy>(&self, offset: usize, value: T) {
        // SAFETY: both places have `bytes` bytes, and are borrowed exclusively while `self` lives.
        unsafe {
            self.out.add(offset).cast::<T>().write_unaligned(value);
            if let Some(mirror) = self.mirror {
                mirror.add(offset).cast::<T>().write_unaligned(value);
                let end = mirror.add(self.bytes).as_ptr();
                prefetch_ahead(mirror.add(offset).as_ptr(), size_of::<T>(), end);
            }
        }
    }

    /// Where part `index`, which is below `count`, starts. It has `bytes` bytes.
    #[inline(always)]
    fn start(&self, index: usize) -> *const u8 {
        assert!(index < self.count);
        match self.remembered.get(index) {
            // SAFETY: `with` has set every entry below `count`.
            Some(start) => unsafe { start.assume_init() },
            None => self.look_up(index),
        }
    }

    #[cold]
    fn look_up(&self, index: usize) -> *const u8 {
        (self.lookup)(index)
    }
}

/// A way to combine values.
pub(super) trait Op {
    const IS_MEAN: bool = false;
    fn combine<V: Number>(a: V, b: V) -> V;
}

macro_rules! ops {
    ($($name:ident: $method:ident $(, $is_mean:literal)?;)*) => {$(
        pub(super) struct $name;
        impl Op for $name {
            $(const IS_MEAN: bool = $is_mean;)?
            #[inline(always)]
            fn combine<V: Number>(a: V, b: V) -> V { a.$method(b) }
        }
    )*};
}
ops! { Sum: add; Product: multiply; Min: least; Max: greatest; Avg: add, true; }

/// Reduces `N` elements at a time, and singly those that are left over.
pub(super) fn fold<F: Format, O: Op, const N: usize>(parts: &Parts<'_>) {
    dispatch!(isa => {
        let len = parts.len::<F::Stored>();
        let mut at = 0;
        while at < len {
            at = if parts.count == 2 {
                let pair = [parts.start(0), parts.start(1)];
                fold_vectors::<F, O, N>(isa, parts, at, 2, #[inline(always)] |index| pair[index])
            } else {
                let count = parts.count;
                fold_vectors::<F, O, N>(isa, parts, at, count, #[inline(always)] |index| parts.start(index))
            };
            if N > 8 && len - at < N {
                let count = parts.count;
                at = fold_vectors::<F, O, 8>(isa, parts, at, count, #[inline(always)] |index| parts.start(index));
            }
            let end = len.min(at + N);
            while at < end {
                fold_one::<F, O>(isa, parts, at);
                at += 1;
            }
        }
    })
}

/// Stops, and says where, at the last whole vector or at a mean whose sum may have overflowed.
#[inline(always)]
fn fold_vectors<F: Format, O: Op, const N: usize>(
    isa: impl Isa,
    parts: &Parts<'_>,
    mut at: usize,
    count: usize,
    start: impl Fn(usize) -> *const u8,
) -> usize {
    let len = parts.len::<F::Stored>();
    while len - at >= N {
        // SAFETY: every part has `len` elements.
        let mut total = unsafe { read::<F, N>(isa, start(0), at) };
        for index in 1..count {
            // SAFETY: as above.
            let next = unsafe { read::<F, N>(isa, start(index), at) };
            for lane in 0..N {
                total[lane] = O::combine(total[lane], next[lane]);
            }
        }
        if O::IS_MEAN {
            if !total.iter().fold(true, |all, sum| all & sum.is_finite()) {
                break;
            }
            total = map(total, |sum| sum.divide(count));
        }
        // SAFETY: the output has `len` elements.
        unsafe { parts.write(at * size_of::<F::Stored>(), F::store(isa, total)) };
        at += N;
    }
    at
}

#[inline(always)]
fn fold_one<F: Format, O: Op>(isa: impl Isa, parts: &Parts<'_>, at: usize) {
    let mut total = total_of::<F, O>(isa, parts, at, 1);
    if O::IS_MEAN {
        total = match total.is_finite() {
            true => total.divide(parts.count),
            false => {
                let mean = total_of::<F, O>(isa, parts, at, HEADROOM).divide(parts.count);
                (0..HEADROOM.ilog2()).fold(mean, |mean, _| mean.add(mean))
            }
        };
    }
    parts.set(at, F::store(isa, [total]));
}

/// Combines element `at` of every part, each divided by `divisor`.
#[inline(always)]
fn total_of<F: Format, O: Op>(
    isa: impl Isa,
    parts: &Parts<'_>,
    at: usize,
    divisor: usize,
) -> F::Value {
    let mut total = F::load::<1>(isa, parts.get(0, at))[0].divide(divisor);
    for index in 1..parts.count {
        let [next] = F::load(isa, parts.get(index, at));
        total = O::combine(total, next.divide(divisor));
    }
    total
}

/// # Safety
///
/// `start` must point to at least `at + N` elements, of any alignment.
#[inline(always)]
unsafe fn read<F: Format, const N: usize>(
    isa: impl Isa,
    start: *const u8,
    at: usize,
) -> [F::Value; N] {
    // SAFETY: the caller vouches for the range, and any bits are a valid `Stored`.
    F::load(isa, unsafe {
        start.cast::<F::Stored>().add(at).cast::<[F::Stored; N]>().read_unaligned()
    })
}
