//! The CUDA benchmarks. Without a GPU they say so and end.
//!
//! - `copy`, `ranged` and `fixed`, under criterion: a `GradSync` step on a group of one, where NCCL
//!   has nothing to do, beside a device-to-device copy. Throughput counts bytes read and written.
//! - `nccl`: collectives beside raw NCCL calls, with ranks as processes.
//!
//! `--gpus` prints the number of GPUs, and `--models` the tensors for `torch_baseline.py`.

#[path = "../models/mod.rs"]
mod models;
mod nccl;

use std::env;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use allhands::{CudaGroup, GradSync, Group, Result, Wire, cuda, launch};
use criterion::{Criterion, SamplingMode, Throughput};

fn models() -> [(&'static str, Vec<usize>); 3] {
    [("resnet50", models::resnet50()), ("gpt2", models::gpt2()), ("tiny", models::tiny())]
}

/// The time of `iterations` calls of `step`, from an idle stream to an idle stream.
fn time(cuda: &CudaGroup, iterations: u64, mut step: impl FnMut() -> Result<()>) -> Duration {
    let mut run = || -> Result<_> {
        step()?;
        cuda.stream().synchronize()?;
        let start = Instant::now();
        (0..iterations).try_for_each(|_| step())?;
        cuda.stream().synchronize()?;
        Ok(start.elapsed())
    };
    run().expect("the step should succeed")
}

fn buckets(criterion: &mut Criterion, cuda: &CudaGroup, name: &str, lengths: &[usize]) {
    let (stream, elements) = (cuda.stream(), lengths.iter().sum::<usize>());
    let filled = |len: usize| {
        let values: Vec<_> = (0..len).map(|at| (at % 1009) as f32 * 1e-5 - 5e-3).collect();
        stream.clone_htod(&values).expect("the GPU should have room")
    };
    let mut group = criterion.benchmark_group(format!("cuda/{name}"));
    group.sampling_mode(SamplingMode::Flat);

    let mut buffers = None;
    group.throughput(Throughput::BytesDecimal(8 * elements as u64));
    group.bench_function("copy", |bencher| {
        let (from, to) = buffers.get_or_insert_with(|| (filled(elements), filled(elements)));
        bencher
            .iter_custom(|iterations| time(cuda, iterations, || Ok(stream.memcpy_dtod(from, to)?)));
    });

    // Packing and unpacking move 6 bytes of each element, and measuring reads 4 more.
    let mut model = None;
    for (scale, fixed, bytes) in [("ranged", None, 16), ("fixed", Some(1.0), 12)] {
        group.throughput(Throughput::BytesDecimal(bytes * elements as u64));
        // Queued steps show the kernels' bandwidth. A trainer also waits for each finite flag.
        for (waiting, waits) in [("queued", false), ("waited", true)] {
            group.bench_function(format!("{scale}/{waiting}"), |bencher| {
                let (sync, grads) = model.get_or_insert_with(|| {
                    let sync =
                        GradSync::new(cuda, lengths, Wire::F16).expect("the GPU should have room");
                    (sync, lengths.iter().map(|&len| filled(len)).collect::<Vec<_>>())
                });
                sync.set_fixed_scale(fixed).expect("the scale is valid");
                let mut step = || {
                    sync.start_average(grads)?;
                    assert!(!waits || sync.finish_average()?.is_finite());
                    Ok(())
                };
                bencher.iter_custom(|iterations| time(cuda, iterations, &mut step));
            });
        }
    }
    group.finish();
}

fn main() -> Result<ExitCode> {
    let has = |word: &str| env::args().any(|argument| argument == word);
    if launch::is_rank() {
        nccl::compare()?;
    } else if has("--gpus") {
        println!("{}", cuda::device_count());
    } else if has("--models") {
        for (name, lengths) in models() {
            println!(
                "{name} {}",
                lengths.iter().map(usize::to_string).collect::<Vec<_>>().join(" ")
            );
        }
    } else if let Err(error) = cuda::open(0) {
        eprintln!("SKIPPED the CUDA benchmarks: {error}");
    } else {
        let group = Group::solo();
        let cuda = group.attach_cuda(0)?;
        println!("GPU 0 is {}", cuda.stream().context().name()?);
        let mut criterion = Criterion::default()
            .sample_size(10)
            .warm_up_time(Duration::from_millis(200))
            .measurement_time(Duration::from_millis(500))
            .configure_from_args();
        for (name, lengths) in models() {
            buckets(&mut criterion, &cuda, name, &lengths);
        }
        group.destroy()?;
        // `cargo bench` passes this. Under `cargo test`, each benchmark only has to run.
        return nccl::launch(has("--bench"));
    }
    Ok(ExitCode::SUCCESS)
}
