//! Where this rank is, kept so cheaply that every call can afford it, for stall reports.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use serde::{Deserialize, Serialize};

use crate::call::Call;

const REMEMBERED_CALLS: u64 = 4;

/// Written by the thread in a call. Other threads may read a torn entry, which only blurs a report.
#[derive(Debug, Default)]
pub(crate) struct Journal {
    entered: AtomicU64,
    completed: AtomicU64,
    recent: [[AtomicU64; 2]; REMEMBERED_CALLS as usize],
    /// One more than the peer of a send or receive in progress.
    messaging: AtomicUsize,
    sections: AtomicUsize,
}

impl Journal {
    /// The number of the next collective.
    #[inline]
    pub(crate) fn next(&self) -> u64 {
        self.entered.load(Relaxed) + 1
    }

    #[inline]
    pub(crate) fn enter(&self, number: u64, call: Call) {
        let words: [u64; 2] = bytemuck::cast(call);
        let entry = &self.recent[(number % REMEMBERED_CALLS) as usize];
        entry[0].store(words[0], Relaxed);
        entry[1].store(words[1], Relaxed);
        self.entered.store(number, Relaxed);
    }

    #[inline]
    pub(crate) fn complete(&self, number: u64) {
        self.completed.store(number, Relaxed);
    }

    pub(crate) fn completed(&self) -> u64 {
        self.completed.load(Relaxed)
    }

    pub(crate) fn set_messaging(&self, peer: Option<usize>) {
        self.messaging.store(peer.map_or(0, |peer| peer + 1), Relaxed);
    }

    #[inline]
    pub(crate) fn in_section(&self) -> bool {
        self.sections.load(Relaxed) > 0
    }

    pub(crate) fn enter_section(&self) {
        self.sections.fetch_add(1, Relaxed);
    }

    pub(crate) fn leave_section(&self) {
        self.sections.fetch_sub(1, Relaxed);
    }

    pub(crate) fn status(&self) -> Status {
        let entered = self.entered.load(Relaxed);
        let numbers = (entered.saturating_sub(REMEMBERED_CALLS) + 1..=entered).rev();
        let entries = numbers.map(|number| &self.recent[(number % REMEMBERED_CALLS) as usize]);
        Status {
            entered,
            in_call: self.completed() < entered,
            recent: entries
                .map(|entry| bytemuck::cast(entry.each_ref().map(|word| word.load(Relaxed))))
                .collect(),
            messaging: self.messaging.load(Relaxed).checked_sub(1),
            in_section: self.in_section(),
        }
    }
}

/// Where a rank was when it was asked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Status {
    pub(crate) entered: u64,
    pub(crate) in_section: bool,
    pub(crate) in_call: bool,
    /// Newest first.
    recent: Vec<Call>,
    pub(crate) messaging: Option<usize>,
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let numbered = (0..=self.entered).rev().zip(&self.recent);
        let mut calls = numbered.map(|(number, call)| format!("#{number} {call}"));
        match (self.in_call.then(|| calls.next()).flatten(), self.messaging) {
            (Some(call), _) => write!(f, "in {call}")?,
            (None, Some(peer)) => write!(f, "in a send or receive with rank {peer}")?,
            (None, None) if self.in_section => f.write_str("in a section of its own")?,
            (None, None) => f.write_str("in no call")?,
        }
        match calls.collect::<Vec<_>>().join(", ").as_str() {
            "" => Ok(()),
            earlier => write!(f, ", after {earlier}"),
        }
    }
}
