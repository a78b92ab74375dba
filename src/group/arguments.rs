//! Checks of arguments, which reject a call before anything is sent.

use super::Group;
use crate::call::Call;
use crate::element::{DType, Plain, ReduceOp};
use crate::error::{Error, Result};
use crate::simd::Reducer;

impl Group {
    #[inline]
    pub(crate) fn reducer(&self, call: Call, dtype: DType, op: ReduceOp) -> Result<Reducer> {
        Reducer::new(dtype, op)
            .ok_or_else(|| self.reject(format!("{}: {dtype} has no {op}", call.name())))
    }

    #[inline]
    pub(crate) fn rooted(&self, call: Call, root: usize) -> Result<Call> {
        if root < self.size() {
            return Ok(call.root(root));
        }
        Err(self.reject(format!(
            "{}: root {root} is out of range for a group of size {}",
            call.name(),
            self.size()
        )))
    }

    /// `buffer` must hold one block for each rank.
    #[inline]
    pub(crate) fn check_blocks(
        &self,
        call: Call,
        buffer: &str,
        len: usize,
        block: usize,
    ) -> Result<()> {
        if block.checked_mul(self.size()) == Some(len) {
            return Ok(());
        }
        let why = format!("{} ranks x {block}", self.size());
        Err(self.wrong_length(call, buffer, len, block as u128 * self.size() as u128, &why))
    }

    pub(crate) fn check_length(
        &self,
        call: Call,
        buffer: &str,
        len: usize,
        expected: usize,
        why: &str,
    ) -> Result<()> {
        if len == expected {
            Ok(())
        } else {
            Err(self.wrong_length(call, buffer, len, expected as u128, why))
        }
    }

    /// Where each rank's block of `buffer` starts in bytes, and then where the last one ends.
    pub(crate) fn offsets(
        &self,
        call: Call,
        buffer: &str,
        len: usize,
        counts: &[usize],
        element_size: usize,
    ) -> Result<Vec<usize>> {
        self.check_length(
            call,
            &format!("list of counts for the {buffer}"),
            counts.len(),
            self.size(),
            "one for each rank",
        )?;
        let total: u128 = counts.iter().map(|&count| count as u128).sum();
        if total != len as u128 {
            return Err(self.wrong_length(call, buffer, len, total, "the sum of its counts"));
        }
        let ends = counts.iter().scan(0, |end, count| {
            *end += count * element_size;
            Some(*end)
        });
        Ok([0].into_iter().chain(ends).collect())
    }

    #[cold]
    fn wrong_length(
        &self,
        call: Call,
        buffer: &str,
        len: usize,
        expected: u128,
        why: &str,
    ) -> Error {
        self.reject(format!(
            "{}: the {buffer} has length {len}, but must have {expected} ({why})",
            call.name()
        ))
    }
}

#[inline]
pub(super) fn bytes<T: Plain>(values: &[T]) -> &[u8] {
    if size_of::<T>() == 0 { &[] } else { bytemuck::cast_slice(values) }
}
