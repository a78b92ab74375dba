//! Results and refusals of the collectives on GPU memory.

use allhands::cuda::RawBuffer;
use allhands::cuda::cudarc::driver::{DevicePtr, DeviceRepr};
use allhands::{CudaGroup, CudaTransfer, Error, ReduceOp, Result, bf16, f16};

use super::{attach, counter, download, gpus, hold, join, real_gpus, stand_in, start_sum, upload};
use crate::reference::Sample;

/// NCCL averages floats by a rounded 1/n, so those need only be near. All else must be exact.
fn check_reductions<T: Sample + DeviceRepr>(
    cuda: &CudaGroup,
    op: ReduceOp,
    block: usize,
    is_near: fn(T, T) -> bool,
) -> Result<()> {
    let (rank, size) = (cuda.rank(), cuda.size());
    let len = block * size;
    let column = |index| (0..size).map(|rank| T::sample(rank, index, op)).collect::<Vec<_>>();
    let expected: Vec<_> = (0..len).map(|index| T::reduce(&column(index), op)).collect();
    let mine: Vec<_> = (0..len).map(|index| T::sample(rank, index, op)).collect();
    let check = |what: &str, found: Vec<T>, expected: &[T]| {
        let is_right = |(&a, &b)| a == b || op == ReduceOp::Avg && is_near(a, b);
        let wrong = found.iter().zip(expected).position(|pair| !is_right(pair));
        assert_eq!(
            (found.len(), wrong),
            (expected.len(), None),
            "{what} {op} of {} x {len}",
            T::DTYPE
        );
    };
    // Each rank's buffer is aligned differently.
    let skewed = || upload(cuda, &[&vec![T::default(); rank + 1][..], &mine].concat());

    let mut data = skewed();
    cuda.all_reduce(&mut data.slice_mut(rank + 1..), op)?.wait()?;
    check("all_reduce", download(cuda, &data.slice(rank + 1..)), &expected);

    let (mut data, root) = (skewed(), block % size);
    cuda.reduce(&mut data.slice_mut(rank + 1..), op, root)?.wait()?;
    check(
        "reduce",
        download(cuda, &data.slice(rank + 1..)),
        if rank == root { &expected } else { &mine },
    );

    let mut output = upload(cuda, &mine[..block]);
    cuda.reduce_scatter(&skewed().slice(rank + 1..), &mut output, op)?.wait()?;
    check("reduce_scatter", download(cuda, &output), &expected[rank * block..][..block]);
    Ok(())
}

#[test]
fn reductions_match_the_reference_for_every_type_and_op() {
    let sizes: &[usize] = if real_gpus().is_some() { &[1, 2, 3] } else { &[1, 2, 3, 5, 8] };
    for &size in sizes {
        gpus(size).run_all(|group| {
            let cuda = &attach(group)?;
            for (op, block) in ReduceOp::ALL.into_iter().flat_map(|op| [(op, 0), (op, 259)]) {
                macro_rules! exact {
                    ($($type:ty),*) => { $(check_reductions::<$type>(cuda, op, block, |_, _| false)?;)* };
                }
                exact!(i8, u8, i32, u32, i64, u64);
                if op != ReduceOp::Avg {
                    exact!(bool);
                }
                check_reductions::<f64>(cuda, op, block, |a, b| (a - b).abs() < 1e-13)?;
                check_reductions::<f32>(cuda, op, block, |a, b| (a - b).abs() < 1e-4)?;
                // Halves are rounded at every addition, and beyond 2 ranks bf16's sums need it.
                check_reductions::<f16>(cuda, op, block, |a, b| (a - b).to_f32().abs() < 0.3)?;
                if group.size() <= 2 || op != ReduceOp::Sum && op != ReduceOp::Product {
                    check_reductions::<bf16>(cuda, op, block, |a, b| (a - b).to_f32().abs() < 2.5)?;
                }
            }
            Ok(())
        });
    }
}

#[test]
fn a_mean_of_integers_larger_than_the_scratch_memory_is_exact() {
    gpus(2).run_all(|group| {
        check_reductions::<i64>(&attach(group)?, ReduceOp::Avg, 270_001, |_, _| false)
    });
}

