//! Shared memory as a board: in each step every rank of the node writes once and reads the others.

use std::sync::Arc;

use super::gate::{Gate, INLINE, Waiter};
use super::segment::{BROADCAST_RING, Segment};
use super::stores::{SHORTEST_STREAMED, Stores};
use crate::error::{Cause, Error, Result};
use crate::host::backoff::Backoff;
use crate::host::{Op, within_pair};
use crate::membership::Watch;
use crate::simd;

/// Short enough that a step's part of the ring never overlaps the last step's.
pub(crate) const LONGEST_BROADCAST_STEP: usize = BROADCAST_RING / 16;

/// One rank's place at the board. Ranks are numbered within the node.
pub(crate) struct Board {
    segment: Arc<Segment>,
    rank: usize,
    /// Their ranks in the group.
    members: Vec<usize>,
    /// The last step passed.
    step: u64,
    /// How many of the steps passed have used the slots, and whether the next one does.
    turn: u64,
    uses_slots: bool,
    /// Where the last broadcast step ended in the ring. None before the first.
    ring_end: Option<usize>,
    /// By reader, as for [`Self::fill_outbox`].
    stores: Vec<Stores>,
    ring_stores: Stores,
    /// With two ranks: the address and length of what this one reads after the next step.
    expected: (usize, usize),
    /// Set while a step is under way, and for good if it fails: then the slots have no known owner.
    unsettled: bool,
}

impl Board {
    pub(crate) fn new(segment: Arc<Segment>, rank: usize, members: Vec<usize>) -> Self {
        Self {
            segment,
            rank,
            stores: vec![Stores::new(); members.len()],
            members,
            step: 0,
            turn: 0,
            uses_slots: false,
            ring_end: None,
            ring_stores: Stores::new(),
            expected: (0, 0),
            unsettled: false,
        }
    }

    #[inline]
    pub(crate) fn rank(&self) -> usize {
        self.rank
    }

    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.members.len()
    }

    /// The most that a rank can write in one step.
    #[inline]
    pub(crate) fn capacity(&self) -> usize {
        self.segment.slot_size()
    }

    /// Where this rank's data for the next step goes. Every rank must ask for the same length.
    ///
    /// With two ranks and lengths beyond the smallest, it still holds the last step's inbox.
    #[inline]
    pub(crate) fn outbox(&mut self, len: usize) -> &mut [u8] {
        self.uses_slots |= len > INLINE;
        if len > INLINE && len <= within_pair::WHOLE_READS && self.size() == 2 {
            self.expected = (self.place(1 - self.rank, 1, len).addr(), len);
        }
        let start = self.place(self.rank, 1, len);
        // SAFETY: the place's last readers had finished before they posted the step just passed,
        // except this rank in a swap, whose reads borrowed `self`. No one reads it before our post.
        unsafe { std::slice::from_raw_parts_mut(start, len) }
    }

    /// Copies `piece` to `at` in an outbox of length `len`, in the way that is quickest for its
    /// `reader`. This rank's own number stands for all the others.
    #[inline]
    pub(crate) fn fill_outbox(&mut self, len: usize, at: usize, piece: &[u8], reader: usize) {
        // Two ranks swap slots, so each already holds the lines that it writes.
        if self.size() == 2 {
            return simd::copy(&mut self.outbox(len)[at..][..piece.len()], piece);
        }
        let mut stores = self.stores[reader];
        stores.copy(&mut self.outbox(len)[at..][..piece.len()], piece);
        self.stores[reader] = stores;
    }

    /// What `rank` wrote for the step just passed. `len` is the length of its outbox.
    #[inline]
    pub(crate) fn inbox(&self, rank: usize, len: usize) -> &[u8] {
        assert!(rank != self.rank);
        let start = self.place(rank, 0, len);
        // SAFETY: its writer finished before it posted, and the next writer waits for our next post,
        // or is this rank. Either needs `&mut self`.
        unsafe { std::slice::from_raw_parts(start, len) }
    }

    /// Publishes the outbox, waits for every rank of the node, and checks that they make this call.
    #[inline]
    pub(crate) fn meet(&mut self, op: &mut Op<'_>) -> Result<()> {
        op.watch.check_failure()?;
        assert!(!std::mem::replace(&mut self.unsettled, true));
        let step = self.step + 1;
        let cpu = self.segment.note_cpu(self.rank);
        let mut waiter =
            BoardWaiter { board: self, step, cpu, watch: &mut op.watch, backoff: Backoff::new() };
        if !self.gate().pass(step, op.call, &mut waiter)? {
            return Err(self.mismatch(step, op));
        }
        self.turn += u64::from(std::mem::take(&mut self.uses_slots));
        (self.step, self.unsettled, self.expected.1) = (step, false, 0);
        Ok(())
    }

    /// One step that copies the `data` of `root` to the others.
    #[inline]
    pub(crate) fn broadcast(
        &mut self,
        op: &mut Op<'_>,
        data: &mut [u8],
        root: usize,
    ) -> Result<()> {
        let len = data.len();
        assert!(len <= LONGEST_BROADCAST_STEP && !self.unsettled);
        let start = if len <= INLINE { self.place(root, 1, len) } else { self.next_in_ring(len) };
        if self.rank != root && len > INLINE && self.size() == 2 {
            self.expected = (start.addr(), len);
        }
        if self.rank == root {
            // SAFETY: ranks may still be reading the last step's place, but no earlier one, and this
            // one does not overlap it. No one reads this one before our post, or at all if another
            // rank takes itself for the root too.
            self.ring_stores.copy(unsafe { std::slice::from_raw_parts_mut(start, len) }, data);
        }
        self.meet(op)?;
        if self.rank != root {
            // SAFETY: the root finished before it posted, and no one writes here before our next post.
            simd::copy(data, unsafe { std::slice::from_raw_parts(start, len) });
        } else if len > INLINE && len < SHORTEST_STREAMED {
            // The next broadcast likely has this root too, and then finds its lines at hand.
            simd::claim(self.segment.ring(self.place_in_ring(len), len), len);
        }
        Ok(())
    }

    fn next_in_ring(&mut self, len: usize) -> *mut u8 {
        if self.ring_end.is_none() {
            self.segment.prepare_ring();
        }
        let start = self.place_in_ring(len);
        self.ring_end = Some((start + len).next_multiple_of(128));
        self.segment.ring(start, len)
    }

    fn place_in_ring(&self, len: usize) -> usize {
        self.ring_end.filter(|end| end + len <= BROADCAST_RING).unwrap_or(0)
    }

    #[cold]
    fn mismatch(&self, step: u64, op: &Op<'_>) -> Error {
        let call_of =
            |rank| if rank == self.rank { op.call } else { self.gate().call_of(rank, step) };
        let calls = self.members.iter().enumerate().map(|(rank, &member)| (member, call_of(rank)));
        op.watch.fail(Cause::mismatch(op.watch.call.number, calls))
    }

    #[inline]
    fn gate(&self) -> Gate<'_> {
        Gate {
            bell: self.segment.gate_bell(),
            posts: self.segment.posts(self.size()),
            rank: self.rank,
        }
    }

    /// Where the data of `rank` is for the step just passed (0) or the next (1).
    #[inline]
    fn place(&self, rank: usize, ahead: u64, len: usize) -> *mut u8 {
        assert!(!self.unsettled);
        let gate = self.gate();
        if len <= INLINE {
            gate.post(rank, self.step + ahead).inline.get().cast()
        } else {
            self.segment.slot(gate.slot(rank, self.turn + ahead), len)
        }
    }
}

