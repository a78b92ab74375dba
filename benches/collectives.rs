//! Algorithm and bus bandwidth of each collective, from 8 B to 128 MiB.
//!
//! Each sample is one job of `allhands bench`, so the ranks are real processes, the results are
//! checked, and the method is written once. criterion's throughput is the algorithm bandwidth.
//! `ALLHANDS_BENCH_RANKS` sets the number of ranks.

use std::env;
use std::process::{Command, Stdio};
use std::time::Duration;

use criterion::{
    BenchmarkId, Criterion, SamplingMode, Throughput, criterion_group, criterion_main,
};
use serde::Deserialize;

const COLLECTIVES: [&str; 9] = [
    "all-reduce",
    "all-gather",
    "broadcast",
    "reduce-scatter",
    "reduce",
    "gather",
    "scatter",
    "all-to-all",
    "send-recv",
];
const SAMPLES: usize = 10;

#[derive(Deserialize)]
struct Report {
    results: [Row; 1],
}

#[derive(Deserialize)]
struct Row {
    algbw_gbps: f64,
    busbw_gbps: f64,
}

fn job(device: &str, collective: &str, size: u64) -> Row {
    let mut command = Command::new(env!("CARGO_BIN_EXE_allhands"));
    command.args(["bench", collective, "--device", device, "--pin", "--json", "--seconds=0.02"]);
    command.arg(format!("--sizes={size}"));
    command.args(env::var("ALLHANDS_BENCH_RANKS").map(|ranks| format!("--ranks={ranks}")));
    let output = command.stderr(Stdio::inherit()).output().expect("allhands starts");
    assert!(output.status.success(), "{command:?} failed");
    let Report { results: [row] } = serde_json::from_slice(&output.stdout).expect("one row");
    row
}

fn collectives(criterion: &mut Criterion, device: &str) {
    for collective in COLLECTIVES {
        let mut group = criterion.benchmark_group(format!("{device}/{collective}"));
        group.sampling_mode(SamplingMode::Flat).sample_size(SAMPLES);
        for size in (1..=9).map(|power| 8_u64.pow(power)) {
            let mut busbw = Vec::new();
            group.throughput(Throughput::BytesDecimal(size));
            group.bench_function(BenchmarkId::from_parameter(size), |bencher| {
                // A job chooses its own number of calls, and its median stands for each of these.
                bencher.iter_custom(|calls| {
                    let row = job(device, collective, size);
                    busbw.push(row.busbw_gbps);
                    Duration::from_secs_f64(calls as f64 * size as f64 / row.algbw_gbps / 1e9)
                });
            });
            // criterion shows one throughput, so the other is printed under it.
            if busbw.len() >= SAMPLES {
                busbw.sort_by(f64::total_cmp);
                println!("{:24}busbw:  {:.3} GB/s", "", busbw[busbw.len() / 2]);
            }
        }
        group.finish();
    }
}

fn devices(criterion: &mut Criterion) {
    collectives(criterion, "host");
    #[cfg(feature = "cuda")]
    if allhands::cuda::device_count() > 0 {
        return collectives(criterion, "cuda");
    }
    eprintln!("skipped the CUDA collectives: there is no GPU");
}

criterion_group! {
    name = benches;
    // One job warms itself up.
    config = Criterion::default().warm_up_time(Duration::from_nanos(1));
    targets = devices
}
criterion_main!(benches);
