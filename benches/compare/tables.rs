//! The results in Markdown.

use std::collections::{BTreeMap, BTreeSet};

use crate::placement::Placement;
use crate::results::Record;
use crate::summary::{Summary, grouped, median, size_label};

/// One line for each comparison and placement.
pub fn targets(summaries: &[Summary]) -> String {
    let mut rows = Vec::new();
    for summary in summaries {
        for comparison in &summary.case.comparisons {
            let speedups = summary.duels(comparison).into_iter().map(|duel| duel.speedup);
            let scope = match (comparison.is_strict, summary.target(comparison)) {
                (true, mean) if mean == comparison.par => format!("{} at every size", times(mean)),
                (true, mean) => format!("mean {}, behind at no size", times(mean)),
                (false, mean) if mean < 1.0 => format!("mean within {}", times(1.0 / mean)),
                (false, mean) => format!("mean {}", times(mean)),
            };
            rows.push(vec![
                summary.case.title.to_owned(),
                comparison.label.to_owned(),
                summary.placement.to_string(),
                summary.runs.to_string(),
                format!("**{:.2}×**", summary.mean(comparison)),
                format!("{:.2}×", speedups.fold(f64::MAX, f64::min)),
                scope,
                verdict(summary.meets_target(comparison)),
            ]);
        }
    }
    table(&["Work", "Against", "Cores", "Runs:", "Mean speed-up:", "Least:", "Target", "Met"], rows)
}

pub fn losses(summaries: &[Summary]) -> String {
    let mut rows = Vec::new();
    for summary in summaries {
        for comparison in &summary.case.comparisons {
            rows.extend(summary.losses(comparison).iter().map(|duel| {
                vec![
                    summary.case.title.to_owned(),
                    summary.placement.to_string(),
                    size_label(duel.size),
                    match comparison.rivals {
                        [_] => comparison.label.to_owned(),
                        _ => duel.rival.label().to_owned(),
                    },
                    format!("{:.2}×", duel.speedup),
                ]
            }));
        }
    }
    if rows.is_empty() {
        return "There are none.\n".to_owned();
    }
    table(&["Work", "Cores", "Size:", "Against", "Speed-up:"], rows)
}

/// Every contender's time at every size, with the least in bold.
pub fn times_by_size(summary: &Summary) -> String {
    let comparisons = &summary.case.comparisons;
    let mut header = vec!["Size:".to_owned()];
    header.extend(summary.time_us.keys().map(|contender| format!("{}:", contender.label())));
    header.extend(comparisons.iter().map(|comparison| format!("Against {}:", comparison.label)));
    let duels: Vec<_> = comparisons.iter().map(|comparison| summary.duels(comparison)).collect();
    let row = |(index, &size): (usize, _)| {
        let times = summary.time_us.values().map(|times| times[index]);
        let least = times.clone().fold(f64::MAX, f64::min);
        let cell =
            |time| if time == least { format!("**{}**", figure(time)) } else { figure(time) };
        let speedups = duels.iter().map(|duels| format!("{:.2}×", duels[index].speedup));
        [size_label(size)].into_iter().chain(times.map(cell)).chain(speedups).collect()
    };
    let header: Vec<_> = header.iter().map(String::as_str).collect();
    table(&header, summary.sizes.iter().enumerate().map(row).collect())
}

pub fn hardware(records: &[&Record]) -> String {
    let machines: BTreeSet<_> = records.iter().map(|record| &*record.conditions.machine).collect();
    let versions: BTreeMap<_, _> = records.iter().flat_map(|record| &record.versions).collect();
    let libraries = (versions.iter())
        .filter(|(contender, _)| contender.package().is_some())
        .map(|(contender, version)| format!("{} ({version})", contender.label()));
    let runs = || records.iter().flat_map(|record| &record.runs);
    let placed = |placement| runs().filter(move |run| Placement::of(run.crossing_ns) == placement);
    let crossings = Placement::BOTH.into_iter().filter_map(|placement| {
        let typical = median(placed(Some(placement)).flat_map(|run| run.crossing_ns))?;
        Some(format!("{typical:.0} ns when {placement}"))
    });
    let rows = [
        ("Machine", Vec::from_iter(machines).join("; ")),
        ("Peers", libraries.collect::<Vec<_>>().join(", ")),
        ("A cache line crosses in", crossings.collect::<Vec<_>>().join(", ")),
        (
            "Runs",
            format!("{}, less {} in which the cores moved", runs().count(), placed(None).count()),
        ),
    ];
    rows.iter()
        .filter(|(_, value)| !value.is_empty())
        .map(|(name, value)| format!("- {name}: {value}.\n"))
        .collect()
}

/// A heading that ends in a colon is aligned to the right. Cells are padded, to read well as text.
pub fn table(header: &[&str], mut rows: Vec<Vec<String>>) -> String {
    rows.insert(0, header.iter().map(|name| name.trim_end_matches(':').to_owned()).collect());
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).fold(3, usize::max);
    let columns: Vec<_> =
        header.iter().enumerate().map(|(i, name)| (width(i), name.ends_with(':'))).collect();
    let rule = |&(width, is_right): &(usize, bool)| {
        "-".repeat(width - 1) + if is_right { ":" } else { "-" }
    };
    rows.insert(1, columns.iter().map(rule).collect());
    let pad = |(cell, &(width, is_right)): (&String, &(usize, bool))| match is_right {
        true => format!("| {cell:>width$} "),
        false => format!("| {cell:width$} "),
    };
    rows.iter().map(|row| row.iter().zip(&columns).map(pad).collect::<String>() + "|\n").collect()
}

pub fn verdict(is_met: bool) -> String {
    if is_met { "yes" } else { "**no**" }.to_owned()
}

/// At least three significant digits, or two below 1.
pub fn figure(value: f64) -> String {
    match value {
        ..10.0 => format!("{value:.2}"),
        ..100.0 => format!("{value:.1}"),
        _ => grouped(value.round() as usize),
    }
}

fn times(factor: f64) -> String {
    format!("{}×", (factor * 10.0).round() / 10.0)
}
