//! `GradSync` on host memory.

use allhands::testing::{self, Harness};
use allhands::{
    Cause, Error, GradSync, Gradient, Group, HostMemory, Result, Step, Wire, bf16, f16,
};

const WIRES: [(Wire, f64); 3] = [(Wire::F16, 2e-3), (Wire::Bf16, 2e-2), (Wire::F32, 1e-6)];

/// Empty, odd and whole-block tensors, in four buckets.
const LENGTHS: [usize; 9] = [0, 1, 200_001, 63, 64, 270_000, 0, 65, 262_144];

/// Between -1 and 1, and exact in every type.
fn value(rank: usize, tensor: usize, at: usize) -> f32 {
    ((rank * 37 + tensor * 11 + at * 7) % 251) as f32 / 128.0 - 1.0
}

fn gradients(rank: usize, lengths: &[usize]) -> Vec<Vec<f32>> {
    let tensor = |(tensor, &len)| (0..len).map(|at| value(rank, tensor, at)).collect();
    lengths.iter().enumerate().map(tensor).collect()
}

/// Checks against the sum over ranks of `weight(rank, tensor)` times their gradients.
#[track_caller]
fn assert_combined(
    grads: &[Vec<f32>],
    size: usize,
    tolerance: f64,
    weight: impl Fn(usize, usize) -> f64,
) {
    for (tensor, grad) in grads.iter().enumerate() {
        let weights: Vec<_> = (0..size).map(|rank| weight(rank, tensor)).collect();
        let tolerance = tolerance * weights.iter().sum::<f64>();
        for (at, &actual) in grad.iter().enumerate() {
            let term = |rank: usize| weights[rank] * f64::from(value(rank, tensor, at));
            let expected: f64 = (0..size).map(term).sum();
            let error = (f64::from(actual) - expected).abs();
            assert!(error <= tolerance, "tensor {tensor}[{at}] is {actual}, not {expected}");
        }
    }
}

#[track_caller]
fn assert_norm(step: &Step, grads: &[Vec<f32>], tolerance: f64) {
    let norm = grads.iter().flatten().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
    assert!((step.norm() - norm).abs() <= norm * tolerance, "norm {} for {norm}", step.norm());
}

#[track_caller]
fn assert_same_everywhere(group: &Group, step: &Step, grads: &[Vec<f32>]) -> Result<()> {
    let hash = |hash: u64, value: &f32| hash.wrapping_mul(31).wrapping_add(value.to_bits().into());
    let all =
        group.all_gather_values(&(step.norm().to_bits(), grads.iter().flatten().fold(0, hash)))?;
    assert!(all.iter().all(|theirs| *theirs == all[0]), "{all:?}");
    Ok(())
}

fn check_every_wire(group: &Group) -> Result<()> {
    for (wire, tolerance) in WIRES {
        let mut sync = GradSync::new(&group, &LENGTHS, wire)?;
        let mut storage = gradients(group.rank(), &LENGTHS);
        let mut grads: Vec<&mut [f32]> = storage.iter_mut().map(|grad| &mut grad[..]).collect();
        let step = sync.average(&mut grads)?;
        assert!(step.is_finite() && step.unused().is_empty());
        assert_combined(&storage, group.size(), tolerance, |_, _| 1.0 / group.size() as f64);
        assert_norm(&step, &storage, 1e-6);
        assert_same_everywhere(group, &step, &storage)?;
    }
    Ok(())
}

#[test]
fn every_wire_gives_the_mean_with_the_same_bits_on_every_rank() {
    for size in [1, 2, 3, 5, 8] {
        testing::run(size, check_every_wire);
    }
}

#[test]
fn every_wire_gives_the_mean_over_tcp() {
    for size in [2, 3, 5] {
        let harness = Harness::threads(size).configure(|_, builder| builder.shared_memory(false));
        harness.run_all(check_every_wire);
    }
}

