//! Seeded jobs of random calls, sizes and faults: no hang, no wrong result, no wrongly blamed rank.
//!
//! `ALLHANDS_SOAK=5000..5300` chooses the seeds, and `scripts/soak` runs many.

use std::ops::Range;
use std::time::Duration;
use std::{env, panic, process, thread};

use allhands::testing::{Failure, Outcome, Rank, Report};
use allhands::{Cause, Group, ReduceOp, Result, Transfer};

use super::{WIRINGS, Wiring, failure_of, until_it_fails};

/// Long enough that a busy machine makes no healthy rank late or silent.
const PATIENCE: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fault {
    None,
    Leave,
    Panic,
    /// From another thread, a moment later.
    Abort,
    Mismatch,
    Late,
    Die,
    Exit,
    /// By another rank, wherever the victim happens to be.
    Kill,
    Freeze,
    /// A freeze too short to be a failure.
    Pause,
}

/// How often each comes up. Those that wait for a timeout are rare.
const FAULTS: [(Fault, usize); 11] = [
    (Fault::None, 30),
    (Fault::Leave, 50),
    (Fault::Panic, 15),
    (Fault::Abort, 25),
    (Fault::Mismatch, 20),
    (Fault::Late, 1),
    (Fault::Die, 12),
    (Fault::Exit, 6),
    (Fault::Kill, 34),
    (Fault::Freeze, 1),
    (Fault::Pause, 6),
];

#[derive(Clone, Copy, Debug)]
struct Step {
    kind: usize,
    len: usize,
    root: usize,
}

#[derive(Clone, Debug)]
struct Job {
    seed: u64,
    size: usize,
    wiring: Wiring,
    steps: Vec<Step>,
    fault: Fault,
    victim: usize,
    /// How many steps come before the fault.
    strikes_at: usize,
}

