//! What each rank puts in, and what it must get back.
//!
//! Values are small whole numbers that depend on the rank, the block, the index and a salt. Every
//! partial result is exact in every type, so the order of a reduction does not matter.

use super::case::{Case, Collective};
use crate::{DType, Element, ReduceOp, bf16, f16};

/// Values repeat after this many elements. It is prime, so no misplaced chunk lands on its twin, and
/// small, so rewriting a buffer reads only from the nearest cache.
const PERIOD: usize = 1021;

/// An element that converts to and from the whole numbers used here.
pub(super) trait Number: Element {
    fn from_f64(value: f64) -> Self;
    fn to_f64(self) -> f64;
}

macro_rules! numbers {
    ($($type:ty),* => |$from:ident| $narrow:expr, |$to:ident| $widen:expr) => {$(
        impl Number for $type {
            fn from_f64($from: f64) -> Self { $narrow }
            fn to_f64(self) -> f64 { let $to = self; $widen }
        }
    )*};
}

numbers!(f32, f64, i8, u8, i32, u32, i64, u64 => |value| value as _, |value| value as _);
numbers!(f16, bf16 => |value| Self::from_f64(value), |value| value.into());
numbers!(bool => |value| value != 0.0, |value| value.into());

/// Calls a generic function with the type that a [`DType`] names.
macro_rules! typed {
    ($dtype:expr, $function:ident($($argument:expr),*)) => {
        match $dtype {
            crate::DType::F16 => $function::<crate::f16>($($argument),*),
            crate::DType::Bf16 => $function::<crate::bf16>($($argument),*),
            crate::DType::F32 => $function::<f32>($($argument),*),
            crate::DType::F64 => $function::<f64>($($argument),*),
            crate::DType::I8 => $function::<i8>($($argument),*),
            crate::DType::U8 => $function::<u8>($($argument),*),
            crate::DType::I32 => $function::<i32>($($argument),*),
            crate::DType::U32 => $function::<u32>($($argument),*),
            crate::DType::I64 => $function::<i64>($($argument),*),
            crate::DType::U64 => $function::<u64>($($argument),*),
            crate::DType::Bool => $function::<bool>($($argument),*),
        }
    };
}
pub(super) use typed;

/// The contents of a buffer: blocks, each of which repeats a few values.
pub(super) struct Pattern<T> {
    /// One period of each block, and the block's length.
    blocks: Vec<(Vec<T>, usize)>,
}

impl<T: Number> Pattern<T> {
    pub(super) fn input(case: &Case, salt: u64) -> Self {
        Self::convert(Values { case, salt }.input())
    }

    pub(super) fn result(case: &Case, salt: u64) -> Self {
        Self::convert(Values { case, salt }.result())
    }

    /// Differs from the result in every element, so that one which is never written shows.
    pub(super) fn poison(case: &Case, salt: u64) -> Self {
        let mut blocks = Values { case, salt }.result();
        for value in blocks.iter_mut().flat_map(|(period, _)| period) {
            *value = if *value < 1.0 { 100.0 } else { 0.0 };
        }
        Self::convert(blocks)
    }

    fn convert(blocks: Vec<Block>) -> Self {
        let convert = |(period, len): Block| (period.into_iter().map(T::from_f64).collect(), len);
        Self { blocks: blocks.into_iter().map(convert).collect() }
    }

    pub(super) fn len(&self) -> usize {
        self.blocks.iter().map(|(_, len)| len).sum()
    }

    pub(super) fn write(&self, mut buffer: &mut [T]) {
        for (period, len) in &self.blocks {
            let block = buffer.split_off_mut(..*len).expect("the buffer is as long as the pattern");
            for chunk in block.chunks_mut(PERIOD) {
                chunk.copy_from_slice(&period[..chunk.len()]);
            }
        }
    }

    /// How many elements of `buffer` are further from the pattern than `tolerance` of their value.
    pub(super) fn count_wrong(&self, mut buffer: &[T], tolerance: f64) -> u64 {
        let is_near = |actual: f64, right: f64| (actual - right).abs() <= right * tolerance;
        let mut wrong = 0;
        for (period, len) in &self.blocks {
            let block = buffer.split_off(..*len).expect("the buffer is as long as the pattern");
            for chunk in block.chunks(PERIOD) {
                let right = &period[..chunk.len()];
                if bytemuck::cast_slice::<T, u8>(chunk) != bytemuck::cast_slice::<T, u8>(right) {
                    let pairs = chunk.iter().zip(right);
                    wrong += pairs.filter(|(a, b)| !is_near(a.to_f64(), b.to_f64())).count() as u64;
                }
            }
        }
        wrong
    }
}

