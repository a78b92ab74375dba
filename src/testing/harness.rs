//! The description of a run, and how its ranks are started.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{self, Command};
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::conductor::{Conductor, Entrance, Finale};
use super::link::{decode, encode};
use super::network::Network;
use super::rank::{Body, Rank, Seat};
use super::replay;
use super::report::{Outcome, Report};
use crate::launch::layout::random_name;
use crate::launch::threads;
use crate::rendezvous::launchers::run;
use crate::{Builder, Group, Result};

/// A rank's own number, which a test may hide from the library through the usual variables.
const SEAT: &str = "ALLHANDS_TEST_RANK";
/// Parts a rank's output from that of the test runner before it.
const BODY_BEGINS: &str = "\n--- the rank begins ---\n";
/// Any port is free in a new network.
const NETWORK_PORT: &str = "29500";

type Configure = dyn Fn(usize, Builder) -> Builder;

/// A run of one body on several ranks.
#[must_use]
pub struct Harness {
    ranks: Vec<Setup>,
    as_processes: bool,
    configure: Vec<Box<Configure>>,
    network: Option<Network>,
    deadline: Duration,
    allow_panics: bool,
}

#[derive(Clone, Default)]
struct Setup {
    delay: Duration,
    is_omitted: bool,
    environment: Vec<(OsString, OsString)>,
    wrapper: Vec<OsString>,
}

impl Harness {
    /// `size` ranks as threads of the test's process. They start faster than processes.
    pub fn threads(size: usize) -> Self {
        Self {
            ranks: vec![Setup::default(); size],
            as_processes: false,
            configure: Vec::new(),
            network: None,
            deadline: Duration::from_secs(120),
            allow_panics: false,
        }
    }

    /// `size` ranks as processes, which can be killed and frozen.
    ///
    /// Each process runs the test again from its start, and becomes its rank at this run. Earlier
    /// runs of processes are not repeated, but the code around them is. So the test must take the
    /// same path each time, and get any value that would differ from [`shared`](super::shared).
    pub fn processes(size: usize) -> Self {
        Self { as_processes: true, ..Self::threads(size) }
    }

    /// Starts `rank` this much later than the others.
    pub fn delay(mut self, rank: usize, delay: Duration) -> Self {
        self.ranks[rank].delay = delay;
        self
    }

    /// Never starts `rank`.
    pub fn omit(mut self, rank: usize) -> Self {
        self.ranks[rank].is_omitted = true;
        self
    }

    /// Changes the builder with which each rank joins. `change` is given the rank.
    pub fn configure(mut self, change: impl Fn(usize, Builder) -> Builder + 'static) -> Self {
        self.configure.push(Box::new(change));
        self
    }

    /// Sets a variable in every rank's process. To allhands, an empty one is unset.
    pub fn env(self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        (0..self.ranks.len()).fold(self, |harness, rank| harness.rank_env(rank, &name, &value))
    }

    /// Sets a variable in one rank's process.
    pub fn rank_env(
        mut self,
        rank: usize,
        name: impl AsRef<OsStr>,
        value: impl AsRef<OsStr>,
    ) -> Self {
        self.process(rank).environment.push((name.as_ref().into(), value.as_ref().into()));
        self
    }

    /// Puts `words`, such as `["taskset", "1"]`, before the command line of a rank's process.
    /// For signals to reach the rank, the wrapper must become it, not start it as a child.
    pub fn wrap(mut self, rank: usize, words: impl IntoIterator<Item: Into<OsString>>) -> Self {
        self.process(rank).wrapper.extend(words.into_iter().map(Into::into));
        self
    }

    /// Runs the process of rank `i` on host `hosts[i]` of `network`. They meet at rank 0's IPv4
    /// address, unless a later [`env`](Self::env) changes `MASTER_ADDR`.
    pub fn on(mut self, network: &Network, hosts: &[usize]) -> Self {
        assert_eq!(hosts.len(), self.ranks.len(), "each rank needs a host");
        self.network = Some(network.clone());
        for (rank, &host) in hosts.iter().enumerate() {
            self = self.wrap(rank, network.wrapper(host));
        }
        self.env(run::ID, "")
            .env("MASTER_ADDR", Network::address(hosts[0]))
            .env("MASTER_PORT", NETWORK_PORT)
    }

