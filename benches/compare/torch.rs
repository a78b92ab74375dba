//! The comparisons through torch. python/benches/against_gloo.py alternates the contenders itself,
//! within one job, so they meet the same placements.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::contenders::{Runner, json_of};
use crate::tables::{self, figure, verdict};
use crate::{Result, placement, results};

pub const NAME: &str = "torch";

#[derive(Serialize, Deserialize)]
pub struct Record {
    machine: String,
    crossing_ns: [f64; 2],
    results: Value,
}

pub fn run(runner: &Runner, rounds: usize) -> Result<Record> {
    let mut command = runner.python(2);
    command.arg(runner.root.join("python/benches/against_gloo.py"));
    command.args(["--rounds", &rounds.to_string(), "--seconds", &runner.seconds.to_string()]);
    let before = placement::crossing(runner.cores);
    let results = json_of(command)?;
    let crossing_ns = [before, placement::crossing(runner.cores)];
    Ok(Record { machine: results::machine()?, crossing_ns, results })
}

pub fn table(record: &Record) -> String {
    let number =
        |path: &str| record.results.pointer(path).and_then(Value::as_f64).unwrap_or(f64::NAN);
    let mut rows = Vec::new();
    let mut add =
        |work: &str, against: &str, [ours, theirs]: [f64; 2], target: Option<(&str, f64)>| {
            let [wording, met] = target.map_or_else(Default::default, |(wording, least)| {
                [wording.to_owned(), verdict(theirs / ours >= least)]
            });
            let ([ours_ms, theirs_ms], speedup) =
                ([ours, theirs].map(|us| figure(us / 1e3)), theirs / ours);
            rows.push(vec![
                work.into(),
                against.into(),
                ours_ms,
                theirs_ms,
                format!("**{speedup:.2}×**"),
                wording,
                met,
            ]);
        };
    for (key, model) in
        [("resnet50", "ResNet-50"), ("gpt2", "GPT-2"), ("tiny", "2,000 tiny tensors")]
    {
        let work = format!("`GradSync` in fp16, {model}");
        let times =
            |rival| ["allhands", rival].map(|name| number(&format!("/grad_sync/{key}/{name}_us")));
        add(&work, "`_foreach` calls and Gloo", times("foreach_gloo"), Some(("5×", 5.0)));
        add(&work, "one copy of the gradients", times("copy"), Some(("within 2×", 0.5)));
    }
    let step = |names: [&str; 2]| names.map(|name| number(&format!("/ddp_step/{name}_us")));
    add("A DDP step", "Gloo", step(["allhands", "gloo"]), Some(("2×", 2.0)));
    add("A DDP step with the fp16 hook", "Gloo", step(["allhands_fp16", "gloo_fp16"]), None);

    let header = ["Work", "Against", "Ours (ms):", "Theirs (ms):", "Speed-up:", "Target", "Met"];
    let cores = placement::Placement::of(record.crossing_ns)
        .map_or("that moved".to_owned(), |p| p.to_string());
    format!(
        "{}\nFrom Python, `all_reduce` is {:.1}× as fast as Gloo's in the mean over sizes, and {:.1}× at \
         the least.\nThis was torch {} on {}, with cores {cores}.\n",
        tables::table(&header, rows),
        number("/all_reduce/mean_speedup"),
        number("/all_reduce/least_speedup"),
        record.results["torch"].as_str().unwrap_or_default(),
        record.machine,
    )
}
