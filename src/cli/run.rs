//! `allhands run`.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use super::accelerate::{Config, Devices};
use super::{gpus, note};
use crate::call::MAX_RANKS;
use crate::error::{Error, Result};
use crate::launch::{Launch, Outcome};
use crate::rendezvous::variables::{Variables, parse_host, parse_seconds};

/// torchrun's default, for jobs of several hosts.
const DEFAULT_PORT: u16 = 29500;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Ranks on each host, or one count per host as in 4,2,2 [default: one per visible GPU]
    #[arg(short = 'n', long, alias = "nproc_per_node", value_name = "N", value_delimiter = ',')]
    nproc_per_node: Vec<usize>,
    /// The number of hosts; run this command once on each
    #[arg(long, value_name = "N")]
    nnodes: Option<usize>,
    /// This host's number, from 0
    #[arg(long, alias = "node_rank", value_name = "I")]
    node_rank: Option<usize>,
    /// The address of host 0, for several hosts [default: MASTER_ADDR]
    #[arg(long, alias = "master_addr", value_name = "HOST", value_parser = host)]
    master_addr: Option<String>,
    /// A free port on host 0 [default: any on one host, else MASTER_PORT or 29500]
    #[arg(long, alias = "master_port", value_name = "PORT")]
    master_port: Option<u16>,
    /// Take the settings that no option gives from an Accelerate YAML file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Start each line of output with its rank
    #[arg(long)]
    tag: bool,
    /// How long ranks get to end after a signal, before they are killed
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = seconds)]
    grace: Duration,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

fn host(text: &str) -> Result<String, &'static str> {
    parse_host(text.trim()).ok_or("it must be a host name or an IP address, with no port")
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    parse_seconds(text.trim()).ok_or("it must be a number of seconds above 0")
}

pub(super) fn run(arguments: Arguments) -> Result<u8> {
    let config = arguments.config.as_deref().map(Config::read).transpose()?.unwrap_or_default();
    config.notes.iter().for_each(|message| note(message));
    let ranks = ranks_per_node(&arguments, &config)?;
    let node = match arguments.node_rank.or(config.machine_rank) {
        None if ranks.len() > 1 => {
            let last = ranks.len() - 1;
            return Err(Error::Config(format!(
                "give each host its own --node-rank, from 0 to {last}"
            )));
        }
        node => node.unwrap_or(0),
    };
    let mut host = arguments.master_addr.or(config.main_process_ip);
    let mut port = arguments.master_port.or(config.main_process_port);
    // On one host, what an earlier job left in the shell could only cause a clash.
    if ranks.len() > 1 {
        let variables = Variables::of_process();
        host = host.map_or_else(|| variables.host("MASTER_ADDR"), |host| Ok(Some(host)))?;
        port = port
            .map_or_else(|| variables.port("MASTER_PORT"), |port| Ok(Some(port)))?
            .or(Some(DEFAULT_PORT));
    }

    let launch = Launch::across(&ranks, node).master(host, port.unwrap_or(0));
    let outcome = launch.tag(arguments.tag).grace(arguments.grace).run(|_| {
        let mut command = Command::new(&arguments.command[0]);
        command.args(&arguments.command[1..]);
        match &config.devices {
            Devices::Visible => &mut command,
            Devices::Gpus(ids) => command.env("CUDA_VISIBLE_DEVICES", ids.join(",")),
            // Without the second, Accelerate skips distributed training on CPUs without a word.
            Devices::Cpu => {
                command.env("CUDA_VISIBLE_DEVICES", "").env("ACCELERATE_USE_CPU", "true")
            }
        };
        command
    });
    outcome.map(Outcome::report).or_else(|error| {
        // A shell's codes for a program that is missing or cannot be run.
        let code = match &error {
            Error::Io { error, .. } if error.kind() == ErrorKind::NotFound => 127,
            Error::Io { error, .. } if error.kind() == ErrorKind::PermissionDenied => 126,
            _ => return Err(error),
        };
        let is_script = Path::new(&arguments.command[0]).extension() == Some("py".as_ref());
        note(&format!("{error}{}", if is_script { "; put `python` before a script" } else { "" }));
        Ok(code)
    })
}

fn ranks_per_node(arguments: &Arguments, config: &Config) -> Result<Vec<usize>> {
    let wrong = |message| Err(Error::Config(message));
    let counts = &arguments.nproc_per_node;
    let listed = Some(counts.len()).filter(|&length| length > 1);
    let nodes = arguments.nnodes.or(listed).or(config.num_machines).unwrap_or(1);
    if !(1..=MAX_RANKS).contains(&nodes) {
        return wrong(format!("a job has 1 to {MAX_RANKS} nodes, not {nodes}"));
    }
    let each = match (&counts[..], config.num_processes) {
        ([each], _) => *each,
        ([_, ..], _) if counts.len() == nodes => return Ok(counts.clone()),
        ([_, ..], _) => {
            return wrong(format!("-n has {} counts, but --nnodes is {nodes}", counts.len()));
        }
        ([], Some(total @ 2..)) if config.is_single => {
            return wrong(format!(
                "num_processes is {total}, but distributed_type is NO, which means one process; \
                 make it MULTI_CPU or MULTI_GPU, or give -n"
            ));
        }
        ([], Some(total)) if total % nodes == 0 => total / nodes,
        ([], Some(total)) => {
            return wrong(format!(
                "num_processes is {total} for the whole job, which does not divide among {nodes} \
                 machines; give each machine's count, as in -n 2,1"
            ));
        }
        ([], None) => default_ranks(config),
    };
    Ok(vec![each; nodes])
}

fn default_ranks(config: &Config) -> usize {
    let gpus = match &config.devices {
        _ if config.is_single => return 1,
        Devices::Visible => gpus::count(),
        Devices::Gpus(ids) => ids.len(),
        Devices::Cpu => 0,
    };
    if gpus == 0 {
        note("no GPU is visible, so this host starts 1 rank; -n sets the number");
    }
    gpus.max(1)
}