#[test]
fn every_wire_gives_the_mean_across_hosts_with_different_numbers_of_ranks() {
    let Some(network) = crate::harness::network(3) else { return };
    Harness::processes(6).on(&network, &[0, 0, 0, 1, 2, 2]).run_all(check_every_wire);
}

fn check_halves<T: Copy + Into<f32>>(group: &Group, narrow: fn(f32) -> T, largest: T) -> Result<()>
where
    Vec<T>: Gradient<HostMemory>,
{
    let lengths = [1, 64, 1000];
    for (wire, _) in WIRES {
        let convert = |grad: Vec<f32>| grad.into_iter().map(narrow).collect::<Vec<_>>();
        let mut grads: Vec<_> =
            gradients(group.rank(), &lengths).into_iter().map(convert).collect();
        let mut sync = GradSync::new(group, &lengths, wire)?;
        let step = sync.average(&mut grads)?;
        let widened: Vec<Vec<_>> =
            grads.iter().map(|grad| grad.iter().map(|&v| v.into()).collect()).collect();
        assert_combined(&widened, group.size(), 1e-2, |_, _| 1.0 / group.size() as f64);
        assert_norm(&step, &widened, 1e-2);

        grads.iter_mut().for_each(|grad| grad.fill(largest));
        assert!(sync.average(&mut grads)?.is_finite(), "{wire}");
        assert!((0.99..=1.0).contains(&(grads[2][999].into() / largest.into())), "{wire}");
    }
    Ok(())
}

#[test]
fn half_precision_gradients_average_on_every_wire_without_overflow() {
    testing::run(3, |group| {
        check_halves(group, f16::from_f32, f16::MAX)?;
        check_halves(group, bf16::from_f32, bf16::MAX)
    });
}

#[test]
fn tiny_and_huge_gradients_in_one_bucket_are_as_exact_as_any() {
    testing::run(3, |group| {
        let mut sync = GradSync::new(group, &[100; 3], Wire::F16)?;
        for scales in [[1e-12, 1e12, 1.0], [1e-30; 3], [3e38; 3]] {
            let mut grads = gradients(group.rank(), &[100; 3]);
            for (grad, scale) in grads.iter_mut().zip(scales) {
                grad.iter_mut().for_each(|value| *value *= scale);
            }
            let step = sync.average(&mut grads)?;
            assert!(step.is_finite());
            assert_combined(&grads, 3, 1e-3, |_, tensor| f64::from(scales[tensor]) / 3.0);
            assert_norm(&step, &grads, 1e-6);
        }
        Ok(())
    });
}

#[test]
fn one_rank_with_a_non_finite_gradient_makes_all_skip_that_step_alone() {
    testing::run(3, |group| {
        for (wire, _) in WIRES {
            let mut sync = GradSync::new(group, &[70, 3], wire)?;
            for value in [f32::NAN, f32::INFINITY, 1.0] {
                let mut grads = gradients(group.rank(), &[70, 3]);
                if group.rank() == 2 {
                    grads[0][69] = value;
                }
                let step = sync.average(&mut grads)?;
                assert_eq!(step.is_finite(), value.is_finite());
                assert_eq!(step.norm() == f64::INFINITY, !value.is_finite());
            }
        }
        Ok(())
    });
}

#[test]
fn a_fixed_scale_is_removed_again_and_reports_overflow() {
    testing::run(2, |group| {
        let mut sync = GradSync::new(group, &[1], Wire::F16)?;
        sync.set_fixed_scale(Some(2f32.powi(30)))?;
        let mut grads = [[2f32.powi(-40) * (1 + 2 * group.rank()) as f32]];
        assert!(sync.average(&mut grads)?.is_finite());
        assert_eq!(grads, [[2f32.powi(-39)]]);
        assert!(!sync.average(&mut [[1.0f32]])?.is_finite());
        sync.set_fixed_scale(None)?;
        assert!(sync.average(&mut [[1.0f32]])?.is_finite());
        Ok(())
    });
}

