//! Environment variables, read as people type them.

use std::str::FromStr;
use std::time::Duration;

use crate::error::{Error, Result};

/// A view of an environment.
#[derive(Clone, Copy)]
pub(crate) struct Variables<'a>(pub(crate) &'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    /// This process's environment.
    pub(crate) fn of_process() -> Self {
        Self(&|name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()))
    }

    /// The value without the spaces, line ends and quotes that environment files leave around it.
    /// An empty variable is unset.
    pub(crate) fn text(self, name: &str) -> Option<String> {
        let raw = (self.0)(name)?;
        let text = raw.trim_start_matches('\u{feff}').trim();
        let unquoted = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
        let text = unquoted('"').or_else(|| unquoted('\'')).unwrap_or(text).trim();
        (!text.is_empty()).then(|| text.to_owned())
    }

    pub(crate) fn is_set(self, name: &str) -> bool {
        self.text(name).is_some()
    }

    /// `expected` completes "it must be ...".
    pub(crate) fn parsed<T>(
        self,
        name: &str,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let wrong = |text| Error::Config(format!("{name} is {text:?}, but it must be {expected}"));
        self.text(name).map(|text| parse(&text).ok_or_else(|| wrong(text))).transpose()
    }

    pub(crate) fn number<T: FromStr>(self, name: &str) -> Result<Option<T>> {
        self.parsed(name, "a whole number, 0 or more", |text| text.parse().ok())
    }

    pub(crate) fn port(self, name: &str) -> Result<Option<u16>> {
        self.parsed(name, "a port from 0 to 65535", |text| text.parse().ok())
    }

    pub(crate) fn host(self, name: &str) -> Result<Option<String>> {
        self.parsed(name, "a host name or an IP address, with no port", parse_host)
    }

    pub(crate) fn flag(self, name: &str) -> Result<Option<bool>> {
        self.parsed(name, "0 or 1", parse_flag)
    }

    pub(crate) fn seconds(self, name: &str) -> Result<Option<Duration>> {
        self.parsed(name, "a number of seconds above 0", parse_seconds)
    }

    pub(crate) fn seconds_or_none(self, name: &str) -> Result<Option<Option<Duration>>> {
        self.parsed(name, "a number of seconds above 0, or \"none\"", |text| {
            if text.eq_ignore_ascii_case("none") {
                Some(None)
            } else {
                parse_seconds(text).map(Some)
            }
        })
    }
}

/// A name or an address, without the brackets that IPv6 addresses often wear.
pub(crate) fn parse_host(text: &str) -> Option<String> {
    let host = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    let is_name =
        !host.is_empty() && host.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c));
    let without_zone = host.split_once('%').map_or(host, |(address, _)| address);
    (is_name || without_zone.parse::<std::net::Ipv6Addr>().is_ok()).then(|| host.to_owned())
}

pub(crate) fn parse_flag(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Some(true),
        "0" | "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

pub(crate) fn parse_seconds(text: &str) -> Option<Duration> {
    let seconds = text.strip_suffix('s').unwrap_or(text).trim_end().parse().ok()?;
    Duration::try_from_secs_f64(seconds).ok().filter(|duration| !duration.is_zero())
}
