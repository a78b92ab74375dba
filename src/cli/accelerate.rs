//! Launch settings from the YAML file that `accelerate config` writes.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde_json::Value;

use crate::error::{Error, Result};
use crate::rendezvous::variables::{Variables, parse_flag};

const MAX_BYTES: u64 = 1 << 20;

const KEYS: [&str; 8] = [
    "num_processes",
    "num_machines",
    "machine_rank",
    "gpu_ids",
    "main_process_ip",
    "main_process_port",
    "use_cpu",
    "distributed_type",
];

#[derive(Debug, Default, PartialEq)]
pub(super) struct Config {
    /// Over all machines.
    pub(super) num_processes: Option<usize>,
    pub(super) num_machines: Option<usize>,
    pub(super) machine_rank: Option<usize>,
    pub(super) main_process_ip: Option<String>,
    pub(super) main_process_port: Option<u16>,
    pub(super) devices: Devices,
    /// The file asks for no distribution.
    pub(super) is_single: bool,
    /// What the user should know about the parts that have no effect.
    pub(super) notes: Vec<String>,
}

#[derive(Debug, Default, PartialEq)]
pub(super) enum Devices {
    #[default]
    Visible,
    Gpus(Vec<String>),
    Cpu,
}

#[derive(Clone, Copy, PartialEq)]
enum Distribution {
    None,
    Cpus,
    Gpus,
    /// On GPUs, with settings that only `accelerate launch` passes on.
    Plugin,
}

impl Config {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        let config = match File::open(path)
            .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        {
            Ok(length) if length as u64 > MAX_BYTES => {
                Err(Error::Config("it is over 1 MiB".to_owned()))
            }
            Ok(_) => Self::parse(&bytes),
            Err(error) => Err(Error::Config(error.to_string())),
        };
        let in_file = |message: &dyn std::fmt::Display| format!("{}: {message}", path.display());
        let config = config.map_err(|error| Error::Config(in_file(&error)))?;
        Ok(Self { notes: config.notes.iter().map(|note| in_file(note)).collect(), ..config })
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        let entries: BTreeMap<String, Value> =
            serde_saphyr::from_reader(bytes).map_err(|error| {
                Error::Config(format!("it is not a YAML file of `key: value` lines: {error}"))
            })?;
        let (known, ignored): (Vec<_>, Vec<_>) =
            entries.keys().map(String::as_str).partition(|key| KEYS.contains(key));
        if known.is_empty() {
            return Err(Error::Config(format!("it has none of the keys {}", KEYS.join(", "))));
        }
        // Accelerate quotes some numbers and not others, so every value is read as text.
        let lookup = |key: &str| entries.get(key).map(text);
        let values = Variables(&lookup);

        let kinds = "NO, MULTI_CPU, MULTI_GPU, FSDP, DEEPSPEED or MEGATRON_LM";
        let distribution = values.parsed("distributed_type", kinds, distribution)?;
        let gpus = values.parsed("gpu_ids", "`all` or a list such as 0,1", gpus)?;
        let on_cpu = values.parsed("use_cpu", "true or false", parse_flag)? == Some(true)
            || distribution == Some(Distribution::Cpus);
        let mut notes = Vec::new();
        if !ignored.is_empty() {
            notes.push(format!("ignored {}", ignored.join(", ")));
        }
        if distribution == Some(Distribution::Plugin) {
            notes.push(
                "distributed_type only starts the ranks; the program must turn its plugin on"
                    .to_owned(),
            );
        }
        // Accelerate writes -1 where the number is left to the command line.
        let is_open = values.text("num_processes").is_some_and(|text| text == "-1");
        Ok(Self {
            num_processes: if is_open { None } else { count(values, "num_processes")? },
            num_machines: count(values, "num_machines")?,
            machine_rank: values.number("machine_rank")?,
            main_process_ip: values.host("main_process_ip")?,
            main_process_port: values.port("main_process_port")?,
            devices: if on_cpu { Devices::Cpu } else { gpus.unwrap_or_default() },
            is_single: distribution == Some(Distribution::None),
            notes,
        })
    }
}

