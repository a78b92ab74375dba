//! `GradSync` on host memory, beside one plain copy of the same gradients.
//!
//! - `pack_unpack`: a group of one, which packs and unpacks but has nothing to add.
//! - `average`: a whole step on 2 and 3 ranks.
//! - `overlap`: how much of the averaging a backward pass hides.

mod models;

use std::hint::black_box;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use allhands::{GradSync, Group, Result, Wire};
use criterion::{Criterion, SamplingMode, Throughput, criterion_group, criterion_main};
use models::{gpt2, resnet50, tiny};

fn gradients(lengths: &[usize]) -> Vec<Vec<f32>> {
    let tensor = |&len| (0..len).map(|at| (at % 1009) as f32 * 1e-5 - 5e-3).collect();
    lengths.iter().map(tensor).collect()
}

type Step<'a> = &'a (dyn Fn(&mut GradSync, &mut [Vec<f32>]) -> Result<()> + Sync);

/// The gradients of several ranks, made once and kept between samples.
struct Ranks<'a> {
    lengths: &'a [usize],
    grads: Vec<LazyGradients>,
}

type LazyGradients = Mutex<Option<Vec<Vec<f32>>>>;

impl<'a> Ranks<'a> {
    fn new(size: usize, lengths: &'a [usize]) -> Self {
        Self { lengths, grads: (0..size).map(|_| Mutex::default()).collect() }
    }

    /// The slowest rank's time for `iterations` steps. Ranks are threads.
    fn time(&self, wire: Wire, iterations: u64, step: Step<'_>) -> Duration {
        let rank = |group: &Group| -> Result<_> {
            let mut grads = self.grads[group.rank()].lock().expect("no rank panicked");
            let grads = grads.get_or_insert_with(|| gradients(self.lengths));
            let mut sync = GradSync::new(group, self.lengths, wire)?;
            step(&mut sync, grads)?;
            group.barrier()?;
            let start = Instant::now();
            (0..iterations).try_for_each(|_| step(&mut sync, grads))?;
            Ok(start.elapsed())
        };
        let times = allhands::spawn(self.grads.len(), rank).expect("the ranks should succeed");
        times.into_iter().max().unwrap_or_default()
    }
}

fn average(sync: &mut GradSync, grads: &mut [Vec<f32>]) -> Result<()> {
    assert!(sync.average(grads)?.is_finite());
    Ok(())
}

fn steps(criterion: &mut Criterion) {
    for (model, lengths) in [("resnet50", resnet50()), ("gpt2", gpt2()), ("tiny", tiny())] {
        let mut group = criterion.benchmark_group(model);
        group.sampling_mode(SamplingMode::Flat);
        group.throughput(Throughput::Bytes(4 * lengths.iter().sum::<usize>() as u64));
        let mut buffers = None;
        group.bench_function("copy", |bencher| {
            let (to, from) =
                buffers.get_or_insert_with(|| (gradients(&lengths), gradients(&lengths)));
            bencher.iter(|| black_box(&mut *to).clone_from_slice(from));
        });
        drop(buffers);
        for (name, size) in [("pack_unpack", 1), ("average_2_ranks", 2), ("average_3_ranks", 3)] {
            let ranks = Ranks::new(size, &lengths);
            for wire in [Wire::F16, Wire::Bf16, Wire::F32] {
                group.bench_function(format!("{name}/{wire}"), |bencher| {
                    bencher.iter_custom(|iterations| ranks.time(wire, iterations, &average));
                });
            }
        }
    }
}

/// Stands for a backward pass of 2 ns a weight. It sleeps, as a host thread does while a device
/// computes: where the pass keeps every core busy there is nothing to hide communication behind.
fn backward(lengths: &[usize], mut ready: impl FnMut(usize) -> Result<()>) -> Result<()> {
    let mut owed = Duration::ZERO;
    for (tensor, &len) in lengths.iter().enumerate().rev() {
        owed += Duration::from_nanos(2 * len as u64);
        // Shorter sleeps would mostly measure the timer.
        if owed > Duration::from_millis(1) || tensor == 0 {
            thread::sleep(std::mem::take(&mut owed));
        }
        ready(tensor)?;
    }
    Ok(())
}

fn overlap(criterion: &mut Criterion) {
    let lengths = resnet50();
    let schedules: [(_, Step<'_>); 3] = [
        ("backward_alone", &|_, _| backward(&lengths, |_| Ok(()))),
        ("backward_then_average", &|sync, grads| {
            backward(&lengths, |_| Ok(()))?;
            average(sync, grads)
        }),
        ("overlapped", &|sync, grads| {
            let mut step = sync.begin(grads)?;
            backward(&lengths, |tensor| step.ready(tensor))?;
            step.finish().map(drop)
        }),
    ];
    let ranks = Ranks::new(2, &lengths);
    let mut group = criterion.benchmark_group("overlap");
    group.sampling_mode(SamplingMode::Flat);
    let medians = schedules.map(|(name, step)| {
        let mut samples = Vec::new();
        group.bench_function(name, |bencher| {
            bencher.iter_custom(|iterations| {
                let time = ranks.time(Wire::F16, iterations, step);
                samples.push(time.as_secs_f64() * 1e3 / iterations as f64);
                time
            });
        });
        samples.sort_by(f64::total_cmp);
        samples.get(samples.len() / 2).copied()
    });
    if let [Some(alone), Some(serial), Some(overlapped)] = medians {
        let (cost, hidden) = (serial - alone, serial - overlapped);
        println!("overlap hides {hidden:.1} ms of {cost:.1} ms ({:.0}%)\n", 100.0 * hidden / cost);
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(500))
        .measurement_time(Duration::from_secs(2));
    targets = steps, overlap
}
criterion_main!(benches);