#[test]
fn the_loss_scale_is_divided_out_before_the_norm() -> Result<()> {
    let group = Group::solo();
    let mut sync = GradSync::new(&group, &[2], Wire::F16)?;
    sync.set_loss_scale(1024.0)?;
    let mut grads = [[3072.0f32, 4096.0]];
    let step = sync.average(&mut grads)?;
    assert_eq!((grads, step.norm()), ([[3.0, 4.0]], 5.0));
    assert_eq!((step.clip_factor(2.5), step.clip_factor(9.0)), (0.5, 1.0));
    Ok(())
}

#[test]
fn ranks_are_weighted_by_their_samples_and_one_without_any_is_ignored() {
    const SAMPLES: [usize; 3] = [5, 0, 2];
    testing::run(3, |group| {
        let (lengths, samples) = ([100, 7], SAMPLES[group.rank()]);
        for (wire, tolerance) in WIRES {
            let mut sync = GradSync::new(group, &lengths, wire)?;
            for overlapped in [false, true] {
                let mut grads = gradients(group.rank(), &lengths);
                if samples == 0 {
                    grads[0].fill(f32::NAN);
                }
                let step = if overlapped {
                    let mut backward = sync.begin_weighted(&mut grads, samples)?;
                    (0..2).try_for_each(|tensor| backward.ready(tensor))?;
                    backward.finish()?
                } else {
                    sync.average_weighted(&mut grads, samples)?
                };
                assert_eq!(step.samples(), 7);
                assert_combined(&grads, 3, tolerance, |rank, _| SAMPLES[rank] as f64 / 7.0);

                let step = sync.average_weighted(&mut grads, 0)?;
                assert_eq!((step.samples(), step.norm(), step.unused()), (0, 0.0, &[0, 1][..]));
                assert_combined(&grads, 3, 0.0, |_, _| 0.0);
            }
        }
        Ok(())
    });
}

#[test]
fn gradients_may_become_ready_in_a_different_order_on_each_rank() {
    for size in [1, 2, 3] {
        testing::run(size, |group| {
            for (wire, _) in WIRES {
                let mut sync = GradSync::new(group, &LENGTHS, wire)?;
                let mut expected = gradients(group.rank(), &LENGTHS);
                sync.average(&mut expected)?;
                for round in 0..2 {
                    let mut grads = gradients(group.rank(), &LENGTHS);
                    let mut backward = sync.begin(&mut grads)?;
                    let stride = [8, 1, 2, 4][group.rank() + round];
                    (1..=9).try_for_each(|turn| backward.ready(turn * stride % 9))?;
                    let step = backward.finish()?;
                    assert!(grads == expected && step.unused().is_empty());
                    assert_norm(&step, &grads, 1e-6);
                    assert_same_everywhere(group, &step, &grads)?;
                }
            }
            Ok(())
        });
    }
}

#[test]
fn marking_gradients_ready_waits_for_no_peer() {
    let report = Harness::threads(2).run(|me| {
        let group = me.join()?;
        let mut sync = GradSync::new(&group, &LENGTHS, Wire::F16)?;
        let mut grads = gradients(me.rank(), &LENGTHS);
        if me.rank() == 1 {
            me.wait_for("backward pass done");
        }
        let mut backward = sync.begin(&mut grads)?;
        (0..9).rev().try_for_each(|tensor| backward.ready(tensor))?;
        me.post("backward pass done");
        Ok(backward.finish()?.is_finite())
    });
    assert_eq!(report.values(), [true; 2]);
}

