//! Destroy, with NCCL at its worst.

use std::time::Duration;
use std::{fs, thread};

use allhands::testing::Outcome;
use allhands::{CudaError, Error, GradSync, Group, ReduceOp, Wire};

use super::{
    attach, counter, download, gpus, inject, join, real_gpus, stand_in, start_sum, upload,
};

#[test]
fn destroy_finishes_calls_in_flight_and_rank_0_goes_on_alone() {
    let report = gpus(3).env("STANDIN_FAULTS", "slow-streams").run(|me| {
        let (group, cuda) = join(me)?;
        let (mut sync, mut data) =
            (GradSync::new(&cuda, &[1], Wire::F32)?, [upload(&cuda, &[1.0_f32])]);
        let works = (0..5)
            .map(|_| cuda.all_reduce(&mut data[0], ReduceOp::Sum))
            .collect::<Result<Vec<_>, _>>()?;
        group.destroy()?;
        works.iter().try_for_each(|work| work.wait().and_then(|()| work.order(cuda.stream())))?;
        assert!(matches!(cuda.barrier(), Err(Error::Destroyed)));
        assert!(matches!(sync.average(&mut data), Err(Error::Destroyed)));
        if me.rank() == 0 {
            (1..3).for_each(|rank| me.wait_for_end(rank));
            let alone = Group::solo();
            alone.attach_cuda(cuda.stream())?.all_reduce(&mut data[0], ReduceOp::Sum)?.wait()?;
            alone.destroy()?;
        }
        Ok(download(&cuda, &data[0])[0])
    });
    assert_eq!(report.values(), [243.0; 3]);
}

#[test]
fn destroy_aborts_a_call_that_peers_never_make_and_leaves_the_device_usable() {
    let report = gpus(3).run(|me| {
        let (group, cuda) = join(me)?;
        if me.rank() > 0 {
            me.wait_for_end(0);
            return cuda.barrier()?.wait();
        }
        start_sum(&cuda)?;
        let outcome = group.destroy();
        assert_eq!(download(&cuda, &upload(&cuda, &[5_u8])), [5]);
        outcome
    });
    for rank in 0..3 {
        assert_eq!(report.failure(rank).assert_says("with a call in flight").blamed(), [0]);
    }
}

#[test]
fn an_abort_that_never_returns_is_abandoned() {
    let Some(harness) = stand_in(3) else { return };
    let report = harness.env("STANDIN_FAULTS", "abort-hangs").run(|me| {
        let (group, cuda) = join(me)?;
        if me.rank() == 1 {
            me.die();
        }
        assert!(start_sum(&cuda).and_then(|work| work.wait()).is_err());
        let outcome = group.destroy();
        assert!(matches!(outcome, Err(Error::Cuda(CudaError::Stuck { .. }))), "{outcome:?}");
        outcome
    });
    report.failure(0).assert_says("GPU 0 may be unusable");
    report.failure(2).assert_says("GPU 2 may be unusable");
}

