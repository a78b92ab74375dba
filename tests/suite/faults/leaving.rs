//! A rank destroys the group while others go on.

use std::time::Duration;

use allhands::testing::Harness;
use allhands::{Cause, ReduceOp};

use super::{CALLS, WIRINGS, assert_blamed, check_sum, others, until_it_fails};

#[test]
fn every_kind_of_call_says_who_left_and_after_which_call() {
    for (wiring, leaver) in WIRINGS.into_iter().flat_map(|wiring| [(wiring, 0), (wiring, 3)]) {
        for call in CALLS {
            let report = wiring.threads(6).run(move |me| {
                let group = me.join()?;
                (0..3).try_for_each(|_| check_sum(&group)).unwrap();
                if me.rank() == leaver { group.destroy() } else { until_it_fails(&group, call) }
            });
            assert_blamed(&report, leaver, "left after call #3");
        }
    }
}

#[test]
fn a_rank_that_leaves_at_once_is_not_taken_for_dead() {
    for _ in 0..20 {
        let report = Harness::threads(5).run(|me| {
            let group = me.join()?;
            if me.rank() == 0 { Ok(()) } else { group.barrier() }
        });
        assert_blamed(&report, 0, "left before its first call");
    }
}

#[test]
fn a_slower_rank_finishes_the_call_after_the_others_have_exited() {
    for wiring in WIRINGS {
        let report = wiring.processes(4).run(|me| {
            let group = me.join()?;
            let (mine, mut all) = (vec![me.rank() as u8; 1000], vec![9; 4000]);
            check_sum(&group)?;
            // Rank 2 has done its part of the call by then, and is waiting for the result.
            if me.rank() == 0 {
                std::thread::sleep(Duration::from_millis(100));
                me.freeze_for(&[2], Duration::from_millis(500));
            }
            group.all_gather(&mine, &mut all)?;
            assert!(all.iter().enumerate().all(|(index, &rank)| usize::from(rank) == index / 1000));
            group.destroy()
        });
        report.values();
    }
}

#[test]
fn many_ranks_that_leave_as_they_finish_fail_nobody() {
    for wiring in WIRINGS {
        for round in 0..8 {
            let sums = wiring.processes(9).run_all(move |group| {
                let mut values = vec![1_u32; 1 << (2 * round + 4)];
                group.all_reduce(&mut values, ReduceOp::Sum)?;
                Ok(values.iter().all(|&sum| sum == 9))
            });
            assert_eq!(sums, [true; 9]);
        }
    }
}

#[test]
fn a_message_outlives_its_sender_and_the_rest_can_still_talk() {
    for wiring in WIRINGS {
        let report = wiring.processes(3).run(|me| {
            let group = me.join()?;
            let mut message = vec![me.rank() as u8; 3_000_000];
            if me.rank() > 0 {
                group.recv(&mut message, me.rank() - 1)?;
                me.wait_for_end(me.rank() - 1);
            }
            if me.rank() < 2 {
                group.send(&message, me.rank() + 1)?;
            }
            Ok(message.iter().all(|&byte| byte == 0))
        });
        assert_eq!(report.values(), [true; 3]);
    }
}

#[test]
fn a_chain_of_receives_blames_the_first_to_leave() {
    for wiring in WIRINGS.repeat(3) {
        let report = wiring.threads(11).run(|me| {
            let group = me.join()?;
            // Strides of 4 visit every rank, and seldom a neighbour.
            if me.rank() == 5 { Ok(()) } else { group.recv(&mut [0_u8], (me.rank() + 4) % 11) }
        });
        assert_blamed(&report, 5, "left");
        assert!(
            others(&report, 5).all(|failure| matches!(failure.cause, Some(Cause::Left { .. })))
        );
    }
}

#[test]
fn a_sub_group_outlives_its_parent() {
    for wiring in WIRINGS {
        let report = wiring.threads(5).run(|me| {
            let world = me.join()?;
            let part = world.split((me.rank() > 0).then_some(0), 0)?;
            world.destroy()?;
            part.map_or(Ok(()), |part| check_sum(&part))
        });
        report.values();
    }
}
