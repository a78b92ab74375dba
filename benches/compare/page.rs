//! Fills the marked blocks of docs/performance.md from saved results, and draws its plots.

use std::fs;
use std::path::Path;

use clap::ValueEnum;

use crate::results::{self, Record};
use crate::suites::{Case, Suite};
use crate::summary::Summary;
use crate::{Result, plots, tables, torch};

const END: &str = "<!-- end -->";

/// Writes `out`/performance.md and its plots from all the results in `out`, and prints the tables
/// of `shown`.
pub fn report(root: &Path, out: &Path, shown: &[Suite]) -> Result<()> {
    let mut measured: Vec<(Suite, Case, Record)> = Vec::new();
    for &suite in Suite::value_variants() {
        for case in suite.cases() {
            measured.extend(results::load(out, case.name)?.map(|record| (suite, case, record)));
        }
    }
    let torch = results::load(out, torch::NAME)?.map(|record| torch::table(&record));
    if measured.is_empty() && torch.is_none() {
        return Err(format!("there are no results in {}; run a suite first", out.display()).into());
    }

    let (mut all, mut printed, mut details) = (Vec::new(), Vec::new(), String::new());
    for (suite, case, record) in &measured {
        let summaries = Summary::all(case, record);
        if summaries.is_empty() {
            eprintln!(
                "{}: no placement has a run of every contender; add rounds with --append",
                case.title
            );
            continue;
        }
        let plot = format!("plots/{}.svg", case.name);
        results::write(&out.join(&plot), &plots::draw(&summaries)?)?;
        details +=
            &format!("### {0}\n\n![{0}: bandwidth and speed-up by size]({plot})\n\n", case.title);
        for summary in &summaries {
            let caption = format!("Microseconds per call, cores {}", summary.placement);
            let table = tables::times_by_size(summary);
            details += &format!("<details><summary>{caption}</summary>\n\n{table}\n</details>\n\n");
            if shown.contains(suite) {
                println!("{}. {caption}:\n\n{table}", case.title);
            }
        }
        if shown.contains(suite) {
            printed.extend(Summary::all(case, record));
        }
        all.extend(summaries);
    }
    if !printed.is_empty() {
        println!(
            "Sizes where we lose:\n\n{}\n{}",
            tables::losses(&printed),
            tables::targets(&printed)
        );
    }
    if let Some(table) = torch.as_ref().filter(|_| shown.contains(&Suite::Torch)) {
        println!("{table}");
    }

    let mut blocks = Vec::from_iter(torch.map(|table| ("torch", table)));
    if !all.is_empty() {
        let records: Vec<_> = measured.iter().map(|(_, _, record)| record).collect();
        blocks.extend([
            ("targets", tables::targets(&all)),
            ("losses", tables::losses(&all)),
            ("details", details),
            ("hardware", tables::hardware(&records)),
        ]);
    }
    let page = fill(&fs::read_to_string(root.join("docs/performance.md"))?, &blocks)?;
    let path = out.join("performance.md");
    results::write(&path, &page)?;
    eprintln!("Wrote {} and its plots.", path.display());
    Ok(())
}

/// Replaces what lies between each `<!-- compare: NAME -->` and the next end marker. A block with no
/// results is emptied too, so that figures from two machines never share a page.
fn fill(page: &str, blocks: &[(&str, String)]) -> Result<String> {
    let mut parts = page.split("<!-- compare: ");
    let mut filled = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (Some((name, _)), Some((_, rest))) = (part.split_once(" -->"), part.split_once(END))
        else {
            return Err(format!("a block of docs/performance.md has no {END}").into());
        };
        let block = blocks.iter().find(|block| block.0 == name);
        let text = block.map_or("Not measured.", |(_, text)| text.trim_end());
        filled += &format!("<!-- compare: {name} -->\n\n{text}\n\n{END}{rest}");
    }
    Ok(filled)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_report_replaces_the_first_and_keeps_the_prose() {
        let page = include_str!("../../docs/performance.md");
        let names = ["targets", "losses", "details", "hardware", "torch"];
        let filled = fill(page, &names.map(|name| (name, format!("{name} go here")))).unwrap();
        assert!(names.iter().all(|name| filled.contains(&format!("{name} go here"))));
        assert_eq!(fill(&filled, &[]).unwrap(), fill(page, &[]).unwrap());
        assert!(filled.contains("## Method"));
    }
}
