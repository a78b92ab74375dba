//! Paths that must not allocate.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use allhands::{GradSync, ReduceOp, Result, Wire, f16, testing};

use crate::collectives::on_each_layout;

thread_local! {
    static ALLOCATED: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it hands every request to `System`, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + layout.size());
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// How many bytes `work` allocates on this thread.
fn allocated(work: impl FnOnce() -> Result<()>) -> Result<usize> {
    let before = ALLOCATED.get();
    work()?;
    Ok(ALLOCATED.get() - before)
}

#[test]
fn averaging_allocates_only_in_its_first_step() {
    for size in [1, 2, 3] {
        testing::run(size, |group| {
            let mut grads = [vec![1.0f32; 300_000], vec![1.0; 5]];
            let mut sync = GradSync::new(group, &[300_000, 5], Wire::F16)?;
            let mut steps = || {
                sync.average(&mut grads)?;
                sync.average_weighted(&mut grads, 3).map(drop)
            };
            steps()?;
            assert_eq!(allocated(steps)?, 0);
            assert!(allocated(|| group.all_gather_values(&1).map(drop))? > 0);
            Ok(())
        });
    }
}

#[test]
fn collectives_within_a_host_never_allocate() {
    for (size, len) in [(2, 1), (2, 300_000), (3, 1), (3, 300_000)] {
        testing::run(size, move |group| {
            let (mut data, mut all) = (vec![1.0f32; len], vec![0.0; len * size]);
            let calls = || {
                group.barrier()?;
                group.all_reduce(&mut data, ReduceOp::Sum)?;
                group.broadcast(&mut data, 1)?;
                group.all_gather(&data, &mut all)?;
                group.reduce_scatter(&all, &mut data, ReduceOp::Max)
            };
            assert_eq!(allocated(calls)?, 0);
            Ok(())
        });
    }
}

#[test]
fn scratch_memory_does_not_grow_with_the_message() {
    on_each_layout(|group| {
        let mut data = vec![f16::ONE; 12 << 20];
        group.all_reduce(&mut data[..2 << 20], ReduceOp::Avg)?;
        let bytes = allocated(|| group.all_reduce(&mut data, ReduceOp::Avg))?;
        assert!(bytes < 1 << 20, "{bytes} bytes");
        Ok(())
    });
}
