//! How a rank waits before it sleeps: it spins, or yields if it is in the way of whom it waits for.

use std::time::{Duration, Instant};

/// A few times what it costs to sleep and be woken, so that one sleep does not cause the next.
const SPIN_TIME: Duration = Duration::from_micros(200);
const SPINS_PER_LOOK: u32 = 32;
/// A yield lasts as long as the others' work, so yields are counted instead of timed.
const MOST_YIELDS: u32 = 64;

pub(super) struct Backoff {
    spins: u32,
    yields: u32,
    since: Option<Instant>,
}

impl Backoff {
    #[inline]
    pub(super) fn new() -> Self {
        Self { spins: 0, yields: 0, since: None }
    }

    /// Lets a moment pass. Returns false, from then on, when it is time to sleep instead.
    #[inline]
    pub(super) fn pause(&mut self, in_the_way: impl FnOnce() -> bool) -> bool {
        if self.spins.is_multiple_of(SPINS_PER_LOOK) {
            if self.yields == MOST_YIELDS {
                return false;
            }
            if in_the_way() {
                self.yields += 1;
                self.since = None;
                std::thread::yield_now();
                return true;
            }
            if self.spins > 0 && self.since.get_or_insert_with(Instant::now).elapsed() > SPIN_TIME {
                self.yields = MOST_YIELDS;
                return false;
            }
        }
        self.spins += 1;
        std::hint::spin_loop();
        true
    }
}
