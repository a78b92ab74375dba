//! Heartbeats, leaving and the spread of a failure, without I/O. Time is an argument.
//!
//! News floods over a ring, which is mended around ranks that leave so that it always joins the
//! rest, and over a binary tree, which keeps the paths short. A rank passes news on before it acts
//! on it and links keep their order, so a cause always arrives ahead of its effects.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::doubt::{self, Doubts};
use super::journal::{Journal, Status};
use crate::error::{Cause, Seconds};
use crate::rendezvous::Roster;

const LONGEST_HEARTBEAT: Duration = Duration::from_secs(1);
const LONGEST_QUIET_SILENCE: Duration = Duration::from_secs(10);

/// The links that `rank` opens when a group forms: to the next rank, and to its parent in the tree.
pub(crate) fn first_links(rank: usize, size: usize) -> Vec<usize> {
    let next = Some((rank + 1) % size).filter(|&next| next != rank && (size > 2 || rank == 0));
    let parent = rank.checked_sub(1).map(|previous| previous / 2);
    let parent = parent.filter(|&parent| Some(parent) != next && parent + 1 != rank);
    next.into_iter().chain(parent).collect()
}

/// The ranks to which `rank` has a link when a group has formed, whichever end opened it.
fn first_neighbours(rank: usize, size: usize) -> impl Iterator<Item = usize> {
    let others = [(rank + size - 1) % size, 2 * rank + 1, 2 * rank + 2].into_iter();
    let diallers =
        others.filter(move |&other| other < size && first_links(other, size).contains(&rank));
    diallers.chain(first_links(rank, size))
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Message {
    Heartbeat,
    Departures(Vec<Departure>),
    Failed(Cause),
    Silent {
        rank: usize,
        silence: Duration,
    },
    /// A rank that hears of a new survey adds its own answer.
    Answers(Vec<Answer>),
    Doubt(u64),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Answer {
    pub(crate) rank: usize,
    /// It answers every earlier survey too, so surveys may overlap.
    pub(crate) survey: u64,
    pub(crate) status: Status,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Departure {
    pub(crate) rank: usize,
    /// Its last collective. Unknown for a rank whose door was found closed, until its goodbye arrives.
    pub(crate) after: Option<u64>,
    /// The rank itself, or the one whose leaving made it leave.
    pub(crate) because_of: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Output {
    Send(usize, Message),
    /// Answer with `handle_link_up` or `handle_link_down`.
    Dial(usize),
    Failed(Cause),
    Departed(Departure),
    Answered(Answer),
    Warn(String),
    /// For [`doubt::LIFETIME`], there may be a failure that this rank has not heard of.
    Doubt,
}

struct Link {
    state: LinkState,
    heard_at: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum LinkState {
    Dialling,
    /// The other end may leave before it learns that the link is up, and so without a goodbye.
    Open,
    /// The other end will say goodbye, so a close without one is its death.
    Mutual,
}

/// How much is known of a rank's leaving.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Presence {
    Present,
    Gone,
    SaidGoodbye,
}

pub(crate) struct Machine {
    rank: usize,
    roster: Arc<Roster>,
    journal: Arc<Journal>,
    timeout: Duration,
    interval: Duration,
    /// The time for which this process has been running, as opposed to suspended.
    clock: Duration,
    ticked_at: Instant,
    next_heartbeat: Duration,
    links: BTreeMap<usize, Link>,
    departures: Vec<Departure>,
    presence: Vec<Presence>,
    /// How many of `departures` have gone out. The rest wait to go together.
    departures_sent: usize,
    failure: Option<Cause>,
    warned_at: BTreeMap<usize, Duration>,
    /// None within one machine, where no link can be cut.
    doubts: Option<Doubts>,
    /// By rank: the latest survey that it has answered.
    answered: Vec<u64>,
    unsent_answers: Vec<Answer>,
    outputs: VecDeque<Output>,
}

impl Machine {
    /// Every rank has opened its [`first_links`] by now.
    pub(crate) fn new(
        rank: usize,
        roster: Arc<Roster>,
        journal: Arc<Journal>,
        timeout: Duration,
        now: Instant,
    ) -> Self {
        let link = |peer| (peer, Link { state: LinkState::Mutual, heard_at: Duration::ZERO });
        let doubts = (!roster.is_on_one_machine()).then(Doubts::default);
        let longest = if doubts.is_some() { doubt::INTERVAL } else { LONGEST_HEARTBEAT };
        Self {
            rank,
            journal,
            timeout,
            interval: (roster.heartbeat_timeout / 12).clamp(Duration::from_millis(1), longest),
            clock: Duration::ZERO,
            ticked_at: now,
            next_heartbeat: Duration::ZERO,
            links: first_neighbours(rank, roster.size()).map(link).collect(),
            departures: Vec::new(),
            presence: vec![Presence::Present; roster.size()],
            departures_sent: 0,
            failure: None,
            warned_at: BTreeMap::new(),
            doubts,
            answered: vec![0; roster.size()],
            unsent_answers: Vec::new(),
            outputs: VecDeque::new(),
            roster,
        }
    }

    pub(crate) fn poll_output(&mut self) -> Option<Output> {
        if self.outputs.is_empty() {
            self.flush_batches();
        }
        self.outputs.pop_front()
    }

    /// When to call [`Self::handle_timeout`] at the latest.
    pub(crate) fn poll_timeout(&self) -> Instant {
        self.ticked_at + self.interval
    }

    /// Call it before handling other input too, since it sets the clock.
    pub(crate) fn handle_timeout(&mut self, now: Instant) {
        let gap = now.saturating_duration_since(std::mem::replace(&mut self.ticked_at, now));
        // A longer gap means that this process was not running, and then its peers may not have been.
        self.clock += gap.min(self.interval * 2);
        if gap > doubt::PAUSE {
            self.raise_doubt_if(|_, _, _| true);
        }
        if self.clock < self.next_heartbeat {
            return;
        }
        self.next_heartbeat = self.clock + self.interval / 2;
        self.flood(&Message::Heartbeat);
        self.raise_doubt_if(Doubts::is_due);
        let silences = self.links.iter().map(|(&rank, link)| (self.clock - link.heard_at, rank));
        let worrying = (self.timeout / 3).min(LONGEST_QUIET_SILENCE);
        let silences: Vec<_> = silences.filter(|&(silence, _)| silence >= worrying).collect();
        match silences.iter().max() {
            Some(&(silence, rank)) if silence >= self.timeout => {
                self.fail(Cause::Unresponsive { peer: self.roster.peer(rank), silence });
            }
            _ => {
                silences.into_iter().for_each(|(silence, rank)| self.warn_of_silence(rank, silence))
            }
        }
    }

    pub(crate) fn handle_link_up(&mut self, rank: usize) {
        if self.presence[rank] != Presence::Present {
            return;
        }
        if self.links.get(&rank).is_none_or(|link| link.state == LinkState::Dialling) {
            self.links.insert(rank, Link { state: LinkState::Open, heard_at: self.clock });
        }
        // Even with no news, this tells the other end that the link is mutual.
        self.outputs.push_back(Output::Send(rank, Message::Departures(self.departures.clone())));
        if let Some(cause) = &self.failure {
            self.outputs.push_back(Output::Send(rank, Message::Failed(cause.clone())));
        }
    }

    /// The link to `rank` closed or could not be opened. `trouble` is any reason other than that
    /// its process is not there.
    pub(crate) fn handle_link_down(&mut self, rank: usize, trouble: Option<String>) {
        let Some(link) = self.links.remove(&rank) else { return };
        let peer = self.roster.peer(rank);
        match trouble {
            Some(detail) => self.fail(Cause::Unreachable { from: self.rank, peer, detail }),
            None if link.state == LinkState::Mutual => self.fail(Cause::Died { peer }),
            // Its goodbye may have gone to ranks that have all left since.
            None => self.record(Departure { rank, after: None, because_of: rank }),
        }
    }

    pub(crate) fn handle_message(&mut self, from: usize, message: Message) {
        if let Some(link) = self.links.get_mut(&from) {
            *link = Link { state: LinkState::Mutual, heard_at: self.clock };
        }
        let size = self.roster.size();
        match message {
            Message::Departures(departures) => {
                let known =
                    departures.into_iter().filter(|left| left.rank.max(left.because_of) < size);
                known.for_each(|departure| self.record(departure));
            }
            Message::Failed(cause) => self.fail(cause),
            Message::Silent { rank, silence } if rank < size => self.warn_of_silence(rank, silence),
            Message::Answers(answers) => {
                self.join_survey(answers.iter().map(|answer| answer.survey).max().unwrap_or(0));
                answers.into_iter().for_each(|answer| self.note_answer(answer));
            }
            Message::Doubt(number) => self.share_doubt(number),
            Message::Heartbeat | Message::Silent { .. } => {}
        }
    }

    /// Fails the group, unless it has failed already.
    pub(crate) fn fail(&mut self, cause: Cause) {
        if self.failure.is_none() {
            self.flush_batches();
            self.flood(&Message::Failed(cause.clone()));
            self.outputs.push_back(Output::Failed(cause.clone()));
            self.failure = Some(cause);
        }
    }

    /// Says goodbye. Once the output is sent, the links can close without waiting for anyone.
    pub(crate) fn leave(&mut self, because_of: usize) {
        if self.failure.is_none() {
            self.raise_doubt_if(Doubts::is_due_on_leaving);
            let after = Some(self.journal.completed());
            self.departures.push(Departure { rank: self.rank, after, because_of });
        }
    }

    /// Asks every rank where it is, upon which come [`Output::Answered`].
    pub(crate) fn join_survey(&mut self, survey: u64) {
        if survey > self.answered[self.rank] {
            self.note_answer(Answer { rank: self.rank, survey, status: self.journal.status() });
        }
    }

    fn note_answer(&mut self, answer: Answer) {
        if let Some(latest) =
            self.answered.get_mut(answer.rank).filter(|latest| answer.survey > **latest)
        {
            *latest = answer.survey;
            self.unsent_answers.push(answer.clone());
            self.outputs.push_back(Output::Answered(answer));
        }
    }

    fn record(&mut self, departure: Departure) {
        let rank = departure.rank;
        let news = if departure.after.is_some() { Presence::SaidGoodbye } else { Presence::Gone };
        // A mutual link will tell whether the rank behind a closed door has left or died.
        let hearsay = news == Presence::Gone
            && self.links.get(&rank).is_some_and(|link| link.state == LinkState::Mutual);
        if rank == self.rank || news <= self.presence[rank] || hearsay || self.failure.is_some() {
            return;
        }
        self.presence[rank] = news;
        self.links.remove(&rank);
        self.departures.push(departure);
    }

    /// Sends what has piled up, and only then tells this rank's own calls.
    fn flush_batches(&mut self) {
        if self.departures_sent < self.departures.len() {
            let news = self.departures[self.departures_sent..].to_vec();
            self.departures_sent = self.departures.len();
            self.flood(&Message::Departures(news.clone()));
            let leaving = news.iter().any(|departure| departure.rank == self.rank);
            self.outputs.extend(news.into_iter().map(Output::Departed));
            if !leaving {
                self.mend_ring();
            }
        }
        if !self.unsent_answers.is_empty() {
            let answers = std::mem::take(&mut self.unsent_answers);
            self.flood(&Message::Answers(answers));
        }
    }

    fn mend_ring(&mut self) {
        let size = self.roster.size();
        let next = (1..size)
            .map(|step| (self.rank + step) % size)
            .find(|&rank| self.presence[rank] == Presence::Present);
        if let Some(next) = next.filter(|next| !self.links.contains_key(next)) {
            self.links.insert(next, Link { state: LinkState::Dialling, heard_at: self.clock });
            self.outputs.push_back(Output::Dial(next));
        }
    }

    /// `is_due` gets the silence of the stalest link, and the clock.
    fn raise_doubt_if(&mut self, is_due: fn(&Doubts, Duration, Duration) -> bool) {
        let silences = self.links.values().map(|link| self.clock - link.heard_at);
        if let Some(doubts) = &self.doubts
            && is_due(doubts, silences.max().unwrap_or_default(), self.clock)
        {
            self.share_doubt(doubts.next());
        }
    }

    fn share_doubt(&mut self, number: u64) {
        if self.doubts.as_mut().is_some_and(|doubts| doubts.admit(number, self.clock)) {
            self.flood(&Message::Doubt(number));
            self.outputs.push_back(Output::Doubt);
        }
    }

    fn warn_of_silence(&mut self, rank: usize, silence: Duration) {
        let recently = |at: &Duration| self.clock - *at < self.timeout;
        if self.failure.is_some()
            || rank == self.rank
            || self.warned_at.get(&rank).is_some_and(recently)
        {
            return;
        }
        self.warned_at.insert(rank, self.clock);
        self.flood(&Message::Silent { rank, silence });
        self.outputs.push_back(Output::Warn(format!(
            "rank {}: {} has not been heard from for {}; the group fails at {}",
            self.rank,
            self.roster.peer(rank),
            Seconds(silence),
            Seconds(self.timeout),
        )));
    }

    fn flood(&mut self, message: &Message) {
        let open = self.links.iter().filter(|(_, link)| link.state != LinkState::Dialling);
        self.outputs.extend(open.map(|(&rank, _)| Output::Send(rank, message.clone())));
    }
}