/// Zero, but for a mean of floats: NCCL scales before it adds, and rounds at each step.
pub(super) fn tolerance(case: &Case) -> f64 {
    let epsilon = match case.dtype {
        _ if !case.collective.reduces() || case.op != ReduceOp::Avg => 0.0,
        DType::F16 => f16::EPSILON.into(),
        DType::Bf16 => bf16::EPSILON.into(),
        DType::F32 => f32::EPSILON.into(),
        DType::F64 => f64::EPSILON,
        _ => 0.0,
    };
    epsilon * (case.ranks.min(MOST_ADDENDS) + 2) as f64 / 2.0
}

/// With values up to 7 their sum fits i8, and is exact in bf16.
const MOST_ADDENDS: usize = 16;

type Block = (Vec<f64>, usize);

struct Values<'a> {
    case: &'a Case,
    salt: u64,
}

impl Values<'_> {
    fn input(&self) -> Vec<Block> {
        use Collective::*;
        let Case { collective, rank, ranks, root, .. } = *self.case;
        match collective {
            Barrier => Vec::new(),
            Scatter if rank != root => Vec::new(),
            Scatter | ReduceScatter | AllToAll | AllToAllUneven => {
                (0..ranks).map(|to| self.given(rank, to)).collect()
            }
            _ => vec![self.given(rank, 0)],
        }
    }

    fn result(&self) -> Vec<Block> {
        use Collective::*;
        let Case { collective, rank, ranks, root, .. } = *self.case;
        let from_each = |block| (0..ranks).map(|from| self.given(from, block)).collect();
        match collective {
            Barrier => Vec::new(),
            Gather if rank != root => Vec::new(),
            Reduce if rank != root => self.input(),
            AllReduce | Reduce => vec![self.reduced(0)],
            ReduceScatter => vec![self.reduced(rank)],
            Broadcast => vec![self.given(root, 0)],
            Scatter => vec![self.given(root, rank)],
            SendRecv => vec![self.given(self.case.neighbours().1, 0)],
            Gather | AllGather | AllGatherUneven => from_each(0),
            AllToAll | AllToAllUneven => from_each(rank),
        }
    }

    fn given(&self, rank: usize, block: usize) -> Block {
        let len = self.case.block_length(rank, block);
        ((0..len.min(PERIOD)).map(|index| self.value(rank, block, index)).collect(), len)
    }

    fn reduced(&self, block: usize) -> Block {
        let Case { ranks, count, .. } = *self.case;
        let reduce = |index| {
            let values = (0..ranks).map(|rank| self.value(rank, block, index));
            match self.case.op {
                ReduceOp::Sum => values.sum(),
                ReduceOp::Product => values.product(),
                ReduceOp::Min => values.fold(f64::MAX, f64::min),
                ReduceOp::Max => values.fold(f64::MIN, f64::max),
                ReduceOp::Avg => values.sum::<f64>() / ranks as f64,
            }
        };
        ((0..count.min(PERIOD)).map(reduce).collect(), count)
    }

    /// In a large group only a few ranks, taking turns, give each element a value that is not
    /// neutral. Otherwise sums would overflow, and every maximum would be the same.
    fn value(&self, rank: usize, block: usize, index: usize) -> f64 {
        let Case { collective, dtype, op, ranks, .. } = *self.case;
        let (givers, values, neutral) = match (dtype, collective.reduces().then_some(op)) {
            (DType::Bool, None) => (ranks, 0..2, 0),
            (DType::Bool, Some(ReduceOp::Product | ReduceOp::Min)) => (2, 0..2, 1),
            (DType::Bool, Some(_)) => (2, 0..2, 0),
            (_, None) => (ranks, 1..101, 0),
            (_, Some(ReduceOp::Sum | ReduceOp::Avg)) => (MOST_ADDENDS, 1..8, 0),
            (_, Some(ReduceOp::Product)) => (4, 1..4, 1),
            (_, Some(ReduceOp::Min)) => (4, 1..101, 101),
            (_, Some(ReduceOp::Max)) => (4, 1..101, 0),
        };
        if (rank + index) % ranks >= givers {
            return neutral as f64;
        }
        let hash = [rank, block, index].iter().fold(self.salt + 1, |hash, &word| {
            let mixed = (hash ^ word as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            mixed ^ (mixed >> 32)
        });
        (values.start + (hash >> 8) % (values.end - values.start)) as f64
    }
}
