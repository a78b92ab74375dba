//! From explicit settings and the environment to everything that a rendezvous needs.

mod place;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use super::launchers::Launcher;
use super::store::Store;
use super::variables::Variables;
use crate::call::MAX_RANKS;
use crate::error::{Error, Result, Seconds};

const RENDEZVOUS_TIMEOUT: Duration = Duration::from_secs(300);
const TIMEOUT: Duration = Duration::from_secs(30 * 60);
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(60);

const BUILDER: &str = "the builder";
const DEFAULT: &str = "default";

/// What the caller set. Each value wins over the environment.
#[derive(Clone, Default)]
pub(crate) struct Explicit {
    pub(crate) rank: Option<usize>,
    pub(crate) size: Option<usize>,
    pub(crate) place: Option<Place>,
    pub(crate) token: Option<Vec<u8>>,
    pub(crate) job: Option<String>,
    pub(crate) interface: Option<String>,
    pub(crate) shared_memory: Option<bool>,
    pub(crate) rendezvous_timeout: Option<Duration>,
    pub(crate) timeout: Option<Option<Duration>>,
    pub(crate) heartbeat_timeout: Option<Duration>,
}

/// Where the ranks meet.
#[derive(Clone)]
pub(crate) enum Place {
    /// On this host only, at an abstract Unix socket named after the job.
    Local,
    /// At an address that rank 0 binds. The port is never 0.
    Address { host: String, port: u16 },
    /// Wherever rank 0 says in a store.
    Store { store: Arc<dyn Store>, carries_secret: bool },
}

/// Everything that a rank knows before it meets the others.
#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) rank: usize,
    pub(crate) size: usize,
    /// All ranks are known to be on this host.
    pub(crate) one_host: bool,
    pub(crate) place: Place,
    /// Any text, of any length.
    pub(crate) job: String,
    /// If none, the secret comes from a store that carries one, else from the user's key file.
    pub(crate) token: Option<Vec<u8>>,
    pub(crate) interface: Option<String>,
    pub(crate) shared_memory: bool,
    pub(crate) rendezvous_timeout: Duration,
    pub(crate) timeout: Option<Duration>,
    pub(crate) heartbeat_timeout: Duration,
}

impl Settings {
    /// For a group of one, whatever the environment says.
    pub(crate) fn solo() -> Self {
        Self {
            rank: 0,
            size: 1,
            one_host: true,
            place: Place::Local,
            job: DEFAULT.to_owned(),
            token: None,
            interface: None,
            shared_memory: true,
            rendezvous_timeout: RENDEZVOUS_TIMEOUT,
            timeout: Some(TIMEOUT),
            heartbeat_timeout: HEARTBEAT_TIMEOUT,
        }
    }
}

/// One setting in words, and where it came from. It never holds a secret.
#[cfg_attr(not(feature = "cli"), expect(dead_code))]
pub(crate) struct Finding {
    pub(crate) setting: &'static str,
    pub(crate) value: String,
    pub(crate) source: String,
}

/// Completes `explicit` from the environment of this process.
pub(crate) fn resolve(explicit: Explicit) -> Result<Settings> {
    explain(explicit, Variables::of_process()).0
}

/// The settings, and the source of each as far as they could be worked out.
pub(crate) fn explain(
    explicit: Explicit,
    variables: Variables<'_>,
) -> (Result<Settings>, Vec<Finding>) {
    let mut resolver = Resolver { variables, findings: Vec::new() };
    (resolver.settings(explicit), resolver.findings)
}

struct Resolver<'a> {
    variables: Variables<'a>,
    findings: Vec<Finding>,
}

impl<'a> Resolver<'a> {
    fn settings(&mut self, explicit: Explicit) -> Result<Settings> {
        let variables = self.variables;
        let self_contained = explicit.rank.is_some() && explicit.place.is_some();
        let mut launchers = if self_contained { Vec::new() } else { Launcher::detect(variables) };
        let (rank, size) = self.rank_and_size(&explicit, launchers.first().copied())?;
        // A launcher of another size started something else, such as this job's own launcher.
        launchers.retain(|launcher| launcher.size(variables).is_ok_and(|theirs| theirs == size));
        // Whoever copied a launcher's rank into RANK can still use the rest of what it says.
        let launcher =
            launchers.iter().find(|&&l| l != Launcher::Plain).or(launchers.first()).copied();

        let name = explicit.job.map(|job| (job, BUILDER));
        let name = name.or_else(|| Some((variables.text("ALLHANDS_JOB")?, "ALLHANDS_JOB")));
        let search = place::Search { variables, launcher, size, named: name.is_some() };
        let meeting = search.find(explicit.place)?;
        self.note("meets", &meeting.description, meeting.source);
        let job = self.job(name, meeting.job.zip(launcher));
        let token = self.token(explicit.token, launcher, &meeting.place)?;

        let seconds = |duration: &Duration| Seconds(*duration).to_string();
        let settings = Settings {
            rank,
            size,
            one_host: meeting.one_host,
            place: meeting.place,
            job,
            token,
            interface: self.choose(
                ("interface", "ALLHANDS_INTERFACE"),
                (explicit.interface.map(Some), None),
                |variables, name| Ok(variables.text(name).map(Some)),
                |name| name.as_deref().unwrap_or("the one that reaches rank 0").to_owned(),
            )?,
            shared_memory: self.choose(
                ("shared memory", "ALLHANDS_SHM"),
                (explicit.shared_memory, true),
                Variables::flag,
                |&on| if on { "on" } else { "off" }.to_owned(),
            )?,
            rendezvous_timeout: self.choose(
                ("rendezvous timeout", "ALLHANDS_RENDEZVOUS_TIMEOUT"),
                (explicit.rendezvous_timeout, RENDEZVOUS_TIMEOUT),
                Variables::seconds,
                seconds,
            )?,
            timeout: self.choose(
                ("call timeout", "ALLHANDS_TIMEOUT"),
                (explicit.timeout, Some(TIMEOUT)),
                Variables::seconds_or_none,
                |timeout| timeout.as_ref().map_or("none".to_owned(), seconds),
            )?,
            heartbeat_timeout: self.choose(
                ("heartbeat timeout", "ALLHANDS_HEARTBEAT_TIMEOUT"),
                (explicit.heartbeat_timeout, HEARTBEAT_TIMEOUT),
                Variables::seconds,
                seconds,
            )?,
        };
        if settings.heartbeat_timeout.is_zero() {
            return Err(Error::Config("the heartbeat timeout must be above 0".to_owned()));
        }
        Ok(settings)
    }

