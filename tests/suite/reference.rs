//! What every collective must give, worked out the plain way, and the checks that compare with it.

use allhands::{DType, Element, Group, ReduceOp, Transfer, bf16, f16};

pub trait Sample: Element {
    /// Values whose reductions are exact in any order, so that one answer is right.
    fn sample(rank: usize, index: usize, op: ReduceOp) -> Self;
    fn reduce(values: &[Self], op: ReduceOp) -> Self;
}

fn noise(rank: usize, index: usize) -> u64 {
    let mixed = ((rank as u64 + 1) << 40 ^ index as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    (mixed ^ mixed >> 29).wrapping_mul(0xBF58_476D_1CE4_E5B9).rotate_left(23)
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Sample for $type {
            fn sample(rank: usize, index: usize, _: ReduceOp) -> Self {
                noise(rank, index) as Self
            }

            fn reduce(values: &[Self], op: ReduceOp) -> Self {
                let each = values.iter().copied();
                match op {
                    ReduceOp::Sum => each.fold(0, Self::wrapping_add),
                    ReduceOp::Product => each.fold(1, Self::wrapping_mul),
                    ReduceOp::Min => each.min().unwrap(),
                    ReduceOp::Max => each.max().unwrap(),
                    ReduceOp::Avg => (each.map(i128::from).sum::<i128>() / values.len() as i128) as Self,
                }
            }
        }
    )*};
}

macro_rules! floats {
    ($($type:ty: $narrow:expr),*) => {$(
        impl Sample for $type {
            fn sample(rank: usize, index: usize, op: ReduceOp) -> Self {
                let noise = noise(rank, index);
                $narrow(match op {
                    ReduceOp::Product => [-2.0, -1.0, 0.5, 1.0, 1.5][noise as usize % 5],
                    _ => (noise % 255) as f64 - 127.0,
                })
            }

            fn reduce(values: &[Self], op: ReduceOp) -> Self {
                let each = values.iter().map(|&value| f64::from(value));
                $narrow(match op {
                    ReduceOp::Sum => each.sum(),
                    ReduceOp::Product => each.product(),
                    ReduceOp::Min => each.reduce(f64::min).unwrap(),
                    ReduceOp::Max => each.reduce(f64::max).unwrap(),
                    ReduceOp::Avg => each.sum::<f64>() / values.len() as f64,
                })
            }
        }
    )*};
}

integers!(i8, u8, i32, u32, i64, u64);
floats!(f16: f16::from_f64, bf16: bf16::from_f64, f32: |value: f64| value as f32, f64: |value: f64| value);

impl Sample for bool {
    fn sample(rank: usize, index: usize, op: ReduceOp) -> Self {
        noise(rank, index).is_multiple_of(4) == matches!(op, ReduceOp::Sum | ReduceOp::Max)
    }

    fn reduce(values: &[Self], op: ReduceOp) -> Self {
        match op {
            ReduceOp::Sum | ReduceOp::Max => values.contains(&true),
            _ => !values.contains(&false),
        }
    }
}

/// A buffer that starts `rank` elements into an allocation, so that each rank's is aligned differently.
struct Skewed<T>(Vec<T>, usize);

impl<T: Sample> Skewed<T> {
    fn new(rank: usize, values: impl Iterator<Item = T>) -> Self {
        Self(std::iter::repeat_n(T::default(), rank).chain(values).collect(), rank)
    }

    fn get(&mut self) -> &mut [T] {
        &mut self.0[self.1..]
    }
}

#[track_caller]
fn assert_same<T: Sample>(what: &str, found: &[T], expected: &[T]) {
    assert_eq!(found.len(), expected.len(), "{what}");
    if let Some(index) = found.iter().zip(expected).position(|(found, expected)| found != expected)
    {
        let (len, found, expected) = (found.len(), found[index], expected[index]);
        panic!("{what} of {} x {len}: element {index} is {found:?}, not {expected:?}", T::DTYPE);
    }
}

/// all_reduce and reduce on `len` elements, and reduce_scatter on about as many.
pub fn check_reductions<T: Sample>(group: &Group, op: ReduceOp, len: usize) {
    let (rank, size) = (group.rank(), group.size());
    let block = len.div_ceil(size);
    let input = |len| Skewed::new(rank, (0..len).map(|index| T::sample(rank, index, op)));
    let mut column = vec![T::default(); size];
    let reduced = (0..block * size).map(|index| {
        column.iter_mut().enumerate().for_each(|(rank, value)| *value = T::sample(rank, index, op));
        T::reduce(&column, op)
    });
    let expected: Vec<T> = reduced.collect();

    let mut data = input(len);
    group.all_reduce(data.get(), op).unwrap();
    assert_same(&format!("all_reduce {op}"), data.get(), &expected[..len]);

    let (mut data, mut untouched, root) = (input(len), input(len), len % size);
    group.reduce(data.get(), op, root).unwrap();
    assert_same(
        &format!("reduce {op}"),
        data.get(),
        if rank == root { &expected[..len] } else { untouched.get() },
    );

    let mut output = input(block);
    group.reduce_scatter(input(block * size).get(), output.get(), op).unwrap();
    assert_same(&format!("reduce_scatter {op}"), output.get(), &expected[rank * block..][..block]);
}

