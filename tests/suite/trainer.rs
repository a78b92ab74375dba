//! Shards, metrics, votes, sections and loss scaling.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use allhands::testing::{self, Harness};
use allhands::train::{LossScaler, Metrics, Moments, Per, Shard};
use allhands::{Error, GradSync, Group, Result, Wire};

use self::common::data::Dataset;
use self::common::model::Model;

#[path = "../../examples/common/mod.rs"]
mod common;

#[track_caller]
fn assert_says<T>(result: Result<T>, text: &str) {
    let message = result.err().expect("the call should fail").to_string();
    assert!(message.contains(text), "{message}");
}

#[test]
fn one_two_and_three_ranks_train_the_same_weights() {
    let train = |group: &Group| {
        let data = Dataset::digits();
        let mut model = Model::new(data.features, group.rank() as u64);
        model.weights.iter_mut().try_for_each(|tensor| group.broadcast(tensor, 0))?;
        let mut sync = GradSync::new(group, &model.lengths(), Wire::F32)?;
        let mut grads = model.zeros();
        // Batches of 64 split unevenly three ways, and the last has one row.
        for rows in Shard::shuffled(group, 1025, 7, 0).batches(64)? {
            model.backward(&data, rows, &mut grads);
            sync.average_weighted(&mut grads, rows.len())?;
            model.update(&grads, 0.05);
        }
        Ok(model.weights.concat())
    };
    let distance =
        |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
    let alone = testing::run(1, train).remove(0);
    assert!(distance(&alone, &Model::new(64, 0).weights.concat()) > 0.05);
    for size in [2, 3] {
        let replicas = testing::run(size, train);
        assert!(replicas.iter().all(|replica| *replica == replicas[0]));
        assert!(distance(&replicas[0], &alone) < 1e-5, "{}", distance(&replicas[0], &alone));
    }
}

#[test]
fn the_ranks_parts_of_a_batch_are_the_batch_of_one_process() {
    testing::run(3, |group| {
        for (total, batch) in [(0, 4), (2, 4), (10, 1), (10, 4), (12, 6), (50, usize::MAX)] {
            let whole = Shard::shuffled(&Group::solo(), total, 1, 2);
            let shard = Shard::shuffled(group, total, 1, 2);
            assert_eq!(shard.batches(batch)?.len(), total.div_ceil(batch));
            for (part, expected) in shard.batches(batch)?.zip(whole.rows().chunks(batch)) {
                let mut rows = group.all_gather_values(&part.to_vec())?.concat();
                let mut expected = expected.to_vec();
                rows.sort_unstable();
                expected.sort_unstable();
                assert_eq!(rows, expected);
            }
        }
        assert_says(Shard::new(group, 5).batches(0), "at least one row");
        Ok(())
    });
}

#[test]
fn the_order_depends_on_seed_and_epoch_and_never_changes() {
    let order = |seed, epoch| Shard::shuffled(&Group::solo(), 10, seed, epoch).rows().to_vec();
    // A run that resumes from a checkpoint depends on it.
    assert_eq!(order(1, 0), [5, 6, 1, 8, 7, 4, 3, 9, 0, 2]);
    assert!(order(1, 0) != order(1, 1) && order(1, 0) != order(2, 0) && order(1, 0) != order(0, 1));
}

#[test]
fn results_come_back_in_dataset_order() {
    testing::run(3, |group| {
        for total in [0, 2, 10] {
            let shard = Shard::shuffled(group, total, 3, 0);
            let results = shard.rows().iter().map(|&row| "x".repeat(row)).collect();
            let expected: Vec<_> = (0..total).map(|row| "x".repeat(row)).collect();
            assert_eq!(shard.gather(group, results)?, expected);
        }
        Ok(())
    });
}

#[test]
fn shards_that_do_not_fit_together_are_an_error_on_every_rank() {
    testing::run(2, |group| {
        let rank = group.rank();
        assert_says(
            Shard::new(group, 4).gather(group, vec![0; 2 + rank]),
            "rank 1 gave 3 results for its 2 rows",
        );
        assert_says(
            Shard::new(group, 4 + rank).gather(group, vec![0; 2]),
            "4 rows on rank 0, but 5",
        );
        assert_says(
            Shard::shuffled(group, 40, rank as u64, 0).gather(group, vec![0; 20]),
            "shards differ in group, seed or epoch",
        );
        Ok(())
    });
}

