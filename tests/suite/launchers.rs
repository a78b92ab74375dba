//! Real launchers start `allhands doctor`, on hosts that are network namespaces.
//!
//! `scripts/test.d/launchers` installs the launchers and runs these tests.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use allhands::testing::Network;
use tempfile::TempDir;

use crate::command::{ALLHANDS, Finished, Running, eventually, finish, start};

struct Cluster {
    network: Network,
    /// Every command's working directory, home and place for temporary files.
    home: TempDir,
}

impl Cluster {
    fn new() -> Self {
        Self { network: Network::new(2).unwrap(), home: tempfile::tempdir().unwrap() }
    }

    /// `line` is parted at spaces. The command is killed if the test is.
    fn command(&self, host: usize, line: &str) -> Command {
        let mut command = self.network.command(host, "setpriv");
        command.args(["--pdeathsig", "KILL"]).args(line.split_whitespace()).current_dir(&self.home);
        let programs = Path::new(ALLHANDS).parent().unwrap().display();
        command.env("PATH", format!("{programs}:{}:/usr/sbin", env::var("PATH").unwrap()));
        command.envs(["HOME", "TMPDIR"].map(|name| (name, self.home.path())));
        command.envs(
            ["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"].map(|name| (name, "1")),
        );
        command.env("SLURM_CONF", self.home.path().join("slurm.conf"));
        command
    }

    fn run(&self, line: &str) -> Finished {
        finish(&mut self.command(0, line))
    }

    fn script(&self, name: &str, text: &str) -> String {
        let path = self.home.path().join(name);
        fs::write(&path, format!("#!/bin/sh\n{text}\n")).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o700)).unwrap();
        path.display().to_string()
    }

    /// Stands in for ssh to host 1, to which it gives a name of its own.
    fn remote_shell(&self) -> String {
        let enter = self.network.command(1, "unshare");
        let words: Vec<_> = enter.get_args().map(|word| word.to_str().unwrap()).collect();
        let enter = format!(
            "nsenter {} --uts",
            words.join(" ").replace("--user --preserve-credentials", "")
        );
        self.script("remote", &format!("shift; exec {enter} sh -c \"hostname second; $*\""))
    }
}

const DOCTOR: &str = "allhands doctor";
const TORCHRUN: &str = "torchrun --no-python --monitor-interval 0.1";

#[test]
#[ignore = "needs torch"]
fn torchrun_standalone_meets_through_the_agents_store() {
    let finished = Cluster::new().run(&format!(
        "{TORCHRUN} --standalone --local-addr 127.0.0.1 --nproc-per-node 3 {DOCTOR}"
    ));
    finished
        .exited(0)
        .says("launcher torchrun")
        .says("through torchrun's store")
        .says("all 3 ranks passed");
}

#[test]
#[ignore = "needs torch"]
fn torchrun_static_joins_two_hosts() {
    let cluster = Cluster::new();
    let options = format!("--nnodes 2 --nproc-per-node 2 --master-addr {}", Network::address(0));
    let node = |node| {
        start(
            &mut cluster
                .command(node, &format!("{TORCHRUN} {options} --node-rank {node} {DOCTOR}")),
        )
    };
    let [first, second] = [0, 1].map(node).map(Running::finish);
    first.exited(0).says("from rank 0, through the store").says("all 4 ranks passed");
    second.exited(0);
}

#[test]
#[ignore = "needs torch"]
fn torchrun_restarts_past_the_address_that_a_dead_rank_0_left() {
    let cluster = Cluster::new();
    let attempts =
        "case $TORCHELASTIC_RESTART_COUNT$RANK in 01) sleep 1; exit 1;; 10) sleep 0.5;; esac";
    let program = cluster.script("rank", &format!("{attempts}; exec {DOCTOR}"));
    let finished =
        cluster.run(&format!("{TORCHRUN} --nproc-per-node 2 --max-restarts 1 {program}"));
    finished.exited(0).says("all 2 ranks passed");
    assert_eq!(finished.stdout.matches("Settings").count(), 2);
}

#[test]
#[ignore = "needs torch"]
fn a_torch_script_runs_under_allhands_run() {
    let script = "import torch, torch.distributed as dist
dist.init_process_group('gloo')
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
print(total.item(), dist.is_torchelastic_launched())
dist.destroy_process_group()";
    let cluster = Cluster::new();
    let finished = finish(
        cluster
            .command(0, "allhands run -n 2 python -c")
            .arg(script)
            .env("GLOO_SOCKET_IFNAME", "lo"),
    );
    assert_eq!(finished.exited(0).stdout, "3 True\n3 True\n");
}

