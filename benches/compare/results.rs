//! Raw results, as they are saved: one file for each case.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::contenders::Contender;
use crate::placement::Placement;

#[derive(Serialize, Deserialize)]
pub struct Record {
    pub conditions: Conditions,
    pub versions: BTreeMap<Contender, String>,
    pub runs: Vec<Run>,
}

impl Record {
    pub fn runs_of(
        &self,
        contender: Contender,
        placement: Option<Placement>,
    ) -> impl Iterator<Item = &Run> {
        self.runs.iter().filter(move |run| {
            run.contender == contender && Placement::of(run.crossing_ns) == placement
        })
    }
}

/// What must be equal for runs to be compared.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct Conditions {
    pub machine: String,
    pub seconds: f64,
    pub sizes: Vec<usize>,
}

#[derive(Serialize, Deserialize)]
pub struct Run {
    pub contender: Contender,
    /// Before and after the run.
    pub crossing_ns: [f64; 2],
    /// One for each size.
    pub time_us: Vec<f64>,
}

/// The processor, memory and kernel of this machine.
pub fn machine() -> Result<String> {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo")?;
    let field = |name| {
        let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
    };
    let mut processor = field("model name").unwrap_or(std::env::consts::ARCH).to_owned();
    if let (Some(family), Some(model)) = (field("cpu family"), field("model")) {
        processor += &format!(" (family {family}, model {model})");
    }
    let is_virtual = field("flags").is_some_and(|flags| flags.contains("hypervisor"));
    let cores = cpuinfo.lines().filter(|line| line.starts_with("processor")).count();
    let memory = rustix::system::sysinfo().totalram as f64 / f64::from(1 << 30);
    let uname = rustix::system::uname();
    let release = uname.release().to_string_lossy();
    Ok(format!(
        "{processor}, {cores} {}cores, {memory:.0} GiB, Linux {}",
        if is_virtual { "virtual " } else { "" },
        release.split('-').next().unwrap_or_default()
    ))
}

pub fn load<T: DeserializeOwned>(out: &Path, name: &str) -> Result<Option<T>> {
    let path = path(out, name);
    let parsed = match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        read => read.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)),
    };
    parsed.map_err(|error| format!("could not read {}: {error}", path.display()).into())
}

pub fn save(out: &Path, name: &str, results: &impl Serialize) -> Result<()> {
    // A run to a line keeps the file short, and its changes readable.
    let json = serde_json::to_string(results)?.replace("{\"contender\"", "\n{\"contender\"");
    write(&path(out, name), &(json + "\n"))
}

pub fn write(path: &Path, text: &str) -> Result<()> {
    let written =
        path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(path, text));
    written.map_err(|error| format!("could not write {}: {error}", path.display()).into())
}

fn path(out: &Path, name: &str) -> PathBuf {
    out.join("results").join(name).with_extension("json")
}
