//! Calls on ordinary heap memory.

use super::case::{Case, Collective};
use super::measure::Subject;
use super::values::{self, Number, Pattern, typed};
use crate::{Group, Result, Transfer};

pub(super) fn subject(group: &Group, case: Case) -> Box<dyn Subject + '_> {
    fn boxed<T: Number>(group: &Group, case: Case) -> Box<dyn Subject + '_> {
        Box::new(Host::<T>::new(group, case))
    }
    typed!(case.dtype, boxed(group, case))
}

pub(super) struct Host<'a, T> {
    group: &'a Group,
    pub(super) case: Case,
    pub(super) counts: Vec<usize>,
    given: Pattern<T>,
    expected: Pattern<T>,
    pub(super) input: Vec<T>,
    /// Empty if the call works in place.
    pub(super) output: Vec<T>,
}

impl<'a, T: Number> Host<'a, T> {
    pub(super) fn new(group: &'a Group, case: Case) -> Self {
        let (given, expected) = (Pattern::input(&case, 0), Pattern::result(&case, 0));
        let input = vec![T::default(); given.len()];
        let output =
            vec![T::default(); if case.collective.is_in_place() { 0 } else { expected.len() }];
        Self { group, case, counts: case.counts(), given, expected, input, output }
    }
}

impl<T: Number> Subject for Host<'_, T> {
    fn choose_values(&mut self, salt: u64) -> Result<()> {
        self.given = Pattern::input(&self.case, salt);
        self.expected = Pattern::result(&self.case, salt);
        if !self.case.collective.is_in_place() {
            Pattern::poison(&self.case, salt).write(&mut self.output);
        }
        Ok(())
    }

    fn rewrite_input(&mut self) -> Result<()> {
        self.given.write(&mut self.input);
        Ok(())
    }

    fn call(&mut self) -> Result<()> {
        let Self { group, case, counts, input, output, .. } = self;
        match case.collective {
            Collective::AllReduce => group.all_reduce(input, case.op),
            Collective::AllGather => group.all_gather(input, output),
            Collective::Broadcast => group.broadcast(input, case.root),
            Collective::ReduceScatter => group.reduce_scatter(input, output, case.op),
            Collective::Reduce => group.reduce(input, case.op, case.root),
            Collective::Gather => group.gather(input, output, case.root),
            Collective::Scatter => group.scatter(input, output, case.root),
            Collective::AllToAll => group.all_to_all(input, output),
            Collective::AllGatherUneven => group.all_gather_uneven(input, output, counts),
            Collective::AllToAllUneven => group.all_to_all_uneven(input, counts, output, counts),
            Collective::SendRecv => {
                let (next, previous) = case.neighbours();
                group.exchange(&mut [Transfer::send(input, next), Transfer::recv(output, previous)])
            }
            Collective::Barrier => group.barrier(),
        }
    }

    fn count_wrong(&mut self) -> Result<u64> {
        let result = if self.case.collective.is_in_place() { &self.input } else { &self.output };
        Ok(self.expected.count_wrong(result, values::tolerance(&self.case)))
    }
}
