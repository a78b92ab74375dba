//! The rows of the failure contract, for calls on GPU memory.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use allhands::testing::Report;
use allhands::{Cause, CudaGroup, Error, GradSync, Group, ReduceOp, Result, Wire};

use super::{attach, download, gpus, hold, inject, join, stand_in, start_sum, upload};

#[track_caller]
pub(super) fn assert_blamed(report: &Report<()>, culprit: usize, text: &str) {
    for rank in (0..report.ranks.len()).filter(|&rank| rank != culprit) {
        assert_eq!(report.failure(rank).assert_says(text).blamed(), [culprit]);
    }
}

#[test]
fn a_death_fails_the_call_in_flight_whether_or_not_nccl_notices() {
    for (victim, faults) in [(0, ""), (2, "remote-error")] {
        let report = gpus(3).env("STANDIN_FAULTS", faults).run(move |me| {
            let (_group, cuda) = join(me)?;
            if me.rank() == victim {
                me.wait_for("queued");
                me.die();
            }
            let work = start_sum(&cuda)?;
            me.post("queued");
            work.wait()
        });
        assert_blamed(&report, victim, "died");
    }
}

#[test]
fn a_death_after_the_call_check_is_never_taken_for_success() {
    let report = gpus(3).run(|me| {
        let (group, cuda) = join(me)?;
        let _held = (me.rank() == 1).then(|| hold(cuda.stream()));
        let work = cuda.barrier()?;
        // This follows the check, so only the kernels are left waiting.
        let _ = group.barrier();
        if me.rank() == 1 {
            me.die();
        }
        // The abort ends the kernel, so the stream and the call's event both report success.
        cuda.stream().synchronize()?;
        work.wait()
    });
    assert_blamed(&report, 1, "died");
}

#[test]
fn a_death_ends_a_gradient_step_and_a_first_send() {
    for release in ["", "nccl-2.26"] {
        let report = gpus(3).env("STANDIN_FAULTS", release).run(|me| {
            let (_group, cuda) = join(me)?;
            let mut grads = [upload(&cuda, &[1.0_f32; 5000])];
            let mut sync = GradSync::new(&cuda, &[5000], Wire::F16)?;
            me.post(&format!("ready {}", me.rank()));
            match me.rank() {
                0 => sync.average(&mut grads).map(drop),
                // NCCL has yet to connect the two, so this waits while it is being queued.
                1 => cuda.send(&grads[0], 2)?.wait(),
                _ => {
                    me.wait_for("ready 0");
                    me.wait_for("ready 1");
                    me.die()
                }
            }
        });
        assert_blamed(&report, 2, "died");
    }
}

#[test]
fn a_frozen_rank_is_named() {
    let report = gpus(3).env("ALLHANDS_HEARTBEAT_TIMEOUT", "3").run(|me| {
        let (_group, cuda) = join(me)?;
        if me.rank() == 1 {
            me.freeze(1);
        }
        start_sum(&cuda)?.wait()
    });
    assert_blamed(&report, 1, "frozen or cut off");
}

#[test]
fn a_late_rank_is_named_at_the_deadline_even_if_nobody_waits() {
    let report = gpus(3).run(|me| {
        let (_group, cuda) = join(me)?;
        if me.rank() == 2 {
            (0..2).for_each(|rank| me.wait_for_end(rank));
            return Ok(());
        }
        start_sum(&cuda.with_timeout(Some(Duration::from_secs(2))))?;
        cuda.stream().synchronize()?;
        cuda.barrier().map(drop)
    });
    assert_blamed(&report, 2, "timed out");
}

#[test]
fn a_rank_that_leaves_is_named_by_the_next_call_and_spoils_no_earlier_one() {
    let Some(harness) = stand_in(3) else { return };
    let report = harness.run(|me| {
        let (group, cuda) = join(me)?;
        let mut data = upload(&cuda, &[me.rank() + 7]);
        if me.rank() == 0 {
            cuda.broadcast(&mut data, 0)?;
            return group.destroy();
        }
        // The root is gone before these ranks' GPUs have begun to receive.
        let held = hold(cuda.stream());
        let first = cuda.broadcast(&mut data, 0)?;
        me.wait_for_end(0);
        let second = cuda.barrier().and_then(|work| work.wait());
        drop(held);
        first.wait().unwrap();
        assert_eq!(download(&cuda, &data), [7]);
        second
    });
    assert_blamed(&report, 0, "left after call #5");
}

