//! What is compared with what, and the targets.

use clap::ValueEnum;

use crate::contenders::Contender::{self, *};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Suite {
    /// All-reduce at 2 ranks, against four MPIs
    AllReduce,
    /// All-gather, broadcast and reduce-scatter at 2 ranks, against four MPIs
    Collectives,
    /// All-reduce at 3, 4 and 8 ranks on 2 cores, against Open MPI
    Oversubscribed,
    /// f16 and bf16 all-reduce, against our f32
    Halves,
    /// All-reduce over TCP, against Open MPI and Gloo
    Tcp,
    /// The torch backend and GradSync, against Gloo
    Torch,
}

/// One collective in one setting, measured at every size.
pub struct Case {
    /// Names its files.
    pub name: &'static str,
    pub title: &'static str,
    pub collective: &'static str,
    pub ranks: usize,
    pub is_tcp: bool,
    /// Fewer for the slow cases, to keep the whole run short.
    pub rounds: usize,
    pub comparisons: Vec<Comparison>,
}

/// Speed-up is the time of the fastest of `rivals`, at each size, over the time of `ours`.
pub struct Comparison {
    pub label: &'static str,
    pub ours: Contender,
    pub rivals: &'static [Contender],
    /// The target for the mean speed-up, with cores near and far.
    pub mean: [f64; 2],
    /// A size with less speed-up than this is listed as lost.
    pub par: f64,
    /// Whether the target allows no lost size.
    pub is_strict: bool,
}

const MPIS: &[Contender] = &[OpenMpi4, OpenMpi5, Mpich, IntelMpi];
const OPEN_MPIS: &[Contender] = &[OpenMpi4, OpenMpi5];

impl Suite {
    pub fn cases(self) -> Vec<Case> {
        let against = |label, rivals, mean| Comparison {
            label,
            ours: Allhands,
            rivals,
            mean,
            par: 1.0,
            is_strict: false,
        };
        let case = |name, title, rounds, comparisons| Case {
            name,
            title,
            collective: "all-reduce",
            ranks: 2,
            is_tcp: false,
            rounds,
            comparisons,
        };
        match self {
            Self::AllReduce => {
                let best =
                    Comparison { is_strict: true, ..against("the best MPI", MPIS, [2.0, 1.6]) };
                vec![case("all-reduce", "All-reduce, 2 ranks", 9, vec![best])]
            }
            Self::Collectives => [
                ("all-gather", "All-gather, 2 ranks"),
                ("broadcast", "Broadcast, 2 ranks"),
                ("reduce-scatter", "Reduce-scatter, 2 ranks"),
            ]
            .map(|(name, title)| Case {
                collective: name,
                ..case(name, title, 5, vec![against("the best MPI", MPIS, [1.3; 2])])
            })
            .into(),
            Self::Oversubscribed => [
                (3, "ranks-3", "All-reduce, 3 ranks on 2 cores"),
                (4, "ranks-4", "All-reduce, 4 ranks on 2 cores"),
                (8, "ranks-8", "All-reduce, 8 ranks on 2 cores"),
            ]
            .map(|(ranks, name, title)| Case {
                ranks,
                ..case(name, title, 3, vec![against("the best Open MPI", OPEN_MPIS, [2.0; 2])])
            })
            .into(),
            Self::Halves => {
                let par = 1.0 / 1.3;
                let half =
                    |label, ours| Comparison { ours, par, ..against(label, &[Allhands], [par; 2]) };
                let halves =
                    vec![half("f32, in f16", AllhandsF16), half("f32, in bf16", AllhandsBf16)];
                vec![case("halves", "All-reduce of halves, 2 ranks", 5, halves)]
            }
            Self::Tcp => {
                let everywhere = |label, rivals, par| Comparison {
                    par,
                    is_strict: true,
                    ..against(label, rivals, [par; 2])
                };
                let rivals = vec![
                    everywhere("the best Open MPI", OPEN_MPIS, 1.0),
                    everywhere("Gloo", &[Gloo], 2.0),
                ];
                vec![Case {
                    is_tcp: true,
                    ..case("tcp", "All-reduce over TCP, 2 ranks", 4, rivals)
                }]
            }
            Self::Torch => Vec::new(),
        }
    }
}

impl Case {
    pub fn contenders(&self) -> Vec<Contender> {
        let both = |each: &Comparison| [&[each.ours], each.rivals].concat();
        let mut contenders: Vec<_> = self.comparisons.iter().flat_map(both).collect();
        contenders.sort();
        contenders.dedup();
        contenders
    }

    /// Round sizes from 8 B, each 8 times the last, and between them sizes that give each rank an odd
    /// count of f32. Some libraries are several times faster at one kind than at the other.
    pub fn sizes(&self, largest: usize) -> Vec<usize> {
        let is_split = matches!(self.collective, "all-gather" | "reduce-scatter");
        let unit = size_of::<f32>() * if is_split { self.ranks } else { 1 };
        let odd_above = |size: usize| (((size as f64 * 8_f64.sqrt()) as usize / unit) | 1) * unit;
        let sizes =
            (1..=9).map(|power| 8_usize.pow(power)).flat_map(|size| [size, odd_above(size)]);
        sizes.filter(|&size| size <= largest).collect()
    }
}
