//! `allhands::spawn`.

use std::error::Error;
use std::panic;

use allhands::testing::Harness;

use crate::harness::sum_of_ranks;

#[test]
fn a_launchers_variables_do_not_reach_threads() {
    let harness =
        Harness::processes(2).env("MASTER_PORT", "junk").env("ALLHANDS_FILE", "/absent/file");
    let sums = harness.run(|_| allhands::spawn(3, sum_of_ranks)).values();
    assert_eq!(sums, [[3, 3, 3], [3, 3, 3]]);
}

#[test]
fn the_first_error_is_passed_on_not_those_it_caused() {
    let result = allhands::spawn(3, |group| -> Result<(), Box<dyn Error + Send + Sync>> {
        if group.rank() == 2 {
            return Err("the data is missing".into());
        }
        Ok(group.barrier()?)
    });
    assert_eq!(result.unwrap_err().to_string(), "the data is missing");
}

#[test]
fn a_panic_is_passed_on() {
    let run = || {
        allhands::spawn(
            3,
            |group| if group.rank() == 1 { panic!("on purpose") } else { group.barrier() },
        )
    };
    assert_eq!(panic::catch_unwind(run).unwrap_err().downcast_ref(), Some(&"on purpose"));
}

#[test]
fn no_ranks_is_an_error() {
    assert!(allhands::spawn(0, sum_of_ranks).unwrap_err().to_string().contains("not 0"));
}