#[test]
fn nan_wins_and_means_of_extremes_do_not_overflow() {
    gpus(3).run_all(|group| {
        let (cuda, rank) = (&attach(group)?, group.rank());
        for op in [ReduceOp::Min, ReduceOp::Max] {
            let mut values = [f32::INFINITY, f32::NEG_INFINITY, 0.0, -0.0, f32::INFINITY, f32::NEG_INFINITY];
            values[rank] = if rank == 1 { -f32::NAN } else { f32::NAN };
            macro_rules! check {
                ($($convert:expr),*) => {$(
                    let mut data = upload(cuda, &values.map($convert));
                    cuda.all_reduce(&mut data, op)?.wait()?;
                    let found: Vec<f64> = download(cuda, &data).into_iter().map(f64::from).collect();
                    assert!(found[..3].iter().all(|value| value.is_nan()), "{op}: {found:?}");
                    assert_eq!(found[3..], [0.0, f64::INFINITY, f64::NEG_INFINITY]);
                )*};
            }
            check!(f16::from_f32, bf16::from_f32, f32::from, f64::from);
        }
        let mut signed = upload(cuda, &[i64::MAX, i64::MIN, [-1, 0, 0][rank], [i64::MIN, 0, 0][rank]]);
        let (mut unsigned, mut halves) = (upload(cuda, &[u64::MAX]), upload(cuda, &[f16::from_f32(6e4)]));
        cuda.all_reduce(&mut signed, ReduceOp::Avg)?;
        cuda.all_reduce(&mut unsigned, ReduceOp::Avg)?;
        cuda.all_reduce(&mut halves, ReduceOp::Avg)?.wait()?;
        assert_eq!(download(cuda, &signed), [i64::MAX, i64::MIN, 0, i64::MIN / 3]);
        assert_eq!(download(cuda, &unsigned), [u64::MAX]);
        assert!((download(cuda, &halves)[0].to_f32() - 6e4).abs() <= 64.0);
        Ok(())
    });
}

#[test]
fn calls_that_move_data_match_the_host() {
    for size in [1, 2, 3] {
        gpus(size).run_all(|group| {
            let (cuda, rank, size) = (&attach(group)?, group.rank(), group.size());
            let values = |len| {
                (0..len)
                    .map(|index| [rank as u8, index as u8, (index >> 8) as u8])
                    .collect::<Vec<_>>()
            };
            // Runs one call on both kinds of memory.
            macro_rules! compare {
                ($from:expr, $to:expr, |$on:ident, $input:ident, $output:ident| $call:expr) => {
                    let (input, mut output) = (values($from), values($to));
                    let (theirs, mut result) = (upload(cuda, &input), upload(cuda, &output));
                    let ($on, $input, $output) = (cuda, &theirs, &mut result);
                    let work = $call?;
                    let ($on, $input, $output) = (group, &input[..], &mut output[..]);
                    $call?;
                    work.wait()?;
                    assert!(download(cuda, &result) == output, "{}", stringify!($call));
                };
            }
            for block in [0, 1, 70_001] {
                let (all, root) = (block * size, size - 1);
                compare!(0, block, |on, _input, output| on.broadcast(output, root));
                compare!(block, all, |on, input, output| on.all_gather(input, output));
                compare!(block, if rank == root { all } else { 0 }, |on, input, output| on
                    .gather(input, output, root));
                compare!(if rank == root { all } else { 0 }, block, |on, input, output| on
                    .scatter(input, output, root));
                compare!(all, all, |on, input, output| on.all_to_all(input, output));

                let counts: Vec<_> = (0..size).map(|rank| (rank + 2) % 3 * block).collect();
                compare!(counts[rank], counts.iter().sum(), |on, input, output| on
                    .all_gather_uneven(input, output, &counts));
                let count = |from, to| (from + 2 * to + 1) % 3 * block;
                let sent: Vec<_> = (0..size).map(|to| count(rank, to)).collect();
                let received: Vec<_> = (0..size).map(|from| count(from, rank)).collect();
                compare!(sent.iter().sum(), received.iter().sum(), |on, input, output| on
                    .all_to_all_uneven(input, &sent, output, &received));
            }
            cuda.barrier()?.wait()
        });
    }
}