#[test]
fn a_rank_that_gives_up_on_a_call_after_a_departure_tells_the_slower_ones() {
    let Some(harness) = stand_in(3) else { return };
    let report = harness.run(|me| {
        let (group, cuda) = join(me)?;
        let mut data = upload(&cuda, &[0_u8]);
        if me.rank() == 0 {
            cuda.broadcast(&mut data, 0)?;
            return group.destroy();
        }
        let _held = hold(cuda.stream());
        let first = cuda.broadcast(&mut data, 0)?;
        me.wait_for_end(0);
        if me.rank() == 1 {
            assert!(group.barrier().is_err());
        }
        first.wait()
    });
    assert_eq!(report.failure(1).blamed(), [0]);
    report.failure(2).assert_says("its GPU did not finish once rank 0");
}

#[test]
fn two_threads_queueing_at_once_are_an_error() {
    let report = gpus(2).run(|me| {
        let (_group, cuda) = join(me)?;
        if me.rank() == 1 {
            me.wait_for_end(0);
            return cuda.barrier()?.wait();
        }
        // A first send waits for its peer, so whichever comes second finds the other still there.
        let data = upload(&cuda, &[0_u8]);
        let results = thread::scope(|scope| {
            [(); 2].map(|()| scope.spawn(|| cuda.send(&data, 1))).map(|call| call.join().unwrap())
        });
        assert!(results.iter().any(|result| matches!(result, Err(Error::Busy(_)))), "{results:?}");
        Ok(())
    });
    report.failure(1).assert_says("two threads");
}

#[test]
fn calls_that_differ_fail_on_every_rank_and_show_both() {
    type Case = fn(&Group, &CudaGroup, bool) -> Result<()>;
    let cases: [(Case, [&str; 2]); 7] = [
        (
            |_, cuda, odd| cuda.broadcast(&mut upload(cuda, &[0_u8; 4]), 2 * odd as usize)?.wait(),
            ["root=0", "root=2"],
        ),
        (
            |_, cuda, odd| {
                cuda.all_reduce(&mut upload(cuda, &[0_u8; 4][odd as usize..]), ReduceOp::Sum)?
                    .wait()
            },
            ["u8 x 4", "u8 x 3"],
        ),
        // NCCL finishes these two without complaint.
        (
            |_, cuda, odd| {
                cuda.all_reduce(
                    &mut upload(cuda, &[0_u8]),
                    if odd { ReduceOp::Max } else { ReduceOp::Sum },
                )?
                .wait()
            },
            ["sum", "max"],
        ),
        (
            |_, cuda, odd| {
                if odd {
                    cuda.all_reduce(&mut upload(cuda, &[0_i32]), ReduceOp::Sum)
                } else {
                    start_sum(cuda)
                }?
                .wait()
            },
            ["f32 x 1", "i32 x 1"],
        ),
        (
            |group, cuda, odd| if odd { group.barrier() } else { cuda.barrier()?.wait() },
            ["barrier(cuda)", "barrier()"],
        ),
        (
            |_, cuda, odd| {
                let counts = if odd { [2, 0, 1] } else { [1, 1, 1] };
                cuda.all_gather_uneven(&upload(cuda, &[0_u8]), &mut upload(cuda, &[0; 3]), &counts)?
                    .wait()
            },
            ["giving 1", "expecting 2"],
        ),
        (
            |_, cuda, odd| {
                let counts = if odd { [2, 0, 1] } else { [1, 1, 1] };
                cuda.all_to_all_uneven(
                    &upload(cuda, &[0_u8; 3]),
                    &[1; 3],
                    &mut upload(cuda, &[0; 3]),
                    &counts,
                )?
                .wait()
            },
            ["giving 1", "expecting 2"],
        ),
    ];
    for (case, texts) in cases {
        let report = gpus(3).run(move |me| {
            let (group, cuda) = join(me)?;
            case(&group, &cuda, me.rank() == 2)
        });
        for rank in 0..3 {
            report.failure(rank).assert_says("differs").assert_says(texts[0]).assert_says(texts[1]);
        }
    }
}

