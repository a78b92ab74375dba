//! The loops against a plain reference, on every instruction set that this processor has.

use half::{bf16, f16};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::isa::SETS_SKIPPED;
use super::{Reducer, copy};
use crate::element::{DType, ReduceOp};

pub(super) fn seeded(cases: u32) -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(7);
    ProptestConfig { cases, rng_seed, failure_persistence: None, ..ProptestConfig::default() }
}

/// Runs `test` with each instruction set that this processor has.
pub(super) fn on_each_isa(mut test: impl FnMut()) {
    for skipped in 0..3 {
        SETS_SKIPPED.set(skipped);
        test();
    }
    SETS_SKIPPED.set(0);
}

/// SplitMix64.
pub(super) fn random(state: &mut u64) -> u64 {
    *state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let mixed = (*state ^ *state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ mixed >> 31
}

const FLOATS: [DType; 4] = [DType::F16, DType::Bf16, DType::F32, DType::F64];

fn to_float(dtype: DType, bits: u64) -> f64 {
    match dtype {
        DType::F16 => f16::from_bits(bits as u16).to_f64(),
        DType::Bf16 => bf16::from_bits(bits as u16).to_f64(),
        DType::F32 => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits),
    }
}

fn from_float(dtype: DType, value: f64) -> u64 {
    match dtype {
        DType::F16 => f16::from_f32(value as f32).to_bits().into(),
        DType::Bf16 => bf16::from_f32(value as f32).to_bits().into(),
        DType::F32 => (value as f32).to_bits().into(),
        _ => value.to_bits(),
    }
}

/// The largest finite value and the smallest positive one.
fn extremes(dtype: DType) -> [f64; 2] {
    [from_float(dtype, f64::INFINITY) - 1, 1].map(|bits| to_float(dtype, bits))
}

fn element(dtype: DType, state: &mut u64) -> u64 {
    let bits = random(state);
    if !FLOATS.contains(&dtype) {
        return if dtype == DType::Bool { bits & 1 } else { bits >> (64 - 8 * dtype.size()) };
    }
    let [max, tiny] = extremes(dtype);
    let special = [0.0, -0.0, max, max, -max, tiny, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];
    match random(state) as usize % 400 {
        pick if pick < special.len() => from_float(dtype, special[pick]),
        ..40 => bits >> (64 - 8 * dtype.size()),
        _ => from_float(dtype, bits as i64 as f64 / 2f64.powi(61)),
    }
}

fn reference(dtype: DType, op: ReduceOp, column: &[u64]) -> u64 {
    if FLOATS.contains(&dtype) {
        return from_float(dtype, float_reference(dtype, op, column));
    }
    let unused = 128 - 8 * dtype.size();
    let signed = matches!(dtype, DType::I8 | DType::I32 | DType::I64);
    let values = column.iter().map(|&bits| i128::from(bits));
    let values = values.map(|value| if signed { value << unused >> unused } else { value });
    let result = match op {
        ReduceOp::Sum if dtype == DType::Bool => values.max(),
        ReduceOp::Sum => Some(values.sum()),
        ReduceOp::Product => values.reduce(i128::wrapping_mul),
        ReduceOp::Min => values.min(),
        ReduceOp::Max => values.max(),
        ReduceOp::Avg => Some(values.sum::<i128>() / column.len() as i128),
    };
    ((result.unwrap() as u128) << unused >> unused) as u64
}

fn float_reference(dtype: DType, op: ReduceOp, column: &[u64]) -> f64 {
    let round = |value: f64| if dtype == DType::F64 { value } else { f64::from(value as f32) };
    let values = column.iter().map(|&bits| to_float(dtype, bits));
    let sum = |scale: f64| values.clone().map(|v| round(v * scale)).reduce(|a, b| round(a + b));
    let count = column.len() as f64;
    let result = match op {
        _ if values.clone().any(f64::is_nan) => Some(f64::NAN),
        ReduceOp::Sum => sum(1.0),
        ReduceOp::Product => values.reduce(|a, b| round(a * b)),
        ReduceOp::Min => values.min_by(f64::total_cmp),
        ReduceOp::Max => values.max_by(f64::total_cmp),
        ReduceOp::Avg if sum(1.0).unwrap().is_finite() => sum(1.0).map(|sum| sum / count),
        ReduceOp::Avg => sum(1.0 / 65536.0).map(|sum| round(sum / count) * 65536.0),
    };
    result.unwrap()
}

fn encode(dtype: DType, elements: &[u64]) -> Vec<u8> {
    elements.iter().flat_map(|bits| bits.to_le_bytes().into_iter().take(dtype.size())).collect()
}

/// The elements in `bytes`, with every NaN made the same.
fn decode(dtype: DType, bytes: &[u8]) -> Vec<u64> {
    let bits = |bytes: &[u8]| bytes.iter().rev().fold(0, |bits, &b| bits << 8 | u64::from(b));
    let is_nan = |bits| FLOATS.contains(&dtype) && to_float(dtype, bits).is_nan();
    bytes.chunks(dtype.size()).map(bits).map(|b| if is_nan(b) { u64::MAX } else { b }).collect()
}

