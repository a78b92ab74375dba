//! Finds the coordinator and takes a seat, through stale cards and dead addresses.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use super::formation::Formation;
use super::frame;
use super::handshake::{Claim, Credentials};
use super::protocol::{Notice, Report};
use super::switchboard::{Event, Hangup, Line};
use super::venue::Card;
use crate::deadline::Deadline;
use crate::error::{Cause, Error, Peer, Result, Seconds, warn};
use crate::sys::Endpoint;

/// An address that has not answered by now shares the wait with the next one.
const HEAD_START: Duration = Duration::from_millis(250);
/// The kernel's own retries grow far apart, so a silent address is dialled afresh.
const REDIAL_AFTER: Duration = Duration::from_secs(10);
/// How long rank 0 gives the address on a card that it is about to replace.
const HOLDER_TIME: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);
const FIRST_WARNING: Duration = Duration::from_secs(10);

/// A place at the rendezvous.
pub(super) struct Seat {
    pub(super) line: Line,
    pub(super) credentials: Credentials,
    pub(super) coordinator: Peer,
}

struct Attempt {
    line: Line,
    endpoint: Endpoint,
    credentials: Credentials,
    started: Instant,
}

impl Formation<'_> {
    pub(super) fn find_seat(&mut self, read_card: &dyn Fn() -> io::Result<Card>) -> Result<Seat> {
        let mut untried = VecDeque::new();
        let mut attempts: Vec<Attempt> = Vec::new();
        let mut detail = "which has not answered".to_owned();
        let (mut next_try, mut next_warning) = (Instant::now(), FIRST_WARNING);
        loop {
            let waited = self.started.elapsed();
            let pause = (Duration::from_micros(500) + waited / 4).min(LONGEST_PAUSE);
            if Instant::now() >= next_try {
                for stuck in
                    attempts.extract_if(.., |attempt| attempt.started.elapsed() > REDIAL_AFTER)
                {
                    detail = format!("which does not answer at {}", stuck.endpoint);
                    self.switchboard.detach(stuck.line);
                }
                if untried.is_empty() {
                    match read_card() {
                        Ok(card) => {
                            let credentials = card.credentials(self.token)?;
                            let new = |endpoint: &Endpoint| {
                                attempts.iter().all(|old| old.endpoint != *endpoint)
                            };
                            untried.extend(
                                card.endpoints()
                                    .filter(new)
                                    .map(|endpoint| (endpoint, credentials.clone())),
                            );
                        }
                        Err(error) => detail = error.to_string(),
                    }
                }
                next_try = Instant::now() + pause;
                if let Some((endpoint, credentials)) = untried.pop_front() {
                    let line = self.switchboard.dial(
                        endpoint.clone(),
                        credentials.clone(),
                        Claim::Rendezvous,
                    );
                    attempts.push(Attempt { line, endpoint, credentials, started: Instant::now() });
                    next_try = Instant::now() + HEAD_START;
                }
            }

            let event = self.next_event(next_try.saturating_duration_since(Instant::now()))?;
            let found = event.and_then(|(line, event)| {
                Some((attempts.iter().position(|attempt| attempt.line == line)?, event))
            });
            match found {
                Some((index, Event::Connected)) => {
                    let Attempt { line, credentials, endpoint, .. } = attempts.swap_remove(index);
                    attempts.drain(..).for_each(|other| drop(self.switchboard.detach(other.line)));
                    if let Some(coordinator) = self.apply(line, self.deadline)? {
                        return Ok(Seat { line, credentials, coordinator });
                    }
                    detail = format!("which stopped answering at {endpoint}");
                    (untried, next_try) = (VecDeque::new(), Instant::now() + pause);
                }
                Some((_, Event::Closed(Hangup::Refused(refusal)))) => {
                    return Err(Error::Refused(refusal));
                }
                Some((index, Event::Closed(hangup))) => {
                    detail = format!(
                        "which was sought at {}: {hangup}",
                        attempts.swap_remove(index).endpoint
                    );
                    next_try =
                        Instant::now() + if untried.is_empty() { pause } else { Duration::ZERO };
                }
                _ => {}
            }

            if self.deadline.has_passed() {
                // To a rank that comes late, a failed rendezvous looks like one yet to begin.
                detail.push_str("; if rank 0 has given up already, its own error says why");
                return Err(Self::failed(Cause::NoCoordinator {
                    detail,
                    waited: self.started.elapsed(),
                }));
            }
            if waited >= next_warning {
                let rank = self.applicant.peer.rank;
                warn(format_args!(
                    "rendezvous: rank {rank} has waited {} for rank 0, {detail}",
                    Seconds(waited)
                ));
                next_warning *= 2;
            }
        }
    }

    /// For rank 0: fails if the author of `card` still holds a rendezvous, which replacing its card
    /// would wreck.
    pub(super) fn yield_to_holder(&mut self, card: &Card) -> Result<()> {
        let Ok(credentials) = card.credentials(self.token) else { return Ok(()) };
        let dial =
            |endpoint| self.switchboard.dial(endpoint, credentials.clone(), Claim::Rendezvous);
        let mut lines: Vec<_> = card.endpoints().map(dial).collect();
        let deadline = self.deadline.at_most(HOLDER_TIME);
        while !lines.is_empty() && !deadline.has_passed() {
            match self.next_event(deadline.remaining())? {
                Some((_, Event::Closed(Hangup::Refused(refusal)))) => {
                    return Err(Error::Refused(refusal));
                }
                Some((line, Event::Closed(_))) => lines.retain(|&open| open != line),
                Some((line, _)) => {
                    self.apply(line, Deadline::after(HOLDER_TIME))?;
                    break;
                }
                None => {}
            }
        }
        lines.into_iter().for_each(|line| drop(self.switchboard.detach(line)));
        Ok(())
    }

    /// Asks for a seat. Gives `None` if the coordinator went away before it answered.
    fn apply(&mut self, line: Line, deadline: Deadline) -> Result<Option<Peer>> {
        self.switchboard.send(line, &Report::Join(self.applicant.clone()));
        while !deadline.has_passed() {
            match self.next_event(deadline.remaining())? {
                Some((from, Event::Frame(body))) if from == line => match frame::decode(&body) {
                    Some(Notice::Welcome { coordinator }) => return Ok(Some(coordinator)),
                    Some(Notice::Refused(refusal)) => return Err(Error::Refused(refusal)),
                    _ => break,
                },
                Some((from, Event::Closed(_))) if from == line => break,
                _ => {}
            }
        }
        self.switchboard.detach(line);
        Ok(None)
    }
}
