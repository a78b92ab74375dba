//! Compares allhands with its peers, and writes the performance page. Run it through
//! scripts/compare, which installs and builds what it needs.

mod contenders;
mod page;
mod placement;
mod plots;
mod results;
mod suites;
mod summary;
mod tables;
mod torch;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use clap::{Parser, ValueEnum};

use crate::contenders::{Contender, Runner};
use crate::placement::Placement;
use crate::results::{Conditions, Record, Run};
use crate::suites::{Case, Suite};
use crate::summary::Summary;

const EXTRA_ROUNDS: usize = 3;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Compares allhands with Open MPI, MPICH, Intel MPI and Gloo, and writes tables and plots.
#[derive(Parser)]
#[command(bin_name = "scripts/compare")]
struct Options {
    /// What to compare [default: everything]
    suites: Vec<Suite>,
    /// One round of short measurements, up to 16 MiB
    #[arg(long)]
    quick: bool,
    /// How many times each contender runs [default: 3 to 9, by suite]
    #[arg(long, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: Option<u8>,
    /// Add to the saved runs, for example to meet the other placement
    #[arg(long)]
    append: bool,
    /// Rerun allhands alone, against the peers' saved runs
    #[arg(long)]
    ours: bool,
    /// Run nothing: write the tables and plots from the saved runs
    #[arg(long, conflicts_with_all = ["quick", "rounds", "append", "ours", "cores"])]
    report: bool,
    /// The two cores to use, which should not be threads of one [default: the first two]
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    cores: Vec<usize>,
    /// Where results, plots and the page go; `docs` publishes them [default: target/compare]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Print what the script must install, and stop
    #[arg(long, hide = true)]
    needs: bool,
    /// Where the script has put the programs
    #[arg(long, hide = true, default_value = "target/compare/bin")]
    programs: PathBuf,
}

fn main() -> ExitCode {
    compare(Options::parse()).map_or_else(
        |error| {
            eprintln!("compare: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn compare(mut options: Options) -> Result<()> {
    let all = Suite::value_variants().iter().copied();
    options.suites =
        all.filter(|suite| options.suites.is_empty() || options.suites.contains(suite)).collect();
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let out = options.out.clone().unwrap_or_else(|| root.join("target/compare"));
    let cases: Vec<_> = options.suites.iter().flat_map(|suite| suite.cases()).collect();
    let has_torch = options.suites.contains(&Suite::Torch);

    if options.report {
        return if options.needs { Ok(()) } else { page::report(root, &out, &options.suites) };
    }
    let runner = Runner {
        root: root.to_owned(),
        programs: options.programs.clone(),
        cores: placement::cores(&options.cores)?,
        seconds: if options.quick { 0.01 } else { 0.04 },
    };
    if options.needs {
        let peers =
            cases.iter().flat_map(|case| options.contenders(case)).filter_map(Contender::package);
        let needs: BTreeSet<_> =
            peers.chain(["allhands"]).chain(has_torch.then_some(torch::NAME)).collect();
        println!("needs {}", Vec::from_iter(needs).join(" "));
        return Ok(());
    }
    measure(&options, &runner, &cases, &out)?;
    if has_torch {
        eprintln!("Through torch, against Gloo");
        results::save(&out, torch::NAME, &torch::run(&runner, options.rounds(3))?)?;
    }
    page::report(root, &out, &options.suites)
}

fn measure(options: &Options, runner: &Runner, cases: &[Case], out: &Path) -> Result<()> {
    let records = cases.iter().map(|case| options.starting_record(runner, case, out));
    let mut records = records.collect::<Result<Vec<_>>>()?;

    // A placement can last for minutes, so each case's rounds are spread over the whole run.
    let mut schedule = Vec::new();
    for (index, case) in cases.iter().enumerate() {
        let rounds = options.rounds(case.rounds);
        schedule
            .extend((0..rounds).map(|round| ((round as f64 + 0.5) / rounds as f64, index, round)));
    }
    schedule.sort_by(|a, b| a.0.total_cmp(&b.0));

    let start = Instant::now();
    for (step, &(_, index, round)) in schedule.iter().enumerate() {
        let (case, record) = (&cases[index], &mut records[index]);
        eprint!(
            "[{}/{}, {} s] {}:",
            step + 1,
            schedule.len(),
            start.elapsed().as_secs(),
            case.title
        );
        let mut contenders = options.contenders(case);
        let first = round % contenders.len();
        contenders.rotate_left(first);
        run_each(runner, case, &contenders, record)?;
        results::save(out, case.name, record)?;
    }

    // If the cores moved at bad times, no placement has met every contender.
    for (case, record) in cases.iter().zip(&mut records) {
        for _ in 0..EXTRA_ROUNDS {
            let now = Placement::of([placement::crossing(runner.cores); 2]);
            let mut missing = options.contenders(case);
            missing.retain(|&contender| record.runs_of(contender, now).next().is_none());
            if !missing.is_empty() && Summary::all(case, record).is_empty() {
                eprint!("[again] {}:", case.title);
                run_each(runner, case, &missing, record)?;
                results::save(out, case.name, record)?;
            }
        }
    }
    Ok(())
}

fn run_each(
    runner: &Runner,
    case: &Case,
    contenders: &[Contender],
    record: &mut Record,
) -> Result<()> {
    for &contender in contenders {
        let before = placement::crossing(runner.cores);
        let timings = runner.time(contender, case, &record.conditions.sizes)?;
        let crossing_ns = [before, placement::crossing(runner.cores)];
        let placement = Placement::of(crossing_ns).map_or("moved".to_owned(), |p| p.to_string());
        eprint!(" {} ({placement})", contender.label());
        let time_us = timings.results.iter().map(|timing| timing.time_us).collect();
        record.runs.push(Run { contender, crossing_ns, time_us });
        record.versions.insert(contender, timings.version);
    }
    eprintln!();
    Ok(())
}

impl Options {
    fn rounds(&self, usual: usize) -> usize {
        self.rounds.map_or(if self.quick { 1 } else { usual }, usize::from)
    }

    fn contenders(&self, case: &Case) -> Vec<Contender> {
        case.contenders()
            .into_iter()
            .filter(|each| !self.ours || each.package().is_none())
            .collect()
    }

    /// The saved runs that are to be kept.
    fn starting_record(&self, runner: &Runner, case: &Case, out: &Path) -> Result<Record> {
        let conditions = Conditions {
            machine: results::machine()?,
            seconds: runner.seconds,
            sizes: case.sizes(if self.quick { 16 << 20 } else { 128 << 20 }),
        };
        let saved: Option<Record> =
            if self.append || self.ours { results::load(out, case.name)? } else { None };
        let rerun = self.contenders(case);
        match saved {
            Some(mut record) if record.conditions == conditions => {
                record.runs.retain(|run| self.append || !rerun.contains(&run.contender));
                Ok(record)
            }
            Some(_) => {
                Err(format!("the saved runs of {} differ in machine or in --quick", case.name)
                    .into())
            }
            None if rerun != case.contenders() => {
                Err(format!("--ours needs saved runs of the peers, and {} has none", case.name)
                    .into())
            }
            None => Ok(Record { conditions, versions: BTreeMap::new(), runs: Vec::new() }),
        }
    }
}