    fn rank_and_size(
        &mut self,
        explicit: &Explicit,
        launcher: Option<Launcher>,
    ) -> Result<(usize, usize)> {
        let variables = self.variables;
        let (name, (rank, rank_source), (size, size_source)) =
            match (explicit.rank, explicit.size, launcher) {
                (Some(rank), Some(size), _) => ("none", (rank, BUILDER), (size, BUILDER)),
                (None, None, Some(launcher)) => {
                    let variable = launcher.rank_variable();
                    let rank = variables.number(variable)?.unwrap_or_default();
                    let size = launcher.size(variables)?;
                    (launcher.name(), (rank, variable), (size, launcher.size_variable(variables)))
                }
                (None, None, None) => {
                    Launcher::refuse_lone_size(variables)?;
                    ("none", (0, DEFAULT), (1, DEFAULT))
                }
                (rank, ..) => {
                    let (set, unset) =
                        if rank.is_some() { ("rank", "size") } else { ("size", "rank") };
                    return Err(Error::Config(format!(
                        "the builder has a {set} but no {unset}; set both"
                    )));
                }
            };
        self.note("launcher", name, "");
        self.note("rank", rank, rank_source);
        self.note("size", size, size_source);
        if !(1..=MAX_RANKS).contains(&size) {
            return Err(Error::Config(format!(
                "the size is {size} (from {size_source}), but a group has 1 to {MAX_RANKS} ranks"
            )));
        }
        if rank >= size {
            return Err(Error::Config(format!(
                "rank {rank} (from {rank_source}) is out of range: the size is {size} (from \
                 {size_source}), and ranks count from 0"
            )));
        }
        Ok((rank, size))
    }

    /// The user's name narrows the launcher's, so that two launches under one name never mix.
    fn job(&mut self, name: Option<(String, &str)>, launch: Option<(String, Launcher)>) -> String {
        let launch = launch.map(|(job, launcher)| (job, launcher.name()));
        let (job, source) = match (name, launch) {
            (Some((name, from)), Some((id, launcher))) => {
                (format!("{name}/{id}"), format!("{from} and {launcher}"))
            }
            (Some((job, source)), None) | (None, Some((job, source))) => (job, source.to_owned()),
            (None, None) => ("default".to_owned(), DEFAULT.to_owned()),
        };
        self.note("job", &job, &source);
        job
    }

    fn token(
        &mut self,
        explicit: Option<Vec<u8>>,
        launcher: Option<Launcher>,
        place: &Place,
    ) -> Result<Option<Vec<u8>>> {
        if explicit.as_ref().is_some_and(Vec::is_empty) {
            return Err(Error::Config("the token is empty".to_owned()));
        }
        let read = |name| Some((self.variables.text(name)?.into_bytes(), name));
        let found = explicit
            .map(|token| (token, BUILDER))
            .or_else(|| read("ALLHANDS_TOKEN"))
            .or_else(|| read(launcher?.secret_variable()?));
        match (&found, place) {
            (Some((_, source)), _) => self.note("secret", "set", source),
            (None, Place::Store { carries_secret: true, .. }) => {
                self.note("secret", "from rank 0, through the store", DEFAULT)
            }
            (None, _) => self.note("secret", "this user's key file", DEFAULT),
        }
        Ok(found.map(|(token, _)| token))
    }

    /// The explicit value, else the variable's, else the default.
    fn choose<T>(
        &mut self,
        (setting, variable): (&'static str, &str),
        (explicit, default): (Option<T>, T),
        read: impl FnOnce(Variables<'a>, &str) -> Result<Option<T>>,
        show: impl FnOnce(&T) -> String,
    ) -> Result<T> {
        let (value, source) = match explicit {
            Some(value) => (value, BUILDER),
            None => read(self.variables, variable)?
                .map_or((default, DEFAULT), |value| (value, variable)),
        };
        self.note(setting, show(&value), source);
        Ok(value)
    }

    fn note(&mut self, setting: &'static str, value: impl ToString, source: &str) {
        self.findings.push(Finding {
            setting,
            value: value.to_string(),
            source: source.to_owned(),
        });
    }
}
