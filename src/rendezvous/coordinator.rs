//! The thread on rank 0 that admits ranks and arbitrates until the group has formed or failed.

use std::collections::HashMap;
use std::hash::Hash;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::frame;
use super::protocol::{Applicant, Notice, Plan, Report};
use super::roster::{Member, Roster};
use super::secret::random;
use super::switchboard::{Event, Line, Switchboard};
use crate::error::{Cause, Context, Peer, Ranks, Refusal, Result, Seconds, warn};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(10);

/// Stops the thread on drop.
pub(crate) struct Coordinator {
    stop: Arc<AtomicBool>,
    waker: mio::Waker,
    thread: Option<JoinHandle<()>>,
}

impl Coordinator {
    /// `switchboard` is already listening.
    pub(crate) fn start(
        switchboard: Switchboard,
        own: Applicant,
        timeout: Duration,
    ) -> Result<Self> {
        let waker = switchboard.waker().context("start the rendezvous")?;
        let stop = Arc::new(AtomicBool::new(false));
        let seats = (0..own.size).map(|_| None).collect();
        let (ranks, started) = (HashMap::new(), Instant::now());
        let meeting = Meeting {
            switchboard,
            own,
            seats,
            ranks,
            round: Round::Join,
            spoken: 0,
            gateway: None,
            generation: random(),
            started,
        };
        let stopped = Arc::clone(&stop);
        let thread = thread::Builder::new()
            .name("allhands-meet".to_owned())
            .spawn(move || meeting.run(&stopped, (timeout / 2).min(PROGRESS_INTERVAL)))
            .context("start the rendezvous thread")?;
        Ok(Self { stop, waker, thread: Some(thread) })
    }
}

impl Drop for Coordinator {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Release);
        let _ = self.waker.wake();
        self.thread.take().map(JoinHandle::join);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Round {
    Join,
    Listening,
    Ready,
    Over,
}

struct Seat {
    line: Line,
    applicant: Applicant,
    /// Where it came from, if from another host. Cloned machines have equal ids.
    source: Option<IpAddr>,
    address: Option<SocketAddr>,
    spoke_in: Round,
}

struct Meeting {
    switchboard: Switchboard,
    own: Applicant,
    seats: Vec<Option<Seat>>,
    ranks: HashMap<Line, usize>,
    round: Round,
    spoken: usize,
    gateway: Option<IpAddr>,
    generation: u128,
    started: Instant,
}

impl Meeting {
    fn run(mut self, stop: &AtomicBool, mut next_progress: Duration) {
        let mut stopping = false;
        while self.round != Round::Over && !stopping {
            // One more turn passes on what rank 0 reported before it gave up.
            stopping = stop.load(Ordering::Acquire);
            let until_progress = next_progress.saturating_sub(self.started.elapsed());
            self.switchboard.wait(if stopping { Duration::ZERO } else { until_progress });
            while self.round != Round::Over
                && let Some((line, event)) = self.switchboard.next_event()
            {
                self.handle(line, event);
            }
            if self.round != Round::Over && self.started.elapsed() >= next_progress {
                let (waited, missing) = (Seconds(self.started.elapsed()), self.silent_ranks());
                warn(format_args!(
                    "rendezvous: still waiting for {} after {waited}",
                    Ranks(&missing)
                ));
                next_progress = (self.started.elapsed() * 2).max(PROGRESS_INTERVAL);
            }
        }
    }

    fn handle(&mut self, line: Line, event: Event) {
        let seat = self.ranks.get(&line).and_then(|&rank| self.seats[rank].as_mut());
        match (event, seat) {
            (Event::Frame(body), None) => match frame::decode(&body) {
                Some(Report::Join(applicant)) => self.admit(line, applicant),
                _ => drop(self.switchboard.detach(line)),
            },
            (Event::Frame(body), Some(seat)) => {
                match (frame::decode(&body), self.round) {
                    (Some(Report::Listening(address)), Round::Listening) => seat.address = address,
                    (Some(Report::Ready { shares_memory }), Round::Ready) => {
                        seat.applicant.shares_memory = shares_memory;
                    }
                    (Some(Report::Failed(cause)), _) => return self.end(&Notice::Failed(cause)),
                    (Some(Report::OutOfTime { waited }), _) => {
                        let (ranks, size) = (self.silent_ranks(), self.seats.len());
                        return self.end(&Notice::Failed(Cause::Missing { ranks, size, waited }));
                    }
                    _ => return,
                }
                if std::mem::replace(&mut seat.spoke_in, self.round) != self.round {
                    self.count_speaker();
                }
            }
            (Event::Starved(error), _) => {
                let reason = format!("could not accept a connection: {error}");
                self.end(&Notice::Failed(Cause::Aborted { peer: self.own.peer.clone(), reason }));
            }
            (Event::Closed(_), Some(seat)) => {
                let peer = seat.applicant.peer.clone();
                self.end(&Notice::Failed(Cause::Died { peer }));
            }
            _ => {}
        }
    }

