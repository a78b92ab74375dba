//! What the membership thread has learned, posted where calls can see it.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::Instant;

use super::machine::{Answer, Departure};
use crate::error::Cause;
use crate::rendezvous::Lane;
use crate::sys::{Socket, lock};

/// Called when a sleeping call should look again. It must not block.
pub(crate) type Alarm = Box<dyn Fn() + Send>;

pub(super) struct Bulletin {
    /// The last collective that can still succeed. The fast path reads nothing else.
    last_call: AtomicU64,
    pub(super) failure: OnceLock<Cause>,
    /// Some failure has been more than a departure.
    pub(super) is_broken: AtomicBool,
    pub(super) in_doubt_until: Mutex<Option<Instant>>,
    pub(super) departures: Mutex<Departures>,
    pub(super) survey: Mutex<Survey>,
    /// Data connections that nobody has collected yet, or why one could not be made.
    pub(super) mailbox: Mutex<HashMap<(usize, Lane), Result<Socket, String>>>,
    pub(super) alarms: Mutex<Vec<Alarm>>,
}

#[derive(Default)]
pub(super) struct Departures {
    pub(super) by_rank: HashMap<usize, Departure>,
    /// Of those that left after the fewest calls, the one heard of first.
    pub(super) earliest: Option<Departure>,
}

#[derive(Default)]
pub(super) struct Survey {
    pub(super) number: u64,
    pub(super) started: Option<Instant>,
    /// Each rank's latest.
    pub(super) answers: BTreeMap<usize, Answer>,
}

impl Bulletin {
    pub(super) fn new() -> Self {
        Self {
            last_call: AtomicU64::new(u64::MAX),
            failure: OnceLock::new(),
            is_broken: AtomicBool::new(false),
            in_doubt_until: Mutex::default(),
            departures: Mutex::default(),
            survey: Mutex::default(),
            mailbox: Mutex::default(),
            alarms: Mutex::default(),
        }
    }

    #[inline]
    pub(super) fn allows(&self, number: u64) -> bool {
        number <= self.last_call.load(Ordering::Acquire)
    }

    pub(super) fn post_failure(&self, cause: Cause) {
        self.is_broken.fetch_or(!matches!(cause, Cause::Left { .. }), Ordering::SeqCst);
        if self.failure.set(cause).is_ok() {
            self.last_call.store(0, Ordering::Release);
            self.sound_alarms();
        }
    }

    pub(super) fn post_departure(&self, departure: Departure) {
        let mut departures = lock(&self.departures);
        departures.by_rank.insert(departure.rank, departure);
        let Some(after) = departure.after else { return };
        if departures.earliest.is_none_or(|earliest| Some(after) < earliest.after) {
            departures.earliest = Some(departure);
            self.last_call.fetch_min(after, Ordering::Release);
            drop(departures);
            self.sound_alarms();
        }
    }

    pub(super) fn post_answer(&self, answer: Answer) {
        let mut survey = lock(&self.survey);
        if answer.survey > survey.number {
            (survey.number, survey.started) = (answer.survey, Some(Instant::now()));
        }
        survey.answers.insert(answer.rank, answer);
    }

    fn sound_alarms(&self) {
        lock(&self.alarms).iter().for_each(|alarm| alarm());
    }
}
