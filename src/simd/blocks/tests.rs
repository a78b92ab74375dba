use bytemuck::{cast_slice, cast_slice_mut};
use proptest::prelude::*;

use super::{BLOCK, Codec};
use crate::element::DType::{Bf16, F16, F32};
use crate::simd::tests::{on_each_isa, random, seeded};

/// Each wire, with the error of one rounding to it.
fn codecs() -> [(Codec, f64); 3] {
    [(F16, true, -11), (Bf16, false, -8), (F32, false, -24)]
        .map(|(wire, ranged, bits)| (Codec::new(F32, wire, ranged), 2f64.powi(bits)))
}

/// The mean of `ranks` and the sum of its squares, added at once or one rank after another.
fn mean(codec: Codec, ranks: &[Vec<f32>], hop_by_hop: bool) -> (Vec<f32>, f64) {
    let (len, headroom) = (ranks[0].len(), ranks.len().next_power_of_two());
    let pack = |gradient: &Vec<f32>| {
        let mut wire = vec![0xff; len.div_ceil(BLOCK) * codec.unit()];
        codec.pack(&mut wire, cast_slice(gradient), 1.0 / headroom as f32);
        wire
    };
    let wires: Vec<_> = ranks.iter().map(pack).collect();
    let mut total = wires[0].clone();
    for hop in wires[1..].chunks(if hop_by_hop { 1 } else { wires.len() }) {
        codec.reducer().reduce(&mut total, Some(0), hop.len() + 1, &|part| &hop[part - 1]);
    }
    let (mut mean, mut squares) = (vec![f32::NAN; len], 0.0);
    let factor = headroom as f64 / ranks.len() as f64;
    codec.unpack(cast_slice_mut(&mut mean), &total, factor, &mut squares);
    (mean, squares)
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn means_are_as_exact_at_any_magnitude_and_the_same_on_any_processor(
        mut seed: u64,
        len in 1..200usize,
        count in 1..10usize,
        exponent in -110..127,
        hop_by_hop: bool,
    ) {
        let magnitude = 2f64.powi(exponent);
        let mut value = || (random(&mut seed) as i64 as f64 / 2f64.powi(63) * magnitude) as f32;
        let ranks: Vec<Vec<_>> = (0..count).map(|_| (0..len).map(|_| value()).collect()).collect();
        for (codec, rounding) in codecs() {
            let mut results = Vec::new();
            on_each_isa(|| results.push(mean(codec, &ranks, hop_by_hop)));
            assert_eq!(results[0], results[1]);
            let (mean, squares) = &results[0];
            for (at, &actual) in mean.iter().enumerate() {
                let exact = ranks.iter().map(|rank| f64::from(rank[at])).sum::<f64>() / count as f64;
                let error = (f64::from(actual) - exact).abs() / magnitude;
                assert!(error <= rounding * (count + 2) as f64, "{actual} for {exact}");
            }
            let exact: f64 = mean.iter().map(|&value| f64::from(value).powi(2)).sum();
            assert!((squares - exact).abs() <= exact * 1e-5, "{squares} for {exact}");
        }
    }
}

#[test]
fn a_ranged_wire_carries_the_extremes_of_f32() {
    let codec = Codec::new(F32, F16, true);
    for value in [f32::MAX, -f32::MAX, f32::MIN_POSITIVE, f32::from_bits(4), 0.0] {
        for count in [1, 2, 4] {
            let (mean, squares) = mean(codec, &vec![vec![value; 70]; count], true);
            assert_eq!(mean, [value; 70]);
            assert_eq!(squares > 0.0, value != 0.0);
            assert!(squares.is_finite());
        }
    }
}

#[test]
fn many_hops_cost_a_ranged_block_no_range() {
    let mut ranks = vec![vec![0.0; 2]; 512];
    ranks[0] = vec![1.0, 2f32.powi(-26)];
    let (mean, _) = mean(Codec::new(F32, F16, true), &ranks, true);
    assert_eq!(mean, [2f32.powi(-9), 2f32.powi(-35)]);
}

#[test]
fn one_non_finite_value_spoils_the_squares() {
    for (codec, _) in codecs() {
        for bad in [f32::NAN, f32::from_bits(u32::MAX), f32::INFINITY, f32::NEG_INFINITY] {
            for (at, others) in [(0, 0.0), (63, 1e-30), (64, 1e30), (69, 1.0)] {
                let mut ranks = vec![vec![others; 70]; 3];
                ranks[1][at] = bad;
                on_each_isa(|| assert!(!mean(codec, &ranks, true).1.is_finite(), "{bad} at {at}"));
            }
        }
    }
}