#[test]
fn a_send_and_a_receive_that_differ_both_fail() {
    let report = gpus(2).run(|me| {
        let (_group, cuda) = join(me)?;
        match me.rank() {
            0 => cuda.send(&upload(&cuda, &[0_f32; 2]), 1)?.wait(),
            _ => cuda.recv(&mut upload(&cuda, &[0_u64]), 0)?.wait(),
        }
    });
    for rank in 0..2 {
        report.failure(rank).assert_says("f32 x 2").assert_says("u64 x 1");
    }
}

#[test]
fn a_failure_that_nobody_waited_for_comes_from_destroy_once() {
    let report = gpus(3).run(|me| {
        let (group, cuda) = join(me)?;
        let work = cuda.broadcast(&mut upload(&cuda, &[0_u8]), me.rank());
        match (me.rank(), work) {
            (0, work) => assert!(work.and_then(|work| work.wait()).is_err()),
            (_, work) => drop(work?),
        }
        group.destroy()
    });
    report.value(0);
    report.failure(1).assert_says("differs");
    report.failure(2).assert_says("differs");
}

#[test]
fn an_abort_from_another_thread_or_an_interrupt_ends_a_wait() {
    static INTERRUPTED: AtomicBool = AtomicBool::new(false);
    for (by_thread, text) in [(true, "enough"), (false, "interrupted")] {
        let interruptible = gpus(3)
            .configure(|_, builder| builder.interrupt(|| INTERRUPTED.load(Ordering::Relaxed)));
        let report = interruptible.run(move |me| {
            let (_group, cuda) = join(me)?;
            if me.rank() > 0 {
                me.wait_for_end(0);
                return cuda.barrier()?.wait();
            }
            let (work, handle) = (start_sum(&cuda)?, cuda.abort_handle());
            thread::spawn(move || {
                if by_thread {
                    handle.abort("enough")
                } else {
                    INTERRUPTED.store(true, Ordering::Relaxed)
                }
            });
            work.wait()
        });
        report.failure(0).assert_says(text);
        assert_blamed(&report, 0, text);
    }
}

#[test]
fn an_error_of_one_ranks_device_or_nccl_reaches_all() {
    for (fault, text) in
        [(c"illegal-address", "illegal memory access"), (c"enqueue-fails", "ncclAllReduce failed")]
    {
        let Some(harness) = stand_in(3) else { return };
        let report = harness.run(move |me| {
            let (group, cuda) = join(me)?;
            if me.rank() == 1 {
                inject(fault);
            }
            start_sum(&cuda)?.wait()?;
            group.barrier()
        });
        report.failure(1).assert_says(text);
        assert_blamed(&report, 1, text);
    }
}

#[test]
fn a_kernel_that_hangs_among_live_ranks_meets_the_deadline() {
    let Some(harness) = stand_in(3) else { return };
    let report = harness.run(|me| {
        let (_group, cuda) = join(me)?;
        inject(c"kernel-hangs");
        start_sum(&cuda.with_timeout(Some(Duration::from_secs(1))))?.wait()
    });
    assert!((0..3).all(|rank| matches!(report.failure(rank).cause, Some(Cause::Late { .. }))));
}

#[test]
fn a_forked_child_gets_errors_and_harms_nothing() {
    gpus(3).run_all(|group| {
        let cuda = attach(group)?;
        let mut grads = [upload(&cuda, &[1.0_f32])];
        let (mut sync, work) = (GradSync::new(&cuda, &[1], Wire::F16)?, cuda.barrier()?);
        // SAFETY: the child only makes calls that are meant to be refused, and then exits.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let results = [
                work.wait(),
                cuda.all_reduce(&mut grads[0], ReduceOp::Sum).map(drop),
                sync.average(&mut grads).map(drop),
            ];
            drop((work, sync, cuda));
            // SAFETY: it ends the process.
            unsafe {
                libc::_exit(
                    !results.iter().all(|result| matches!(result, Err(Error::Forked))) as i32
                )
            };
        }
        let mut status = -1;
        // SAFETY: it writes one integer.
        unsafe { libc::waitpid(child, &mut status, 0) };
        assert_eq!(status, 0);
        sync.average(&mut grads).map(drop)
    });
}
