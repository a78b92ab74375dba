//! How each library is started, with its best ordinary settings.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::suites::Case;

/// Only so that a library that hangs does not hang the comparison.
const LONGEST_RUN: &str = "15m";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Contender {
    Allhands,
    AllhandsF16,
    AllhandsBf16,
    OpenMpi4,
    OpenMpi5,
    Mpich,
    IntelMpi,
    Gloo,
}

impl Contender {
    pub fn label(self) -> &'static str {
        match self {
            Self::Allhands => "allhands",
            Self::AllhandsF16 => "allhands f16",
            Self::AllhandsBf16 => "allhands bf16",
            Self::OpenMpi4 => "Open MPI 4",
            Self::OpenMpi5 => "Open MPI 5",
            Self::Mpich => "MPICH",
            Self::IntelMpi => "Intel MPI",
            Self::Gloo => "Gloo",
        }
    }

    /// The name by which scripts/compare installs it, unless it is ours.
    pub fn package(self) -> Option<&'static str> {
        match self {
            Self::Allhands | Self::AllhandsF16 | Self::AllhandsBf16 => None,
            Self::OpenMpi4 => Some("openmpi4"),
            Self::OpenMpi5 => Some("openmpi5"),
            Self::Mpich => Some("mpich"),
            Self::IntelMpi => Some("intel-mpi"),
            Self::Gloo => Some("gloo"),
        }
    }
}

/// What every timing program prints.
#[derive(Deserialize)]
pub struct Timings {
    pub version: String,
    ranks: usize,
    pub results: Vec<Timing>,
}

#[derive(Deserialize)]
pub struct Timing {
    size: usize,
    pub time_us: f64,
    wrong: u64,
}

/// Where scripts/compare has put things, and how the programs are run.
pub struct Runner {
    pub root: PathBuf,
    /// Holds `allhands` and each MPI's timing program.
    pub programs: PathBuf,
    pub cores: [usize; 2],
    pub seconds: f64,
}

impl Runner {
    pub fn time(&self, contender: Contender, case: &Case, sizes: &[usize]) -> Result<Timings> {
        let timings: Timings = json_of(self.command(contender, case, sizes))?;
        let label = contender.label();
        // Under the wrong launcher an MPI program runs as several jobs of one rank, and very fast.
        if timings.ranks != case.ranks || !timings.results.iter().map(|row| &row.size).eq(sizes) {
            return Err(format!("{label} did not run the ranks and sizes that it was given").into());
        }
        match timings.results.iter().find(|row| row.wrong > 0) {
            Some(row) => Err(format!("{label} gave a wrong result at {} B", row.size).into()),
            None => Ok(timings),
        }
    }

    /// A command that is confined to the two cores.
    pub fn confined(&self) -> Command {
        let mut command = Command::new("timeout");
        command.args(["--foreground", LONGEST_RUN, "taskset", "--cpu-list", &list(&self.cores)]);
        command
    }

    /// Python with torch, as `ranks` ranks.
    pub fn python(&self, ranks: usize) -> Command {
        let mut command = self.confined();
        command.arg(self.programs.join("allhands")).args(["run", "-n", &ranks.to_string(), "--"]);
        command.arg(self.root.join(".venvs/current/bin/python")).env("GLOO_SOCKET_IFNAME", "lo");
        command
    }

    fn command(&self, contender: Contender, case: &Case, sizes: &[usize]) -> Command {
        let (ranks, seconds) = (case.ranks.to_string(), self.seconds.to_string());
        let mut command = self.confined();
        let Some(package) = contender.package() else {
            let dtype = match contender {
                Contender::AllhandsF16 => "f16",
                Contender::AllhandsBf16 => "bf16",
                _ => "f32",
            };
            command.arg(self.programs.join("allhands")).args([
                "bench",
                case.collective,
                "--pin",
                "--json",
            ]);
            command.args([
                "--ranks",
                &ranks,
                "--type",
                dtype,
                "--seconds",
                &seconds,
                "--sizes",
                &list(sizes),
            ]);
            command.env("ALLHANDS_SHM", if case.is_tcp { "0" } else { "1" });
            return command;
        };
        if contender == Contender::Gloo {
            command = self.python(case.ranks);
            command.arg(self.root.join("benches/compare/gloo.py"));
        } else {
            self.mpiexec(&mut command, contender, package, case);
            command.args(["-n", &ranks]).arg(self.programs.join(package));
        }
        command.args([case.collective, &seconds, &list(&self.cores), &list(sizes)]);
        command
    }

    /// The timing program pins each rank itself, so that all contenders get the same cores.
    fn mpiexec(&self, command: &mut Command, contender: Contender, package: &str, case: &Case) {
        let prefix = self.root.join(".venvs").join(package);
        match contender {
            Contender::OpenMpi4 => command.arg("mpiexec.openmpi"),
            Contender::IntelMpi => command.arg(prefix.join("bin/mpiexec.hydra")),
            _ => command.arg(prefix.join("bin/mpiexec")),
        };
        match contender {
            Contender::Mpich => command.env("UCX_TLS", "self,sm").args(["-bind-to", "core"]),
            Contender::IntelMpi => command.env("I_MPI_FABRICS", "shm").env("I_MPI_ROOT", prefix),
            _ => {
                let transports = match contender {
                    _ if case.is_tcp => "self,tcp",
                    Contender::OpenMpi4 => "self,vader",
                    _ => "self,sm",
                };
                let yields = if case.ranks > self.cores.len() { "1" } else { "0" };
                command.args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]);
                command.envs([
                    ("OMPI_MCA_pml", "ob1"),
                    ("OMPI_MCA_btl", transports),
                    ("OMPI_MCA_btl_tcp_if_include", "lo"),
                    ("OMPI_MCA_mpi_yield_when_idle", yields),
                ])
            }
        };
    }
}

/// Runs `command`, and reads the JSON that it prints. Its other output is shown only if it fails.
pub fn json_of<T: DeserializeOwned>(mut command: Command) -> Result<T> {
    let output =
        command.stdin(Stdio::null()).output().map_err(|error| format!("{command:?}: {error}"))?;
    let problem = match serde_json::from_slice(&output.stdout) {
        Ok(value) if output.status.success() => return Ok(value),
        Err(error) if output.status.success() => error.to_string(),
        _ => output.status.to_string(),
    };
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    Err(format!("{command:?} failed with {problem}\n{stdout}{stderr}").into())
}

fn list(numbers: &[usize]) -> String {
    numbers.iter().map(usize::to_string).collect::<Vec<_>>().join(",")
}
