//! Control links that go silent between hosts, while NCCL's own network still works.

use std::thread;
use std::time::Duration;

use allhands::Result;
use allhands::testing::{self, Rank, Report};

use super::failures::assert_blamed;
use super::{hold, inject, join, stand_in, start_sum};
use crate::harness::network;

/// Ranks 0 and 1 are on one host, and rank 2 on another.
fn on_two_hosts(heartbeat_timeout: &str, body: fn(&Rank) -> Result<()>) -> Option<Report<()>> {
    let (harness, network, mut disk) = (stand_in(3)?, network(2)?, None);
    let folder = testing::shared(|| disk.insert(tempfile::tempdir().unwrap()).path().to_owned());
    let harness = harness.on(&network, &[0, 0, 1]).env("STANDIN_SOCKETS", folder);
    Some(harness.env("ALLHANDS_HEARTBEAT_TIMEOUT", heartbeat_timeout).run(body))
}

#[test]
fn an_abort_beyond_a_cut_is_never_taken_for_success() {
    let report = on_two_hosts("4", |me| {
        let (group, cuda) = join(me)?;
        if me.rank() == 2 {
            inject(c"kernel-hangs");
        }
        let work = start_sum(&cuda)?;
        // This follows the check, so only the kernels are left waiting.
        group.barrier()?;
        me.post(&format!("checked {}", me.rank()));
        if me.rank() == 2 {
            (0..2).for_each(|rank| me.wait_for(&format!("checked {rank}")));
            // NCCL's own network stays up, and carries the aborted kernel's garbage across.
            me.cut(1);
            group.abort_handle().abort("enough");
        }
        work.wait()
    });
    report.inspect(|report| assert_blamed(report, 2, "frozen or cut off"));
}

#[test]
fn a_destroy_that_cannot_confirm_its_call_fails_no_other_rank() {
    let report = on_two_hosts("60", |me| {
        let (group, cuda) = join(me)?;
        let mut data = cuda.stream().alloc_zeros::<u8>(1)?;
        let held = (me.rank() < 2).then(|| hold(cuda.stream()));
        let work = cuda.broadcast(&mut data, 2)?;
        group.barrier()?;
        if me.rank() == 2 {
            work.wait()?;
            me.post("sent");
            me.wait_for_end(1);
            return Ok(());
        }
        me.wait_for("sent");
        if me.rank() == 1 {
            me.wait_for("in doubt");
            drop(held);
            me.wait_for_end(0);
            me.thaw(2);
            return work.wait();
        }
        me.freeze(2);
        thread::sleep(Duration::from_secs(3));
        me.post("in doubt");
        drop(held);
        group.destroy()
    });
    let Some(report) = report else { return };
    report.failure(0).assert_says("could not confirm");
    report.value(1);
}

#[test]
fn a_rank_that_keeps_stopping_does_not_hold_a_call_back_for_ever() {
    let report = on_two_hosts("3", |me| {
        let (group, cuda) = join(me)?;
        let held = hold(cuda.stream());
        let work = start_sum(&cuda.with_timeout(None))?;
        group.barrier()?;
        let stop = || {
            thread::sleep(Duration::from_millis(50));
            me.freeze(2);
            thread::sleep(Duration::from_millis(400));
            me.thaw(2);
        };
        match me.rank() {
            0 => {
                stop();
                stop();
                me.post("stopped");
            }
            _ => me.wait_for("stopped"),
        }
        drop(held);
        while me.rank() == 0 && !work.is_done() {
            stop();
        }
        // On a busy machine a long gap between two stops may let it through.
        if let Err(error) = work.wait() {
            assert!(error.to_string().contains("could not confirm"), "{error}");
        }
        Ok(())
    });
    if let Some(report) = report {
        report.values();
    }
}
