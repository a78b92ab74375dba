//! `allhands doctor`: what this process would do and why, and whether it works.

mod census;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use self::census::{Census, Member};
use super::gpus::{self, Inventory};
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::launch::{Launch, Outcome};
use crate::rendezvous::environment::{Explicit, Finding, explain};
use crate::rendezvous::variables::Variables;
use crate::rendezvous::{Place, Settings, lookup};
use crate::{Group, ReduceOp};

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);
/// Enough elements to take the paths for large messages, and odd to reach their last piece.
const TEST_LENGTHS: [usize; 2] = [1, 300_007];

/// With `is_probe`, this is a rank that another doctor started, and only tests the host collectives.
pub(super) fn doctor(itself: &[OsString], is_probe: bool) -> Result<u8> {
    if is_probe {
        return test_host(&Group::from_env()?).map(|()| 0);
    }
    let (settings, findings) = explain(Explicit::default(), Variables::of_process());
    let inventory = gpus::inventory();
    let description = describe(&findings, settings.as_ref().ok(), &inventory);
    let settings = settings.inspect_err(|_| print(&description))?;
    // One description speaks for a healthy group. Any other rank's shows only if it cannot join.
    let say = |text: &str| {
        if settings.rank == 0 {
            print(text)
        }
    };
    say(&description);
    let group = Group::from_env().inspect_err(|_| {
        if settings.rank != 0 {
            print(&description)
        }
    })?;

    let census = Census::take(&group, Member::of(&group, inventory))?;
    say(&section("Group", census.hosts()));
    say(&section(
        "Warnings",
        census.warnings().into_iter().map(|warning| ("-".to_owned(), warning)),
    ));

    say("\nSelf-test\n");
    let report = |name: &str, result: Result<()>| {
        say(&row(name, if result.is_ok() { "passed" } else { "FAILED" }));
        result
    };
    if group.size() == 1 {
        report("2 local processes", test_processes(itself))?;
    } else {
        report(&format!("all {} ranks", group.size()), test_host(&group))?;
    }
    match census.why_no_nccl() {
        Some(reason) => say(&row("NCCL", &format!("skipped: {reason}"))),
        None => report("NCCL", gpus::test(&group, census.ordinal(group.rank())))?,
    }
    group.destroy().map(|()| 0)
}

fn describe(findings: &[Finding], settings: Option<&Settings>, inventory: &Inventory) -> String {
    let sources = findings.iter().map(|Finding { setting, value, source }| {
        let source = match source.as_str() {
            "" => String::new(),
            "default" => " (default)".to_owned(),
            source => format!(" (from {source})"),
        };
        (setting.to_string(), format!("{value}{source}"))
    });
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    [
        format!("allhands {} on {host}\n", env!("CARGO_PKG_VERSION")),
        section("Settings", sources),
        section("Addresses", describe_addresses(settings)),
        section("CUDA", describe_cuda(inventory)),
    ]
    .concat()
}

/// This host's addresses, and what it takes rank 0's to be.
fn describe_addresses(settings: Option<&Settings>) -> Vec<(String, String)> {
    let mut rows = match if_addrs::get_if_addrs() {
        Ok(interfaces) => {
            interfaces.iter().map(|one| (one.name.clone(), one.ip().to_string())).collect()
        }
        Err(error) => vec![("unknown".to_owned(), error.to_string())],
    };
    rows.sort();
    if let Some(Settings { place: Place::Address { host, port }, one_host: false, .. }) = settings {
        let found = match lookup(host, *port, Deadline::after(LOOKUP_TIMEOUT)) {
            Ok(addresses) => addresses.iter().map(ToString::to_string).collect(),
            Err(error) => vec![error.to_string()],
        };
        rows.push(("rank 0".to_owned(), found.join(", ")));
    }
    rows
}

fn describe_cuda(inventory: &Inventory) -> Vec<(String, String)> {
    let nccl = inventory.nccl.clone().map(|(version, path)| format!("{version} at {path}"));
    let mut rows = vec![
        ("driver".to_owned(), inventory.driver.clone().unwrap_or_else(|reason| reason)),
        ("NCCL".to_owned(), nccl.unwrap_or_else(|reason| reason)),
    ];
    let mut count = format!("{} visible", inventory.gpus.len());
    if let Some(mask) = env::var_os("CUDA_VISIBLE_DEVICES") {
        if let Ok(installed) = fs::read_dir("/proc/driver/nvidia/gpus") {
            count += &format!(" of {}", installed.count());
        }
        count += &format!(" (from CUDA_VISIBLE_DEVICES={mask:?})");
    }
    rows.push(("GPUs".to_owned(), count));
    rows.extend(inventory.gpus.iter().enumerate().map(|(ordinal, gpu)| {
        let gibibytes = gpu.memory as f64 / f64::from(1 << 30);
        (format!("GPU {ordinal}"), format!("{}, {gibibytes:.0} GiB, {}", gpu.name, gpu.uuid))
    }));
    rows
}

/// Tests the path that `allhands run` takes on this host.
fn test_processes(itself: &[OsString]) -> Result<()> {
    let Some((program, arguments)) = itself.split_first() else {
        return Err(Error::InvalidArgument("the command that starts allhands is empty".to_owned()));
    };
    let outcome = Launch::new(2).run(|_| {
        let mut command = Command::new(program);
        // A job that is meeting through that file must not be disturbed.
        command.args(arguments).args(["doctor", "--probe"]).env_remove("ALLHANDS_FILE");
        command
    })?;
    require(outcome == Outcome::Success, &outcome.to_string())
}

fn test_host(group: &Group) -> Result<()> {
    let (rank, size) = (group.rank() as u64, group.size() as u64);
    for length in TEST_LENGTHS {
        let indices = || 0..length as u64;
        let mut values: Vec<u64> = indices().map(|index| index + rank).collect();
        group.all_reduce(&mut values[..], ReduceOp::Sum)?;
        let sums = indices().map(|index| index * size + size * (size - 1) / 2);
        require(values.iter().copied().eq(sums), "all_reduce gave a wrong sum")?;

        values.fill(rank);
        group.broadcast(&mut values[..], group.size() - 1)?;
        require(values.iter().all(|&value| value == size - 1), "broadcast gave a wrong value")?;
    }
    // No rank reports success while another may still find a wrong value.
    group.barrier()
}

fn require(holds: bool, problem: &str) -> Result<()> {
    let error =
        || Error::Io { action: "pass the self-test".to_owned(), error: io::Error::other(problem) };
    holds.then_some(()).ok_or_else(error)
}

/// Nothing, if it has no rows.
fn section(title: &str, rows: impl IntoIterator<Item = (String, String)>) -> String {
    let rows: String = rows.into_iter().map(|(name, value)| row(&name, &value)).collect();
    if rows.is_empty() { rows } else { format!("\n{title}\n{rows}") }
}

fn row(name: &str, value: &str) -> String {
    let width = if name == "-" { 1 } else { 19 };
    format!("  {name:width$} {value}\n")
}

fn print(text: &str) {
    let _ = io::stdout().write_all(text.as_bytes());
}
