//! Runs calls on host memory.

use allhands::{Group, Result};

use crate::buffer::with_type;
use crate::call::{Averager, Between, Call, InPlace, Operation, perform};

pub(crate) fn check(group: &Group, calls: &[Call]) -> Result<()> {
    calls.iter().try_for_each(|call| call.0.check(None)).map_err(|reason| group.reject(reason))
}

/// # Safety
/// The calls passed [`check`].
pub(crate) unsafe fn run(group: &Group, calls: &[Call]) -> Result<()> {
    for call in calls {
        match &*call.0 {
            Operation::Barrier => group.barrier()?,
            Operation::InPlace(kind, data) => with_type!(data.dtype, T => {
                // SAFETY: it was checked, and this is its one borrow.
                let data = unsafe { data.write::<T>() };
                perform!(group, kind, data)?;
            }),
            Operation::Between(kind, input, output) => with_type!(input.dtype, T => {
                // SAFETY: both were checked, and the input is a copy if they overlap.
                let (input, output) = unsafe { (input.read_beside::<T>(output), output.write()) };
                perform!(group, kind, &input, output)?;
            }),
            Operation::Average(averager, gradients) => {
                let Averager::Host(sync) = averager else {
                    return Err(group.reject("this GradSync is for CUDA tensors"));
                };
                // SAFETY: they were checked, and do not overlap.
                let gradients = gradients.iter().map(|gradient| unsafe { gradient.write::<f32>() });
                let mut gradients: Vec<_> = gradients.collect();
                if !crate::lock(sync).average(&mut gradients)?.is_finite() {
                    // They are unspecified now, and a GradScaler must see that on every rank.
                    gradients.iter_mut().for_each(|gradient| gradient.fill(f32::NAN));
                }
            }
            Operation::Exchange(_) => return Err(group.reject("on the host, use start_transfer")),
        }
    }
    Ok(())
}
