//! Ranks make different calls.

use allhands::testing::Report;
use allhands::{Cause, Error, Group, ReduceOp};

use super::{Call, WIRINGS, check_sum, failure_of, next, previous};

const LARGE: usize = 400_000;

/// What most ranks call and what one calls instead, each with the words that the error must show.
const PAIRS: [[(Call, &str); 2]; 13] = [
    [
        (|g| sum(g, 9), "all_reduce(f32 x 9, sum)"),
        (|g| g.broadcast(&mut [0_f32; 9], 2), "broadcast(f32 x 9, root=2)"),
    ],
    [(|g| sum(g, 9), "f32 x 9,"), (|g| sum(g, 8), "f32 x 8,")],
    [(|g| sum(g, LARGE), "f32 x 400000"), (|g| sum(g, 1), "f32 x 1,")],
    [(|g| sum(g, LARGE), "f32 x 400000"), (|g| sum(g, LARGE + 1), "f32 x 400001")],
    [(|g| sum(g, 0), "f32 x 0"), (Group::barrier, "barrier()")],
    [(|g| sum(g, 9), "f32 x 9"), (|g| g.all_reduce(&mut [0_i32; 9], ReduceOp::Sum), "i32 x 9")],
    [(|g| sum(g, 9), "sum"), (|g| g.all_reduce(&mut [0_f32; 9], ReduceOp::Max), "max")],
    [(|g| g.broadcast(&mut [0_u8], 0), "root=0"), (|g| g.broadcast(&mut [0_u8], 2), "root=2")],
    [
        (|g| g.broadcast(&mut vec![0_u8; LARGE], 0), "root=0"),
        (|g| g.broadcast(&mut vec![0_u8; LARGE], 2), "root=2"),
    ],
    [
        (|g| g.reduce(&mut [0_u8], ReduceOp::Min, 1), "root=1"),
        (|g| g.reduce(&mut [0_u8], ReduceOp::Min, 3), "root=3"),
    ],
    [
        (|g| g.gather(&[0_u8], &mut [0; 5], 1), "gather("),
        (|g| g.scatter(&[0_u8; 5], &mut [0], 1), "scatter("),
    ],
    [(|g| g.start((), |g, ()| sum(g, 3))?.wait(), "f32 x 3"), (|g| sum(g, 4), "f32 x 4")],
    [
        (|g| g.split(Some(0), 0).map(drop), "split()"),
        (|g| g.all_gather(&[0_u64; 3], &mut [0; 15]), "all_gather("),
    ],
];

fn sum(group: &Group, len: usize) -> allhands::Result<()> {
    group.all_reduce(&mut vec![0_f32; len], ReduceOp::Sum)
}

#[track_caller]
fn assert_all_show(report: &Report<()>, texts: &[&str]) {
    for failure in (0..report.ranks.len()).map(|rank| report.failure(rank)) {
        assert!(matches!(failure.cause, Some(Cause::Mismatch { .. })), "\n{report}");
        texts.iter().fold(failure, |failure, text| failure.assert_says(text));
    }
}

#[test]
fn any_difference_fails_every_rank_and_shows_both_calls() {
    for (wiring, odd_one) in
        WIRINGS.into_iter().flat_map(|wiring| [0, 2, 3].map(|rank| (wiring, rank)))
    {
        for pair in PAIRS {
            let report = wiring.threads(5).run(move |me| {
                let group = me.join()?;
                // A rank that is still in this call may hear of the next one's failure first.
                check_sum(&group)?;
                pair[usize::from(me.rank() == odd_one)].0(&group)
            });
            assert_all_show(&report, &["call #2 differs", pair[0].1, pair[1].1]);
        }
    }
}

#[test]
fn counts_that_differ_fail_every_rank() {
    let calls: [Call; 2] = [
        |g| {
            g.all_gather_uneven(
                &[0_u8],
                &mut [0; 4],
                if g.rank() == 3 { &[2, 0, 1, 1] } else { &[1; 4] },
            )
        },
        |g| {
            g.all_to_all_uneven(
                &[0_u8; 4],
                &[1; 4],
                &mut [0; 4],
                if g.rank() == 3 { &[2, 0, 1, 1] } else { &[1; 4] },
            )
        },
    ];
    for (wiring, call) in WIRINGS.into_iter().flat_map(|wiring| calls.map(|call| (wiring, call))) {
        let report = wiring.threads(4).run(move |me| call(&me.join()?));
        assert_all_show(
            &report,
            &["giving 1 elements to rank 3", "expecting 2 elements from rank 0"],
        );
    }
}

#[test]
fn a_message_of_another_length_or_type_fails_both_ends() {
    let receives: [(Call, &str); 3] = [
        (|g| g.recv(&mut [0_u32; 3], 0), "u32 x 3"),
        (|g| g.recv(&mut vec![0_u32; LARGE], 0), "u32 x 400000"),
        (|g| g.start_recv([0_f32; 4], 0)?.wait().map(drop), "f32 x 4"),
    ];
    for (wiring, (receive, text)) in
        WIRINGS.into_iter().flat_map(|wiring| receives.map(|call| (wiring, call)))
    {
        let report = wiring.threads(3).run(move |me| {
            let group = me.join()?;
            match me.rank() {
                0 => group.send(&[1_u32; 4], 2),
                1 => Err(failure_of(&group)),
                _ => receive(&group),
            }
        });
        assert_all_show(&report, &["u32 x 4)", text]);
    }
}

#[test]
fn member_lists_in_different_orders_are_a_mismatch() {
    for wiring in WIRINGS {
        let report = wiring.threads(3).run(|me| {
            let members = if me.rank() == 1 { [1, 0, 2] } else { [0, 1, 2] };
            me.join()?.subgroup(&members).map(drop)
        });
        assert_all_show(&report, &["subgroup("]);
    }
}

#[test]
fn a_call_that_one_rank_rejects_does_not_pair_with_its_next() {
    for wiring in WIRINGS {
        let report = wiring.threads(3).run(|me| {
            let group = me.join()?;
            assert!(matches!(group.broadcast(&mut [0_u8], 3), Err(Error::InvalidArgument(_))));
            check_sum(&group)?;
            if me.rank() == 1 {
                assert!(matches!(group.broadcast(&mut [0_u8], 3), Err(Error::InvalidArgument(_))));
            }
            group.broadcast(&mut [0_u8], 0)
        });
        assert_all_show(&report, &["call #2 differs", "rejected"]);
    }
}

#[test]
fn a_split_does_not_meet_a_receive_that_is_waiting() {
    for wiring in WIRINGS {
        let messages = wiring.threads(3).run_all(|group| {
            let message = group.start_recv([9_usize], previous(group))?;
            check_sum(&group.split(Some(0), 0)?.unwrap())?;
            group.send(&[group.rank()], next(group))?;
            Ok(message.wait()?[0])
        });
        assert_eq!(messages, [2, 0, 1]);
    }
}