#[test]
fn messages_arrive_in_order_and_a_ring_of_them_cannot_deadlock() {
    gpus(3).run_all(|group| {
        let (cuda, rank) = (&attach(group)?, group.rank());
        let mine = upload(cuda, &vec![rank as u32; 300_000]);
        let (mut theirs, mut own) = (upload(cuda, &vec![9; 300_000]), upload(cuda, &[9; 5]));
        cuda.exchange(&mut [
            CudaTransfer::send(&mine, (rank + 1) % 3),
            CudaTransfer::send(&mine.slice(..5), rank),
            CudaTransfer::recv(&mut own, rank),
            CudaTransfer::recv(&mut theirs, (rank + 2) % 3),
        ])?
        .wait()?;
        assert!(download(cuda, &theirs) == vec![(rank as u32 + 2) % 3; 300_000]);
        assert_eq!(download(cuda, &own), [rank as u32; 5]);

        for len in [3, 0, 1] {
            let mut data = upload(cuda, &vec![rank + len; len]);
            match rank {
                0 => cuda.send(&data, 2)?.wait()?,
                2 => cuda.recv(&mut data, 0)?.wait()?,
                _ => continue,
            }
            assert_eq!(download(cuda, &data), vec![len; len]);
        }
        Ok(())
    });
}

#[test]
fn sub_groups_have_communicators_of_their_own() {
    // Older releases keep state in the calling thread, which two communicators must not share.
    let sums = gpus(3).env("STANDIN_FAULTS", "nccl-2.26").run_all(|group| {
        let cuda = attach(group)?;
        let sum = |(part, cuda): (allhands::Group, CudaGroup)| -> Result<u32> {
            let mut data = upload(&cuda, &[1 << group.rank()]);
            cuda.all_reduce(&mut data, ReduceOp::Sum)?.wait()?;
            part.destroy().map(|()| download(&cuda, &data)[0])
        };
        let by_color = sum(cuda.split(Some(group.rank() as u64 % 2), 0)?.unwrap())?;
        let by_list = if group.rank() > 0 { sum(cuda.subgroup(&[2, 1])?)? } else { 0 };
        cuda.barrier()?.wait().map(|()| [by_color, by_list])
    });
    assert_eq!(sums, [[0b101, 0], [0b010, 0b110], [0b101, 0b110]]);
}

#[test]
fn raw_buffers_work_in_place_and_are_refused_where_they_overlap_otherwise() {
    gpus(2).run_all(|group| {
        let (cuda, rank) = (&attach(group)?, group.rank());
        let memory = upload(cuda, &[rank as f32 + 1.0; 4]);
        let address = memory.device_ptr(cuda.stream()).0;
        // SAFETY: `memory` outlives the calls. Those past its end or misaligned are refused unread.
        let raw = |offset: usize, len| unsafe {
            RawBuffer::<f32>::new(cuda.stream(), address + offset as u64, len)
        };
        cuda.all_gather(&raw(rank * 8, 2), &mut raw(0, 4))?.wait()?;
        assert_eq!(download(cuda, &memory), [1.0, 1.0, 2.0, 2.0]);
        cuda.reduce_scatter(&raw(0, 4), &mut raw(rank * 8, 2), ReduceOp::Sum)?.wait()?;
        assert_eq!(download(cuda, &raw(rank * 8, 2)), [2.0 + 2.0 * rank as f32; 2]);

        assert_refused(cuda.all_gather(&raw(4, 2), &mut raw(0, 4)), "overlap");
        assert_refused(cuda.all_to_all(&raw(0, 4), &mut raw(0, 4)), "overlap");
        assert_refused(cuda.all_reduce(&mut raw(1, 2), ReduceOp::Sum), "not aligned");
        assert_refused(cuda.broadcast(&mut raw(0, usize::MAX), 0), "no buffer has");
        cuda.barrier()?.wait()
    });
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, text: &str) {
    assert!(
        matches!(&result, Err(Error::InvalidArgument(why)) if why.contains(text)),
        "{result:?}"
    );
}

#[test]
fn wrong_arguments_are_clear_errors_that_leave_the_group_working() {
    gpus(2).run_all(|group| {
        let cuda = &attach(group)?;
        let (short, mut long) = (upload(cuda, &[0_u8; 2]), upload(cuda, &[0_u8; 5]));
        assert_refused(cuda.all_gather(&short, &mut long), "has length 5, but must have 4");
        assert_refused(cuda.broadcast(&mut long, 2), "root 2 is out of range");
        assert_refused(
            cuda.all_reduce(&mut upload(cuda, &[true]), ReduceOp::Avg),
            "bool has no avg",
        );
        assert_refused(cuda.send(&short, 2), "rank 2 is out of range");
        assert_refused(cuda.send(&short, cuda.rank()), "needs its receive");
        assert_refused(
            cuda.on(&cuda.stream().context().per_thread_stream()).barrier(),
            "per-thread stream",
        );
        assert!(matches!(group.alone(|| cuda.barrier())?, Err(Error::Busy(_))));
        cuda.barrier()?.wait()
    });
}

