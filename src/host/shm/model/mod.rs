//! The protocol's own source files, built a second time over loom, which tries their interleavings
//! and weak-memory outcomes. It reports a data race on a slot, and a sleeper that is never woken.
#![expect(clippy::duplicate_mod)]

#[path = "../bell.rs"]
mod bell;
#[path = "../cursors.rs"]
mod cursors;
#[path = "../gate.rs"]
mod gate;
mod sync;

use std::rc::Rc;
use std::sync::atomic::Ordering::{Acquire, Release};

use loom::cell::Cell;
use loom::sync::atomic::AtomicBool;

use crate::call::{Call, Kind};
use crate::deadline::SLICE;
use bell::Bell;
use cursors::Cursors;
use gate::{Gate, POSTS_PER_RANK, Post, Waiter};

fn explore<S: 'static>(
    threads: usize,
    preemptions: usize,
    state: fn() -> S,
    thread: fn(&S, usize),
) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(move || {
        let state = Rc::new(state());
        let spawn = |index| {
            let state = Rc::clone(&state);
            loom::thread::spawn(move || thread(&state, index))
        };
        let others: Vec<_> = (1..threads).map(spawn).collect();
        thread(&state, 0);
        others.into_iter().for_each(|other| other.join().unwrap());
    });
}

struct Node {
    bell: Bell,
    posts: Vec<Post>,
    slots: Vec<Cell<(usize, u64)>>,
    failed: AtomicBool,
}

impl Node {
    fn new(size: usize) -> Self {
        Self {
            bell: Bell::default(),
            posts: (0..size * POSTS_PER_RANK).map(|_| Post::default()).collect(),
            slots: (0..size * 2).map(|_| Cell::default()).collect(),
            failed: AtomicBool::new(false),
        }
    }

    fn gate(&self, rank: usize) -> Gate<'_> {
        Gate { bell: &self.bell, posts: &self.posts, rank }
    }

    /// Writes, passes and reads as the board does.
    fn take_steps(&self, rank: usize, steps: u64) {
        let gate = self.gate(rank);
        for step in 1..=steps {
            self.slots[gate.slot(rank, step)].set((rank, step));
            let call = Call::of::<f32>(Kind::AllReduce, step as usize);
            assert_eq!(gate.pass(step, call, &mut &*self), Ok(true));
            for peer in (0..gate.size()).filter(|&peer| peer != rank) {
                assert_eq!(self.slots[gate.slot(peer, step)].get(), (peer, step));
            }
        }
    }
}

/// Sleeps at the first chance, which is the hard case.
impl Waiter for &Node {
    type Error = &'static str;

    fn pause(&mut self, _: usize) -> Result<bool, Self::Error> {
        loom::thread::yield_now();
        if self.is_hopeless() { Err("failed") } else { Ok(true) }
    }

    fn is_hopeless(&self) -> bool {
        self.failed.load(Acquire)
    }
}

#[test]
fn two_ranks_swap_slots_without_a_race_or_a_lost_wake_up() {
    explore(2, 3, || Node::new(2), |node, rank| node.take_steps(rank, 3));
}

#[test]
fn three_ranks_reuse_slots_without_a_race_or_a_lost_wake_up() {
    explore(3, 1, || Node::new(3), |node, rank| node.take_steps(rank, 2));
    explore(3, 0, || Node::new(3), |node, rank| node.take_steps(rank, 4));
}

#[test]
fn every_rank_sees_a_mismatch() {
    explore(
        3,
        2,
        || Node::new(3),
        |node, rank| {
            let call = Call::new(Kind::Broadcast).root(rank / 2);
            assert_eq!(node.gate(rank).pass(1, call, &mut &*node), Ok(false));
        },
    );
}

#[test]
fn a_failure_wakes_the_ranks_that_wait_for_an_absent_one() {
    explore(
        3,
        2,
        || Node::new(3),
        |node, rank| {
            if rank == 2 {
                node.failed.store(true, Release);
                node.bell.ring();
            } else {
                assert_eq!(
                    node.gate(rank).pass(1, Call::new(Kind::Barrier), &mut &*node),
                    Err("failed")
                );
            }
        },
    );
}

#[test]
fn a_pipe_delivers_in_order_while_both_ends_sleep_in_turn() {
    type Pipe = (Cursors, [Cell<u64>; 2], [Bell; 2]);
    explore(2, 3, Pipe::default, |(cursors, ring, bells), end| {
        let cell = |position: u64| &ring[position as usize % ring.len()];
        let move_one = || match end {
            0 => cursors
                .produce(ring.len(), |free| free.take(1).map(|at| cell(at).set(at + 1)).count()),
            _ => cursors
                .consume(|full| full.take(1).map(|at| assert_eq!(cell(at).get(), at + 1)).count()),
        };
        for _ in 0..=ring.len() {
            let mut moved = move_one();
            while moved == 0 {
                let ready = || {
                    moved = move_one();
                    moved > 0
                };
                bells[end].sleep_unless(ready, SLICE);
                loom::thread::yield_now();
            }
            bells[1 - end].ring();
        }
    });
}
