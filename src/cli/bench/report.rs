//! Results as nccl-tests' table or as JSON, with a progress bar beside them.

use std::io::{self, Write};

use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use super::arguments::Device;
use super::case::{Case, Collective};
use super::measure::Measurement;
use crate::Result;
use crate::error::Context;

#[derive(Serialize)]
pub(super) struct Row {
    collective: Collective,
    size: usize,
    count: usize,
    #[serde(rename = "type")]
    dtype: &'static str,
    op: Option<&'static str>,
    root: Option<usize>,
    time_us: f64,
    algbw_gbps: f64,
    busbw_gbps: f64,
    wrong: u64,
    p10_us: f64,
    p90_us: f64,
    iterations: usize,
}

impl Row {
    pub(super) fn new(case: &Case, measurement: &Measurement) -> Self {
        let Case { collective, count, .. } = *case;
        let micros = |share| (measurement.quantile(share) * 1e9).round().max(1.0) / 1e3;
        let algbw_gbps = case.bytes() as f64 / micros(0.5) / 1e3;
        Self {
            collective,
            size: case.bytes(),
            count,
            dtype: case.dtype.name(),
            op: collective.reduces().then_some(case.op.name()),
            root: collective.has_root().then_some(case.root),
            time_us: micros(0.5),
            algbw_gbps,
            busbw_gbps: algbw_gbps * collective.bus_factor(case.ranks),
            wrong: measurement.wrong,
            p10_us: micros(0.1),
            p90_us: micros(0.9),
            iterations: measurement.iterations(),
        }
    }
}

/// What was measured on.
#[derive(Serialize)]
pub(super) struct Setting {
    pub(super) version: &'static str,
    pub(super) ranks: usize,
    pub(super) hosts: u64,
    pub(super) device: Device,
    pub(super) pinned: bool,
}

/// Rank 0's output. The table grows as rows arrive; JSON is one document, written at the end.
#[derive(Serialize)]
pub(super) struct Report {
    #[serde(flatten)]
    setting: Setting,
    results: Vec<Row>,
    #[serde(skip)]
    is_json: bool,
    #[serde(skip)]
    progress: ProgressBar,
}

impl Report {
    pub(super) fn start(setting: Setting, rows: usize, is_json: bool) -> Result<Self> {
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len}  {msg}");
        let progress = ProgressBar::new(rows as u64).with_style(style.expect("a valid template"));
        let report = Self { setting, results: Vec::new(), is_json, progress };
        let Setting { version, ranks, hosts, device, pinned } = report.setting;
        let device = if device == Device::Cuda { "CUDA" } else { "host" };
        let pinned = if pinned { ", pinned" } else { "" };
        report.table(&format!(
            "# allhands {version}: {ranks} rank(s){pinned} on {hosts} host(s), {device} memory\n\
             # time is the median over iterations of the slowest rank"
        ))?;
        Ok(report)
    }

    pub(super) fn begin(&self, case: &Case) {
        let size = indicatif::HumanBytes(case.bytes() as u64);
        self.progress.set_message(format!("{} of {size}, {}", case.collective.name(), case.dtype));
    }

    pub(super) fn add(&mut self, row: Row) -> Result<()> {
        if self.results.last().is_none_or(|last| last.collective != row.collective) {
            let names =
                ["size", "count", "type", "redop", "root", "time", "algbw", "busbw", "wrong"];
            let units = ["(B)", "(elements)", "", "", "", "(us)", "(GB/s)", "(GB/s)", ""];
            let (name, names, units) = (row.collective.name(), columns(names), columns(units));
            self.table(&format!("#\n# {name}\n#{names}\n#{units}"))?;
        }
        let cells = [
            row.size.to_string(),
            row.count.to_string(),
            row.dtype.to_owned(),
            row.op.unwrap_or("none").to_owned(),
            row.root.map_or("-1".to_owned(), |root| root.to_string()),
            format!("{:.2}", row.time_us),
            format!("{:.2}", row.algbw_gbps),
            format!("{:.2}", row.busbw_gbps),
            row.wrong.to_string(),
        ];
        self.table(&format!(" {}", columns(cells.each_ref().map(String::as_str))))?;
        self.results.push(row);
        self.progress.inc(1);
        Ok(())
    }

    pub(super) fn finish(self) -> Result<()> {
        self.progress.finish_and_clear();
        if self.is_json {
            return self
                .print(&serde_json::to_string_pretty(&self).expect("it has only plain fields"));
        }
        let wrong: u64 = self.results.iter().map(|row| row.wrong).sum();
        let verdict = if wrong == 0 { "OK" } else { "FAILED" };
        let busbw: f64 = self.results.iter().map(|row| row.busbw_gbps).sum();
        self.table(&format!(
            "#\n# Wrong values      : {wrong} {verdict}\n# Avg bus bandwidth : {:.2} GB/s",
            busbw / self.results.len() as f64
        ))
    }

    fn table(&self, lines: &str) -> Result<()> {
        if self.is_json { Ok(()) } else { self.print(lines) }
    }

    fn print(&self, lines: &str) -> Result<()> {
        self.progress.suspend(|| writeln!(io::stdout(), "{lines}")).context("write the results")
    }
}

fn columns(cells: [&str; 9]) -> String {
    let widths = [11, 12, 6, 8, 5, 11, 8, 8, 6];
    let cells = cells.iter().zip(widths).map(|(cell, width)| format!("{cell:>width$}"));
    cells.collect::<Vec<_>>().join(" ").trim_end().to_owned()
}
