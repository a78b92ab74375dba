//! A rank is alive but late.

use std::fmt::{Debug, Write};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use allhands::testing::Harness;
use allhands::{Error, ReduceOp};
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use super::{
    CALLS, WIRINGS, Wiring, assert_blamed, check_sum, failure_of, meet, others, system,
    until_it_fails,
};

/// Long enough that a busy machine does not make a punctual rank late.
const TIMEOUT: Duration = Duration::from_secs(3);

#[test]
fn waiters_sleep_warn_and_then_say_where_every_rank_is() {
    let report = Wiring::Mixed.processes(4).env("ALLHANDS_TIMEOUT", "3").run(|me| {
        let group = me.join()?;
        group.broadcast(&mut [0_u8; 5], 1)?;
        group.barrier()?;
        if me.rank() == 2 {
            return Err(failure_of(&group));
        }
        let before = system::cpu_ticks();
        let outcome = group.all_reduce(&mut [0.0_f32; 9], ReduceOp::Sum);
        assert!(system::cpu_ticks() - before < 30, "a waiter used a tenth of a core");
        outcome
    });
    assert_blamed(&report, 2, "timed out after");
    let earlier = "after #2 barrier(), #1 broadcast(u8 x 5, root=1)";
    let places = format!(
        "  ranks 0-1, 3: in #3 all_reduce(f32 x 9, sum), {earlier}\n  rank 2: in no call, {earlier}"
    );
    for failure in others(&report, 2) {
        failure.assert_says(&places);
    }
    let warning = &report.ranks[0].stderr;
    let expected = ["allhands: rank 0: all_reduce #3 has waited", "for rank 2 (host", &places];
    assert!(expected.iter().all(|part| warning.contains(part)), "{warning}");
}

#[test]
fn every_kind_of_call_blames_the_late_rank_and_not_those_it_holds_up() {
    let run = |wiring: Wiring, call| {
        let report = wiring.threads(5).run(move |me| {
            let group = me.join()?;
            meet(me, "the start");
            // The ranks furthest from the late one give up first.
            let timeout = if [1, 3].contains(&me.rank()) { 10 * TIMEOUT } else { TIMEOUT };
            match me.rank() {
                2 => Err(failure_of(&group)),
                _ => until_it_fails(&group.with_timeout(Some(timeout)), call),
            }
        });
        assert_blamed(&report, 2, "timed out after");
    };
    thread::scope(|scope| {
        for (index, call) in CALLS.into_iter().enumerate() {
            scope.spawn(move || run(WIRINGS[index % 3], call));
        }
    });
}

#[test]
fn a_deadlock_of_receives_ends_at_the_deadline() {
    let report = Harness::threads(3).run(|me| {
        let group = me.join()?;
        group.with_timeout(Some(TIMEOUT)).recv(&mut [0_u8], (me.rank() + 1) % 3)
    });
    for rank in 0..3 {
        report
            .failure(rank)
            .assert_says("timed out")
            .assert_says("rank 2: in a send or receive with rank 0");
    }
}

#[test]
fn a_section_has_no_deadline_and_allows_no_collective() {
    let report = Harness::threads(3).run(|me| {
        let group = me.join()?;
        if me.rank() == 1 {
            group.alone(|| {
                me.post("inside");
                assert!(matches!(group.barrier(), Err(Error::Busy(_))));
                thread::sleep(TIMEOUT * 3 / 2);
            })?;
        }
        me.wait_for("inside");
        check_sum(&group.with_timeout(Some(TIMEOUT)))
    });
    report.values();
}

#[test]
fn a_death_inside_a_section_reaches_the_waiters() {
    for wiring in WIRINGS {
        let report = wiring.processes(3).run(|me| {
            let group = me.join()?;
            if me.rank() == 0 {
                group.alone(|| me.die())?;
            }
            group.with_timeout(None).barrier()
        });
        assert_blamed(&report, 0, "died");
    }
}

#[test]
fn a_late_member_of_a_sub_group_has_a_calls_time() {
    let harness = Harness::threads(3).configure(|_, builder| builder.rendezvous_timeout(TIMEOUT));
    harness.run_all(|group| {
        if group.rank() == 2 {
            thread::sleep(TIMEOUT * 3 / 2);
        }
        check_sum(&group.subgroup(&[1, 0, 2])?)
    });
}

#[derive(Clone, Default)]
struct Warnings(Arc<Mutex<String>>);

impl Subscriber for Warnings {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() == Level::WARN && metadata.target() == "allhands"
    }

    fn event(&self, event: &Event<'_>) {
        event.record(&mut |_: &Field, value: &dyn Debug| {
            write!(self.0.lock().unwrap(), "{value:?}").unwrap()
        });
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn with_a_subscriber_warnings_go_to_it_alone() {
    let report = Harness::processes(3).run(|me| {
        let warnings = Warnings::default();
        tracing::subscriber::set_global_default(warnings.clone()).unwrap();
        let group = me.join()?;
        let timeout = (me.rank() == 0).then_some(TIMEOUT);
        let _ = if me.rank() == 2 {
            failure_of(&group)
        } else {
            group.with_timeout(timeout).barrier().unwrap_err()
        };
        Ok(warnings.0.lock().unwrap().clone())
    });
    assert!(report.value(0).contains("barrier #1 has waited"), "{}", report.value(0));
    assert_eq!(report.value(1), "", "a call with no deadline never warns");
    assert!(report.ranks.iter().all(|rank| rank.stderr.is_empty()));
}
