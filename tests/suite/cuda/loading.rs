//! Finding the libraries, and what the ranks say when one of them cannot attach.

use std::path::{Path, PathBuf};
use std::{env, fs};

use allhands::testing::Harness;
use allhands::{CudaError, Error, Group, cuda};

use super::{attach, counter, gpus, skip, stand_in};

fn is_mapped(name: &str) -> bool {
    fs::read_to_string("/proc/self/maps").unwrap().contains(name)
}

/// The text of each rank's error, once the group has shown that it still works.
fn refusals(harness: Harness, ordinal: fn(usize) -> usize) -> Vec<String> {
    harness.run_all(move |group| {
        let error = group.attach_cuda(ordinal(group.rank())).unwrap_err();
        group.barrier().map(|()| error.to_string())
    })
}

#[test]
fn a_host_group_never_loads_cuda() {
    gpus(2).run_all(|group| {
        group.barrier()?;
        assert!(!is_mapped("libcuda") && !is_mapped("libnccl"));
        attach(group).map(|_| assert!(is_mapped("libcuda")))
    });
}

#[test]
fn a_missing_driver_is_a_typed_error() {
    let report = Harness::processes(1).run_all(|group| {
        let has_driver = !matches!(cuda::survey().driver, Err(CudaError::NoDriver(_)));
        if !has_driver {
            assert!(matches!(group.attach_cuda(0), Err(Error::Cuda(CudaError::NoDriver(why))) if why.contains("libcuda.so.1")));
            assert_eq!(cuda::device_count(), 0);
        }
        Ok(has_driver)
    });
    if report[0] {
        skip("this machine has a driver");
    }
}

#[test]
fn two_ranks_on_one_gpu_are_named_unless_nccl_allows_it() {
    let harness = (0..3).fold(gpus(3), |harness, rank| {
        harness.rank_env(rank, "NCCL_HOSTID", if rank == 1 { "b" } else { "a" })
    });
    for text in refusals(harness, |_| 0) {
        assert!(text.starts_with("ranks 0, 2 share one GPU (GPU-"), "{text}");
    }
    let Some(harness) = stand_in(2) else { return };
    harness
        .env("NCCL_MULTI_RANK_GPU_ENABLE", "1")
        .run_all(|group| group.attach_cuda(0)?.barrier()?.wait());
}

#[test]
fn one_ranks_trouble_is_every_ranks_error() {
    for (variable, value, text) in [
        ("CUDA_VISIBLE_DEVICES", "5", "there is no GPU 1: this process sees 1"),
        ("CUDA_VISIBLE_DEVICES", "-1", "no CUDA-capable device"),
        ("STANDIN_FAULTS", "out-of-memory", "out of memory"),
        ("STANDIN_FAULTS", "old-nccl", "is version 2.18.5, but 2.22.0 or later is needed"),
        ("NCCL_COMM_BLOCKING", "1", "NCCL_COMM_BLOCKING is set"),
    ] {
        let Some(harness) = stand_in(3) else { return };
        for (rank, error) in
            refusals(harness.rank_env(1, variable, value), |rank| rank).iter().enumerate()
        {
            assert!(
                error.contains(text) && error.starts_with("rank 1 (host") == (rank != 1),
                "{error}"
            );
        }
    }
}

#[test]
fn different_releases_of_nccl_are_refused() {
    let Some(harness) = stand_in(3) else { return };
    for error in refusals(harness.rank_env(2, "STANDIN_FAULTS", "nccl-2.26"), |rank| rank) {
        assert!(error.ends_with("ranks 0-1 loaded 2.30.7; rank 2 loaded 2.26.2"), "{error}");
    }
}

#[test]
fn an_explicit_path_that_is_not_nccl_is_a_typed_error() {
    for (path, text) in [
        ("/nowhere/libnccl.so.2", "no NCCL: /nowhere/libnccl.so.2"),
        ("libc.so.6", "libc.so.6 has no ncclGetVersion"),
    ] {
        let errors = Harness::processes(1)
            .env("ALLHANDS_NCCL", path)
            .run_all(|_| Ok(cuda::survey().nccl.unwrap_err().to_string()));
        assert!(errors[0].starts_with(text), "{errors:?}");
    }
}

#[test]
fn the_survey_lists_the_visible_gpus_without_touching_them() {
    let Some(harness) = stand_in(1) else { return };
    harness.env("CUDA_VISIBLE_DEVICES", "4,2").run_all(|_| {
        let survey = cuda::survey();
        let (driver, nccl) = (survey.driver?, survey.nccl?);
        assert_eq!((&*driver.version, &*nccl.version, driver.gpus.len()), ("13.0", "2.30.7", 2));
        assert_eq!(driver.gpus[1].uuid, "GPU-a2a2a2a2-a2a2-a2a2-a2a2-a2a2a2a2a2a2");
        assert_eq!((cuda::device_count(), counter("touched")), (2, 0));
        Ok(())
    });
}

/// `scripts/test.d/cuda` installs the package and runs this.
#[test]
#[ignore = "needs NVIDIA's NCCL package in the Python environment that ALLHANDS_TEST_VENV names"]
fn nvidias_package_is_found_and_loaded_without_a_driver_too() {
    let venv = PathBuf::from(env::var_os("ALLHANDS_TEST_VENV").expect("ALLHANDS_TEST_VENV"));
    let found = Harness::processes(1).env("VIRTUAL_ENV", &venv).run_all(|_| {
        let nccl = cuda::survey().nccl?;
        let attached = Group::solo().attach_cuda(0).map(drop);
        assert!(
            matches!(attached, Ok(()) | Err(Error::Cuda(CudaError::NoDriver(_)))),
            "{attached:?}"
        );
        Ok((nccl.path, nccl.version))
    });
    let (path, version) = &found[0];
    assert!(
        path.starts_with(&venv) && path.ends_with(Path::new("nvidia/nccl/lib/libnccl.so.2")),
        "{path:?}"
    );
    assert_eq!(version, "2.28.9");

    // With a driver that it cannot use, the real library's own refusal comes through.
    let Some(harness) = stand_in(2) else { return };
    let harness = harness
        .env("ALLHANDS_NCCL", path)
        .env("NCCL_SOCKET_IFNAME", "lo")
        .env("NCCL_RAS_ENABLE", "0");
    let report = harness.run(|me| attach(&me.join()?).map(drop));
    for rank in 0..2 {
        report.failure(rank).assert_says("ncclCommInitRankConfig failed with NCCL error 1");
    }
}
