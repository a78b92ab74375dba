//! The step at which all ranks of a node meet: each posts, then waits for the others' posts.
//!
//! Passing step `s` proves that every rank has finished reading what was posted for `s - 1`, so two
//! sets of posts and of slots are enough.

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::bell::Bell;
use super::sync::AtomicU64;
use crate::call::Call;
use crate::deadline::SLICE;

/// The payload that shares a cache line with the ready flag and the call.
pub(super) const INLINE: usize = 40;
pub(super) const POSTS_PER_RANK: usize = 2;

/// One cache line, alone in its region so that no prefetcher drags another along.
#[derive(Default)]
#[repr(C, align(512))]
pub(super) struct Post {
    step: AtomicU64,
    call: [AtomicU64; 2],
    pub(super) inline: UnsafeCell<[u64; INLINE / 8]>,
}

/// What a rank does between two looks at a post that is not there yet.
pub(super) trait Waiter {
    type Error;

    /// Comes straight after the look that finds a post.
    fn found(&mut self) {}

    /// Returns true when it is time to sleep. Ranks before `missing` have arrived.
    fn pause(&mut self, missing: usize) -> Result<bool, Self::Error>;

    /// Whether the wait is bound to fail. Whoever makes it so rings the bell.
    fn is_hopeless(&self) -> bool;
}

#[derive(Clone, Copy)]
pub(super) struct Gate<'a> {
    pub(super) bell: &'a Bell,
    pub(super) posts: &'a [Post],
    pub(super) rank: usize,
}

impl Gate<'_> {
    #[inline]
    pub(super) fn size(&self) -> usize {
        self.posts.len() / POSTS_PER_RANK
    }

    #[inline]
    pub(super) fn post(&self, rank: usize, step: u64) -> &Post {
        &self.posts[rank * POSTS_PER_RANK + step as usize % POSTS_PER_RANK]
    }

    /// The slot in which `rank` puts its data, in the steps that use slots, counted by `turn`.
    ///
    /// Two ranks swap: each writes where it has just read, which only it had to read. The lines are
    /// then already in its cache, and cross between cores once instead of twice.
    #[inline]
    pub(super) fn slot(&self, rank: usize, turn: u64) -> usize {
        let parity = turn as usize % 2;
        if self.size() == 2 { rank ^ parity } else { rank * 2 + parity }
    }

    #[inline]
    pub(super) fn has_arrived(&self, rank: usize, step: u64) -> bool {
        rank == self.rank || self.post(rank, step).step.load(Acquire) == step
    }

    /// What another rank that has arrived is calling.
    #[inline]
    pub(super) fn call_of(&self, rank: usize, step: u64) -> Call {
        let words = &self.post(rank, step).call;
        bytemuck::cast([words[0].load(Relaxed), words[1].load(Relaxed)])
    }

    /// Steps count from 1. Returns whether all ranks are making the same call.
    #[inline]
    pub(super) fn pass<W: Waiter>(
        &self,
        step: u64,
        call: Call,
        waiter: &mut W,
    ) -> Result<bool, W::Error> {
        let (post, words) = (self.post(self.rank, step), bytemuck::cast::<_, [u64; 2]>(call));
        post.call[0].store(words[0], Relaxed);
        post.call[1].store(words[1], Relaxed);
        post.step.store(step, Release);

        let mut agreed = true;
        for rank in (0..self.size()).filter(|&rank| rank != self.rank) {
            while !self.has_arrived(rank, step) {
                if waiter.pause(rank)? {
                    let all_here = || (rank..self.size()).all(|rank| self.has_arrived(rank, step));
                    self.bell.sleep_unless(|| all_here() || waiter.is_hopeless(), SLICE);
                }
            }
            waiter.found();
            agreed &= self.call_of(rank, step) == call;
        }
        // A sleeper can only go on once all have arrived, and then someone gets here. Ringing no
        // sooner wakes each sleeper once, and keeps the fence from holding up the first look.
        self.bell.ring();
        Ok(agreed)
    }
}