#[test]
fn a_healthy_communicator_that_is_slow_to_end_is_no_error() {
    let Some(harness) = stand_in(2) else { return };
    let harness = harness.rank_env(0, "STANDIN_FAULTS", "finalize-hangs").rank_env(
        1,
        "STANDIN_FAULTS",
        "destroy-hangs",
    );
    let report = harness.run(|me| {
        let (group, cuda) = join(me)?;
        start_sum(&cuda)?.wait()?;
        group.destroy()?;
        drop(cuda);
        // Once NCCL lets go, the abandoned thread frees everything.
        inject(c"");
        while counter("live") > 0 {
            thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    });
    report.values();
}

#[test]
fn two_communicators_with_work_pending_and_a_dead_peer_end_in_either_order() {
    let report = gpus(3).run(|me| {
        let (whole, first) = join(me)?;
        let (part, second) = first.split(Some(0), 0)?.unwrap();
        let second = second.on(&first.stream().context().new_stream()?);
        if me.rank() == 2 {
            (0..2).for_each(|rank| me.wait_for(&format!("queued {rank}")));
            me.die();
        }
        let works = [first.barrier()?, second.barrier()?];
        me.post(&format!("queued {}", me.rank()));
        me.wait_for_end(2);
        for group in if me.rank() == 0 { [whole, part] } else { [part, whole] } {
            assert_eq!(
                group.destroy().unwrap_err().cause().map(|cause| cause.ranks()),
                Some(vec![2])
            );
        }
        assert!(works.iter().all(|work| work.wait().is_err()));
        Ok(first.stream().context().synchronize()?)
    });
    report.value(0);
    report.value(1);
}

#[test]
fn an_abort_or_a_failure_during_initialisation_ends_it_on_all_ranks_without_a_leak() {
    for (fault, text) in [("init-hangs", "enough"), ("init-fails", "NCCL error 2")] {
        let Some(harness) = stand_in(3) else { return };
        let report = harness.rank_env(1, "STANDIN_FAULTS", fault).run(move |me| {
            let group = me.join()?;
            let handle = group.abort_handle();
            if (me.rank(), fault) == (1, "init-hangs") {
                thread::spawn(move || {
                    while counter("communicators") == 0 {
                        thread::sleep(Duration::from_millis(1));
                    }
                    handle.abort("enough");
                });
            }
            let outcome = attach(&group).map(drop);
            group.destroy().unwrap();
            assert_eq!(counter("live"), 0);
            outcome
        });
        for rank in 0..3 {
            assert_eq!(report.failure(rank).assert_says(text).blamed(), [1]);
        }
    }
}

#[test]
fn a_panic_aborts_the_calls_in_flight() {
    let report = gpus(3).allow_panics().run(|me| {
        let (_group, cuda) = join(me)?;
        if me.rank() == 0 {
            start_sum(&cuda)?;
            panic!("out of data");
        }
        me.wait_for_end(0);
        start_sum(&cuda)?.wait()
    });
    assert_eq!(*report.outcome(0), Outcome::Panicked("out of data".to_owned()));
    assert_eq!(report.failure(1).assert_says("panicked").blamed(), [0]);
}

#[test]
fn forming_and_ending_groups_leaves_descriptors_threads_and_device_memory_flat() {
    // A real communicator takes about a second to make.
    let rounds = if real_gpus().is_some() { 8 } else { 1000 };
    let report = gpus(2).deadline(Duration::from_secs(600)).run(move |_| {
        let stream = attach(&Group::from_env()?)?.stream().clone();
        let usage = || {
            let entries = |folder| fs::read_dir(folder).unwrap().count() as i64;
            let device = match real_gpus() {
                // Other ranks may share the GPU, so its free memory says little.
                Some(_) => 0,
                None => counter("live"),
            };
            [entries("/proc/self/fd"), entries("/proc/self/task"), device]
        };
        let mut baseline = [0; 3];
        for round in 0..rounds {
            let group = Group::from_env()?;
            let cuda = group.attach_cuda(&stream)?;
            GradSync::new(&cuda, &[9], Wire::F16)?.average(&mut [upload(&cuda, &[1.0_f32; 9])])?;
            group.destroy()?;
            drop(cuda);
            if round == 1 {
                baseline = usage();
            }
        }
        // Threads that nobody joins take a moment to go.
        let is_flat = || usage().iter().zip(baseline).all(|(now, before)| *now <= before);
        (0..1000).take_while(|_| !is_flat()).for_each(|_| thread::sleep(Duration::from_millis(20)));
        assert!(is_flat(), "from {baseline:?} to {:?}", usage());
        Ok(())
    });
    report.values();
}

#[test]
fn a_dropped_gradsync_gives_its_memory_back() {
    let Some(harness) = stand_in(1) else { return };
    let report = harness.run(|me| {
        let (group, cuda) = join(me)?;
        for round in 1..=50 {
            GradSync::new(&cuda, &[round], Wire::F16)?;
        }
        assert!(counter("live") < 25);
        let sync = GradSync::new(&cuda, &[1], Wire::F16)?;
        group.destroy()?;
        // Destroy frees even what is still held. Only the handles' reference to the context remains.
        assert_eq!(counter("live"), 1);
        drop((sync, cuda));
        Ok(counter("live"))
    });
    assert_eq!(report.values(), [0]);
}
