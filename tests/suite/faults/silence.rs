//! A rank is frozen, or the whole job is.

use std::thread;
use std::time::Duration;

use allhands::testing::Harness;

use super::{CALLS, Wiring, assert_blamed, check_sum, meet, until_it_fails};

/// Long enough that a busy machine does not silence a healthy rank.
pub const HEARTBEAT_TIMEOUT: (&str, &str) = ("ALLHANDS_HEARTBEAT_TIMEOUT", "4");
const LONGER: Duration = Duration::from_secs(5);

fn impatient(harness: Harness) -> Harness {
    harness.env(HEARTBEAT_TIMEOUT.0, HEARTBEAT_TIMEOUT.1)
}

/// Each kind of call waits at the same time, in a group of its own.
fn freeze_during_every_kind_of_call(wiring: Wiring, victim: usize) {
    let report = impatient(wiring.processes(5)).run(move |me| {
        let groups = CALLS.map(|_| me.join().unwrap());
        meet(me, "the start");
        if me.rank() == victim {
            me.freeze(victim);
        }
        let mut errors = thread::scope(|scope| {
            let start = |(group, call)| scope.spawn(move || until_it_fails(group, call));
            let calls: Vec<_> = groups.iter().zip(CALLS).map(start).collect();
            Vec::from_iter(calls.into_iter().map(|call| call.join().unwrap().unwrap_err()))
        });
        assert!(
            errors.iter().all(|error| error.cause().unwrap().ranks() == [victim]),
            "{errors:?}"
        );
        Err::<(), _>(errors.remove(0))
    });
    assert_blamed(&report, victim, "frozen or cut off");
    for rank in (0..5).filter(|&rank| rank != victim) {
        let warning = format!("allhands: rank {rank}: rank {victim} (host");
        assert!(report.ranks[rank].stderr.contains(&warning), "rank {rank} gave no warning");
    }
}

#[test]
fn a_frozen_rank_0_is_warned_of_and_then_named() {
    freeze_during_every_kind_of_call(Wiring::Memory, 0);
}

#[test]
fn a_frozen_rank_is_named_over_tcp() {
    freeze_during_every_kind_of_call(Wiring::Tcp, 3);
}

#[test]
fn a_rank_that_thaws_too_late_learns_that_it_was_the_cause() {
    let report = impatient(Wiring::Mixed.processes(3)).run(|me| {
        let group = me.join()?;
        if me.rank() == 2 {
            me.freeze(2);
        }
        let outcome = check_sum(&group);
        me.thaw(2);
        outcome
    });
    assert_blamed(&report, 2, "frozen or cut off");
    assert_eq!(report.failure(2).blamed(), [2]);
}

#[test]
fn a_rank_that_computes_for_longer_than_the_timeout_is_not_frozen() {
    impatient(Harness::processes(3)).run_all(|group| {
        if group.rank() == 1 {
            thread::sleep(LONGER);
        }
        check_sum(group)
    });
}

#[test]
fn time_that_the_whole_job_spends_suspended_does_not_count() {
    let harness = impatient(Wiring::Mixed.processes(4)).env("ALLHANDS_TIMEOUT", "4");
    let report = harness.run(|me| {
        let group = me.join()?;
        meet(me, "the start");
        if me.rank() == 1 {
            // The others are asleep in the call by then, and look at their clocks before it comes.
            thread::sleep(Duration::from_millis(200));
            me.freeze_for(&[0, 1, 2, 3], LONGER);
            thread::sleep(Duration::from_millis(200));
        }
        check_sum(&group)
    });
    report.values();
}
