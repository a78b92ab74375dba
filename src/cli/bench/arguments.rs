//! The options of `allhands bench`, and the calls that they ask for.

use std::time::Duration;

use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use clap::{Args, ValueEnum};
use serde::Serialize;

use super::case::{Case, Collective};
use super::measure::Effort;
use super::sizes;
use crate::call::MAX_RANKS;
use crate::{DType, Error, ReduceOp, Result};

const MOST_ITERATIONS: u64 = 10_000_000;

#[derive(Args)]
pub(in crate::cli) struct Arguments {
    /// What to measure
    #[arg(
        value_name = "COLLECTIVE",
        value_delimiter = ',',
        default_value = "all-reduce",
        ignore_case = true
    )]
    collectives: Vec<Collective>,
    /// Start this many ranks [default: 2, one for each GPU with CUDA, or those of the launcher]
    #[arg(short = 'n', long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=MAX_RANKS as u64))]
    pub(super) ranks: Option<usize>,
    /// Where the buffers are
    #[arg(long, default_value = "host", ignore_case = true)]
    pub(super) device: Device,
    /// Element types
    #[arg(
        short = 'd',
        long = "type",
        visible_alias = "dtype",
        value_name = "TYPE",
        value_delimiter = ',',
        default_value = "f32"
    )]
    #[arg(value_parser = named(DType::ALL, DType::name))]
    types: Vec<DType>,
    /// Reductions
    #[arg(short, long = "op", value_name = "OP", value_delimiter = ',', default_value = "sum")]
    #[arg(value_parser = named(ReduceOp::ALL, ReduceOp::name))]
    ops: Vec<ReduceOp>,
    /// The root of broadcast, reduce, gather and scatter
    #[arg(short, long, value_name = "RANK", default_value_t = 0)]
    root: usize,
    /// The smallest size of the larger buffer; K, M and G are powers of 1024
    #[arg(short = 'b', long, value_name = "SIZE", default_value = "8", value_parser = sizes::parse)]
    min_bytes: usize,
    /// The largest size
    #[arg(short = 'e', long, value_name = "SIZE", default_value = "128M", value_parser = sizes::parse)]
    max_bytes: usize,
    /// Each size is this many times the one before
    #[arg(short, long, default_value_t = 4, value_parser = RangedU64ValueParser::<usize>::new().range(2..))]
    factor: usize,
    /// Measure these sizes instead of a range
    #[arg(long, value_name = "SIZE", value_delimiter = ',', value_parser = sizes::parse)]
    #[arg(conflicts_with_all = ["min_bytes", "max_bytes", "factor"])]
    sizes: Vec<usize>,
    /// Also measure an odd count of elements between each pair of sizes
    #[arg(long)]
    odd: bool,
    /// About how long to measure each size; it gets 5 to 10,000 iterations
    #[arg(short, long, default_value = "0.1", value_parser = seconds)]
    seconds: Duration,
    /// Time exactly this many calls at each size
    #[arg(short, long, alias = "iters", value_name = "N", conflicts_with = "seconds")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=MOST_ITERATIONS))]
    iterations: Option<usize>,
    /// Pin the ranks of each host to its allowed cores, in turn
    #[arg(long)]
    pub(super) pin: bool,
    /// Print one JSON document instead of the table
    #[arg(long)]
    pub(super) json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Device {
    #[value(alias = "cpu")]
    Host,
    Cuda,
}

impl Arguments {
    pub(super) fn effort(&self) -> Effort {
        self.iterations.map_or(Effort::Time(self.seconds), Effort::Iterations)
    }

    /// Every call to measure, or what is wrong with the options.
    pub(super) fn cases(&self, rank: usize, ranks: usize) -> Result<Vec<Case>> {
        let (root, sizes) = (self.root, self.sizes()?);
        if root >= ranks {
            return Err(Error::Config(format!(
                "--root {root} is out of range for {ranks} rank(s)"
            )));
        }
        let mut cases = Vec::new();
        for &collective in &self.collectives {
            let ops = if collective.reduces() { &self.ops[..] } else { &self.ops[..1] };
            for (&dtype, &op) in
                self.types.iter().flat_map(|dtype| ops.iter().map(move |op| (dtype, op)))
            {
                if collective.reduces() && (dtype, op) == (DType::Bool, ReduceOp::Avg) {
                    return Err(Error::Config(
                        "bool has no avg; choose another --type or --op".into(),
                    ));
                }
                let counts =
                    sizes::counts(&sizes, dtype.size() * collective.blocks(ranks), self.odd);
                let case = |count| Case { collective, dtype, op, root, count, rank, ranks };
                cases.extend(counts.into_iter().map(case));
            }
        }
        Ok(cases)
    }

    fn sizes(&self) -> Result<Vec<usize>> {
        let Self { min_bytes, max_bytes, .. } = *self;
        if !self.sizes.is_empty() {
            Ok(self.sizes.clone())
        } else if min_bytes <= max_bytes {
            Ok(sizes::range(min_bytes, max_bytes, self.factor))
        } else {
            Err(Error::Config(format!(
                "--min-bytes ({min_bytes}) is more than --max-bytes ({max_bytes})"
            )))
        }
    }
}

fn named<T: Copy + Send + Sync + 'static, const N: usize>(
    all: [T; N],
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    let find = move |text: String| all.into_iter().find(|&value| name(value) == text);
    PossibleValuesParser::new(all.map(name))
        .map(move |text| find(text).expect("clap has checked it"))
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let time =
        text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.ok_or("give a number of seconds, such as 0.5")
}
