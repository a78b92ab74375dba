//! `allhands bench`, run as a user runs it.

use std::process::{Command, Output};

use serde_json::Value;

const ALLHANDS: &str = env!("CARGO_BIN_EXE_allhands");
const MOVERS: &str =
    "all-gather,broadcast,gather,scatter,all-to-all,all-gather-uneven,all-to-all-uneven,send-recv";
const REDUCERS: &str = "all-reduce,reduce,reduce-scatter";
const NUMBERS: &str = "f16,bf16,f32,f64,i8,u8,i32,u32,i64,u64";

fn allhands(arguments: &str) -> Command {
    let mut command = Command::new(ALLHANDS);
    command.args(arguments.split_whitespace());
    command
}

fn succeed(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{command:?}: {}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

fn report(command: &mut Command) -> Value {
    serde_json::from_str(&succeed(command.arg("--json"))).unwrap()
}

fn rows(arguments: &str) -> Vec<Value> {
    report(&mut allhands(&format!("bench {arguments}")))["results"].as_array().unwrap().clone()
}

#[test]
fn every_collective_type_and_op_passes_the_check() {
    let common = "-n 3 --root 2 --sizes 0,30000 --iterations 1";
    for (what, cases) in [
        (format!("{MOVERS} --type u8,f16,u64,bool"), 8 * 4),
        (format!("{REDUCERS} --type {NUMBERS} --op sum,product,min,max,avg"), 3 * 10 * 5),
        (format!("{REDUCERS} --type bool --op sum,product,min,max"), 3 * 4),
    ] {
        let rows = rows(&format!("{what} {common}"));
        assert_eq!(rows.len(), 2 * cases);
        assert!(rows.iter().all(|row| row["wrong"] == 0 && row["iterations"] == 1));
    }
}

#[test]
fn the_check_holds_for_one_rank_and_for_more_than_a_narrow_type_can_add() {
    for ranks in [1, 40] {
        let what = "--type bf16,i8 --op sum,product,avg --sizes 512 --iterations 1";
        let rows = rows(&format!("all-reduce,send-recv -n {ranks} {what}"));
        assert_eq!(rows.iter().filter(|row| row["wrong"] == 0).count(), 8);
    }
}

#[test]
fn bytes_and_bandwidths_are_counted_as_in_nccl_tests() {
    let rows = rows("all-reduce all-gather broadcast all-to-all barrier -n 4 --sizes 1K -i 3");
    let expected =
        [(1024, 256, 1.5), (1024, 64, 0.75), (1024, 256, 1.0), (1024, 64, 0.75), (0, 0, 0.0)];
    assert_eq!(rows.len(), expected.len());
    for (row, (size, count, factor)) in rows.iter().zip(expected) {
        let number = |name: &str| row[name].as_f64().unwrap();
        assert_eq!((&row["size"], &row["count"]), (&size.into(), &count.into()));
        let algbw = f64::from(size) / (number("time_us") * 1e-6) / 1e9;
        assert!((number("algbw_gbps") - algbw).abs() <= algbw * 1e-9, "{row}");
        assert!((number("busbw_gbps") - algbw * factor).abs() <= algbw * 1e-9, "{row}");
        assert!(number("p10_us") <= number("time_us") && number("time_us") <= number("p90_us"));
    }
}

#[test]
fn the_table_has_a_line_for_each_round_and_odd_size() {
    let table = succeed(&mut allhands("bench -b 8 -e 512 -f 8 --odd --pin --seconds 0"));
    let (comments, rows): (Vec<_>, Vec<_>) = table.lines().partition(|line| line.starts_with('#'));
    let header = "# size count type redop root time algbw busbw wrong";
    assert!(comments.iter().any(|line| line.split_whitespace().eq(header.split(' '))), "{table}");
    let cells: Vec<Vec<_>> = rows.iter().map(|row| row.split_whitespace().collect()).collect();
    assert_eq!(cells.iter().map(|row| row[0]).collect::<Vec<_>>(), ["8", "20", "64", "180", "512"]);
    assert!(cells.iter().all(|row| row[2..5] == ["f32", "sum", "-1"] && row[8] == "0"), "{table}");
}

#[test]
fn under_a_launcher_it_joins_the_ranks_that_are_there() {
    let mut command = allhands("run -n 3 --");
    command.args([ALLHANDS, "bench", "--sizes=1K", "--iterations=2"]).env("ALLHANDS_SHM", "0");
    assert_eq!(report(&mut command)["ranks"], 3);

    let output = command.arg("--ranks=2").output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(
        String::from_utf8_lossy(&output.stderr)
            .contains("--ranks is 2, but the launcher started 3")
    );
}

#[test]
fn a_bad_option_is_named_once_and_nothing_runs() {
    for (arguments, message) in [
        ("all-reduec", "similar value exists: 'all-reduce'"),
        ("--type float", "possible values: f16, bf16, f32"),
        ("--type bool --op avg", "bool has no avg"),
        ("--max-bytes 8X", "a size is a number of bytes"),
        ("-b 1M -e 1K", "--min-bytes (1048576) is more than --max-bytes (1024)"),
        ("--sizes 8 -e 1K", "cannot be used with"),
        ("-n 64 -e 1000G", "lower --max-bytes"),
        ("broadcast --root 2", "--root 2 is out of range for 2 rank(s)"),
        ("-n 0", "invalid value '0' for '--ranks"),
        ("-n 18446744073709551615 all-gather", "for '--ranks"),
        ("--factor 1", "invalid value '1' for '--factor"),
        ("--iterations 0", "invalid value '0' for '--iterations"),
        ("--seconds nan", "give a number of seconds"),
    ] {
        let output = allhands(&format!("bench {arguments}")).output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert_eq!(
            (output.status.code(), stderr.matches(message).count()),
            (Some(2), 1),
            "{arguments}: {stderr}"
        );
        assert!(output.stdout.is_empty());
    }
}

#[cfg(feature = "cuda")]
mod on_cuda {
    use super::*;

    fn with_standin(devices: usize, arguments: &str) -> Command {
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/standin/run"));
        command.args([ALLHANDS, "bench", "--device=cuda"]).args(arguments.split_whitespace());
        command.env("STANDIN_DEVICES", devices.to_string()).env_remove("CUDA_VISIBLE_DEVICES");
        command
    }

    #[test]
    fn every_collective_passes_the_check_with_a_rank_for_each_gpu() {
        let what = "--type bf16,i32 --op sum,avg --root 1 --sizes 0,30000 --iterations 1";
        let report = report(&mut with_standin(3, &format!("{MOVERS},{REDUCERS},barrier {what}")));
        assert_eq!((&report["ranks"], &report["device"]), (&3.into(), &"cuda".into()));
        let right = report["results"].as_array().unwrap().iter().filter(|row| row["wrong"] == 0);
        assert_eq!(right.count(), (8 + 3 * 2) * 2 * 2 + 2);
    }

    #[test]
    fn more_ranks_than_gpus_is_an_error_that_names_the_ranks() {
        let output = with_standin(1, "-n 2").output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && stderr.contains("ranks 0-1"), "{stderr}");
    }
}