/// Two jobs at once on one host, through a wrapper script, need no settings and do not mix.
fn check_one_host(launcher: &str, name: &str) {
    let cluster = Cluster::new();
    let program = cluster.script("rank", &format!("{DOCTOR} || exit"));
    let job = |size: usize| {
        let temporary = tempfile::tempdir_in(&cluster.home).unwrap().keep();
        (
            size,
            start(
                cluster
                    .command(0, &format!("{launcher} -n {size} {program}"))
                    .env("TMPDIR", temporary),
            ),
        )
    };
    for (size, job) in [2, 3].map(job) {
        let finished = job.finish();
        finished.exited(0).says(&format!("launcher {name}")).says("on this host, with no port");
        finished.says(&format!("all {size} ranks passed"));
    }
}

/// `pass` gives the options that pass a variable on to the ranks.
fn check_two_hosts(cluster: &Cluster, launcher: &str, pass: fn(&str, &str) -> String) {
    let lost = cluster.run(&format!("{launcher} {DOCTOR}"));
    assert!(!lost.says("set MASTER_ADDR").says(pass("NAME", "VALUE").trim()).status.success());
    let master = pass("MASTER_ADDR", &Network::address(0)) + &pass("MASTER_PORT", "29500");
    let finished = cluster.run(&format!("{launcher} {master} {DOCTOR}"));
    finished.says("rank 0 10.77.0.1:29500");
    finished.exited(0).says("second rank 2").says("all 3 ranks passed");
}

#[test]
#[ignore = "needs Open MPI"]
fn open_mpi_on_one_host() {
    check_one_host("mpirun.openmpi --oversubscribe", "Open MPI");
}

#[test]
#[ignore = "needs Open MPI"]
fn open_mpi_on_two_hosts() {
    let cluster = Cluster::new();
    let (shell, first, second) = (cluster.remote_shell(), Network::address(0), Network::address(1));
    let launcher = format!(
        "mpirun.openmpi --mca plm_rsh_agent {shell} --bind-to none -x PATH --host {first}:2,{second}:1"
    );
    check_two_hosts(&cluster, &launcher, |name, value| format!("-x {name}={value} "));
}

#[test]
#[ignore = "needs MPICH"]
fn mpich_on_one_host() {
    check_one_host("mpiexec.mpich -launcher fork -localhost 127.0.0.1", "MPICH");
}

#[test]
#[ignore = "needs MPICH"]
fn mpich_on_two_hosts() {
    let cluster = Cluster::new();
    let (shell, first, second) = (cluster.remote_shell(), Network::address(0), Network::address(1));
    let launcher = format!(
        "mpiexec.mpich -launcher rsh -launcher-exec {shell} -localhost {first} -hosts {first}:2,{second}:1"
    );
    check_two_hosts(&cluster, &launcher, |name, value| format!("-genv {name} {value} "));
}

/// Two nodes that are named by their addresses, so that the host list needs no name server.
fn start_slurm(cluster: &Cluster) -> [Running; 3] {
    assert!(rustix::process::geteuid().is_root(), "Slurm's daemons need root");
    let (home, controller) = (cluster.home.path().display(), Network::address(0));
    let (subnet, _) = controller.rsplit_once('.').unwrap();
    let configuration = format!(
        "ClusterName=test
SlurmctldHost=localhost({controller})
SlurmUser=root
AuthType=auth/none
CredType=cred/none
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/controller.pid
SlurmdPidFile={home}/%n.pid
ProctrackType=proctrack/pgid
MailProg=/bin/true
SlurmdParameters=config_overrides
NodeName={subnet}.[1-2] CPUs=4
PartitionName=all Nodes=ALL Default=YES State=UP
"
    );
    fs::write(cluster.home.path().join("slurm.conf"), configuration).unwrap();
    let node = |host| {
        start(&mut cluster.command(host, &format!("slurmd -D -N {}", Network::address(host))))
    };
    let daemons = [start(&mut cluster.command(0, "slurmctld -D -c")), node(0), node(1)];
    let is_up = || cluster.run("sinfo --noheader --format %T,%D").stdout == "idle,2\n";
    eventually(|| is_up().then_some(())).expect("Slurm should start");
    daemons
}

#[test]
#[ignore = "needs Slurm"]
fn slurm_steps_form_groups_and_an_allocation_alone_does_not() {
    let cluster = Cluster::new();
    let _daemons = start_slurm(&cluster);
    for mpi in ["none", "pmi2"] {
        let finished = cluster.run(&format!("srun --mpi {mpi} -N 1 -n 3 {DOCTOR}"));
        finished.exited(0).says("launcher Slurm").says("with no port").says("all 3 ranks passed");
    }
    let finished = cluster.run(&format!("srun -N 2 -n 5 {DOCTOR}"));
    finished.exited(0).says("(from SLURM_STEP_NODELIST)").says("all 5 ranks passed");

    let batch = cluster.script("batch", &format!("{DOCTOR} && srun -N 1 -n 2 {DOCTOR}"));
    let mut finished = cluster.run(&format!("sbatch --wait -N 2 -n 6 --output batch.out {batch}"));
    finished.stdout = fs::read_to_string(cluster.home.path().join("batch.out")).unwrap();
    finished.exited(0).says("launcher none").says("all 2 ranks passed");
}
