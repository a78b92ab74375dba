//! `allhands doctor`, and with it rendezvous from variables that are set by hand.

use std::fs;

use crate::command::{ALLHANDS, allhands, eventually, finish, start};

#[test]
fn alone_it_gives_each_values_source_and_tests_two_processes() {
    let finished =
        finish(allhands("doctor").env("ALLHANDS_TIMEOUT", "90").env("ALLHANDS_TOKEN", "hush"));
    finished.exited(0).says("launcher none").says("call timeout 90 s (from ALLHANDS_TIMEOUT)");
    finished.says("lo 127.0.0.1").says("2 local processes passed");
    assert!(!finished.says("secret set (from ALLHANDS_TOKEN)").stdout.contains("hush"));
}

#[test]
fn under_a_launcher_it_checks_the_group_and_reports_once() {
    let finished = finish(allhands("run -n 3").args([ALLHANDS, "doctor"]));
    finished.exited(0).says("launcher allhands run").says("ranks 0-2").says("all 3 ranks passed");
    assert_eq!(finished.stdout.matches("Settings").count(), 1);
}

#[test]
#[cfg(feature = "cuda")]
fn each_gpu_gets_a_rank_and_idle_or_shared_ones_are_pointed_out() {
    let on_three_gpus = |options: &[&str]| {
        let mut command =
            std::process::Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/standin/run"));
        command
            .env("STANDIN_DEVICES", "3")
            .env_remove("CUDA_VISIBLE_DEVICES")
            .env_remove("ALLHANDS_NCCL");
        finish(command.args([ALLHANDS, "run"]).args(options).args([ALLHANDS, "doctor"]))
    };
    let all = on_three_gpus(&[]);
    all.exited(0)
        .says("GPUs 3 visible")
        .says("/libnccl.so.2")
        .says("all 3 ranks passed NCCL passed");
    assert!(!all.stdout.contains("Warnings"));
    on_three_gpus(&["-n", "2"]).exited(0).says("no rank would use GPU 2 on");
    on_three_gpus(&["-n", "4"]).exited(0).says("NCCL skipped: ranks 0, 3 would share");
}

#[test]
fn it_shows_what_it_knew_before_a_mistake() {
    let finished = finish(allhands("doctor").envs([("RANK", "1"), ("WORLD_SIZE", "2")]));
    finished.exited(2).says("rank 1 (from RANK)").says("set MASTER_ADDR");
}

#[test]
fn a_stale_or_damaged_rendezvous_file_does_no_harm() {
    let directory = tempfile::tempdir().unwrap();
    let rank = |rank: &str| {
        let mut command = allhands("doctor");
        start(
            command
                .envs([("RANK", rank), ("WORLD_SIZE", "2")])
                .env("ALLHANDS_FILE", directory.path()),
        )
    };
    // A finished file has one dot in its name, and a draft two.
    let files = || fs::read_dir(&directory).unwrap().map(|file| file.unwrap().path());
    let card = || files().find(|file| file.file_stem().is_some_and(|stem| stem == "allhands"));
    for damage in [None, Some("junk")] {
        let killed = rank("0");
        let stale = eventually(card).unwrap();
        drop(killed);
        damage.inspect(|junk| fs::write(stale, junk).unwrap());

        let early = rank("1");
        std::thread::sleep(std::time::Duration::from_millis(100));
        rank("0").finish().exited(0).says("all 2 ranks passed");
        early.finish().exited(0);
        assert_eq!(files().count(), 0);
    }
}
