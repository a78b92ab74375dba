//! How a rank waits before it sleeps: it spins, or yields if it is in the way of whom it waits for.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// A few times what it costs to sleep and be woken, so that one sleep does not cause the next.
const SPIN_TIME: Duration = Duration::from_micros(200);
const SPINS_PER_LOOK: u32 = 32;
/// A yield lasts as long as the others' work, so yields are counted instead of timed.
const MOST_YIELDS: u32 = 64;
/// A yield this long went to something other than a step of a peer, such as a data loader.
const COSTLY_YIELD: Duration = Duration::from_millis(1);
/// After one, the thread sleeps instead for this many times as long, which bounds what yields lose.
/// A sleeper gets its CPU back as soon as it is woken; one that yields gives up a whole time slice.
const ABSTINENCE: u32 = 16;
const LONGEST_ABSTINENCE: Duration = Duration::from_millis(500);

thread_local! {
    static NO_YIELDS_UNTIL: Cell<Option<Instant>> = const { Cell::new(None) };
}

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
                return self.give_way();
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

    fn give_way(&mut self) -> bool {
        let before = Instant::now();
        if NO_YIELDS_UNTIL.get().is_some_and(|until| before < until) {
            self.yields = MOST_YIELDS;
            return false;
        }
        std::thread::yield_now();
        let lost = before.elapsed();
        if lost > COSTLY_YIELD {
            NO_YIELDS_UNTIL.set(Some(before + lost + (lost * ABSTINENCE).min(LONGEST_ABSTINENCE)));
        }
        (self.yields, self.since) = (self.yields + 1, None);
        true
    }
}