    /// When the run counts as hung. The default is 120 s.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.deadline = deadline;
        self
    }

    /// Puts a rank's panic or crash in the report, instead of failing the test.
    pub fn allow_panics(mut self) -> Self {
        self.allow_panics = true;
        self
    }

    /// Runs `body` on each rank, and reports what became of them. No process is left behind.
    ///
    /// # Panics
    /// If the deadline passes, or a rank panics or dies of any signal but SIGKILL.
    #[track_caller]
    pub fn run<T: Serialize + DeserializeOwned>(
        self,
        body: impl Fn(&Rank) -> Result<T> + Send + Sync + 'static,
    ) -> Report<T> {
        self.conduct(Arc::new(move |me| Ok(encode(&body(me)?)))).map(|bytes| decode(&bytes))
    }

    /// Has each rank join, run `body` and destroy the group, and gives their values in rank order.
    ///
    /// # Panics
    /// Unless every rank succeeds.
    #[track_caller]
    pub fn run_all<T: Serialize + DeserializeOwned>(
        self,
        body: impl Fn(&Group) -> Result<T> + Send + Sync + 'static,
    ) -> Vec<T> {
        let whole = move |me: &Rank| {
            let group = me.join()?;
            let value = body(&group)?;
            group.destroy().map(|()| value)
        };
        self.run(whole).values()
    }

    fn process(&mut self, rank: usize) -> &mut Setup {
        assert!(
            self.as_processes,
            "threads share one process; use Harness::processes or configure"
        );
        &mut self.ranks[rank]
    }

    #[track_caller]
    fn conduct(&self, body: Arc<Body>) -> Report<Vec<u8>> {
        let finale = if self.as_processes {
            let finale = replay::once(|| self.run_processes().expect("the ranks should start"));
            finale.unwrap_or_else(|| self.become_rank(&*body))
        } else {
            self.run_threads(&body).expect("the ranks should start")
        };
        let Finale { report, absent } = finale;
        let any = |matches: fn(&Outcome<_>) -> bool| {
            report.ranks.iter().any(|rank| matches(&rank.outcome))
        };
        let is_hung = any(|outcome| matches!(outcome, Outcome::Hung(_)));
        assert!(!is_hung, "the ranks hung for {:?}:\n{report}", self.deadline);
        assert!(
            absent.is_empty(),
            "ranks {absent:?} ended before they reached the body:\n{report}"
        );
        let has_crashed = any(|outcome| match outcome {
            Outcome::Killed(signal) => *signal != libc::SIGKILL,
            other => matches!(other, Outcome::Panicked(_)),
        });
        assert!(self.allow_panics || !has_crashed, "a rank crashed:\n{report}");
        report
    }

    fn seat(&self, rank: usize, builder: Builder, link: UnixStream) -> Seat {
        let builder = self.configure.iter().fold(builder, |builder, change| change(rank, builder));
        Seat { rank, size: self.ranks.len(), builder, link, is_process: self.as_processes }
    }

    fn conductor(
        &self,
        mut entrance: impl FnMut(usize, UnixStream) -> io::Result<Entrance>,
    ) -> io::Result<Conductor> {
        let mut conductor = Conductor::new(self.ranks.len(), self.network.clone());
        for (rank, setup) in self.ranks.iter().enumerate().filter(|(_, setup)| !setup.is_omitted) {
            let (ours, theirs) = UnixStream::pair()?;
            conductor.schedule(rank, setup.delay, ours, entrance(rank, theirs)?);
        }
        Ok(conductor)
    }

    fn run_threads(&self, body: &Arc<Body>) -> io::Result<Finale> {
        let builders = threads::builders(self.ranks.len()).map_err(io::Error::other)?;
        let entrance = |rank: usize, link| {
            Ok(Entrance::Thread(
                Box::new(self.seat(rank, builders[rank].clone(), link)),
                Arc::clone(body),
            ))
        };
        self.conductor(entrance)?.run(self.deadline)
    }

    fn run_processes(&self) -> io::Result<Finale> {
        let scratch = tempfile::Builder::new().prefix("allhands-test-").tempdir()?;
        let file = |rank: usize, stream: &str| scratch.path().join(format!("{rank}.{stream}"));
        let history = scratch.path().join("history");
        fs::write(&history, replay::history())?;
        let (id, secret) =
            (random_name().map_err(io::Error::other)?, random_name().map_err(io::Error::other)?);
        let entrance = |rank: usize, link: UnixStream| {
            let setup = &self.ranks[rank];
            let words = [setup.wrapper.clone(), replay::command_line()].concat();
            let mut command = Command::new(&words[0]);
            command
                .args(&words[1..])
                .envs([(run::ID, &id), (run::SECRET, &secret)])
                .envs(
                    [(SEAT, rank), (run::RANK, rank), (run::SIZE, self.ranks.len())]
                        .map(|(name, n)| (name, n.to_string())),
                )
                .env(replay::HISTORY, &history)
                .env_remove("ALLHANDS_FILE")
                // A rank never returns from the test, so its temporary files would stay.
                .env("TMPDIR", scratch.path())
                .envs(setup.environment.iter().cloned())
                .stdin(OwnedFd::from(link))
                .stdout(File::create(file(rank, "out"))?)
                .stderr(File::create(file(rank, "err"))?);
            Ok(Entrance::Process(Box::new(command)))
        };
        let mut finale = self.conductor(entrance)?.run(self.deadline)?;
        for (rank, report) in finale.report.ranks.iter_mut().enumerate() {
            (report.stdout, report.stderr) =
                (output(&file(rank, "out")), output(&file(rank, "err")));
            // The test runner shows this only if the test fails.
            for line in report.stdout.lines().chain(report.stderr.lines()) {
                eprintln!("[rank {rank}] {line}");
            }
        }
        Ok(finale)
    }

    fn become_rank(&self, body: &Body) -> ! {
        let rank =
            env::var(SEAT).ok().and_then(|rank| rank.parse().ok()).expect("a rank has a number");
        let link = io::stdin().as_fd().try_clone_to_owned().expect("a rank's input is its link");
        print!("{BODY_BEGINS}");
        eprint!("{BODY_BEGINS}");
        Rank::perform(self.seat(rank, Group::builder(), link.into()), body);
        let _ = io::stdout().flush();
        process::exit(0)
    }
}

fn output(file: &Path) -> String {
    let bytes = fs::read(file).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    text.split_once(BODY_BEGINS).map_or(&*text, |(_, own)| own).to_owned()
}
