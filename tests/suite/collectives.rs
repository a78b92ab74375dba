//! Host collectives give the right results, whichever ranks share memory.

use std::thread;
use std::time::Duration;

use allhands::testing::{self, Harness};
use allhands::{Cause, Error, Group, ReduceOp, Result, bf16, f16};

use crate::reference;

/// Runs `body` on `size` ranks, of which those in `over_tcp` share no memory with any other.
fn on_ranks(size: usize, over_tcp: &'static [usize], body: fn(&Group) -> Result<()>) {
    Harness::threads(size)
        .configure(|rank, builder| builder.shared_memory(!over_tcp.contains(&rank)))
        .run_all(body);
}

/// One node, two, three, and a node whose ranks are not consecutive.
pub fn on_each_layout(body: fn(&Group) -> Result<()>) {
    for (size, over_tcp) in [(2, &[][..]), (3, &[]), (2, &[0, 1]), (3, &[0, 1, 2]), (5, &[0, 3])] {
        on_ranks(size, over_tcp, body);
    }
}

fn check_everything(group: &Group) -> Result<()> {
    reference::check_everything(group);
    Ok(())
}

#[test]
fn every_call_matches_the_reference_in_shared_memory() {
    [1, 2, 3, 5, 8].into_iter().for_each(|size| on_ranks(size, &[], check_everything));
}

#[test]
fn every_call_matches_the_reference_over_tcp() {
    [2, 3, 5].into_iter().for_each(|size| on_ranks(size, &[0, 1, 2, 3, 4], check_everything));
}

#[test]
fn every_call_matches_the_reference_on_uneven_nodes() {
    on_ranks(3, &[1], check_everything);
    on_ranks(8, &[0, 2, 5], check_everything);
}

#[test]
fn every_call_matches_the_reference_between_processes() {
    Harness::processes(3).run_all(check_everything);
}

#[test]
fn lengths_around_every_boundary_are_whole() {
    for size in [2, 3] {
        on_ranks(size, &[], |group| {
            for boundary in [40, 64, 4 << 10, 8 << 10, 16 << 10, 64 << 10, 128 << 10, 256 << 10] {
                for len in boundary - 1..=boundary + 1 {
                    reference::check_reductions::<u8>(group, ReduceOp::Sum, len);
                    reference::check_moves::<u8>(group, len);
                }
            }
            Ok(())
        });
    }
}

#[test]
fn inexact_sums_have_the_same_bits_on_every_rank_and_every_run() {
    on_each_layout(|group| {
        for len in [5, 3001, 200_003] {
            let input: Vec<f32> =
                (0..len).map(|at| ((at * 31 + group.rank() * 17) as f32).sin() * 1e3).collect();
            let mut sums = [input.clone(), input];
            sums.iter_mut().try_for_each(|sum| group.all_reduce(sum, ReduceOp::Sum))?;
            let mut everyone = vec![0.0; len * group.size()];
            group.all_gather(&sums[0], &mut everyone)?;
            assert!(everyone.chunks(len).all(|theirs| theirs == sums[1]));
        }
        Ok(())
    });
}