#[test]
fn a_missing_gradient_counts_as_zero_and_one_that_all_lack_is_unused() {
    let has = |rank, tensor| tensor != 5 && tensor != rank + 1;
    testing::run(3, move |group| {
        let mut sync = GradSync::new(group, &LENGTHS, Wire::F16)?;
        let mut grads = gradients(group.rank(), &LENGTHS);
        grads[5].fill(f32::NAN);
        let mut backward = sync.begin(&mut grads)?;
        for tensor in (0..9).rev() {
            if has(group.rank(), tensor) {
                backward.ready(tensor)?;
            } else if group.rank() == 0 {
                backward.missing(tensor)?;
            }
        }
        assert_eq!(backward.finish()?.unused(), [5]);
        assert_combined(&grads, 3, 2e-3, |rank, tensor| f64::from(has(rank, tensor)) / 3.0);
        Ok(())
    });
}

#[test]
fn accumulating_sends_nothing_and_keeps_what_only_an_early_batch_touched() {
    testing::run(2, |group| {
        let mut sync = GradSync::new(group, &[1, 1], Wire::F16)?;
        let mut grads = [[0.0f32]; 2];
        let mut backward = sync.begin(&mut grads)?;
        backward.gradient(0)?[0] += 4.0;
        // Any call in this loop would find no partner on the other rank.
        for _batch in 0..1 + 2 * group.rank() {
            backward.gradient(1)?[0] += 1.0;
        }
        backward.ready(1)?;
        assert!(backward.finish()?.unused().is_empty());
        assert_eq!(grads, [[4.0], [2.0]]);
        Ok(())
    });
}

#[track_caller]
fn assert_invalid<T>(result: Result<T>, text: &str) {
    match result {
        Err(Error::InvalidArgument(message)) => assert!(message.contains(text), "{message}"),
        other => panic!("expected {text:?}, got {:?}", other.map(drop)),
    }
}

#[test]
fn ranks_that_differ_in_layout_or_wire_all_get_an_error() {
    testing::run(3, |group| {
        let odd = group.rank() == 2;
        let lengths = if odd { [3, 5] } else { [5, 3] };
        assert_invalid(GradSync::new(group, &lengths, Wire::F16), "; rank 2 gave 2 tensors of 8");
        let wire = if odd { Wire::Bf16 } else { Wire::F16 };
        assert_invalid(GradSync::new(group, &[1], wire), "wire bf16");
        group.barrier()
    });
}

#[test]
fn wrong_arguments_are_refused_and_lose_nothing() {
    testing::run(2, |group| {
        assert_invalid(GradSync::new(group, &[usize::MAX, 1], Wire::F16), "more than any memory");
        assert_invalid(GradSync::new(group, &[], Wire::F32)?.set_fixed_scale(Some(1.0)), "is f32");
        let mut sync = GradSync::new(group, &[2, 1], Wire::F16)?;
        let mut grads = vec![vec![1.0f32; 2], vec![1.0; 2]];
        assert_invalid(sync.average(&mut grads[..1]), "made for 2 tensors, but was given 1");
        assert_invalid(sync.average(&mut grads), "gradient 1 has 2 elements");
        for scale in [0.0, -1.0, f32::NAN, f32::INFINITY] {
            assert_invalid(sync.set_loss_scale(scale), "positive and finite");
        }
        grads[1].pop();
        assert_invalid(sync.average_weighted(&mut grads, usize::MAX), "more than the limit");

        let mut backward = sync.begin(&mut grads)?;
        assert_invalid(backward.ready(2), "no gradient 2");
        backward.ready(1)?;
        assert_invalid(backward.ready(1), "already final");
        assert_invalid(backward.gradient(1), "already final");
        backward.gradient(0)?.push(0.0);
        assert_invalid(backward.ready(0), "resized");
        backward.gradient(0)?.pop();
        backward.finish()?;
        assert_eq!(grads.concat(), [1.0; 3]);
        Ok(())
    });
}

