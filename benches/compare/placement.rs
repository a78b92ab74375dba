//! Whether two cores share a cache. A hypervisor can change that at any time, and with it the speed
//! of shared memory, so only runs in one placement may be compared.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;
use std::{fmt, hint, thread};

use crossbeam::utils::CachePadded;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::Result;

/// A cache line crosses within one last-level cache in well under this, and between two in more.
const FAR_NANOSECONDS: f64 = 120.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    Near,
    Far,
}

impl Placement {
    pub const BOTH: [Self; 2] = [Self::Near, Self::Far];

    /// The placement of a run, from the crossings before and after it. `None` if it changed.
    pub fn of(crossing_ns: [f64; 2]) -> Option<Self> {
        match crossing_ns.map(|nanoseconds| nanoseconds >= FAR_NANOSECONDS) {
            [false, false] => Some(Self::Near),
            [true, true] => Some(Self::Far),
            _ => None,
        }
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Near { "near" } else { "far" })
    }
}

/// The two chosen cores, or else the first two that this process may use.
pub fn cores(chosen: &[usize]) -> Result<[usize; 2]> {
    let set = sched_getaffinity(None)?;
    let allowed: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core)).collect();
    match (chosen, &allowed[..]) {
        (&[], &[a, b, ..]) => Ok([a, b]),
        (&[a, b], _) if a != b && allowed.contains(&a) && allowed.contains(&b) => Ok([a, b]),
        _ => Err(format!("the comparison needs two different cores out of {allowed:?}").into()),
    }
}

/// The nanoseconds in which a cache line crosses from one core to the other.
pub fn crossing(cores: [usize; 2]) -> f64 {
    const BATCHES: u32 = 10;
    const TRIPS: u32 = 200;
    let ball = CachePadded::new(AtomicU32::new(0));
    let play = |side: u32| {
        let mut core = CpuSet::new();
        core.set(cores[side as usize]);
        sched_setaffinity(None, &core).expect("the cores were checked");
        let time_batch = |batch| {
            let start = Instant::now();
            for turn in (batch * TRIPS..(batch + 1) * TRIPS).map(|trip| 2 * trip + side) {
                while ball.load(Ordering::Relaxed) != turn {
                    hint::spin_loop();
                }
                ball.store(turn + 1, Ordering::Relaxed);
            }
            start.elapsed().as_nanos() as f64 / f64::from(2 * TRIPS)
        };
        // The best batch is one that nothing interrupted.
        (0..BATCHES).map(time_batch).fold(f64::MAX, f64::min)
    };
    thread::scope(|scope| {
        scope.spawn(|| play(1));
        scope.spawn(|| play(0)).join().expect("the player does not panic").round()
    })
}