fn text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

fn count(values: Variables<'_>, key: &str) -> Result<Option<usize>> {
    values.parsed(key, "a whole number, 1 or more", |text| {
        text.parse().ok().filter(|&count| count > 0)
    })
}

fn distribution(text: &str) -> Option<Distribution> {
    match text.to_ascii_uppercase().as_str() {
        // YAML may read an unquoted NO as false.
        "NO" | "FALSE" => Some(Distribution::None),
        "MULTI_CPU" => Some(Distribution::Cpus),
        "MULTI_GPU" => Some(Distribution::Gpus),
        "FSDP" | "DEEPSPEED" | "MEGATRON_LM" => Some(Distribution::Plugin),
        _ => None,
    }
}

/// `all`, or ordinals or UUIDs with commas between, perhaps as a YAML list.
fn gpus(text: &str) -> Option<Devices> {
    let list = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    let mut ids = Vec::new();
    for id in list.trim_end_matches(',').split(',').map(|id| id.trim().trim_matches('"')) {
        if id.eq_ignore_ascii_case("all") && !list.contains(',') {
            return Some(Devices::Visible);
        }
        let is_uuid = id.starts_with("GPU-") || id.starts_with("MIG-");
        let id = if is_uuid { id.to_owned() } else { id.parse::<u16>().ok()?.to_string() };
        // CUDA would hide every GPU from a list with a repeat.
        if ids.contains(&id) {
            return None;
        }
        ids.push(id);
    }
    Some(Devices::Gpus(ids))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(yaml: &str) -> Config {
        Config::parse(yaml.as_bytes()).unwrap()
    }

    #[test]
    fn gpu_ids_are_read_however_they_are_spelled() {
        for ids in ["2,0", "'2,0'", "2, 0", "[2, 0]", "['2', '0']", "'[2,0]'", "2,0,", "\n- 2\n- 0"]
        {
            let expected = Devices::Gpus(vec!["2".to_owned(), "0".to_owned()]);
            assert_eq!(parse(&format!("gpu_ids: {ids}")).devices, expected, "{ids}");
        }
        assert_eq!(parse("gpu_ids: 3").devices, Devices::Gpus(vec!["3".to_owned()]));
        for ids in ["all", "All", "[all]", "null", "''"] {
            assert_eq!(parse(&format!("gpu_ids: {ids}")).devices, Devices::Visible, "{ids}");
        }
    }

    #[test]
    fn the_way_a_file_was_saved_does_not_matter() {
        let clean = "num_processes: 2\ndistributed_type: MULTI_CPU\nmain_process_port: 0\n";
        let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
        assert_eq!(parse(&windows), parse(clean));
        let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(Config::parse(&utf16).unwrap(), parse(clean));
        let json =
            r#"{"num_processes": "2", "distributed_type": "MULTI_CPU", "main_process_port": 0}"#;
        assert_eq!(parse(json), parse(clean));
    }

    #[test]
    fn no_means_one_process_with_or_without_quotes() {
        assert!(
            parse("distributed_type: NO").is_single && parse("distributed_type: 'NO'").is_single
        );
    }

    #[test]
    fn mistakes_name_the_key() {
        for (yaml, expected) in [
            ("num_processes: 0", "num_processes is \"0\""),
            ("num_processes: two", "num_processes is \"two\""),
            ("main_process_port: 70000", "main_process_port"),
            ("gpu_ids: 0;1", "gpu_ids"),
            ("gpu_ids: 1,1", "gpu_ids"),
            ("use_cpu: perhaps", "use_cpu"),
            ("distributed_type: XLA", "distributed_type is \"XLA\""),
            ("num_processes: 1\nnum_processes: 2", "duplicate"),
            ("learning_rate: 1", "none of the keys"),
            ("- 1", "not a YAML file"),
        ] {
            let error = Config::parse(yaml.as_bytes()).unwrap_err().to_string();
            assert!(error.contains(expected), "{yaml}: {error}");
        }
    }
}