#[test]
fn metrics_merge_when_ranks_hold_different_names_or_none() {
    let merged = testing::run(3, |group| {
        let mut metrics = Metrics::new();
        match group.rank() {
            0 => metrics.add("loss", 9.0, 3),
            1 => metrics.add("loss", f32::NAN, 0),
            _ => [("loss", 1.0), ("recall", 0.5)]
                .into_iter()
                .for_each(|(name, v)| metrics.record(name, v)),
        }
        metrics.merged(group)
    });
    for metrics in merged {
        assert_eq!(
            (metrics.mean("loss"), metrics.sum("loss"), metrics.count("loss")),
            (Some(2.5), 10.0, 4)
        );
        assert_eq!((metrics.mean("other"), metrics.count("other")), (None, 0));
        assert_eq!(format!("{metrics:.1}"), "loss 2.5, recall 0.5");
    }
}

#[test]
fn moments_merge_exactly_even_far_from_zero() {
    testing::run(3, |group| {
        let rows = [&[1.0, 2.0, 3.0][..], &[], &[6.0]][group.rank()];
        let values: Vec<f64> = rows.iter().flat_map(|row| [1e9 + row, -2.0 * row]).collect();
        let merged = Moments::of(&values, 2)?.merged(group)?;
        assert_eq!(merged.count(), 4);
        let actual = [merged.mean(), merged.variance()].concat();
        for (actual, expected) in actual.into_iter().zip([1e9 + 3.0, -6.0, 3.5, 14.0]) {
            assert!((actual - expected).abs() < 1e-6, "{actual} for {expected}");
        }
        let (count, mean) = [(1, 0.0f32), (0, f32::NAN), (1, 4.0)][group.rank()];
        assert_eq!(
            Moments::new(count, &[mean], &[1.0])?.merged(group)?,
            Moments::new(2, &[2.0], &[5.0])?
        );
        assert_says(Moments::of(&[1.0; 3], 2), "not rows of 2 channels");
        assert_says(Moments::new(1, &[1.0], &[]), "1 means, but 0 variances");
        Ok(())
    });
}

#[test]
fn serde_values_of_any_size_are_gathered_and_broadcast() {
    let value =
        |rank: usize| BTreeMap::from([(rank.to_string(), vec![rank as u8; rank * 100_000])]);
    testing::run(3, move |group| {
        let (mut ours, all) = (value(group.rank()), (0..3).map(value).collect::<Vec<_>>());
        assert!(group.all_gather_values(&ours)? == all);
        assert!(group.gather_values(&ours, 1)? == (group.rank() == 1).then_some(all));
        assert_eq!(group.all_gather_values(&())?.len(), 3);
        assert_says(group.gather_values(&ours, 3), "root");
        assert_says(group.broadcast_value(&mut ours, 3), "root");
        group.broadcast_value(&mut ours, 2)?;
        assert!(ours == value(2));
        Ok(())
    });
}

#[test]
fn a_value_that_cannot_travel_is_an_error_on_every_rank() {
    use std::os::unix::ffi::OsStringExt;
    testing::run(2, |group| {
        // Only UTF-8 paths can be serialized.
        let name = std::ffi::OsString::from_vec(vec![[b'a', 0xff][group.rank()]]);
        assert_says(
            group.all_gather_values(&std::path::PathBuf::from(name)),
            "rank 1 could not encode",
        );
        match group.rank() {
            0 => assert_says(group.all_gather_values(&1_u32), "with u32, but rank 1 has another"),
            _ => assert_says(group.all_gather_values(&1_i32), "with i32, but rank 0 has another"),
        }
        group.barrier()
    });
}

#[test]
fn votes_agree_everywhere() {
    testing::run(3, |group| {
        let one = group.rank() == 1;
        assert_eq!([group.any(one)?, group.any(false)?], [true, false]);
        assert_eq!([group.all(!one)?, group.all(true)?], [false, true]);
        Ok(())
    });
}

#[test]
fn ranks_with_different_numbers_of_batches_finish_the_epoch() {
    let means = testing::run(3, |group| {
        let mut sync = GradSync::new(group, &[1], Wire::F32)?;
        let batches = [&[2.0f32, 5.0, 7.0][..], &[], &[4.0]][group.rank()];
        let mut means = Vec::new();
        for batch in group.lockstep(batches) {
            let batch = batch?;
            let mut grads = [[batch.copied().unwrap_or(f32::NAN)]];
            sync.average_weighted(&mut grads, batch.iter().len())?;
            means.push(grads[0][0]);
        }
        Ok(means)
    });
    assert_eq!(means, [[3.0, 5.0, 7.0]; 3]);
}