#[test]
fn extremes_follow_the_numeric_contract() {
    on_each_layout(|group| {
        let (rank, size) = (group.rank(), group.size());
        for len in [3, 50_000] {
            macro_rules! assert_reduces {
                ($op:ident, $mine:expr, $holds:expr) => {
                    let mut data = vec![$mine; len];
                    group.all_reduce(&mut data, ReduceOp::$op)?;
                    assert!(
                        data.iter().copied().all($holds),
                        "{} gave {:?}",
                        stringify!($mine),
                        data[0]
                    );
                };
            }
            assert_reduces!(Avg, f16::MAX, |mean| mean == f16::MAX);
            assert_reduces!(Avg, bf16::MAX, |mean| mean == bf16::MAX);
            assert_reduces!(Avg, f32::MAX / 1.5, |mean| (mean / f32::MAX * 1.5 - 1.0).abs() < 1e-6);
            assert_reduces!(Avg, f64::MAX / 1.5, |mean| (mean / f64::MAX * 1.5 - 1.0).abs()
                < 1e-15);
            assert_reduces!(Avg, u64::MAX, |mean| mean == u64::MAX);
            assert_reduces!(Avg, if rank == 0 { -1_i32 } else { 0 }, |mean| mean == 0);
            // In f16 each 1 would be lost beside 2048.
            let exact = f16::from_f32(2047.0 + size as f32);
            assert_reduces!(Sum, f16::from_f32(if rank == 0 { 2048.0 } else { 1.0 }), |sum| sum
                == exact);
            for holder in 0..size {
                assert_reduces!(Min, if rank == holder { f32::NAN } else { -1.0 }, f32::is_nan);
                assert_reduces!(Max, if rank == holder { f16::NAN } else { f16::ONE }, f16::is_nan);
            }
        }
        Ok(())
    });
}

#[test]
fn plain_data_of_any_type_moves() {
    let gathered = testing::run(3, |group| {
        let (mut letters, mut triples) = (['?'; 3], [[0_u16; 3]; 3]);
        group.all_gather(&[['ä', 'ß', '漢'][group.rank()]], &mut letters)?;
        group.all_gather(&[[group.rank() as u16; 3]], &mut triples)?;
        group.all_gather(&[(); 2], &mut [(); 6])?;
        Ok((letters, triples))
    });
    assert_eq!(gathered, [(['ä', 'ß', '漢'], [[0; 3], [1; 3], [2; 3]]); 3]);
}

#[test]
fn wrong_arguments_are_named_and_leave_the_group_working() {
    on_ranks(2, &[], |group| {
        let (input, output) = (&[0_i32; 3][..], &mut [0_i32; 5][..]);
        let outcomes = [
            (group.broadcast(output, 2), "root 2 is out of range for a group of size 2"),
            (group.reduce(output, ReduceOp::Sum, usize::MAX), "out of range"),
            (
                group.all_gather(input, output),
                "the output has length 5, but must have 6 (2 ranks x 3)",
            ),
            (
                group.reduce_scatter(input, output, ReduceOp::Sum),
                "the input has length 3, but must have 10",
            ),
            (group.all_to_all(input, output), "the input has length 3, but must have 4"),
            (group.all_gather_uneven(input, output, &[5]), "has length 1, but must have 2"),
            (group.all_gather_uneven(input, output, &[1, 4]), "this rank's count"),
            (
                group.all_to_all_uneven(input, &[usize::MAX, 4], output, &[2, 3]),
                "the sum of its counts",
            ),
            (group.all_reduce(&mut [true], ReduceOp::Avg), "bool has no avg"),
            (group.send(input, 2), "rank 2 is out of range"),
            (group.send(input, group.rank()), "needs its receive in the same exchange"),
        ];
        for (outcome, text) in outcomes {
            assert!(
                matches!(&outcome, Err(Error::InvalidArgument(message)) if message.contains(text)),
                "{outcome:?}"
            );
        }
        group.barrier()
    });
}

#[test]
fn a_call_that_only_one_rank_rejected_is_not_paired_with_its_next() {
    on_each_layout(|group| {
        let mut output = vec![0_u8; group.size()];
        if group.rank() == 1 {
            group.all_gather(&[1], &mut output[1..]).unwrap_err();
        }
        let error = group.all_gather(&[2], &mut output).unwrap_err();
        assert!(matches!(error.cause(), Some(Cause::Mismatch { .. })), "{error}");
        assert!(error.to_string().contains("after 1 call(s) rejected"), "{error}");
        Ok(())
    });
}

