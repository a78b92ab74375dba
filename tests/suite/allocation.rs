//! Paths that must not allocate.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use allhands::{GradSync, Result, Wire, testing};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it hands every request to `System`, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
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

/// How often `work` allocates on this thread.
pub fn allocations(work: impl FnOnce() -> Result<()>) -> Result<usize> {
    let before = ALLOCATIONS.get();
    work()?;
    Ok(ALLOCATIONS.get() - before)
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
            assert_eq!(allocations(steps)?, 0);
            assert!(allocations(|| group.all_gather_values(&1).map(drop))? > 0);
            Ok(())
        });
    }
}
