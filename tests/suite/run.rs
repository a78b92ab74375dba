//! `allhands run`.

use std::process::{self, Command};
use std::time::Duration;
use std::{env, fs, thread};

use allhands::Group;
use allhands::launch::{self, Launch, Outcome};
use allhands::testing::Network;
use rustix::process::Signal;

use crate::command::{ALLHANDS, allhands, eventually, finish, run_script, start};
use crate::harness::{assert_ends, network};

#[test]
fn ranks_get_torchruns_variables() {
    let script = "echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $GROUP_RANK $MASTER_ADDR:$MASTER_PORT";
    let one = finish(run_script("-n 2", script).env("MASTER_PORT", "1").env("RANK", "9"));
    let lines = one.exited(0).sorted_lines();
    let port = lines[0].strip_prefix("0/2 0/2 0 127.0.0.1:").unwrap();
    assert!(port.parse::<u16>().unwrap() > 1);
    assert_eq!(lines[1], format!("1/2 1/2 0 127.0.0.1:{port}"));

    let second = finish(&mut run_script("-n 3,2 --node-rank 1 --master-addr node0", script));
    assert_eq!(second.exited(0).sorted_lines(), ["3/5 0/2 1 node0:29500", "4/5 1/2 1 node0:29500"]);
}

#[test]
fn without_gpus_the_default_is_one_rank() {
    let finished = finish(run_script("", "echo $WORLD_SIZE").env("CUDA_VISIBLE_DEVICES", ""));
    assert_eq!(finished.exited(0).says("no GPU is visible").stdout, "1\n");
}

#[test]
fn arguments_stay_text() {
    let finished = finish(allhands("run -n 1 printf %s|").args(["a b", "$HOME;", "--tag", "-n"]));
    assert_eq!(finished.exited(0).stdout, "a b|$HOME;|--tag|-n|\n");
}

#[test]
fn lines_stay_whole_and_are_tagged_on_request() {
    let script = "for i in 1 2 3; do printf $RANK; sleep 0.05; head -c 200000 /dev/zero | tr '\\0' $RANK; echo; done; printf end >&2";
    let finished = finish(&mut run_script("-n 3 --tag", script));
    let line = |rank: usize| format!("[rank {rank}] {}", rank.to_string().repeat(200_001));
    assert!(
        finished.exited(0).sorted_lines()
            == (0..9).map(|index| line(index / 3)).collect::<Vec<_>>()
    );
    assert!(finished.stderr.contains("[rank 2] end\n"));
}

#[test]
fn a_progress_bar_shows_before_its_line_ends() {
    let launcher = start(&mut run_script("-n 1", r"printf 'first\n\r50%%'; sleep 600"));
    assert!(eventually(|| launcher.lines(1).get(1).cloned()).unwrap().ends_with("50%"));
}

#[test]
fn only_rank_0_reads_the_input() {
    let pipeline = r#"echo hello | "$0" run -n 2 --tag cat"#;
    assert_eq!(
        finish(Command::new("sh").args(["-c", pipeline, ALLHANDS])).stdout,
        "[rank 0] hello\n"
    );
}

#[test]
fn a_closed_output_ends_the_ranks() {
    let pipeline = r#""$0" run -n 2 yes | head -n 1"#;
    assert_eq!(finish(Command::new("sh").args(["-c", pipeline, ALLHANDS])).stdout, "y\n");
}

#[test]
fn output_that_cannot_be_written_is_an_error() {
    let script = r#""$0" run -n 1 echo result > /dev/full"#;
    finish(Command::new("sh").args(["-c", script, ALLHANDS])).exited(1).says("No space left");
}

#[test]
fn a_rank_may_go_on_alone_after_the_others_exit() {
    let finished =
        finish(&mut run_script("-n 3 --grace 0.01", "[ $RANK != 0 ] || { sleep 0.5; echo done; }"));
    assert_eq!(finished.exited(0).stdout, "done\n");
}

#[test]
fn a_failure_ends_the_rest_and_gives_its_status() {
    let stubborn = "trap '' TERM; [ $RANK = 1 ] && exit 7; sleep 600";
    finish(&mut run_script("-n 3 --grace 0.1", stubborn)).exited(7).says("rank 1 (pid");
    let killed = "[ $RANK = 2 ] && kill -9 $$; sleep 600";
    finish(&mut run_script("-n 3 --grace 0.1", killed))
        .exited(137)
        .says("rank 2 (pid")
        .says("SIGKILL");
}

#[test]
fn the_first_failure_is_reported_even_if_its_victims_exit_sooner() {
    if launch::is_rank() {
        let group = Group::from_env().unwrap();
        if group.rank() == 2 {
            drop(group);
            thread::sleep(Duration::from_millis(300));
            process::exit(7);
        }
        process::exit(group.barrier().is_err().into());
    }
    let this_test = |_| {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", thread::current().name().unwrap()]);
        command
    };
    let (outcome, outputs) =
        Launch::new(3).grace(Duration::from_secs(60)).capture(this_test).unwrap();
    assert!(matches!(outcome, Outcome::Failed { rank: 2, .. }) && outcome.code() == 7, "{outcome}");
    assert!(outputs.len() == 3 && outputs.iter().all(|output| output.contains("running 1 test")));
}

