//! Calls on GPU memory. The values are made and checked on the host.

use cudarc::driver::{CudaSlice, DeviceRepr};

use super::case::{Case, Collective};
use super::host::Host;
use super::measure::Subject;
use super::values::{Number, typed};
use crate::{CudaGroup, CudaTransfer, Result};

pub(super) fn subject(group: &CudaGroup, case: Case) -> Result<Box<dyn Subject + '_>> {
    fn boxed<T: Number + DeviceRepr>(
        group: &CudaGroup,
        case: Case,
    ) -> Result<Box<dyn Subject + '_>> {
        let host = Host::<T>::new(group.group(), case);
        let upload = |values: &[T]| group.stream().clone_htod(values);
        let (fresh, input, output) =
            (upload(&host.input)?, upload(&host.input)?, upload(&host.output)?);
        Ok(Box::new(Gpu { group, host, fresh, input, output }))
    }
    typed!(case.dtype, boxed(group, case))
}

struct Gpu<'a, T> {
    group: &'a CudaGroup,
    host: Host<'a, T>,
    /// What the input is rewritten from.
    fresh: CudaSlice<T>,
    input: CudaSlice<T>,
    output: CudaSlice<T>,
}

impl<T: Number + DeviceRepr> Subject for Gpu<'_, T> {
    fn choose_values(&mut self, salt: u64) -> Result<()> {
        self.host.choose_values(salt)?;
        self.host.rewrite_input()?;
        self.group.stream().memcpy_htod(&self.host.input, &mut self.fresh)?;
        Ok(self.group.stream().memcpy_htod(&self.host.output, &mut self.output)?)
    }

    fn rewrite_input(&mut self) -> Result<()> {
        self.group.stream().memcpy_dtod(&self.fresh, &mut self.input)?;
        Ok(self.group.stream().synchronize()?)
    }

    fn call(&mut self) -> Result<()> {
        let Self { group, host: Host { case, counts, .. }, input, output, .. } = self;
        let work = match case.collective {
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
                group.exchange(&mut [
                    CudaTransfer::send(input, next),
                    CudaTransfer::recv(output, previous),
                ])
            }
            Collective::Barrier => group.barrier(),
        };
        work?.wait()
    }

    fn count_wrong(&mut self) -> Result<u64> {
        let stream = self.group.stream();
        stream.memcpy_dtoh(&self.input, &mut self.host.input)?;
        stream.memcpy_dtoh(&self.output, &mut self.host.output)?;
        stream.synchronize()?;
        self.host.count_wrong()
    }
}