/// The reductions, for every type and op.
pub fn check_every_reduction(group: &Group, len: usize) {
    for dtype in DType::ALL {
        let check = match dtype {
            DType::F16 => check_reductions::<f16>,
            DType::Bf16 => check_reductions::<bf16>,
            DType::F32 => check_reductions::<f32>,
            DType::F64 => check_reductions::<f64>,
            DType::I8 => check_reductions::<i8>,
            DType::U8 => check_reductions::<u8>,
            DType::I32 => check_reductions::<i32>,
            DType::U32 => check_reductions::<u32>,
            DType::I64 => check_reductions::<i64>,
            DType::U64 => check_reductions::<u64>,
            DType::Bool => check_reductions::<bool>,
        };
        let ops =
            ReduceOp::ALL.into_iter().filter(|&op| (dtype, op) != (DType::Bool, ReduceOp::Avg));
        ops.for_each(|op| check(group, op, len));
    }
}

/// Every call that only moves data, with about `len` elements from one rank to another.
pub fn check_moves<T: Sample>(group: &Group, len: usize) {
    let (rank, size) = (group.rank(), group.size());
    let root = len % size;
    let part = |from: usize, to: usize, len| {
        (0..len).map(move |index| T::sample(from * size + to, index, ReduceOp::Sum))
    };
    let junk = |len| Skewed::new(rank, part(size, size, len));
    let join = |parts: &dyn Fn(usize) -> Vec<T>| (0..size).flat_map(parts).collect::<Vec<T>>();
    let mine: Vec<T> = part(rank, 0, len).collect();
    let everyone = join(&|from| part(from, 0, len).collect());

    let mut data = Skewed::new(rank, mine.iter().copied());
    group.broadcast(data.get(), root).unwrap();
    assert_same("broadcast", data.get(), &everyone[root * len..][..len]);

    let mut output = junk(len * size);
    group.all_gather(&mine, output.get()).unwrap();
    assert_same("all_gather", output.get(), &everyone);

    let at_root = if rank == root { &everyone[..] } else { &[] };
    let mut output = junk(at_root.len());
    group.gather(&mine, output.get(), root).unwrap();
    assert_same("gather", output.get(), at_root);

    let mut output = junk(len);
    group.scatter(at_root, output.get(), root).unwrap();
    assert_same("scatter", output.get(), &mine);

    let mut output = junk(len * size);
    group.all_to_all(&join(&|to| part(rank, to, len).collect()), output.get()).unwrap();
    assert_same("all_to_all", output.get(), &join(&|from| part(from, rank, len).collect()));

    let count = |from: usize, to: usize| len * ((from + 2 * to + 1) % 3) / 2;
    let counts = |count: &dyn Fn(usize) -> usize| (0..size).map(count).collect::<Vec<_>>();
    let expected = join(&|from| part(from, 0, count(from, 0)).collect());
    let mut output = junk(expected.len());
    group
        .all_gather_uneven(&mine[..count(rank, 0)], output.get(), &counts(&|from| count(from, 0)))
        .unwrap();
    assert_same("all_gather_uneven", output.get(), &expected);

    let input = join(&|to| part(rank, to, count(rank, to)).collect());
    let expected = join(&|from| part(from, rank, count(from, rank)).collect());
    let mut output = junk(expected.len());
    group
        .all_to_all_uneven(
            &input,
            &counts(&|to| count(rank, to)),
            output.get(),
            &counts(&|from| count(from, rank)),
        )
        .unwrap();
    assert_same("all_to_all_uneven", output.get(), &expected);

    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let (mut first, mut second) = (junk(len), junk(len / 2));
    let mut transfers = [
        Transfer::send(&mine, next),
        Transfer::send(&mine[..len / 2], next),
        Transfer::recv(first.get(), previous),
        Transfer::recv(second.get(), previous),
    ];
    group.exchange(&mut transfers).unwrap();
    assert_same("first message", first.get(), &everyone[previous * len..][..len]);
    assert_same("second message", second.get(), &everyone[previous * len..][..len / 2]);
}

/// Every call at sizes on both sides of each change of algorithm.
pub fn check_everything(group: &Group) {
    for len in [0, 1, 7, 41, 1009] {
        check_every_reduction(group, len);
        check_moves::<u8>(group, len);
        check_moves::<bool>(group, len);
        check_moves::<f64>(group, len);
    }
    for len in [16_384, 70_001, 600_011] {
        check_reductions::<f32>(group, ReduceOp::Sum, len);
        check_reductions::<i8>(group, ReduceOp::Avg, len);
        check_moves::<u8>(group, len);
    }
    check_reductions::<f16>(group, ReduceOp::Sum, 150_001);
    group.barrier().unwrap();
}
