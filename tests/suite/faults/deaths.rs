//! A rank dies, or aborts.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{process, thread};

use allhands::testing::{Failure, Harness};
use allhands::{Cause, Error};

use super::{CALLS, WIRINGS, assert_blamed, check_sum, failure_of, meet, others, until_it_fails};

#[test]
fn a_killed_rank_is_named_in_every_kind_of_call() {
    for (wiring, victim) in WIRINGS.into_iter().flat_map(|wiring| [(wiring, 0), (wiring, 2)]) {
        for call in CALLS {
            let report = wiring.processes(4).run(move |me| {
                let group = me.join()?;
                call(&group)?;
                if me.rank() == 3 {
                    me.kill(victim);
                }
                until_it_fails(&group, call)
            });
            assert_blamed(&report, victim, "died");
        }
    }
}

#[test]
fn the_error_gives_the_call_the_host_and_the_process() {
    let report = Harness::processes(3).run(|me| {
        let group = me.join()?;
        check_sum(&group)?;
        meet(me, "the end of call 1");
        if me.rank() == 1 {
            println!("{}", process::id());
            me.die();
        }
        check_sum(&group)
    });
    let (host, pid) = (rustix::system::uname(), report.ranks[1].stdout.trim());
    let host = host.nodename().to_str().unwrap();
    for failure in others(&report, 1) {
        assert_eq!(
            failure.message,
            format!("all_reduce #2 failed: rank 1 (host {host}, pid {pid}) died")
        );
    }
}

#[test]
fn exiting_without_destroy_is_a_death_that_poisons_every_later_call() {
    for wiring in WIRINGS {
        let report = wiring.processes(3).run(|me| {
            let group = me.join()?;
            meet(me, "the start");
            if me.rank() == 1 {
                process::exit(0);
            }
            let first = failure_of(&group);
            assert!(CALLS.iter().all(|call| call(&group).unwrap_err().cause() == first.cause()));
            group.destroy()?;
            Err::<(), _>(first)
        });
        assert_blamed(&report, 1, "died");
    }
}

#[test]
fn ranks_that_exit_at_once_on_the_error_are_not_blamed() {
    for wiring in WIRINGS {
        let report = wiring.processes(12).run(|me| -> allhands::Result<()> {
            let group = me.join()?;
            if me.rank() == 7 {
                me.die();
            }
            let blamed = Failure::from(&group.barrier().unwrap_err()).blamed();
            println!("{blamed:?}");
            me.die()
        });
        for (rank, outcome) in report.ranks.iter().enumerate().filter(|(rank, _)| *rank != 7) {
            assert_eq!(outcome.stdout, "[7]\n", "rank {rank}");
        }
    }
}

#[test]
fn a_death_is_noticed_after_rank_0_and_the_neighbours_have_left() {
    for wiring in WIRINGS {
        let report = wiring.processes(9).run(|me| {
            let group = me.join()?;
            // No two of these are neighbours at first.
            if ![2, 4, 8].contains(&me.rank()) {
                return group.destroy();
            }
            [0, 1, 3, 5, 6, 7].into_iter().for_each(|rank| me.wait_for_end(rank));
            // Until the gaps are mended, a death cannot be told from one more departure.
            thread::sleep(Duration::from_millis(300));
            let rest = group.subgroup(&[2, 4, 8])?;
            check_sum(&rest)?;
            match me.rank() {
                2 => group.recv(&mut [0_u8], 4),
                4 => group.recv(&mut [0_u8], 8),
                _ => me.die(),
            }
        });
        assert_eq!([2, 4].map(|rank| report.failure(rank).blamed()), [[8], [8]], "\n{report}");
    }
}

#[test]
fn a_death_fails_only_the_sub_groups_that_hold_the_rank() {
    for wiring in WIRINGS {
        let report = wiring.processes(6).run(|me| {
            let world = me.join()?;
            let half = world.split(Some(me.rank() as u64 % 2), 0)?.unwrap();
            meet(me, "the split");
            if me.rank() == 5 {
                me.die();
            }
            assert_eq!(failure_of(&world).cause().unwrap().ranks(), [5]);
            check_sum(&half)
        });
        assert_eq!([0, 2, 4].map(|rank| *report.value(rank)), [(); 3]);
        assert_eq!([1, 3].map(|rank| report.failure(rank).blamed()), [[2], [2]]);
    }
}

#[test]
fn an_abort_from_another_thread_ends_every_kind_of_call() {
    for wiring in WIRINGS {
        for call in CALLS {
            let report = wiring.threads(4).run(move |me| {
                let group = me.join()?;
                if me.rank() == 1 {
                    let handle = group.abort_handle();
                    thread::spawn(move || {
                        thread::sleep(Duration::from_millis(30));
                        handle.abort("enough");
                    });
                }
                if me.rank() == 3 {
                    return Err(failure_of(&group));
                }
                until_it_fails(&group, call)
            });
            assert_blamed(&report, 1, "aborted the group: enough");
            report.failure(1).assert_says("enough");
        }
    }
}

#[test]
fn an_interrupt_ends_every_kind_of_call() {
    for call in CALLS {
        let report = Harness::threads(3).run(move |me| {
            let pressed = Arc::new(AtomicBool::new(false));
            let seen = Arc::clone(&pressed);
            let group = me.builder().interrupt(move || seen.load(Ordering::Relaxed)).build()?;
            pressed.store(me.rank() == 0, Ordering::Relaxed);
            if me.rank() == 2 { Err(failure_of(&group)) } else { until_it_fails(&group, call) }
        });
        assert_blamed(&report, 0, "interrupted");
    }
}

#[test]
fn two_collectives_at_once_fail_the_group_instead_of_mixing() {
    let report = Harness::threads(3).run(|me| {
        let group = me.join()?;
        if me.rank() != 0 {
            return Err(failure_of(&group));
        }
        let errors = thread::scope(|scope| {
            [(); 2]
                .map(|()| scope.spawn(|| group.barrier()))
                .map(|call| call.join().unwrap().unwrap_err())
        });
        assert!(errors.iter().any(|error| matches!(error, Error::Busy(_))));
        assert!(errors.iter().any(|error| matches!(error.cause(), Some(Cause::Aborted { .. }))));
        Ok(())
    });
    assert_blamed(&report, 0, "two threads");
}
