//! `allhands bench`: times collectives, and checks their results.

mod arguments;
mod case;
#[cfg(feature = "cuda")]
mod cuda;
mod host;
mod measure;
mod report;
mod sizes;
mod values;

use std::ffi::OsString;

use indicatif::HumanBytes;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

pub(super) use self::arguments::Arguments;
use self::arguments::Device;
use self::case::Case;
use self::measure::{Subject, measure};
use self::report::{Report, Row, Setting};
use crate::error::Context;
use crate::{Error, Group, ReduceOp, Result, launch};

/// `again` is the command line that this process was started with.
pub(super) fn bench(arguments: &Arguments, again: &[OsString]) -> Result<u8> {
    if !launch::is_rank() {
        let ranks = arguments.ranks.unwrap_or_else(|| match arguments.device {
            Device::Host => 2,
            // Without a GPU, one rank starts and says what is missing.
            Device::Cuda => super::gpus::count().max(1),
        });
        // Found here, a mistake is reported once and not by every rank.
        check_memory(&arguments.cases(0, ranks)?, ranks)?;
        return launch::rerun_as(ranks, &again[0], &again[1..]);
    }
    let group = Group::from_env()?;
    if let Some(ranks) = arguments.ranks.filter(|&ranks| ranks != group.size()) {
        let size = group.size();
        return Err(Error::Config(format!("--ranks is {ranks}, but the launcher started {size}")));
    }
    let cases = arguments.cases(group.rank(), group.size())?;
    check_memory(&cases, group.local_size())?;
    let wrong = match arguments.device {
        Device::Host => run(&group, arguments, &cases, &|case| Ok(host::subject(&group, case)))?,
        #[cfg(feature = "cuda")]
        Device::Cuda => {
            // A launcher may show each rank only its own GPU.
            let gpu = group.attach_cuda(group.local_rank() % super::gpus::count().max(1))?;
            run(&group, arguments, &cases, &|case| cuda::subject(&gpu, case))?
        }
        #[cfg(not(feature = "cuda"))]
        Device::Cuda => return Err(Error::Config("this build of allhands has no CUDA".into())),
    };
    let is_first = group.rank() == 0;
    group.destroy()?;
    // Only rank 0 fails, or a launcher could end it before it has printed everything.
    if wrong > 0 && is_first {
        super::note(&format!("{wrong} elements of the results were wrong"));
        return Ok(1);
    }
    Ok(0)
}

/// Measures every case, and gives the number of wrong elements.
fn run<'a>(
    group: &Group,
    arguments: &Arguments,
    cases: &[Case],
    subject: &dyn Fn(Case) -> Result<Box<dyn Subject + 'a>>,
) -> Result<u64> {
    if arguments.pin {
        pin(group.local_rank()).context("pin this rank to a core")?;
    }
    let mut hosts = [u64::from(group.local_rank() == 0)];
    group.all_reduce(&mut hosts, ReduceOp::Sum)?;
    let setting = Setting {
        version: env!("CARGO_PKG_VERSION"),
        ranks: group.size(),
        hosts: hosts[0],
        device: arguments.device,
        pinned: arguments.pin,
    };
    let start = || Report::start(setting, cases.len(), arguments.json);
    let mut report = (group.rank() == 0).then(start).transpose()?;
    let mut wrong = 0;
    for case in cases {
        report.iter().for_each(|report| report.begin(case));
        let measurement = measure(group, &mut *subject(*case)?, arguments.effort())?;
        wrong += measurement.wrong;
        report.iter_mut().try_for_each(|report| report.add(Row::new(case, &measurement)))?;
    }
    report.map(Report::finish).transpose()?;
    Ok(wrong)
}

/// Pins only the calling thread, so the group's own threads can still run wherever there is room.
fn pin(local_rank: usize) -> rustix::io::Result<()> {
    let allowed = sched_getaffinity(None)?;
    let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).cycle();
    let mut chosen = CpuSet::new();
    chosen.set(cores.nth(local_rank).expect("a running thread has a core"));
    sched_setaffinity(None, &chosen)
}

/// The kernel would grant any allocation, and kill some process later.
fn check_memory(cases: &[Case], local_ranks: usize) -> Result<()> {
    let per_rank = |case: &Case| case.bytes() * if case.collective.is_in_place() { 1 } else { 2 };
    let needed =
        (cases.iter().map(per_rank).max().unwrap_or(0) as u64).saturating_mul(local_ranks as u64);
    let system = rustix::system::sysinfo();
    let present = system.totalram * u64::from(system.mem_unit);
    if needed <= present {
        return Ok(());
    }
    let (needed, present) = (HumanBytes(needed), HumanBytes(present));
    Err(Error::Config(format!(
        "{local_ranks} rank(s) need up to {needed} at the largest size, and this host has {present}; lower --max-bytes"
    )))
}
