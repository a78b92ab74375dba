//! The method: each rank rewrites its buffer, all meet at a barrier, and one call is timed. The
//! figure is the median over iterations of the slowest rank's time.
//!
//! benches/compare/ times other libraries by the same steps. Change them together.

use std::time::{Duration, Instant};

use crate::{Group, ReduceOp, Result};

const FEWEST_ITERATIONS: usize = 5;
const MOST_ITERATIONS: usize = 10_000;
/// The warm-up's share of the time that is measured.
const WARM_UP: f64 = 0.2;

/// One call, with its buffers.
pub(super) trait Subject {
    /// Switches to the values of `salt`, and fills the output with wrong ones.
    fn choose_values(&mut self, salt: u64) -> Result<()>;
    fn rewrite_input(&mut self) -> Result<()>;
    /// Returns when the result is there.
    fn call(&mut self) -> Result<()>;
    /// How many elements of the last result are wrong.
    fn count_wrong(&mut self) -> Result<u64>;
}

/// How much to measure at each size.
#[derive(Clone, Copy, Debug)]
pub(super) enum Effort {
    Time(Duration),
    Iterations(usize),
}

/// The same on every rank.
#[derive(Debug)]
pub(super) struct Measurement {
    /// The slowest rank's time in each iteration, in seconds, in ascending order.
    seconds: Vec<f64>,
    /// Wrong elements on all ranks, in the first call and the last.
    pub(super) wrong: u64,
}

impl Measurement {
    pub(super) fn iterations(&self) -> usize {
        self.seconds.len()
    }

    pub(super) fn quantile(&self, share: f64) -> f64 {
        self.seconds[(self.seconds.len() as f64 * share) as usize]
    }
}

pub(super) fn measure(
    group: &Group,
    subject: &mut dyn Subject,
    effort: Effort,
) -> Result<Measurement> {
    // The first call has values of its own, so that what it leaves behind cannot pass for the last.
    subject.choose_values(0)?;
    time_calls(group, subject, 1)?;
    let mut wrong = [subject.count_wrong()?];
    subject.choose_values(1)?;

    let iterations = match effort {
        Effort::Time(time) => warm_up(group, subject, time.as_secs_f64())?,
        Effort::Iterations(iterations) => {
            time_calls(group, subject, (iterations as f64 * WARM_UP) as usize)?;
            iterations
        }
    };
    let mut seconds = time_calls(group, subject, iterations)?;
    wrong[0] += subject.count_wrong()?;

    group.all_reduce(&mut seconds, ReduceOp::Max)?;
    group.all_reduce(&mut wrong, ReduceOp::Sum)?;
    seconds.sort_by(f64::total_cmp);
    Ok(Measurement { seconds, wrong: wrong[0] })
}

/// Gives the number of iterations that fit `seconds`, on which the ranks agree.
fn warm_up(group: &Group, subject: &mut dyn Subject, seconds: f64) -> Result<usize> {
    let (start, mut done) = (Instant::now(), 0);
    loop {
        let batch = done + 1;
        time_calls(group, subject, batch)?;
        done += batch;
        let mut elapsed = [start.elapsed().as_secs_f64()];
        group.all_reduce(&mut elapsed, ReduceOp::Max)?;
        if elapsed[0] >= seconds * WARM_UP || done as f64 >= MOST_ITERATIONS as f64 * WARM_UP {
            let fitting = (seconds / elapsed[0] * done as f64) as usize;
            return Ok(fitting.clamp(FEWEST_ITERATIONS, MOST_ITERATIONS));
        }
    }
}

fn time_calls(group: &Group, subject: &mut dyn Subject, calls: usize) -> Result<Vec<f64>> {
    let mut seconds = vec![0.0; calls];
    for seconds in &mut seconds {
        subject.rewrite_input()?;
        group.barrier()?;
        let start = Instant::now();
        subject.call()?;
        *seconds = start.elapsed().as_secs_f64();
    }
    Ok(seconds)
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;

    use super::super::case::{Case, Collective};
    use super::super::host;
    use super::*;
    use crate::DType;

    /// Makes the first `calls` calls, and only pretends to make the rest.
    struct Lazy<'a> {
        subject: Box<dyn Subject + 'a>,
        calls: usize,
    }

    impl Subject for Lazy<'_> {
        fn choose_values(&mut self, salt: u64) -> Result<()> {
            self.subject.choose_values(salt)
        }

        fn rewrite_input(&mut self) -> Result<()> {
            self.subject.rewrite_input()
        }

        fn call(&mut self) -> Result<()> {
            let Some(left) = self.calls.checked_sub(1) else { return Ok(()) };
            self.calls = left;
            self.subject.call()
        }

        fn count_wrong(&mut self) -> Result<u64> {
            self.subject.count_wrong()
        }
    }

    #[test]
    fn calls_that_do_nothing_are_counted_as_wrong() {
        let check = |group: &Group| -> Result<()> {
            for &collective in Collective::value_variants() {
                for (dtype, op) in DType::ALL.iter().flat_map(|&d| ReduceOp::ALL.map(|op| (d, op)))
                {
                    let is_distinct = collective.reduces() || op == ReduceOp::Sum;
                    if !is_distinct || (dtype, op) == (DType::Bool, ReduceOp::Avg) {
                        continue;
                    }
                    let (rank, ranks) = (group.rank(), group.size());
                    let case = Case { collective, dtype, op, root: 1, count: 50, rank, ranks };
                    for calls in [0, 1, 2] {
                        let mut lazy = Lazy { subject: host::subject(group, case), calls };
                        let wrong = measure(group, &mut lazy, Effort::Iterations(1))?.wrong;
                        let is_right = calls == 2 || collective == Collective::Barrier;
                        assert_eq!(wrong == 0, is_right, "{case:?} with {calls} real calls");
                    }
                }
            }
            Ok(())
        };
        crate::spawn(2, check).unwrap();
    }
}
