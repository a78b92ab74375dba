//! The test harness itself.

use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::process::{self, Command};
use std::time::{Duration, Instant};
use std::{env, thread};

use allhands::testing::{self, Harness, Network, Outcome};
use allhands::{Group, ReduceOp, Result};

fn panic_message(run: impl FnOnce()) -> String {
    *panic::catch_unwind(AssertUnwindSafe(run)).unwrap_err().downcast().unwrap()
}

pub fn sum_of_ranks(group: &Group) -> Result<u64> {
    let mut value = [group.rank() as u64];
    group.all_reduce(&mut value[..], ReduceOp::Sum)?;
    Ok(value[0])
}

/// Waits until a process is gone, or a zombie that only its adopter can reap.
pub fn assert_ends(pid: u32) {
    let stat = Path::new("/proc").join(pid.to_string()).join("stat");
    let start = Instant::now();
    while std::fs::read_to_string(&stat).is_ok_and(|stat| !stat.contains(") Z ")) {
        assert!(start.elapsed() < Duration::from_secs(60), "process {pid} is still running");
        thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn threads_give_their_values_in_rank_order() {
    let values = testing::run(3, |group| Ok((group.rank(), sum_of_ranks(group)?)));
    assert_eq!(values, [(0, 3), (1, 3), (2, 3)]);
}

#[test]
fn one_test_can_run_processes_many_times_with_shared_values() {
    let test = testing::shared(process::id);
    for size in 1..=3 {
        let seen =
            Harness::processes(size).run_all(move |group| Ok((test, group.size(), process::id())));
        assert!(
            seen.iter().all(|&(parent, ranks, pid)| (parent, ranks) == (test, size) && pid != test)
        );
    }
}

#[test]
fn each_process_has_its_own_environment_wrapper_and_output() {
    let harness = Harness::processes(2).env("WORD", "all").rank_env(1, "WORD", "one");
    let report = harness.wrap(0, ["env", "WRAPPED=yes"]).run(|_| {
        println!("{}", env::var("WORD").unwrap());
        eprint!("rank {}", Group::from_env()?.rank());
        Ok(env::var("WRAPPED").is_ok())
    });
    let outputs: Vec<_> = report.ranks.iter().map(|rank| (&*rank.stdout, &*rank.stderr)).collect();
    assert_eq!(outputs, [("all\n", "rank 0"), ("one\n", "rank 1")]);
    assert_eq!(report.values(), [true, false]);
}

#[test]
fn every_ending_is_told_apart() {
    let report = Harness::processes(6).omit(5).allow_panics().run(|me| {
        match me.rank() {
            0 => me.die(),
            1 => process::exit(7),
            2 => me.freeze(2),
            3 => panic!("on purpose"),
            _ => me.wait_for_end(0),
        }
        Ok(())
    });
    let outcomes: Vec<_> = report.ranks.into_iter().map(|rank| rank.outcome).collect();
    use Outcome::*;
    let panicked = Panicked("on purpose".to_owned());
    assert_eq!(outcomes, [Killed(9), Exited(7), Frozen, panicked, Returned(()), Omitted]);
}

#[test]
fn a_rank_can_be_frozen_for_a_while_or_killed_by_another() {
    let pause = Duration::from_millis(200);
    let report = Harness::processes(2).run(move |me| {
        let start = Instant::now();
        if me.rank() == 0 {
            me.wait_for("ready");
            me.kill(1);
            me.freeze_for(&[0], pause);
        } else {
            me.post("ready");
            me.wait_for("never");
        }
        Ok(start.elapsed())
    });
    assert!(*report.value(0) >= pause);
    assert_eq!(*report.outcome(1), Outcome::Killed(9));
}

#[test]
fn a_delayed_rank_starts_late() {
    let (start, delay) = (Instant::now(), Duration::from_millis(200));
    let waited = Harness::threads(2).delay(1, delay).run_all(move |_| Ok(start.elapsed()));
    assert!(waited[0] >= delay);
}

#[test]
fn a_panic_in_a_rank_fails_the_test() {
    let message = panic_message(|| {
        drop(testing::run(2, |group| {
            assert_eq!(group.rank(), 0, "not me");
            Ok(())
        }))
    });
    assert!(message.contains("rank 1 panicked") && message.contains("not me"), "{message}");
}

#[test]
fn a_hang_fails_the_test_and_says_where_each_rank_was() {
    let hang = |harness: Harness, seconds| {
        panic_message(|| {
            let _ = harness.deadline(Duration::from_secs(seconds)).run(|me| {
                let group = me.join()?;
                if me.rank() == 1 {
                    me.wait_for("a miracle");
                }
                group.barrier()
            });
        })
    };
    for harness in [Harness::processes, Harness::threads] {
        // On a loaded machine a short deadline can pass before the ranks are in place.
        let in_place =
            |message: &String| message.contains("a miracle") && message.contains("barrier");
        let message =
            [1, 5, 30].into_iter().map(|seconds| hang(harness(2), seconds)).find(in_place).unwrap();
        assert!(message.contains("rank 1 had not ended: waiting for a miracle"), "{message}");
    }
}

#[test]
fn nothing_that_a_rank_made_is_left_behind() {
    let left = Harness::processes(1).run_all(|_| {
        let directory = tempfile::tempdir().unwrap().keep();
        Ok((Command::new("sleep").arg("600").spawn().map(|child| child.id()).unwrap(), directory))
    });
    assert_ends(left[0].0);
    assert!(!left[0].1.exists());
}

/// A network, or `None` after saying that the test is skipped where namespaces are not allowed.
pub fn network(hosts: usize) -> Option<Network> {
    let skip = |error: &std::io::Error| {
        assert!(env::var_os("CI").is_none(), "{error}");
        // Past the test runner, which hides what a passing test prints.
        let _ = std::io::Write::write_all(
            &mut std::io::stderr(),
            format!("SKIPPED: {error}\n").as_bytes(),
        );
    };
    Network::new(hosts).inspect_err(skip).ok()
}

#[test]
fn ranks_can_be_put_on_hosts_and_a_host_cut_off() {
    let Some(network) = network(2) else { return };
    let harness = || Harness::processes(3).on(&network, &[0, 0, 1]);
    let seen = harness().run_all(|group| Ok((group.local_size(), sum_of_ranks(group)?)));
    assert_eq!(seen, [(2, 3), (2, 3), (1, 3)]);

    let report = harness().env("ALLHANDS_HEARTBEAT_TIMEOUT", "2").run(|me| {
        let group = me.join()?;
        me.post(&format!("rank {} joined", me.rank()));
        if me.rank() == 0 {
            (0..3).for_each(|rank| me.wait_for(&format!("rank {rank} joined")));
            me.cut(1);
            me.post("cut");
        }
        me.wait_for("cut");
        group.barrier()
    });
    assert_eq!(report.failure(0).blamed(), [2]);
}
