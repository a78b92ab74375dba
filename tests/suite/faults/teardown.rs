//! Destroy and drop, in any state and any process.

use std::sync::mpsc;
use std::time::Duration;
use std::{env, fs, thread};

use allhands::testing::{self, Harness, Outcome};
use allhands::{Error, Group, ReduceOp};
use rustix::process::{Pid, WaitOptions, setpgid, test_kill_process, waitpid};

use super::system::{self, Spot};
use super::{CALLS, WIRINGS, Wiring, assert_blamed, check_sum, failure_of, meet};

#[test]
fn destroy_waits_for_no_peer_even_if_all_are_frozen() {
    for wiring in WIRINGS {
        let report = wiring.processes(3).env("ALLHANDS_HEARTBEAT_TIMEOUT", "1000").run(|me| {
            let group = me.join()?;
            check_sum(&group)?;
            meet(me, "the end");
            if me.rank() > 0 {
                return Err(group.barrier().unwrap_err());
            }
            [1, 2].into_iter().for_each(|rank| me.freeze(rank));
            let handle = group.handle();
            group.destroy()?;
            assert!(CALLS.iter().all(|call| matches!(call(&handle), Err(Error::Destroyed))));
            [1, 2].into_iter().for_each(|rank| me.thaw(rank));
            Ok(())
        });
        assert_blamed(&report, 0, "left after call #1");
    }
}

#[test]
fn destroy_finishes_the_calls_in_flight() {
    for wiring in WIRINGS {
        let report = wiring.threads(3).run(|me| {
            let group = me.join()?;
            if me.rank() > 0 {
                me.wait_for("started");
            }
            let sum = group
                .start(vec![1_u32; 100_000], |group, data| group.all_reduce(data, ReduceOp::Sum))?;
            me.post("started");
            group.destroy()?;
            Ok(sum.wait()?.iter().all(|&sum| sum == 3))
        });
        assert_eq!(report.values(), [true; 3]);
    }
}

#[test]
fn destroy_aborts_calls_that_cannot_finish() {
    let report = Wiring::Mixed.threads(3).run(|me| {
        let group = me.join()?;
        if me.rank() > 0 {
            return Err(failure_of(&group));
        }
        let calls =
            [group.start([0_u8], |group, _| group.barrier())?, group.start_recv([0_u8], 1)?];
        let outcome = group.destroy();
        assert!(calls.into_iter().all(|call| call.is_done() && call.wait().is_err()));
        outcome
    });
    assert_blamed(&report, 0, "destroyed the group with a call in flight");
    report.failure(0).assert_says("destroy failed");
}

#[test]
fn destroy_returns_while_a_started_call_is_stuck_in_the_users_code() {
    let report = Harness::threads(3).run(|me| {
        let group = me.join()?;
        if me.rank() > 0 {
            return group.barrier();
        }
        let (_release, stuck) = mpsc::channel::<()>();
        let _call = group.start(stuck, |_, stuck| stuck.recv().or(Ok(())))?;
        group.destroy()
    });
    assert_blamed(&report, 0, "call in flight");
    report.failure(0).assert_says("destroy failed");
}

#[test]
fn the_failure_of_a_call_that_nobody_waited_for_comes_from_destroy() {
    let report = Harness::threads(3).run(|me| {
        let group = me.join()?;
        let root = me.rank() / 2;
        drop(group.start([0_u8], move |group, data| group.broadcast(data, root))?);
        failure_of(&group);
        group.destroy()
    });
    (0..3).for_each(|rank| _ = report.failure(rank).assert_says("call #1 differs"));
}

#[test]
fn a_panic_aborts_the_group_at_once() {
    for wiring in WIRINGS {
        let report = wiring.processes(3).allow_panics().run(|me| {
            let group = me.join()?;
            if me.rank() == 1 {
                let _in_flight = group.start_recv([0_u8], 0)?;
                panic!("a bug in the trainer");
            }
            group.barrier()
        });
        assert_eq!(*report.outcome(1), Outcome::Panicked("a bug in the trainer".to_owned()));
        assert_blamed(&report, 1, "it panicked");
    }
}

#[test]
fn a_panic_in_a_started_call_reaches_its_waiter_and_the_other_ranks() {
    let report = Harness::processes(3).allow_panics().run(|me| {
        let group = me.join()?;
        let call = |group: &Group, _: &mut ()| {
            if group.rank() == 1 { panic!("a bug in a hook") } else { group.barrier() }
        };
        group.start((), call)?.wait()
    });
    assert_eq!(*report.outcome(1), Outcome::Panicked("a bug in a hook".to_owned()));
    assert_blamed(&report, 1, "it panicked");
}

/// Runs `child` in a forked process, whose exit status says whether it returned true.
fn fork(child: impl FnOnce() -> bool) -> Pid {
    // SAFETY: the child only allocates, which glibc allows after a fork, and never returns.
    unsafe {
        match libc::fork() {
            0 => libc::_exit(i32::from(!child())),
            pid => Pid::from_raw(pid).unwrap(),
        }
    }
}