struct BoardWaiter<'a, 'w> {
    board: &'a Board,
    step: u64,
    cpu: u32,
    watch: &'a mut Watch<'w>,
    backoff: Backoff,
}

impl BoardWaiter<'_, '_> {
    #[cold]
    fn before_sleep(&mut self, missing: usize) -> Result<()> {
        let Self { board, step, watch, .. } = self;
        let absent =
            || (missing..board.size()).filter(|&rank| !board.gate().has_arrived(rank, *step));
        if let Err(error) =
            watch.check_waiting_for(&|| absent().map(|rank| board.members[rank]).collect())
        {
            // A rank that exits right after its last call has not harmed that call.
            let harmless =
                matches!(error.cause(), Some(Cause::Died { .. })) && absent().next().is_none();
            return if harmless { Ok(()) } else { Err(error) };
        }
        let peer = board.members[missing];
        if watch.membership.has_departed(peer) && !board.gate().has_arrived(missing, *step) {
            watch.lost(peer, None)?;
        }
        Ok(())
    }
}

impl Waiter for BoardWaiter<'_, '_> {
    type Error = Error;

    /// This close to the look, the processor often starts on the data while the post is in flight.
    #[inline]
    fn found(&mut self) {
        let (address, len) = self.board.expected;
        simd::prefetch_at(address, len);
    }

    #[inline]
    fn pause(&mut self, missing: usize) -> Result<bool> {
        let Self { board, step, cpu, .. } = *self;
        let in_the_way = || {
            (missing..board.size()).any(|rank| {
                board.segment.may_need(rank, cpu) && !board.gate().has_arrived(rank, step)
            })
        };
        if self.backoff.pause(in_the_way) {
            return Ok(false);
        }
        self.before_sleep(missing)?;
        self.cpu = board.segment.note_cpu(board.rank);
        Ok(true)
    }

    fn is_hopeless(&self) -> bool {
        self.watch.is_hopeless()
    }
}