#[test]
fn a_model_without_elements_has_a_finite_step() {
    testing::run(2, |group| {
        for lengths in [&[][..], &[0, 0]] {
            let mut sync = GradSync::new(group, lengths, Wire::F16)?;
            let mut grads = gradients(0, lengths);
            assert_eq!(sync.average(&mut grads)?.norm(), 0.0);
            assert_eq!(sync.begin(&mut grads)?.finish()?.norm(), 0.0);
        }
        Ok(())
    });
}

#[test]
fn ranks_out_of_step_get_a_mismatch_instead_of_a_wrong_mean() {
    let slips: [fn(&mut GradSync) -> Result<()>; 3] = [
        |sync| sync.set_loss_scale(2.0),
        |sync| sync.set_fixed_scale(Some(1.0)),
        |sync| sync.begin(&mut [[1.0f32]]).map(drop),
    ];
    for slip in slips {
        testing::run(2, move |group| {
            let mut sync = GradSync::new(group, &[1], Wire::F16)?;
            if group.rank() == 1 {
                slip(&mut sync)?;
            }
            let error = sync.average(&mut [[1.0f32]]).unwrap_err();
            assert!(matches!(error.cause(), Some(Cause::Mismatch { .. })), "{error}");
            Ok(())
        });
    }
}

#[test]
fn a_step_that_all_ranks_drop_half_way_does_not_disturb_the_next() {
    testing::run(2, |group| {
        let mut sync = GradSync::new(group, &LENGTHS, Wire::F16)?;
        let mut grads = gradients(group.rank(), &LENGTHS);
        sync.begin(&mut grads)?.ready(8)?;
        let mut backward = sync.begin(&mut grads)?;
        (0..9).try_for_each(|tensor| backward.ready(tensor))?;
        backward.finish()?;
        assert_combined(&grads, 2, 2e-3, |_, _| 0.5);
        Ok(())
    });
}

#[test]
fn a_rank_that_dies_in_mid_step_is_named() {
    let report = Harness::processes(2).run(|me| {
        let group = me.join()?;
        let mut sync = GradSync::new(&group, &LENGTHS, Wire::F16)?;
        let mut grads = gradients(me.rank(), &LENGTHS);
        let mut backward = sync.begin(&mut grads)?;
        backward.ready(8)?;
        if me.rank() == 1 {
            me.die();
        }
        backward.finish().map(drop)
    });
    assert_eq!(report.failure(0).blamed(), [1]);
}

#[test]
fn steps_fail_once_the_group_is_destroyed() -> Result<()> {
    let group = Group::solo();
    let mut sync = GradSync::new(&group, &[1], Wire::F16)?;
    group.destroy()?;
    assert!(matches!(sync.average(&mut [[1.0f32]]), Err(Error::Destroyed)));
    assert!(matches!(sync.begin(&mut [[1.0f32]])?.finish(), Err(Error::Destroyed)));
    Ok(())
}

#[test]
fn many_nodes_do_not_lose_the_last_terms_of_a_sum() {
    // A ring of this length comes out several percent low.
    Harness::threads(67).configure(|_, builder| builder.shared_memory(false)).run_all(|group| {
        let value = |at: usize| 1.1 * (1 << (at % 5)) as f32;
        let mut grads = [(0..40_001).map(value).collect::<Vec<_>>()];
        GradSync::new(group, &[40_001], Wire::Bf16)?.average(&mut grads)?;
        assert!(
            grads[0].iter().enumerate().all(|(at, mean)| (mean / value(at) - 1.0).abs() < 0.01)
        );
        Ok(())
    });
}

#[test]
fn a_steps_sample_count_does_not_pair_with_a_users_all_reduce() {
    testing::run(2, |group| {
        let mut sync = GradSync::new(group, &[1], Wire::F32)?;
        let outcome = match group.rank() {
            0 => group.all_reduce(&mut [1_u64], allhands::ReduceOp::Sum),
            _ => sync.average_weighted(&mut [[1.0_f32]], 5).map(drop),
        };
        assert!(outcome.unwrap_err().to_string().contains("differs"));
        Ok(())
    });
}