#[test]
fn no_signal_to_the_launcher_leaves_an_orphan() {
    let family = "sleep 600 & echo $$ $!; wait";
    for signal in [Signal::INT, Signal::TERM, Signal::KILL] {
        // `timeout` moves to a process group of its own.
        for wrapper in ["", "timeout 600"] {
            let launcher = start(allhands(&format!("run -n 2 {wrapper} sh -c")).arg(family));
            let pids = launcher.lines(2).join(" ");
            launcher.signal(signal);
            let finished = launcher.finish();
            if signal != Signal::KILL {
                finished.exited(128 + signal.as_raw());
            }
            pids.split(' ').for_each(|pid| assert_ends(pid.parse().unwrap()));
        }
    }
}

#[test]
fn ranks_can_act_on_signals() {
    let script = "trap 'echo saved' USR1; trap 'echo bye; exit' TERM; echo ready; while :; do sleep 0.05; done";
    let launcher = start(&mut run_script("-n 2 --grace 60", script));
    launcher.lines(2);
    launcher.signal(Signal::USR1);
    launcher.lines(4);
    launcher.signal(Signal::TERM);
    assert_eq!(launcher.finish().exited(143).stdout, "ready\nready\nsaved\nsaved\nbye\nbye\n");
}

#[test]
fn mistakes_are_refused_before_anything_starts() {
    for (options, message) in [
        ("-n 0", "at least 1 rank"),
        ("-n 70000", "at most 65536 ranks"),
        ("-n 1 --nnodes 0", "1 to 65536 nodes"),
        ("-n 1 --nnodes 2", "--node-rank"),
        ("-n 1 --node-rank 1", "out of range"),
        ("-n 1,1 --nnodes 3", "-n has 2 counts"),
        ("-n 1,1 --node-rank 0", "--master-addr"),
        ("-n 1,1 --node-rank 0 --master-addr a --master-port 0", "--master-port"),
        ("--config /absent.yaml", "/absent.yaml"),
    ] {
        assert_eq!(
            finish(&mut run_script(options, "echo started")).exited(2).says(message).stdout,
            ""
        );
    }
    finish(&mut allhands("run -n 2 /absent/program")).exited(127).says("/absent/program");
}

#[test]
fn an_accelerate_file_gives_what_no_option_does() {
    let directory = tempfile::tempdir().unwrap();
    let run = |options: &str, yaml: &str| {
        fs::write(directory.path().join("config.yaml"), yaml).unwrap();
        let script = "echo $RANK/$WORLD_SIZE [$CUDA_VISIBLE_DEVICES] $MASTER_ADDR:$MASTER_PORT";
        let mut command = run_script(&format!("--config config.yaml {options}"), script);
        finish(command.current_dir(&directory).env("CUDA_VISIBLE_DEVICES", "7"))
    };
    let gpus = "distributed_type: MULTI_GPU\ngpu_ids: 2,3\nmachine_rank: 1\nmain_process_ip: node0\n\
                main_process_port: 1234\nmixed_precision: fp16\nnum_machines: 2\nnum_processes: 4\ntpu_env: []\n";
    let finished = run("", gpus);
    finished.exited(0).says("ignored mixed_precision, tpu_env");
    assert_eq!(finished.sorted_lines(), ["2/4 [2,3] node0:1234", "3/4 [2,3] node0:1234"]);
    assert_eq!(run("-n 1 --node-rank 0 --master-port 5", gpus).stdout, "0/2 [2,3] node0:5\n");

    let cpus = run("", "distributed_type: MULTI_CPU\nmain_process_port: 0\nnum_processes: 2\n");
    assert!(!cpus.exited(0).says("1/2 [] 127.0.0.1:").stdout.contains(":0\n"));
    run("", "gpu_ids: 0,1,2").says("2/3 [0,1,2]");
    run("", "gpu_ids: all\nnum_processes: 1").says("0/1 [7]");
    run("", "num_processes: 3\nnum_machines: 2").exited(2).says("does not divide");
    run("", "num_processes: 2\ndistributed_type: 'NO'").exited(2).says("MULTI_CPU");
}

#[test]
fn hosts_with_uneven_counts_form_one_group() {
    let Some(network) = network(3) else { return };
    let directory = tempfile::tempdir().unwrap();
    let by_address = |address: String| (format!("--master-addr {address}"), "");
    for (option, file) in [
        by_address(Network::address(0)),
        by_address(Network::address_v6(0)),
        (String::new(), "meet"),
    ] {
        let node = |node| {
            let options = format!("run -n 2,1,3 --node-rank {node} {option}");
            let mut command = network.command(node, ALLHANDS);
            command.args(options.split_whitespace()).args([ALLHANDS, "doctor"]);
            start(
                command
                    .current_dir(&directory)
                    .env("ALLHANDS_FILE", file)
                    .env("ALLHANDS_TOKEN", "secret"),
            )
        };
        let finished = [2, 1, 0].map(node).map(|node| node.finish());
        finished.iter().for_each(|node| _ = node.exited(0));
        finished[2].says("all 6 ranks passed");
    }
}