    fn admit(&mut self, line: Line, applicant: Applicant) {
        if let Some(refusal) = self.objection(&applicant) {
            tracing::warn!(target: "allhands", "refused {}: {refusal}", applicant.peer);
            return self.switchboard.send(line, &Notice::Refused(refusal));
        }
        let rank = applicant.peer.rank;
        let (Some(socket), true) = (self.switchboard.socket(line), rank < self.seats.len()) else {
            return;
        };
        let ours = socket.local_address().map(|address| address.ip());
        let theirs = socket.peer_address().map(|address| address.ip());
        let source = theirs.filter(|ip| !ip.is_loopback() && Some(*ip) != ours);
        self.gateway = self.gateway.or(source.and(ours));
        self.seats[rank] =
            Some(Seat { line, applicant, source, address: None, spoke_in: Round::Join });
        self.ranks.insert(line, rank);
        self.switchboard.send(line, &Notice::Welcome { coordinator: self.own.peer.clone() });
        self.count_speaker();
    }

    fn objection(&self, applicant: &Applicant) -> Option<Refusal> {
        let duplicate = |holder: &Peer| Refusal::Duplicate { holder: holder.clone() };
        if applicant.job != self.own.job {
            Some(Refusal::Job { ours: applicant.job.clone(), theirs: self.own.job.clone() })
        } else if applicant.size != self.own.size {
            Some(Refusal::Size { ours: applicant.size, theirs: self.own.size })
        } else if applicant.peer.rank == 0 && applicant.ticket != self.own.ticket {
            Some(duplicate(&self.own.peer))
        } else {
            self.seats
                .get(applicant.peer.rank)?
                .as_ref()
                .map(|seat| duplicate(&seat.applicant.peer))
        }
    }

    fn count_speaker(&mut self) {
        self.spoken += 1;
        if self.spoken < self.seats.len() {
            return;
        }
        self.spoken = 0;
        let shares = |seat: &Seat| seat.applicant.shares_memory;
        match self.round {
            Round::Join => {
                let one_machine = self.roster().is_on_one_machine();
                let needs_tcp = !one_machine || !self.seats.iter().flatten().all(shares);
                let (generation, gateway) = (self.generation, self.gateway);
                self.announce(
                    &Notice::Plan(Plan { generation, one_machine, needs_tcp, gateway }),
                    Round::Listening,
                );
            }
            Round::Listening => self.announce(&Notice::Roster(self.roster()), Round::Ready),
            Round::Ready | Round::Over => {
                let unshared = self.seats.iter().flatten().filter(|seat| !shares(seat));
                let unshared = unshared.map(|seat| seat.applicant.peer.rank).collect();
                self.end(&Notice::Go { unshared });
            }
        }
    }

    fn roster(&self) -> Roster {
        let (mut machines, mut names) = (HashMap::new(), HashMap::new());
        let seats = self.seats.iter().flatten();
        let members = seats.clone().map(|Seat { applicant, source, address, .. }| Member {
            machine: number(&mut machines, (applicant.machine, *source)),
            host_name: number(&mut names, &applicant.peer.host),
            pid: applicant.peer.pid,
            shares_memory: applicant.shares_memory,
            address: *address,
        });
        let members = members.collect();
        let mut host_names = vec![String::new(); names.len()];
        names.into_iter().for_each(|(name, index)| host_names[index as usize] = name.clone());
        let timeouts = seats.map(|seat| seat.applicant.heartbeat_timeout);
        let heartbeat_timeout = timeouts.fold(Duration::MAX, Duration::min);
        Roster { generation: self.generation, members, host_names, heartbeat_timeout }
    }

    fn silent_ranks(&self) -> Vec<usize> {
        let silent =
            |seat: &Option<Seat>| seat.as_ref().is_none_or(|seat| seat.spoke_in != self.round);
        (0..self.seats.len()).filter(|&rank| silent(&self.seats[rank])).collect()
    }

    fn end(&mut self, verdict: &Notice) {
        // A rank that hears the verdict may come straight back to form the next group.
        self.switchboard.stop_listening();
        self.announce(verdict, Round::Over);
    }

    fn announce(&mut self, notice: &Notice, next: Round) {
        let frame = frame::encode(notice);
        for seat in self.seats.iter().flatten().rev() {
            self.switchboard.send_encoded(seat.line, &frame);
        }
        self.round = next;
    }
}

/// Numbers keys in the order in which they first appear.
fn number<K: Hash + Eq>(numbers: &mut HashMap<K, u32>, key: K) -> u32 {
    let next = numbers.len() as u32;
    *numbers.entry(key).or_insert(next)
}
