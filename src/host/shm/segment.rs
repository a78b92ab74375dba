//! The layout of a node's shared memory. Its size depends on the number of ranks alone.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::bell::Bell;
use super::cursors::Cursors;
use super::gate::{POSTS_PER_RANK, Post};
use super::pipe::Channel;
use crate::sys::SharedMemory;

const PAGE: usize = 4096;
/// Large enough to hide the cost of a step, and small enough to stay in cache.
const SLOT: usize = 256 << 10;
/// A slot has a cell for every rank, and a cell holds the largest unit of any reduction.
const SMALLEST_CELL: usize = 256;
/// Broadcasts go round a ring. Its lines have left the readers' second-level caches by the time the root
/// writes them again, which makes that write cheaper.
pub(super) const BROADCAST_RING: usize = 4 << 20;
/// Pipes take memory only between ranks that use them, and shrink as the pairs grow in number.
const ALL_PIPES: usize = 64 << 20;
const SMALLEST_PIPE: usize = 1 << 10;
const LARGEST_PIPE: usize = 256 << 10;

/// Offsets of the parts, each an array by rank, or by pair of ranks for pipes.
#[derive(Clone, Copy)]
struct Layout {
    ranks: usize,
    cpus: usize,
    posts: usize,
    slots: usize,
    slot_size: usize,
    ring: usize,
    pipes: usize,
    pipe_capacity: usize,
}

impl Layout {
    fn new(ranks: usize) -> Self {
        let cpus = (ranks + 1) * size_of::<Bell>();
        let posts = (cpus + ranks * size_of::<AtomicU32>()).next_multiple_of(align_of::<Post>());
        let slots = (posts + ranks * POSTS_PER_RANK * size_of::<Post>()).next_multiple_of(PAGE);
        let slot_size = SLOT.max(ranks * SMALLEST_CELL).next_multiple_of(PAGE);
        let ring = slots + 2 * ranks * slot_size;
        let pipe_capacity =
            1 << (ALL_PIPES / (ranks * ranks)).clamp(SMALLEST_PIPE, LARGEST_PIPE).ilog2();
        Self {
            ranks,
            cpus,
            posts,
            slots,
            slot_size,
            ring,
            pipes: ring + BROADCAST_RING,
            pipe_capacity,
        }
    }

    fn pair_size(&self) -> usize {
        3 * size_of::<Cursors>() + 2 * self.pipe_capacity + SMALLEST_PIPE
    }
}

pub(crate) struct Segment {
    memory: SharedMemory,
    layout: Layout,
}

impl Segment {
    pub(crate) fn size_for(ranks: usize) -> usize {
        let layout = Layout::new(ranks);
        layout.pipes + ranks * ranks * layout.pair_size()
    }

    /// `memory` has the size for `ranks`, of which fewer may use it.
    pub(crate) fn new(memory: SharedMemory, ranks: usize) -> Self {
        Self { memory, layout: Layout::new(ranks) }
    }

    /// Ends every sleep of `rank`, so that it looks at the state of the group.
    pub(crate) fn wake(&self, rank: usize) {
        self.gate_bell().ring();
        self.bell_of(rank).ring();
    }

    #[inline]
    pub(super) fn gate_bell(&self) -> &Bell {
        &self.shared::<Bell>(0, 1)[0]
    }

    /// Where `rank` sleeps while it waits for pipes.
    pub(crate) fn bell_of(&self, rank: usize) -> &Bell {
        &self.shared(size_of::<Bell>(), self.layout.ranks)[rank]
    }

    /// Tells the others on which CPU `rank` is running, and returns it. It seldom changes, so the
    /// table stays in every cache.
    #[inline]
    pub(crate) fn note_cpu(&self, rank: usize) -> u32 {
        let cpu = rustix::thread::sched_getcpu() as u32 + 1;
        if self.cpu_of(rank) != cpu {
            self.cpus()[rank].store(cpu, Relaxed);
        }
        cpu
    }

    /// Whether `rank` may be waiting for `cpu`: it last ran there, or has yet to say.
    #[inline]
    pub(crate) fn may_need(&self, rank: usize, cpu: u32) -> bool {
        [0, cpu].contains(&self.cpu_of(rank))
    }

    #[inline]
    fn cpu_of(&self, rank: usize) -> u32 {
        self.cpus()[rank].load(Relaxed)
    }

    #[inline]
    fn cpus(&self) -> &[AtomicU32] {
        self.shared(self.layout.cpus, self.layout.ranks)
    }

    #[inline]
    pub(super) fn posts(&self, ranks: usize) -> &[Post] {
        &self.shared(self.layout.posts, self.layout.ranks * POSTS_PER_RANK)
            [..ranks * POSTS_PER_RANK]
    }

    #[inline]
    pub(super) fn slot_size(&self) -> usize {
        self.layout.slot_size
    }

    #[inline]
    pub(super) fn slot(&self, index: usize, len: usize) -> *mut u8 {
        assert!(index < 2 * self.layout.ranks && len <= self.layout.slot_size);
        self.memory.at(self.layout.slots + index * self.layout.slot_size, len)
    }

    #[inline]
    pub(super) fn ring(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset + len <= BROADCAST_RING);
        self.memory.at(self.layout.ring + offset, len)
    }

    /// Takes the ring's page faults at once, instead of one in each of many small broadcasts.
    pub(super) fn prepare_ring(&self) {
        self.memory.populate(self.layout.ring, BROADCAST_RING);
    }

    /// A pipe's cursors, its ring, and the ring's capacity.
    pub(super) fn pipe(
        &self,
        from: usize,
        to: usize,
        channel: Channel,
    ) -> (&Cursors, *mut u8, usize) {
        let Layout { ranks, pipes, pipe_capacity, .. } = self.layout;
        assert!(from < ranks && to < ranks);
        let pair = pipes + (from * ranks + to) * self.layout.pair_size();
        let offset = pair + channel as usize * (size_of::<Cursors>() + pipe_capacity);
        let capacity = if channel == Channel::Receipts { SMALLEST_PIPE } else { pipe_capacity };
        (
            &self.shared(offset, 1)[0],
            self.memory.at(offset + size_of::<Cursors>(), capacity),
            capacity,
        )
    }

    #[inline]
    fn shared<T: Shared>(&self, offset: usize, count: usize) -> &[T] {
        let start = self.memory.at(offset, count * size_of::<T>()).cast::<T>();
        assert!(start.is_aligned());
        // SAFETY: the range is mapped while `self` lives, aligned, and `T` is `Shared`.
        unsafe { std::slice::from_raw_parts(start, count) }
    }
}

/// # Safety
/// Any bytes are a valid value, and all of them are inside atomics or cells.
unsafe trait Shared {}
// SAFETY: an atomic integer.
unsafe impl Shared for AtomicU32 {}
// SAFETY: one atomic integer.
unsafe impl Shared for Bell {}
// SAFETY: atomic integers and a cell of bytes.
unsafe impl Shared for Post {}
// SAFETY: two atomic integers.
unsafe impl Shared for Cursors {}