#[test]
fn lockstep_ends_after_an_error() -> Result<()> {
    let group = Group::solo();
    let handle = group.handle();
    group.destroy()?;
    assert!(matches!(handle.lockstep(0..).collect::<Vec<_>>()[..], [Err(Error::Destroyed)]));
    Ok(())
}

#[test]
fn main_first_runs_the_others_after_the_main_rank() {
    for per in [Per::Job, Per::Host] {
        let turns = Arc::new(AtomicUsize::new(0));
        let turns = testing::run(3, move |group| {
            group.main_first(per, || {
                if group.rank() == 0 {
                    thread::sleep(Duration::from_millis(50));
                }
                Ok::<_, Error>(turns.fetch_add(1, Ordering::Relaxed))
            })
        });
        assert!(matches!(turns[..], [0, 1, 2] | [0, 2, 1]), "{turns:?}");
    }
}

#[test]
fn a_section_per_host_runs_on_the_first_rank_of_each() {
    let Some(network) = crate::harness::network(2) else { return };
    let harness = Harness::processes(4).on(&network, &[0, 0, 1, 1]);
    let workers = harness.run_all(|group| {
        let work = |per| group.main_only(per, || Ok::<_, Error>(())).map(|done| done.is_some());
        Ok((work(Per::Job)?, work(Per::Host)?))
    });
    assert_eq!(workers, [(true, true), (false, false), (false, true), (false, false)]);
}

#[test]
fn a_section_may_outlast_the_groups_deadline() {
    let results = testing::run(2, |group| {
        group.barrier()?;
        group.with_timeout(Some(Duration::from_secs(2))).main_only(Per::Job, || {
            thread::sleep(Duration::from_secs(3));
            Ok::<_, Error>(7)
        })
    });
    assert_eq!(results, [Some(7), None]);
}

#[test]
fn an_error_in_a_section_reaches_every_rank_and_the_group_goes_on() {
    testing::run(3, |group| {
        for culprit in [0, 2] {
            let mut ran = false;
            let result = group.main_first(Per::Job, || {
                ran = true;
                if group.rank() == culprit { Err("the disk is full") } else { Ok(()) }
            });
            let Err(Error::Section { peer, message }) = result else { panic!("{result:?}") };
            assert_eq!((peer.rank, &*message), (culprit, "the disk is full"));
            assert_eq!(ran, culprit != 0 || group.rank() == 0);
        }
        assert_says(group.main_only(Per::Job, || group.barrier()), "inside a section");
        let per = if group.rank() == 1 { Per::Host } else { Per::Job };
        assert_says(
            group.main_only(per, || Ok::<_, Error>(())),
            "rank 1 called main_only(Per::Host)",
        );
        group.barrier()
    });
}

#[test]
fn waiters_learn_that_the_main_rank_died_in_its_section() {
    let report = Harness::processes(3)
        .run(|me| me.join()?.main_first(Per::Job, || -> Result<()> { me.die() }));
    assert_eq!([report.failure(1).blamed(), report.failure(2).blamed()], [[0], [0]]);
}

#[test]
fn every_rank_skips_and_grows_the_loss_scale_together() {
    let histories = testing::run(3, |group| {
        let mut sync = GradSync::new(group, &[1], Wire::F16)?;
        let mut scaler = LossScaler::new(15, 2);
        let mut history = Vec::new();
        for _ in 0..7 {
            // Only rank 1's gradient overflows, and only at a scale of 2^15.
            let gradient = [0.5, 2.0, 0.5][group.rank()];
            let mut grads = [[allhands::f16::from_f32(gradient * scaler.scale())]];
            sync.set_loss_scale(scaler.scale())?;
            let applied = scaler.update(&sync.average(&mut grads)?);
            assert!(!applied || grads[0][0].to_f32() == 1.0);
            history.push((applied, scaler.scale().log2() as i32));
        }
        Ok(history)
    });
    let cycle = [(false, 14), (true, 14), (true, 15)];
    assert_eq!(histories, [&cycle.repeat(3)[..7]; 3]);
}

#[test]
fn shards_that_overlap_are_not_gathered() {
    testing::run(2, |group| {
        let whole = Shard::new(&allhands::Group::solo(), 2);
        let error = whole.gather(group, vec![group.rank(); 2]).unwrap_err();
        assert!(error.to_string().contains("rank 1 has row 0 too"), "{error}");
        Ok(())
    });
}
