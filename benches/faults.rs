//! How fast groups form, fail and come apart: `cargo bench --bench faults [-- PART_OF_A_NAME]`.

use std::sync::OnceLock;
use std::time::{Duration, Instant, SystemTime};
use std::{env, thread};

use allhands::testing::{self, Harness};
use allhands::{Group, ReduceOp, Result};

const ROUNDS: usize = 9;
/// For ranks to fall asleep in a call, or to finish the one before.
const SETTLE: Duration = Duration::from_millis(50);

fn main() {
    row("", ["best", "median", "worst"].map(str::to_owned), "target");
    for (size, shared_memory) in [(4, true), (4, false), (64, true)] {
        let ranks = format!("{size} processes{}", if shared_memory { "" } else { " over TCP" });
        let harness = || {
            Harness::processes(size)
                .configure(move |_, builder| builder.shared_memory(shared_memory))
        };
        measure(&format!("kill to the last survivor's error, {ranks}"), "100 ms", || {
            kill(harness())
        });
        measure(&format!("destroy on one rank, {ranks}"), "5 ms", || destroy(harness()));
    }
    measure("start to the end of the first all-reduce, 64 processes", "100 ms", || start(64));
    for (size, target) in [(250, ""), (500, ""), (1000, "2 s")] {
        measure(&format!("rendezvous, {size} threads"), target, || rendezvous(size));
    }
}

fn measure(name: &str, target: &str, round: impl Fn() -> Duration) {
    if env::args().skip(1).any(|word| !word.starts_with('-') && !name.contains(&word)) {
        return;
    }
    let mut times = [(); ROUNDS].map(|()| round());
    times.sort();
    row(
        name,
        [0, ROUNDS / 2, ROUNDS - 1]
            .map(|index| format!("{:.2} ms", times[index].as_secs_f64() * 1e3)),
        target,
    );
}

fn row(name: &str, [best, median, worst]: [String; 3], target: &str) {
    println!("{name:<58}{best:>12}{median:>12}{worst:>12}{target:>10}");
}

fn all_reduce(group: &Group) -> Result<()> {
    group.all_reduce(&mut [1.0_f32], ReduceOp::Sum)
}

fn kill(harness: Harness) -> Duration {
    let report = harness.run(|me| {
        let group = me.join()?;
        all_reduce(&group)?;
        // Rank 0 sends the signal while the others are asleep in a call.
        if me.rank() == 0 {
            thread::sleep(SETTLE);
            let victim = group
                .peer(1)
                .and_then(|peer| rustix::process::Pid::from_raw(peer.pid.cast_signed()));
            let killed = SystemTime::now();
            rustix::process::kill_process(victim.unwrap(), rustix::process::Signal::KILL).unwrap();
            all_reduce(&group).unwrap_err();
            return Ok((killed, linger()));
        }
        if me.rank() == 1 {
            me.wait_for("its death");
        }
        all_reduce(&group).unwrap_err();
        let failed = linger();
        Ok((failed, failed))
    });
    let survivors = (0..report.ranks.len()).filter(|&rank| rank != 1);
    survivors
        .map(|rank| report.value(rank).1)
        .max()
        .unwrap()
        .duration_since(report.value(0).0)
        .unwrap()
}

/// Gives the time, and then keeps this rank's exit from taking the CPU from slower ones.
fn linger() -> SystemTime {
    let now = SystemTime::now();
    thread::sleep(SETTLE);
    now
}

fn destroy(harness: Harness) -> Duration {
    let report = harness.run(|me| {
        let group = me.join()?;
        all_reduce(&group)?;
        if me.rank() == 0 {
            thread::sleep(SETTLE);
        } else {
            me.wait_for_end(0);
        }
        let started = Instant::now();
        group.destroy().map(|()| started.elapsed())
    });
    *report.value(0)
}

/// The processes exist by the common start, but have not called into allhands.
fn start(size: usize) -> Duration {
    let start = testing::shared(|| SystemTime::now() + Duration::from_secs(2));
    let report = Harness::processes(size).run(move |_| {
        thread::sleep(
            start.duration_since(SystemTime::now()).expect("the machine is too busy to measure on"),
        );
        let group = Group::from_env()?;
        all_reduce(&group).map(|()| linger())
    });
    report.values().into_iter().max().unwrap().duration_since(start).unwrap()
}

/// It includes starting the threads.
fn rendezvous(size: usize) -> Duration {
    let (started, formed) = (Instant::now(), OnceLock::new());
    let all_here = std::sync::Barrier::new(size);
    allhands::spawn(size, |_| -> Result<()> {
        all_here.wait();
        formed.get_or_init(|| started.elapsed());
        all_here.wait();
        Ok(())
    })
    .unwrap();
    formed.into_inner().unwrap()
}
