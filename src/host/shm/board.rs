//! Shared memory as a board: in each step every rank of the node writes once and reads the others.

use std::sync::Arc;

use super::gate::{Gate, INLINE, Waiter};
use super::segment::Segment;
use crate::error::{Cause, Error, Result};
use crate::host::Op;
use crate::host::backoff::Backoff;
use crate::membership::Watch;

/// One rank's place at the board. Ranks are numbered within the node.
pub(crate) struct Board {
    segment: Arc<Segment>,
    rank: usize,
    /// Their ranks in the group.
    members: Vec<usize>,
    /// The last step passed.
    step: u64,
    /// Set while a step is under way, and for good if it fails: then the slots have no known owner.
    unsettled: bool,
}

impl Board {
    pub(crate) fn new(segment: Arc<Segment>, rank: usize, members: Vec<usize>) -> Self {
        Self { segment, rank, members, step: 0, unsettled: false }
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

    /// Where this rank's data for the next step goes.
    #[inline]
    pub(crate) fn outbox(&mut self, len: usize) -> &mut [u8] {
        let start = self.place(self.rank, self.step + 1, len);
        // SAFETY: the place's last readers had finished before they posted the step just passed,
        // except this rank in a swap, whose reads borrowed `self`. No one reads it before our post.
        unsafe { std::slice::from_raw_parts_mut(start, len) }
    }

    /// What `rank` wrote for the step just passed. `len` is the length of its outbox.
    #[inline]
    pub(crate) fn inbox(&self, rank: usize, len: usize) -> &[u8] {
        assert!(rank != self.rank);
        let start = self.place(rank, self.step, len);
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
        (self.step, self.unsettled) = (step, false);
        Ok(())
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

    #[inline]
    fn place(&self, rank: usize, step: u64, len: usize) -> *mut u8 {
        assert!(!self.unsettled);
        let gate = self.gate();
        if len <= INLINE {
            gate.post(rank, step).inline.get().cast()
        } else {
            self.segment.slot(gate.slot(rank, step), len)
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
