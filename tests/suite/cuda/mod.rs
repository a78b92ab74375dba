//! The CUDA path. Ranks are processes with the stand-in of `tests/standin` as their driver and
//! NCCL, unless `ALLHANDS_TEST_GPUS` gives a number of real GPUs to use.

mod collectives;
mod failures;
mod gradients;
mod hosts;
mod loading;
mod teardown;

use std::env;
use std::ffi::{CStr, c_char, c_long, c_void};
use std::io::Write;
use std::sync::mpsc;

use allhands::cuda::cudarc::driver::{CudaSlice, CudaStream, DevicePtr, DeviceRepr, sys};
use allhands::testing::{Harness, Rank};
use allhands::{CudaGroup, Group, ReduceOp, Result, Work};

fn real_gpus() -> Option<usize> {
    env::var("ALLHANDS_TEST_GPUS").ok().map(|count| count.parse().expect("a number of GPUs"))
}

/// `size` ranks that can each attach a GPU.
fn gpus(size: usize) -> Harness {
    let harness = Harness::processes(size);
    match real_gpus() {
        None => {
            let run = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/standin/run");
            let sanitize = env::var_os("ALLHANDS_TEST_SANITIZE").map(|_| "--sanitize");
            (0..size).fold(harness, |harness, rank| {
                harness.wrap(rank, [run].into_iter().chain(sanitize))
            })
        }
        Some(count) if count >= size => harness,
        // NCCL lets ranks share a GPU if it takes them to be on different hosts.
        Some(_) => (0..size)
            .fold(harness, |harness, rank| {
                harness.rank_env(rank, "NCCL_HOSTID", format!("rank{rank}"))
            })
            .env("NCCL_NET", "Socket")
            .env("NCCL_SOCKET_IFNAME", "lo")
            .env("NCCL_MAX_CTAS", "2")
            .env("NCCL_NVLS_ENABLE", "0")
            .env("NCCL_MNNVL_ENABLE", "0")
            .env("NCCL_RAS_ENABLE", "0"),
    }
}

/// For a test that needs the stand-in to misbehave or to count.
fn stand_in(size: usize) -> Option<Harness> {
    if real_gpus().is_some() {
        skip("it needs the stand-in");
    }
    real_gpus().is_none().then(|| gpus(size))
}

fn skip(why: &str) {
    // Past the test runner, which hides what a passing test prints.
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    let _ = writeln!(std::io::stderr(), "SKIPPED {test}: {why}");
}

fn attach(group: &Group) -> Result<CudaGroup> {
    group.attach_cuda(group.rank() % real_gpus().unwrap_or(usize::MAX))
}

fn join(me: &Rank) -> Result<(Group, CudaGroup)> {
    let group = me.join()?;
    let cuda = attach(&group)?;
    // A fault that follows must not reach a slower rank while it is still attaching.
    me.post(&format!("attached {}", me.rank()));
    (0..me.size()).for_each(|rank| me.wait_for(&format!("attached {rank}")));
    Ok((group, cuda))
}

fn upload<T: DeviceRepr>(cuda: &CudaGroup, values: &[T]) -> CudaSlice<T> {
    cuda.stream().clone_htod(values).unwrap()
}

fn download<T: DeviceRepr>(cuda: &CudaGroup, buffer: &impl DevicePtr<T>) -> Vec<T> {
    let values = cuda.stream().clone_dtoh(buffer).unwrap();
    cuda.stream().synchronize().unwrap();
    values
}

/// Queues an all-reduce whose result does not matter.
fn start_sum(cuda: &CudaGroup) -> Result<Work> {
    cuda.all_reduce(&mut cuda.stream().alloc_zeros::<f32>(1)?, ReduceOp::Sum)
}

/// Holds up a stream, as a long kernel would, until the result is dropped.
fn hold(stream: &CudaStream) -> mpsc::Sender<()> {
    unsafe extern "C" fn wait(receiver: *mut c_void) {
        // SAFETY: it is the box from below, and the driver calls this once.
        let _ = unsafe { Box::from_raw(receiver.cast::<mpsc::Receiver<()>>()) }.recv();
    }
    let (sender, receiver) = mpsc::channel();
    let receiver = Box::into_raw(Box::new(receiver)).cast();
    // SAFETY: the stream is alive, and `wait` makes no CUDA call.
    unsafe { sys::cuLaunchHostFunc(stream.cu_stream(), Some(wait), receiver) }.result().unwrap();
    sender
}

/// One of the stand-in's counters: see `tests/standin/README.md`.
fn counter(name: &str) -> c_long {
    // SAFETY: every counter has this type.
    unsafe { sys::culib().get::<extern "C" fn() -> c_long>(format!("standin_{name}").as_bytes()) }
        .unwrap()()
}

/// Replaces the stand-in's faults in this process.
fn inject(faults: &CStr) {
    // SAFETY: the function has this type, and copies the string.
    unsafe { sys::culib().get::<extern "C" fn(*const c_char)>(b"standin_inject") }.unwrap()(
        faults.as_ptr(),
    );
}