#[test]
fn started_calls_keep_their_place_among_blocking_ones() {
    on_each_layout(|group| {
        let size = group.size() as u64;
        let start = |len: usize| {
            group.start(vec![len as u64; len], |group, data| group.all_reduce(data, ReduceOp::Sum))
        };
        let (long, short) = (start(100_000)?, start(1)?);
        let mut blocking = [7_u64; 2];
        group.all_reduce(&mut blocking, ReduceOp::Sum)?;
        assert!(long.is_done() && short.is_done());
        assert_eq!((short.wait()?, blocking), (vec![size], [7 * size; 2]));
        assert_eq!(long.wait()?, vec![100_000 * size; 100_000]);
        Ok(())
    });
}

#[test]
fn started_messages_wait_for_neither_each_other_nor_collectives() {
    on_each_layout(|group| {
        let (rank, size) = (group.rank(), group.size());
        let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
        let sends = [
            group.start_send(vec![rank; 300_000], next)?,
            group.start_send(vec![rank + 10], next)?,
        ];
        group.barrier()?;
        let first = group.start_recv(vec![usize::MAX; 300_000], previous)?;
        let mut second = [usize::MAX];
        group.recv(&mut second, previous)?;
        assert_eq!((first.wait()?, second), (vec![previous; 300_000], [previous + 10]));
        sends.into_iter().try_for_each(|send| send.wait().map(drop))
    });
}

#[test]
fn split_orders_by_key_and_leaves_out_the_colorless() {
    let members = testing::run(6, |group| {
        let rank = group.rank();
        let Some(part) = group.split((rank != 5).then_some(rank as u64 % 2), -(rank as i64))?
        else {
            return Ok(Vec::new());
        };
        let mut members = vec![0; part.size()];
        part.all_gather(&[rank], &mut members)?;
        assert_eq!(members[part.rank()], rank);
        Ok(members)
    });
    assert_eq!(members, [&[4, 2, 0][..], &[3, 1], &[4, 2, 0], &[3, 1], &[4, 2, 0], &[]]);
}

#[test]
fn a_subgroup_needs_only_its_members_and_outlives_its_parent() {
    Harness::threads(4)
        .run(|me| {
            let group = me.join()?;
            if me.rank() % 2 == 0 {
                return group.destroy();
            }
            let pair = group.subgroup(&[3, 1])?;
            group.destroy()?;
            let mut leader = [me.rank()];
            pair.broadcast(&mut leader, 0)?;
            assert_eq!(leader, [3]);
            Ok(())
        })
        .values();
}

#[test]
fn a_call_started_inside_a_started_call_runs_in_its_place() {
    let sums = testing::run(2, |group| {
        let sum = |group: &Group, data: &mut [u32; 1]| group.all_reduce(data, ReduceOp::Sum);
        let nested = move |group: &Group, data: &mut [u32; 1]| {
            *data = group.start(*data, sum)?.wait()?;
            sum(group, data)
        };
        group.start([1], nested)?.wait()
    });
    assert_eq!(sums, [[4]; 2]);
}

#[test]
fn sections_may_end_in_any_order() {
    testing::run(2, |group| {
        let (first, second) = (group.enter_alone()?, group.enter_alone()?);
        drop(first);
        assert!(matches!(group.barrier(), Err(Error::Busy(_))));
        drop(second);
        group.barrier()
    });
}

#[test]
fn a_panic_in_a_section_that_the_rank_survives_ends_the_others_wait() {
    Harness::threads(3).run_all(|group| {
        if group.rank() == 0 {
            let handle = group.handle();
            assert!(thread::spawn(move || handle.alone(|| panic!("on purpose"))).join().is_err());
        }
        let error = group.with_timeout(None).barrier().unwrap_err();
        assert!(error.to_string().contains("it panicked"), "{error}");
        Ok(())
    });
}

#[test]
fn ranks_that_wait_for_each_other_in_sections_still_time_out() {
    let limit = Some(Duration::from_millis(200));
    Harness::threads(2).configure(move |_, builder| builder.timeout(limit)).run_all(|group| {
        let error = group.alone(|| group.recv(&mut [0_u8], 1 - group.rank()))?.unwrap_err();
        assert!(matches!(error.cause(), Some(Cause::Late { .. })), "{error}");
        Ok(())
    });
}