#[test]
fn memory_and_streams_of_another_device_and_graph_capture_are_refused() {
    let Some(harness) = stand_in(1) else { return };
    harness.run_all(|group| {
        let (other, cuda) = (allhands::cuda::open(3)?, attach(group)?);
        assert_refused(
            cuda.broadcast(&mut other.alloc_zeros::<u8>(1)?, 0),
            "the buffer is on device 3",
        );
        assert_refused(cuda.on(&other).barrier(), "the stream is on device 3");
        // The thread's current device is still the caller's choice afterwards.
        cuda.barrier()?.wait()?;
        let current = allhands::cuda::cudarc::driver::result::ctx::get_current()?;
        assert_eq!(current, Some(other.context().cu_ctx()));
        super::inject(c"capturing");
        assert_refused(cuda.barrier(), "capturing a CUDA graph");
        Ok(())
    });
}

#[test]
fn a_call_is_queued_without_waiting_for_a_late_peer() {
    let report = gpus(3).run(|me| {
        let (group, cuda) = join(me)?;
        if me.rank() > 0 {
            me.wait_for("queued");
        }
        let works = [start_sum(&cuda)?, cuda.barrier()?];
        if me.rank() == 0 {
            assert!(!works[0].is_done());
            me.post("queued");
        }
        works[1].wait()?;
        assert!(works[0].is_done());
        group.destroy()
    });
    report.values();
}

#[test]
fn calls_follow_their_stream_and_another_stream_can_follow_them() {
    gpus(2).env("STANDIN_FAULTS", "slow-launch").run_all(|group| {
        let cuda = attach(group)?;
        let context = cuda.stream().context();
        // SAFETY: the test orders its streams by itself, which is what it is about.
        unsafe { context.disable_event_tracking() };
        let (first, second) = (context.new_stream()?, context.new_stream()?);
        let (ones, mut data, mut copy) =
            (upload(&cuda, &[1_u32; 9]), upload(&cuda, &[0; 9]), upload(&cuda, &[0; 9]));
        cuda.on(&first).all_reduce(&mut data, ReduceOp::Sum)?.wait()?;
        context.synchronize()?;

        let held = hold(&first);
        first.memcpy_dtod(&ones, &mut data)?;
        let work = cuda.on(&first).all_reduce(&mut data, ReduceOp::Sum)?;
        work.order(&second)?;
        second.memcpy_dtod(&data, &mut copy)?;
        assert!(!work.is_done());
        drop(held);
        second.synchronize()?;
        assert_eq!(download(&cuda, &copy), [2; 9]);
        work.wait()
    });
}

#[test]
fn handles_can_go_to_other_threads() {
    gpus(2).run_all(|group| {
        let cuda = attach(group)?;
        let work = std::thread::spawn(move || start_sum(&cuda)).join().unwrap()?;
        std::thread::scope(|scope| scope.spawn(|| work.wait()).join().unwrap())?;
        assert!(work.is_done());
        Ok(())
    });
}

#[test]
fn a_rank_touches_only_its_own_device() {
    let Some(harness) = stand_in(3) else { return };
    let touched =
        harness.run_all(|group| start_sum(&attach(group)?)?.wait().map(|()| counter("touched")));
    assert_eq!(touched, [0b001, 0b010, 0b100]);
}

#[test]
fn one_process_drives_several_devices_round_after_round() {
    if real_gpus() == Some(1) {
        return super::skip("it needs two GPUs");
    }
    gpus(1).run_all(|_| {
        for round in 0..3_u32 {
            let sums = allhands::spawn(2, |group| -> Result<u32> {
                let cuda = attach(group)?;
                let mut data = upload(&cuda, &[round + group.rank() as u32]);
                cuda.all_reduce(&mut data, ReduceOp::Sum)?.wait()?;
                Ok(download(&cuda, &data)[0])
            })?;
            assert_eq!(sums, [2 * round + 1; 2]);
        }
        Ok(())
    });
}
