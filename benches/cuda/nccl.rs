//! Collectives beside the same calls on a plain, blocking NCCL communicator, as nccl-tests makes them.

use std::env;
use std::ffi::{c_int, c_void};
use std::process::{Command, ExitCode};
use std::time::Instant;

use allhands::cuda::cudarc::driver::DevicePtr;
use allhands::cuda::cudarc::driver::sys::CUstream;
use allhands::cuda::cudarc::nccl::sys::{ncclDataType_t, ncclRedOp_t};
use allhands::cuda::{self, RawBuffer};
use allhands::launch::Launch;
use allhands::{CudaGroup, Group, ReduceOp, Result, Work};
use libloading::Library;

const CALLS: usize = 20;
const ROUNDS: usize = 5;
const F32: c_int = ncclDataType_t::ncclFloat32 as c_int;
const SUM: c_int = ncclRedOp_t::ncclSum as c_int;

type Comm = *mut c_void;
/// All-reduce and reduce-scatter with their op, and broadcast with its root.
type WithInteger = unsafe extern "C" fn(u64, u64, usize, c_int, c_int, Comm, CUstream) -> c_int;
type AllGather = unsafe extern "C" fn(u64, u64, usize, c_int, Comm, CUstream) -> c_int;

#[derive(Clone, Copy)]
#[repr(C)]
struct UniqueId([u8; 128]);

/// Starts a rank for each GPU, or two that share the only one.
pub fn launch(measures: bool) -> Result<ExitCode> {
    let is_shared = cuda::device_count() == 1;
    if is_shared {
        println!("Two ranks take turns on one GPU, so only the host costs below mean anything.");
    }
    let largest: usize = if measures && !is_shared { 128 << 20 } else { 1 << 12 };
    let outcome = Launch::new(cuda::device_count().max(2)).run(|rank| {
        let mut command = Command::new(env::current_exe().expect("this program exists"));
        command.arg(largest.to_string());
        if is_shared {
            command.env("NCCL_HOSTID", format!("rank{rank}"));
            command.envs([("NCCL_NET", "Socket"), ("NCCL_SOCKET_IFNAME", "lo")]);
        }
        command
    })?;
    Ok(outcome.report().into())
}

/// Microseconds for each call until the GPU is through, and on the host alone. It is the slowest
/// rank's figure in the median round.
fn time(cuda: &CudaGroup, mut call: impl FnMut() -> Result<Option<Work>>) -> Result<[f64; 2]> {
    let mut rounds = [[0.0; ROUNDS + 1]; 2];
    for round in 0..=ROUNDS {
        cuda.group().barrier()?;
        let start = Instant::now();
        let last = (0..CALLS).try_fold(None, |_, _| call())?;
        let on_host = start.elapsed();
        last.map_or_else(|| Ok(cuda.stream().synchronize()?), |work| work.wait())?;
        for (times, elapsed) in rounds.iter_mut().zip([start.elapsed(), on_host]) {
            times[round] = elapsed.as_secs_f64() * 1e6 / CALLS as f64;
        }
    }
    cuda.group().all_reduce(rounds.as_flattened_mut(), ReduceOp::Max)?;
    // The first round warms up.
    Ok(rounds
        .map(|[_, mut times @ ..]| *times.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1))
}

/// One rank's part. Its argument is the largest size.
pub fn compare() -> Result<()> {
    let largest: usize = env::args().nth(1).and_then(|size| size.parse().ok()).expect("a size");
    let group = Group::from_env()?;
    let (rank, size) = (group.rank(), group.size());
    let cuda = group.attach_cuda(rank % cuda::device_count())?;
    let stream = cuda.stream();
    let memory = [stream.alloc_zeros::<u8>(largest)?, stream.alloc_zeros::<u8>(largest)?];
    let [from, to] = memory.each_ref().map(|buffer| buffer.device_ptr(stream).0);

    let nccl = cuda::survey().nccl?;
    // SAFETY: it is the library that the group has loaded.
    let library = unsafe { Library::new(&nccl.path) }.expect("NCCL loads");
    macro_rules! raw {
        ($name:ident as $type:ty, $($argument:expr),*) => {{
            // SAFETY: the type is that of nccl.h, and no call reaches beyond `largest` bytes.
            let function = unsafe { *library.get::<$type>(stringify!($name)).expect("NCCL has it") };
            // SAFETY: as above.
            move || assert_eq!(unsafe { function($($argument),*) }, 0, stringify!($name))
        }};
    }
    let (mut id, mut comm) = (UniqueId([0; 128]), std::ptr::null_mut());
    let (id_out, comm_out) = (&raw mut id, &raw mut comm);
    if rank == 0 {
        raw!(ncclGetUniqueId as unsafe extern "C" fn(*mut UniqueId) -> c_int, id_out)();
        println!(
            "NCCL {}, {size} ranks, f32; microseconds for each of {CALLS} queued calls",
            nccl.version
        );
        println!(
            "{:15}{:>11}{:>10}{:>10}{:>7}{:>10}{:>10}",
            "", "bytes", "allhands", "raw", "ratio", "host", "raw host"
        );
    }
    group.broadcast(&mut id.0, 0)?;
    type Init = unsafe extern "C" fn(*mut Comm, c_int, UniqueId, c_int) -> c_int;
    raw!(ncclCommInitRank as Init, comm_out, size as c_int, id, rank as c_int)();

    let sizes = [8, 1 << 12, 1 << 17, 1 << 20, 1 << 22, 1 << 24, 1 << 27];
    for bytes in sizes.into_iter().filter(|&bytes| bytes <= largest) {
        let (on, block) = (stream.cu_stream(), (bytes / 4 / size).max(1));
        let all = block * size;
        // SAFETY: `memory` outlives the calls, and holds `largest` bytes or more than one per rank.
        let buffer = |address, len| unsafe { RawBuffer::<f32>::new(stream, address, len) };
        type Case<'a> = (&'a str, &'a dyn Fn() -> Result<Work>, &'a dyn Fn());
        let cases: [Case<'_>; 4] = [
            (
                "all-reduce",
                &|| cuda.all_reduce(&mut buffer(to, all), ReduceOp::Sum),
                &raw!(ncclAllReduce as WithInteger, to, to, all, F32, SUM, comm, on),
            ),
            (
                "all-gather",
                &|| cuda.all_gather(&buffer(from, block), &mut buffer(to, all)),
                &raw!(ncclAllGather as AllGather, from, to, block, F32, comm, on),
            ),
            (
                "broadcast",
                &|| cuda.broadcast(&mut buffer(to, all), 0),
                &raw!(ncclBroadcast as WithInteger, to, to, all, F32, 0, comm, on),
            ),
            (
                "reduce-scatter",
                &|| cuda.reduce_scatter(&buffer(from, all), &mut buffer(to, block), ReduceOp::Sum),
                &raw!(ncclReduceScatter as WithInteger, from, to, block, F32, SUM, comm, on),
            ),
        ];
        for (name, ours, raw) in cases {
            let [ours, our_host] = time(&cuda, || ours().map(Some))?;
            let [raw, raw_host] = time(&cuda, || {
                raw();
                Ok(None)
            })?;
            if rank == 0 {
                let (bytes, ratio) = (all * 4, ours / raw);
                println!(
                    "{name:15}{bytes:11}{ours:10.1}{raw:10.1}{ratio:7.2}{our_host:10.1}{raw_host:10.1}"
                );
            }
        }
    }
    raw!(ncclCommDestroy as unsafe extern "C" fn(Comm) -> c_int, comm)();
    group.destroy()
}
