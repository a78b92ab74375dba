//! From raw runs to medians, speed-ups and verdicts.

use std::collections::BTreeMap;

use crate::contenders::Contender;
use crate::placement::Placement;
use crate::results::Record;
use crate::suites::{Case, Comparison};

/// A case in one placement, in which every contender has run.
pub struct Summary<'a> {
    pub case: &'a Case,
    pub placement: Placement,
    pub sizes: &'a [usize],
    /// Each contender's median over its runs, at each size.
    pub time_us: BTreeMap<Contender, Vec<f64>>,
    /// The fewest runs that any contender has.
    pub runs: usize,
}

/// One comparison at one size.
pub struct Duel {
    pub size: usize,
    pub rival: Contender,
    pub speedup: f64,
}

impl<'a> Summary<'a> {
    pub fn all(case: &'a Case, record: &'a Record) -> Vec<Self> {
        Placement::BOTH
            .into_iter()
            .filter_map(|placement| Self::new(case, record, placement))
            .collect()
    }

    fn new(case: &'a Case, record: &'a Record, placement: Placement) -> Option<Self> {
        let sizes = &record.conditions.sizes;
        let mut summary =
            Self { case, placement, sizes, time_us: BTreeMap::new(), runs: usize::MAX };
        for contender in case.contenders() {
            let runs: Vec<_> = record.runs_of(contender, Some(placement)).collect();
            let median_at = |index: usize| {
                median(runs.iter().filter_map(|run| run.time_us.get(index).copied()))
            };
            summary
                .time_us
                .insert(contender, (0..sizes.len()).map(median_at).collect::<Option<_>>()?);
            summary.runs = summary.runs.min(runs.len());
        }
        Some(summary)
    }

    pub fn duels(&self, comparison: &Comparison) -> Vec<Duel> {
        let duel = |(index, &size)| {
            let time = |contender: &Contender| -> f64 { self.time_us[contender][index] };
            let fastest = comparison.rivals.iter().min_by(|a, b| time(a).total_cmp(&time(b)));
            let rival = *fastest.expect("a comparison has a rival");
            Duel { size, rival, speedup: time(&rival) / time(&comparison.ours) }
        };
        self.sizes.iter().enumerate().map(duel).collect()
    }

    /// The geometric mean of the speed-up over sizes.
    pub fn mean(&self, comparison: &Comparison) -> f64 {
        let logarithms: f64 = self.duels(comparison).iter().map(|duel| duel.speedup.ln()).sum();
        (logarithms / self.sizes.len() as f64).exp()
    }

    pub fn losses(&self, comparison: &Comparison) -> Vec<Duel> {
        self.duels(comparison).into_iter().filter(|duel| duel.speedup < comparison.par).collect()
    }

    pub fn target(&self, comparison: &Comparison) -> f64 {
        comparison.mean[self.placement as usize]
    }

    pub fn meets_target(&self, comparison: &Comparison) -> bool {
        self.mean(comparison) >= self.target(comparison)
            && (!comparison.is_strict || self.losses(comparison).is_empty())
    }
}

pub fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    let upper = values.get(values.len() / 2)?;
    Some((values[(values.len() - 1) / 2] + upper) / 2.0)
}

/// `32 KiB` for a round size, and the exact count of bytes for any other.
pub fn size_label(bytes: usize) -> String {
    match bytes.trailing_zeros() {
        20.. => format!("{} MiB", bytes >> 20),
        10.. => format!("{} KiB", bytes >> 10),
        _ => format!("{} B", grouped(bytes)),
    }
}

pub fn grouped(number: usize) -> String {
    indicatif::HumanCount(number as u64).to_string()
}

#[cfg(test)]
mod tests {
    use Contender::*;

    use super::*;
    use crate::results::{Conditions, Run};
    use crate::suites::Suite;

    const NEAR: [f64; 2] = [45.0, 50.0];
    const FAR: [f64; 2] = [220.0, 210.0];

    fn record(runs: &[(Contender, [f64; 2], [f64; 2])]) -> Record {
        let run = |&(contender, crossing_ns, times): &(_, _, [f64; 2])| Run {
            contender,
            crossing_ns,
            time_us: times.into(),
        };
        Record {
            conditions: Conditions { machine: String::new(), seconds: 0.0, sizes: vec![8, 64] },
            versions: BTreeMap::new(),
            runs: runs.iter().map(run).collect(),
        }
    }

    #[test]
    fn the_rival_is_the_fastest_at_each_size_in_the_same_placement() {
        let record = record(&[
            (Allhands, NEAR, [1.0, 4.0]),
            (Allhands, NEAR, [1.0, 4.0]),
            (Allhands, NEAR, [90.0, 90.0]),
            (Allhands, FAR, [50.0, 50.0]),
            (OpenMpi4, NEAR, [18.0, 9.0]),
            (OpenMpi5, NEAR, [30.0, 2.0]),
            (OpenMpi5, [45.0, 220.0], [0.1, 0.1]),
        ]);
        let case = &Suite::Oversubscribed.cases()[0];
        let [near] = &Summary::all(case, &record)[..] else { panic!("only near is complete") };
        let comparison = &case.comparisons[0];
        assert_eq!((near.placement, near.runs), (Placement::Near, 1));
        assert!((near.mean(comparison) - 3.0).abs() < 1e-9);
        let losses: Vec<_> =
            near.losses(comparison).iter().map(|d| (d.size, d.rival, d.speedup)).collect();
        assert_eq!(losses, [(64, OpenMpi5, 0.5)]);
        assert!(near.meets_target(comparison));
        assert!(!near.meets_target(&Comparison { is_strict: true, ..*comparison }));
        assert!(!near.meets_target(&Comparison { mean: [3.1, 1.0], ..*comparison }));
    }
}