fn in_one_pass(reducer: Reducer, parts: &[Vec<u8>], own: Option<usize>, skew: usize) -> Vec<u8> {
    let skewed: Vec<_> = parts.iter().map(|part| [&vec![0; skew], &part[..]].concat()).collect();
    let mut out = own.map_or(vec![0xa5; skewed[0].len()], |own| skewed[own].clone());
    reducer.reduce(&mut out[skew..], own, parts.len(), &|index| {
        assert_ne!(Some(index), own);
        &skewed[index][skew..]
    });
    out.split_off(skew)
}

fn hop_by_hop(dtype: DType, reducer: Reducer, parts: &[Vec<u8>]) -> Vec<u8> {
    let chain = |reducer, parts: Vec<Vec<u8>>| {
        parts.into_iter().reduce(|a, b| in_one_pass(reducer, &[a, b], Some(0), 1)).unwrap()
    };
    let Some(widening) = reducer.widening(parts.len()) else {
        return chain(reducer, parts.to_vec());
    };
    let widen = |part: &Vec<u8>| {
        let mut wide = vec![0; part.len() / dtype.size() * widening.reducer().unit()];
        widening.widen(&mut wide, part);
        wide
    };
    let mut out = vec![0; parts[0].len()];
    widening.narrow(&mut out, &chain(widening.reducer(), parts.iter().map(widen).collect()));
    out
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn every_type_and_op_matches_the_reference(
        mut seed: u64,
        len in 0..150usize,
        count in prop_oneof![4 => Just(2), 4 => 1..10usize, 1 => 63..68usize],
        own: Option<usize>,
        skew in 0..8usize,
    ) {
        for dtype in DType::ALL {
            let rows: Vec<Vec<_>> =
                (0..count).map(|_| (0..len).map(|_| element(dtype, &mut seed)).collect()).collect();
            let parts: Vec<_> = rows.iter().map(|row| encode(dtype, row)).collect();
            for op in ReduceOp::ALL {
                let Some(reducer) = Reducer::new(dtype, op) else { continue };
                let column = |at| rows.iter().map(|row: &Vec<_>| row[at]).collect::<Vec<_>>();
                let expected: Vec<_> = (0..len).map(|at| reference(dtype, op, &column(at))).collect();
                let expected = decode(dtype, &encode(dtype, &expected));
                on_each_isa(|| {
                    let out = in_one_pass(reducer, &parts, own.map(|own| own % count), skew);
                    assert_eq!(decode(dtype, &out), expected, "{dtype} {op}");
                    // That one is summed in f64 between hops, and so rounds differently.
                    if (dtype, op) != (DType::F32, ReduceOp::Avg) {
                        let out = hop_by_hop(dtype, reducer, &parts);
                        assert_eq!(decode(dtype, &out), expected, "{dtype} {op}, hop by hop");
                    }
                });
            }
        }
    }
}

#[test]
fn the_mean_of_equal_extremes_is_that_extreme() {
    for dtype in FLOATS {
        let [max, tiny] = extremes(dtype);
        let values = [max, -max, tiny, -tiny, 1.5].map(|value| from_float(dtype, value));
        let part = encode(dtype, &values.repeat(9));
        let reducer = Reducer::new(dtype, ReduceOp::Avg).unwrap();
        for count in [1, 2, 3, 4] {
            let parts = vec![part.clone(); count];
            assert_eq!(in_one_pass(reducer, &parts, None, 0), part, "{count} x {dtype}");
            assert_eq!(hop_by_hop(dtype, reducer, &parts), part, "{count} x {dtype}");
        }
    }
}

#[test]
fn the_mean_of_the_most_ranks_does_not_overflow() {
    for dtype in DType::ALL.into_iter().filter(|&dtype| dtype != DType::Bool) {
        let large = match FLOATS.contains(&dtype) {
            true => from_float(dtype, 2f64.powi(extremes(dtype)[0].log2() as i32 - 1)),
            false => u64::MAX >> (65 - 8 * dtype.size()),
        };
        let parts = vec![encode(dtype, &[large]); crate::call::MAX_RANKS];
        let reducer = Reducer::new(dtype, ReduceOp::Avg).unwrap();
        assert_eq!(in_one_pass(reducer, &parts, Some(70), 0), parts[0], "{dtype}");
        assert_eq!(hop_by_hop(dtype, reducer, &parts), parts[0], "{dtype}");
    }
}

#[test]
fn bool_has_no_mean() {
    assert!(Reducer::new(DType::Bool, ReduceOp::Avg).is_none());
}

#[test]
fn copy_moves_exactly_its_bytes_at_any_length_and_alignment() {
    let source: Vec<u8> = (0..600).map(|at| (at % 251 + 1) as u8).collect();
    on_each_isa(|| {
        for (len, skew) in (0..300).flat_map(|len| (0..64).map(move |skew| (len, skew))) {
            let (mut actual, mut expected) = ([0; 400], [0; 400]);
            copy(&mut actual[skew..][..len], &source[3..][..len]);
            expected[skew..][..len].copy_from_slice(&source[3..][..len]);
            assert_eq!(actual, expected, "{len} bytes at {skew}");
        }
    });
}