#[test]
fn a_forked_child_can_neither_use_nor_harm_the_group() {
    for wiring in WIRINGS {
        let report = wiring.processes(3).run(|me| {
            let mut group = Some(me.join()?);
            for _ in 0..5 {
                // The fork finds the progress thread in a call.
                let mut sum =
                    Some(group.as_ref().unwrap().start((), |group, ()| check_sum(group))?);
                let child = fork(|| {
                    let group = group.take().unwrap();
                    group.abort_handle().abort("from the child");
                    let outcomes = CALLS
                        .iter()
                        .map(|call| call(&group))
                        .chain(sum.take().map(|sum| sum.wait()));
                    Vec::from_iter(outcomes)
                        .iter()
                        .all(|outcome| matches!(outcome, Err(Error::Forked)))
                });
                let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
                assert_eq!(status.exit_status(), Some(0));
                sum.unwrap().wait()?;
                CALLS.iter().try_for_each(|call| call(group.as_ref().unwrap()))?;
            }
            Ok(())
        });
        report.values();
    }
}

#[test]
fn a_forked_child_does_not_hide_its_parents_death() {
    for wiring in WIRINGS {
        let report = wiring.processes(3).run(|me| {
            let group = me.join()?;
            check_sum(&group)?;
            if me.rank() == 1 {
                let survivor = Pid::from_raw(group.peer(0).unwrap().pid.cast_signed()).unwrap();
                let child = fork(|| {
                    while test_kill_process(survivor).is_ok() {
                        thread::sleep(Duration::from_millis(20));
                    }
                    true
                });
                // In a process group of its own, the harness does not end it along with this rank.
                setpgid(Some(child), None).unwrap();
                me.die();
            }
            group.barrier()
        });
        assert_blamed(&report, 1, "died");
    }
}

fn form_and_end_groups(harness: Harness, count: usize) {
    let report = harness.deadline(Duration::from_secs(600)).run(move |_| {
        let rounds = |count| {
            (0..count).try_for_each(|round| {
                let group = Group::from_env()?;
                check_sum(&group)?;
                if round % 50 == 0 {
                    CALLS.iter().try_for_each(|call| call(&group))?;
                }
                group.destroy()
            })?;
            Ok::<_, Error>([
                system::descriptors().len(),
                system::threads(),
                system::mappings().len(),
            ])
        };
        let (before, after) = (rounds(10)?, rounds(count)?);
        assert_eq!(after[0], before[0], "descriptors");
        // A joined thread can stay listed for a moment, and the allocator keeps a few arenas and stacks.
        assert!(
            after[1] <= before[1] + 2 && after[2] <= before[2] + 16,
            "{before:?} grew to {after:?}"
        );
        assert!(!system::mappings().iter().any(|mapping| mapping.contains("memfd")));
        Ok(())
    });
    report.values();
}

#[test]
fn a_thousand_groups_leave_descriptors_threads_and_mappings_flat() {
    form_and_end_groups(Harness::processes(3), 1000);
}

#[test]
fn groups_follow_each_other_on_one_port_over_tcp() {
    let spot = Spot::new();
    let harness = Harness::processes(3).env("ALLHANDS_RUN_ID", "").env("ALLHANDS_SHM", "0");
    let harness = harness.env("MASTER_ADDR", spot.address.ip().to_string());
    form_and_end_groups(harness.env("MASTER_PORT", spot.address.port().to_string()), 200);
}

#[test]
fn a_killed_job_leaves_no_file_or_shared_memory() {
    let mut home = None;
    let path = testing::shared(|| home.insert(tempfile::tempdir().unwrap()).path().to_owned());
    let harness =
        Wiring::Mixed.processes(4).env("HOME", &path).env("ALLHANDS_FILE", path.join("meeting"));
    let report = harness.run(|me| -> allhands::Result<()> {
        let (descriptors, mappings) = (system::descriptors(), system::mappings());
        let temporary = || fs::read_dir(env::temp_dir()).unwrap().count();
        meet(me, "the start");
        let files = temporary();
        let group = me.join()?;
        CALLS.iter().try_for_each(|call| call(&group))?;
        // All that it holds is nameless, and so ends with the last process that holds it.
        let is_nameless = |held: &String| {
            ["socket:", "anon_inode:", "/memfd:", "/proc/"].iter().any(|kind| held.contains(kind))
        };
        let opened = system::descriptors().into_iter().filter(|new| !descriptors.contains(new));
        let shared = system::mappings()
            .into_iter()
            .filter(|new| new.contains(" rw-s ") && !mappings.contains(new));
        assert_eq!(opened.chain(shared).find(|held| !is_nameless(held)), None);
        assert_eq!(temporary(), files);
        meet(me, "the end");
        me.die()
    });
    assert!(
        report.ranks.iter().all(|rank| rank.outcome == Outcome::Killed(libc::SIGKILL)),
        "\n{report}"
    );
    assert_eq!(fs::read_dir(path).unwrap().count(), 0);
}