/// The finaliser of SplitMix64.
fn mix(value: u64) -> u64 {
    let value = (value ^ value >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let value = (value ^ value >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    value ^ value >> 31
}

impl Job {
    fn new(seed: u64) -> Self {
        let mut draws = 0;
        let mut below = |bound: usize| {
            draws += 1;
            mix(mix(seed) + draws) as usize % bound
        };
        let faults: Vec<_> =
            FAULTS.iter().flat_map(|&(fault, weight)| [fault].repeat(weight)).collect();
        let (size, wiring, fault) = (2 + below(7), WIRINGS[below(3)], faults[below(faults.len())]);
        let (victim, count) = (below(size), 1 + below(8));
        let strikes_at = below(count);
        let step = |_| {
            let longest = [2, 12, 12, 300, 300, 300, 5000, 5000, 20_000, 100_000][below(10)];
            Step { kind: below(12), len: below(longest), root: below(size) }
        };
        Self {
            seed,
            size,
            wiring,
            steps: (0..count).map(step).collect(),
            fault,
            victim,
            strikes_at,
        }
    }

    fn needs_processes(&self) -> bool {
        matches!(self.fault, Fault::Die | Fault::Exit | Fault::Kill | Fault::Freeze | Fault::Pause)
    }

    fn run(self) {
        let harness = if self.needs_processes() { Wiring::processes } else { Wiring::threads };
        let heartbeat = if self.fault == Fault::Freeze { PATIENCE } else { 100 * PATIENCE };
        let harness = harness(self.wiring, self.size)
            .configure(move |_, builder| builder.heartbeat_timeout(heartbeat));
        let job = self.clone();
        let outcome = panic::catch_unwind(panic::AssertUnwindSafe(|| {
            self.judge(&harness.allow_panics().run(move |me| {
                let mut completed = 0;
                let failure = job.perform(me, &mut completed).err();
                Ok((completed, failure.as_ref().map(Failure::from)))
            }));
        }));
        assert!(outcome.is_ok(), "ALLHANDS_SOAK={}..{} failed: {self:?}", self.seed, self.seed + 1);
    }

    fn perform(&self, me: &Rank, completed: &mut usize) -> Result<()> {
        let group = me.join()?;
        let (is_victim, is_culprit) =
            (me.rank() == self.victim, me.rank() == (self.victim + 1) % self.size);
        for (index, step) in self.steps.iter().enumerate() {
            match if index == self.strikes_at { self.fault } else { Fault::None } {
                Fault::Leave if is_victim => return group.destroy(),
                Fault::Panic if is_victim => panic::resume_unwind(Box::new("on purpose")),
                Fault::Abort if is_victim => {
                    let (handle, delay) =
                        (group.abort_handle(), Duration::from_micros(self.seed % 7 * 150));
                    thread::spawn(move || {
                        thread::sleep(delay);
                        handle.abort("on purpose");
                    });
                }
                Fault::Mismatch => {
                    let odd = Step {
                        len: step.len + usize::from(is_victim),
                        kind: step.kind % 8,
                        ..*step
                    };
                    return Err(odd.run(&group, 0).expect_err("the calls differ"));
                }
                Fault::Late if is_victim => return Err(failure_of(&group)),
                Fault::Late => return group.with_timeout(Some(PATIENCE)).barrier(),
                Fault::Die if is_victim => me.die(),
                Fault::Exit if is_victim => process::exit(0),
                Fault::Kill if is_culprit => me.kill(self.victim),
                Fault::Freeze if is_victim => me.freeze(self.victim),
                Fault::Pause if is_culprit => {
                    me.freeze_for(&[self.victim], Duration::from_millis(30))
                }
                _ => {}
            }
            step.run(&group, mix(self.seed + index as u64) as u32)?;
            *completed += 1;
        }
        match self.fault {
            Fault::None | Fault::Pause => group.destroy(),
            _ => until_it_fails(&group, Group::barrier),
        }
    }

    fn judge(&self, report: &Report<(usize, Option<Failure>)>) {
        for rank in 0..self.size {
            let outcome = report.outcome(rank);
            let is_victim = rank == self.victim;
            let is_right = match (self.fault, outcome) {
                (Fault::None | Fault::Pause, Outcome::Returned((_, failure))) => failure.is_none(),
                (Fault::Leave, Outcome::Returned((_, failure))) if is_victim => failure.is_none(),
                (Fault::Panic, Outcome::Panicked(message)) => is_victim && message == "on purpose",
                (Fault::Die | Fault::Kill, Outcome::Killed(libc::SIGKILL))
                | (Fault::Exit, Outcome::Exited(0))
                | (Fault::Freeze, Outcome::Frozen) => is_victim,
                (
                    fault,
                    Outcome::Returned((completed, Some(Failure { cause: Some(cause), .. }))),
                ) => {
                    let blames_victim = cause.ranks() == [self.victim];
                    match (fault, cause) {
                        (Fault::Mismatch, Cause::Mismatch { .. }) => true,
                        // What the leaver completed, all complete.
                        (Fault::Leave, Cause::Left { .. }) => {
                            blames_victim && *completed >= self.strikes_at
                        }
                        (Fault::Panic | Fault::Abort, Cause::Aborted { .. })
                        | (Fault::Late, Cause::Late { .. })
                        | (Fault::Die | Fault::Exit | Fault::Kill, Cause::Died { .. })
                        | (Fault::Freeze, Cause::Unresponsive { .. }) => blames_victim,
                        _ => false,
                    }
                }
                _ => false,
            };
            assert!(is_right, "rank {rank} ended as {outcome:?}");
        }
    }
}

impl Step {
    /// Makes one call and checks its result. `salt` keeps earlier calls' data from passing for it.
    fn run(self, group: &Group, salt: u32) -> Result<()> {
        let (Self { kind, len, root }, rank, size) = (self, group.rank(), group.size());
        let value =
            |from: usize, index: usize| (salt ^ index as u32).wrapping_mul(2 * from as u32 + 3);
        let of =
            |from, range: Range<usize>| range.map(|index| value(from, index)).collect::<Vec<_>>();
        let sums =
            |range: Range<usize>| {
                Vec::from_iter(range.map(|index| {
                    (0..size).map(|from| value(from, index)).fold(0, u32::wrapping_add)
                }))
            };
        let from_all = |range: Range<usize>| {
            Vec::from_iter((0..size).flat_map(|from| of(from, range.clone())))
        };
        let (block, mut data) = (rank * len..(rank + 1) * len, of(rank, 0..len));
        let (next, previous) = ((rank + root) % size, (rank + size - root) % size);
        let expected = match kind {
            0 => group.all_reduce(&mut data, ReduceOp::Sum).map(|()| sums(0..len)),
            1 => group.broadcast(&mut data, root).map(|()| of(root, 0..len)),
            2 => {
                let expected = if rank == root { sums(0..len) } else { data.clone() };
                group.reduce(&mut data, ReduceOp::Sum, root).map(|()| expected)
            }
            3 => group
                .reduce_scatter(&of(rank, 0..size * len), &mut data, ReduceOp::Sum)
                .map(|()| sums(block)),
            4 => group.scatter(&of(rank, 0..size * len), &mut data, root).map(|()| of(root, block)),
            5 => {
                data = vec![0; size * len];
                group.all_gather(&of(rank, 0..len), &mut data).map(|()| from_all(0..len))
            }
            6 => {
                data = vec![0; size * len];
                group.all_to_all(&of(rank, 0..size * len), &mut data).map(|()| from_all(block))
            }
            7 => {
                let sum = group.start(data, |group, data| group.all_reduce(data, ReduceOp::Sum))?;
                group.barrier()?;
                data = sum.wait()?;
                Ok(sums(0..len))
            }
            8 => {
                let mine = data.clone();
                let transfers =
                    &mut [Transfer::send(&mine, next), Transfer::recv(&mut data, previous)];
                group.exchange(transfers).map(|()| of(previous, 0..len))
            }
            9 if root > 0 => {
                let (sent, received) =
                    (group.start_send(data.clone(), next)?, group.start_recv(data, previous)?);
                data = sent.wait().and(received.wait())?;
                Ok(of(previous, 0..len))
            }
            _ => {
                let members =
                    Vec::from_iter((0..size).filter(|&other| (other < root) == (rank < root)));
                let part = match kind {
                    10 => group.split(Some(u64::from(rank < root)), 0)?.unwrap(),
                    _ => group.subgroup(&members)?,
                };
                // A sub-group names ranks by its own numbers, so the job's error is the parent's.
                part.broadcast(&mut data, 0)
                    .map_err(|_| failure_of(group))
                    .map(|()| of(members[0], 0..len))
            }
        }?;
        assert!(data == expected, "{self:?} gave a wrong result");
        Ok(())
    }
}

fn jobs() -> impl Iterator<Item = Job> {
    let seeds = env::var("ALLHANDS_SOAK").unwrap_or_else(|_| "0..250".to_owned());
    let seeds = seeds
        .split_once("..")
        .and_then(|(start, end)| Some(start.parse().ok()?..end.parse().ok()?));
    seeds.expect("ALLHANDS_SOAK is a range such as 0..250").map(Job::new)
}

#[test]
fn random_jobs_of_threads_end_rightly() {
    jobs().filter(|job| !job.needs_processes()).for_each(Job::run);
}

#[test]
fn random_jobs_of_processes_end_rightly() {
    jobs().filter(Job::needs_processes).for_each(Job::run);
}
