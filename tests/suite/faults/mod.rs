//! The failure contract on host groups, a file for each kind of fault.

mod arrival;
mod deaths;
mod door;
mod hosts;
mod lateness;
mod leaving;
mod mismatch;
mod silence;
mod soak;
mod system;
mod teardown;

use std::thread;
use std::time::Duration;

use allhands::testing::{Failure, Harness, Rank, Report};
use allhands::{Builder, Error, Group, ReduceOp, Result, Transfer};

/// How the ranks of one host reach each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Wiring {
    Memory,
    Tcp,
    /// Odd ranks use TCP, so that calls go through leaders as they do between hosts.
    Mixed,
}

const WIRINGS: [Wiring; 3] = [Wiring::Memory, Wiring::Tcp, Wiring::Mixed];

impl Wiring {
    fn processes(self, size: usize) -> Harness {
        Harness::processes(size).configure(move |rank, builder| self.apply(rank, builder))
    }

    fn threads(self, size: usize) -> Harness {
        Harness::threads(size).configure(move |rank, builder| self.apply(rank, builder))
    }

    fn apply(self, rank: usize, builder: Builder) -> Builder {
        builder
            .shared_memory(self == Self::Memory || (self == Self::Mixed && rank.is_multiple_of(2)))
    }
}

type Call = fn(&Group) -> Result<()>;

/// A call for each way of waiting. None can go on for long unless all ranks make it.
const CALLS: [Call; 9] = [
    Group::barrier,
    |group| group.all_reduce(&mut vec![1.0_f32; 300_000], ReduceOp::Max),
    |group| group.broadcast(&mut [7_u8], 0),
    |group| group.all_to_all(&vec![1_u8; group.size() * 999], &mut vec![0; group.size() * 999]),
    |group| {
        group.start([1_u64], |group, data| group.all_reduce(data, ReduceOp::Sum))?.wait().map(drop)
    },
    |group| {
        group.exchange(&mut [
            Transfer::send(&[1_u8], next(group)),
            Transfer::recv(&mut [0_u8], previous(group)),
        ])
    },
    |group| {
        let sent = group.start_send(vec![1_u8; 500_000], next(group))?;
        let received = group.start_recv(vec![0_u8; 500_000], previous(group))?;
        received.wait().and(sent.wait()).map(drop)
    },
    |group| group.split(Some(group.rank() as u64 % 2), 0).map(drop),
    |group| group.subgroup(&Vec::from_iter((0..group.size()).rev())).map(drop),
];

fn next(group: &Group) -> usize {
    (group.rank() + 1) % group.size()
}

fn previous(group: &Group) -> usize {
    (group.rank() + group.size() - 1) % group.size()
}

fn until_it_fails(group: &Group, call: Call) -> Result<()> {
    loop {
        call(group)?;
    }
}

/// Waits for the group's failure without making a call.
fn failure_of(group: &Group) -> Error {
    loop {
        match group.check() {
            Ok(()) => thread::sleep(Duration::from_millis(1)),
            Err(error) => return error,
        }
    }
}

fn check_sum(group: &Group) -> Result<()> {
    let mut sum = [group.rank() as u64 + 1];
    group.all_reduce(&mut sum, ReduceOp::Sum)?;
    assert_eq!(sum[0], (1..=group.size() as u64).sum::<u64>());
    Ok(())
}

/// A barrier that does not involve any group.
fn meet(me: &Rank, place: &str) {
    me.post(&format!("{} at {place}", me.rank()));
    (0..me.size()).for_each(|rank| me.wait_for(&format!("{rank} at {place}")));
}

/// Checks that every other rank failed, blames `victim` alone and says `text`.
#[track_caller]
fn assert_blamed<T>(report: &Report<T>, victim: usize, text: &str) {
    for failure in others(report, victim) {
        assert_eq!(failure.blamed(), [victim], "\n{report}");
        failure.assert_says(&format!("rank {victim}")).assert_says(text);
    }
}

fn others<T>(report: &Report<T>, victim: usize) -> impl Iterator<Item = &Failure> {
    (0..report.ranks.len()).filter(move |&rank| rank != victim).map(|rank| report.failure(rank))
}
