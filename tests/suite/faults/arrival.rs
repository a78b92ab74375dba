//! A rank never arrives, or gives up at the rendezvous.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use allhands::testing::{Harness, Rank};
use allhands::{Cause, Result};

use super::{assert_blamed, check_sum, meet, system};

const TIMEOUT: Duration = Duration::from_secs(3);

fn join_together(me: &Rank, present: &[usize]) -> Result<()> {
    me.post(&format!("{} is here", me.rank()));
    present.iter().for_each(|rank| me.wait_for(&format!("{rank} is here")));
    me.join().map(drop)
}

#[test]
fn missing_ranks_are_logged_and_then_listed() {
    let harness = Harness::processes(6).omit(2).omit(5).env("ALLHANDS_RENDEZVOUS_TIMEOUT", "3");
    let report = harness.run(|me| join_together(me, &[0, 1, 3, 4]));
    for rank in [0, 1, 3, 4] {
        report.failure(rank).assert_says("4 of 6 ranks joined; missing ranks 2, 5");
    }
    assert!(report.ranks[0].stderr.contains("still waiting for ranks 2, 5"));
}

#[test]
fn a_missing_rank_0_is_named() {
    let harness = Harness::threads(3)
        .omit(0)
        .configure(|_, builder| builder.rendezvous_timeout(TIMEOUT / 10));
    assert_blamed(&harness.run(|me| me.join().map(drop)), 0, "missing rank 0");
}

#[test]
fn ranks_may_come_long_before_rank_0() {
    Harness::processes(3).delay(0, Duration::from_millis(700)).run_all(check_sum);
}

/// Rank 3 never comes, and `victim` does something once it has waited a good while.
fn give_up_at_the_rendezvous(victim: usize, dies: bool, text: &str) {
    let report = Harness::processes(4).run(move |me| {
        meet(me, "the door");
        if me.rank() == 3 {
            return Ok(());
        }
        let (is_victim, asked) = (me.rank() == victim, AtomicU32::new(0));
        let interrupt = move || {
            let has_waited = is_victim && asked.fetch_add(1, Ordering::Relaxed) > 150;
            if has_waited && dies {
                let _ = rustix::process::kill_process(
                    rustix::process::getpid(),
                    rustix::process::Signal::KILL,
                );
            }
            has_waited
        };
        me.builder().interrupt(interrupt).build().map(drop)
    });
    for rank in (0..3).filter(|&rank| rank != victim) {
        assert_eq!(report.failure(rank).assert_says(text).blamed(), [victim]);
    }
}

#[test]
fn a_death_at_the_rendezvous_does_not_wait_for_the_deadline() {
    give_up_at_the_rendezvous(1, true, "died");
}

#[test]
fn rank_0s_death_at_the_rendezvous_does_not_wait_for_the_deadline() {
    give_up_at_the_rendezvous(0, true, "died");
}

#[test]
fn an_interrupt_at_the_rendezvous_is_not_taken_for_a_death() {
    give_up_at_the_rendezvous(0, false, "interrupted");
}

#[test]
fn a_rank_that_runs_out_of_descriptors_tells_the_others_so() {
    use rustix::process::{Resource, Rlimit, setrlimit};
    // Each number of spare descriptors stops it at another step, from its first socket on.
    let mut explained = 0;
    for spare in 2..8 {
        let report = Harness::processes(3).env("ALLHANDS_RENDEZVOUS_TIMEOUT", "3").run(move |me| {
            meet(me, "the door");
            if me.rank() == 2 {
                let limit = Some(system::descriptors().len() as u64 - 1 + spare);
                setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit }).unwrap();
            }
            check_sum(&me.join()?)
        });
        if let allhands::testing::Outcome::Failed(failure) = report.outcome(0) {
            assert!(!matches!(failure.cause, Some(Cause::Died { .. })), "\n{report}");
            assert_eq!(failure.blamed(), [2], "\n{report}");
            explained += usize::from(failure.message.contains("Too many open files"));
        }
    }
    assert!(explained > 0);
}
