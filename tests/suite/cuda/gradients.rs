//! The bucket kernels, through `GradSync`, against the host path and the exact mean.

use allhands::cuda::cudarc::driver::{CudaSlice, DeviceRepr};
use allhands::{
    CudaGroup, CudaMemory, Element, GradSync, Gradient, HostMemory, Result, Step, Wire, bf16, f16,
};

use super::{attach, counter, download, gpus, hold, stand_in, upload};

/// Around the edges of packets, of a thread's rounds and of tiles.
const LENGTHS: [usize; 14] = [1, 0, 3, 7, 8, 9, 255, 2047, 2056, 4095, 4096, 4097, 0, 12_301];
/// Enough for three buckets.
const LAYERS: [usize; 5] = [5, 200_000, 200_003, 0, 200_000];

fn noise(rank: usize, tensor: usize, index: usize) -> f32 {
    let mixed =
        ((rank << 48 | tensor << 32 | index) as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    ((mixed ^ mixed >> 31).wrapping_mul(0xBF58_476D_1CE4_E5B9) >> 40) as f32 / (1 << 23) as f32
        - 1.0
}

fn tensors<T>(lengths: &[usize], value: impl Fn(usize, usize) -> T) -> Vec<Vec<T>> {
    let tensor = |(tensor, &len)| (0..len).map(|index| value(tensor, index)).collect();
    lengths.iter().enumerate().map(tensor).collect()
}

fn upload_all<T: DeviceRepr>(cuda: &CudaGroup, tensors: &[Vec<T>]) -> Vec<CudaSlice<T>> {
    tensors.iter().map(|values| upload(cuda, values)).collect()
}

fn download_all<T: DeviceRepr>(cuda: &CudaGroup, tensors: &[CudaSlice<T>]) -> Vec<Vec<T>> {
    tensors.iter().map(|buffer| download(cuda, buffer)).collect()
}

/// Checks that all ranks have the same report, and that it describes `grads`.
fn check_report<T: Copy + Into<f64>>(
    cuda: &CudaGroup,
    step: &Step,
    grads: &[Vec<T>],
) -> Result<()> {
    let mut norms = vec![0; cuda.size()];
    cuda.group().all_gather(&[step.norm().to_bits()], &mut norms)?;
    assert_eq!(norms, vec![norms[0]; cuda.size()]);
    let norm = grads.iter().flatten().map(|&value| value.into().powi(2)).sum::<f64>().sqrt();
    assert!((step.norm() - norm).abs() <= norm * 1e-9, "{} is not {norm}", step.norm());
    Ok(())
}

/// Averages the same gradients on the GPU and on the host. Each ends where its allocation does, so
/// that a sanitizer sees an overrun, and starts `skew` elements in.
fn compare_with_host<T>(
    cuda: &CudaGroup,
    wire: Wire,
    scale: Option<f32>,
    narrow: fn(f32) -> T,
) -> Result<()>
where
    T: Element + DeviceRepr + Into<f64>,
    Vec<T>: Gradient<HostMemory>,
    for<'a> allhands::cuda::cudarc::driver::CudaViewMut<'a, T>: Gradient<CudaMemory>,
{
    let (mut on_gpu, mut on_host) =
        (GradSync::new(cuda, &LENGTHS, wire)?, GradSync::new(cuda.group(), &LENGTHS, wire)?);
    on_gpu.set_fixed_scale(scale)?;
    on_host.set_fixed_scale(scale)?;
    let rounding = |dtype| match dtype {
        allhands::DType::F16 => 2_f64.powi(-11),
        allhands::DType::Bf16 => 2_f64.powi(-8),
        _ => 2_f64.powi(-24),
    };
    for skew in [0, cuda.rank(), 3] {
        let mut expected =
            tensors(&LENGTHS, |tensor, index| narrow(noise(cuda.rank(), tensor, index)));
        let padded: Vec<_> =
            expected.iter().map(|values| [&vec![narrow(7.0); skew][..], values].concat()).collect();
        let mut memory = upload_all(cuda, &padded);
        let step = on_gpu
            .average(&mut memory.iter_mut().map(|all| all.slice_mut(skew..)).collect::<Vec<_>>())?;
        on_host.average(&mut expected)?;

        let mut found = download_all(cuda, &memory);
        assert!(found.iter_mut().all(|all| all.drain(..skew).all(|guard| guard == narrow(7.0))));
        // Alone, both round each value once in the same way. NCCL also rounds at every addition.
        let slack = (cuda.size() - 1) as f64 * 2.0 * (rounding(wire.dtype()) + rounding(T::DTYPE));
        for (&found, &expected) in found.iter().flatten().zip(expected.iter().flatten()) {
            assert!(
                (found.into() - expected.into()).abs() <= slack,
                "{} over {wire}: {found:?} is not {expected:?}",
                T::DTYPE
            );
        }
        check_report(cuda, &step, &found)?;
    }
    Ok(())
}

#[test]
fn every_type_wire_and_alignment_matches_the_host() {
    for size in [1, 3] {
        gpus(size).run_all(|group| {
            let cuda = &attach(group)?;
            for (wire, scale) in [
                (Wire::F16, None),
                (Wire::F16, Some(1024.0)),
                (Wire::Bf16, None),
                (Wire::F32, None),
            ] {
                compare_with_host(cuda, wire, scale, f32::from)?;
                compare_with_host(cuda, wire, scale, f16::from_f32)?;
                compare_with_host(cuda, wire, scale, bf16::from_f32)?;
            }
            Ok(())
        });
    }
}

#[test]
fn ranging_averages_tiny_and_huge_gradients_as_exactly_as_ordinary_ones() {
    const MAGNITUDES: [f32; 7] = [1e-36, 1e-12, 1.0, 0.0, 1e12, 1e30, f32::MAX];
    gpus(3).run_all(|group| {
        let (cuda, lengths) = (&attach(group)?, [4200; 7]);
        let value = |rank, tensor, index| {
            MAGNITUDES[tensor] * if index == 0 { 1.0 } else { noise(rank, tensor, index) }
        };
        let mut grads = upload_all(
            cuda,
            &tensors(&lengths, |tensor, index| value(group.rank(), tensor, index)),
        );
        let step = GradSync::new(cuda, &lengths, Wire::F16)?.average(&mut grads)?;
        let found = download_all(cuda, &grads);
        for (tensor, found) in found.iter().enumerate() {
            for (index, &found) in found.iter().enumerate() {
                let mean =
                    (0..3).map(|rank| f64::from(value(rank, tensor, index))).sum::<f64>() / 3.0;
                assert!(
                    (f64::from(found) - mean).abs() <= f64::from(MAGNITUDES[tensor]) * 1.5e-3,
                    "{found} is not {mean}"
                );
            }
        }
        check_report(cuda, &step, &found)
    });
}

#[test]
fn one_ranks_infinity_or_nan_makes_the_step_non_finite_on_all_and_the_next_is_clean() {
    gpus(3).run_all(|group| {
        let cuda = &attach(group)?;
        let cases = [Wire::F16, Wire::Bf16, Wire::F32].map(|wire| (wire, None, 1e6, true));
        for (wire, scale, large, fits) in
            cases.into_iter().chain([(Wire::F16, Some(4.0), 1e6, false)])
        {
            let mut sync = GradSync::new(cuda, &LENGTHS, wire)?;
            sync.set_fixed_scale(scale)?;
            for (odd, is_finite) in
                [(f32::NAN, false), (f32::NEG_INFINITY, false), (large, fits), (2.0, true)]
            {
                let value = |tensor, index| {
                    if (group.rank(), tensor, index) == (1, 11, 4096) { odd } else { 1.0 }
                };
                let mut grads = upload_all(cuda, &tensors(&LENGTHS, value));
                assert_eq!(sync.average(&mut grads)?.is_finite(), is_finite, "{odd} over {wire}");
                assert_eq!(download(cuda, &grads[11])[4096].is_finite(), is_finite);
            }
        }
        Ok(())
    });
}

#[test]
fn weights_and_the_loss_scale_are_applied() {
    gpus(3).run_all(|group| {
        let (cuda, rank) = (&attach(group)?, group.rank());
        let mut sync = GradSync::new(cuda, &[9], Wire::F16)?;
        sync.set_loss_scale(8.0)?;
        let mut grads = [upload(cuda, &[[f32::NAN, 8.0, 40.0][rank]; 9])];
        assert_eq!(sync.average_weighted(&mut grads, [0, 1, 3][rank])?.norm(), 12.0);
        assert_eq!(download(cuda, &grads[0]), [4.0; 9]);
        Ok(())
    });
}

#[test]
fn an_overlapped_step_takes_gradients_in_any_order_and_missing_ones_as_zeros() {
    gpus(2).env("STANDIN_FAULTS", "slow-streams").run_all(|group| {
        let (cuda, rank) = (&attach(group)?, group.rank());
        let mut sync = GradSync::new(cuda, &LAYERS, Wire::F16)?;
        let mut grads = upload_all(cuda, &tensors(&LAYERS, |_, _| f32::NAN));
        let fresh = upload_all(cuda, &tensors(&LAYERS, |tensor, _| (tensor + 2 * rank) as f32));
        // NCCL may connect for these sizes, which waits for the device.
        sync.begin(&mut grads)?.finish()?;
        for (grad, values) in grads.iter_mut().zip(tensors(&LAYERS, |_, _| f32::NAN)) {
            cuda.stream().memcpy_htod(&values, grad)?;
        }

        // The buckets are queued long before the stream has computed their gradients.
        let held = hold(cuda.stream());
        let mut backward = sync.begin(&mut grads)?;
        for &tensor in [&[4, 3, 2, 1][..], &[1, 4]][rank] {
            cuda.stream().memcpy_dtod(&fresh[tensor], backward.gradient(tensor)?)?;
            backward.ready(tensor)?;
        }
        drop(held);
        let step = backward.finish()?;
        let found = download_all(cuda, &grads);
        assert!(found == tensors(&LAYERS, |tensor, _| [0.0, 2.0, 1.0, 0.0, 5.0][tensor]));
        assert_eq!(step.unused(), [0]);
        check_report(cuda, &step, &found)
    });
}

#[test]
fn a_started_step_runs_on_the_given_stream_and_reports_later() {
    gpus(2).run_all(|group| {
        let cuda = &attach(group)?;
        let stream = cuda.stream().context().new_stream()?;
        let mut sync = GradSync::new(cuda, &[4], Wire::F16)?;
        sync.set_stream(&stream);
        assert!(sync.finish_average().is_err());
        let mut grads = [upload(cuda, &[2.0 * group.rank() as f32; 4])];
        sync.average(&mut [upload(cuda, &[0.0_f32; 4])])?;

        let held = hold(&stream);
        assert!(!sync.start_average(&mut grads)?.is_done());
        drop(held);
        // cudarc orders this copy, on the other stream, after the step.
        assert_eq!(download(cuda, &grads[0]), [1.0; 4]);
        assert_eq!(sync.finish_average()?.norm(), 2.0);
        Ok(())
    });
}

#[test]
fn a_model_larger_than_the_wire_goes_in_batches() {
    gpus(1).run_all(|group| {
        let (cuda, lengths) = (&attach(group)?, [(1 << 25) - 8, 9, 4099]);
        let values =
            tensors(&lengths, |tensor, index| bf16::from_f32((index % 61 + tensor) as f32));
        let mut grads = upload_all(cuda, &values);
        let mut sync = GradSync::new(cuda, &lengths, Wire::Bf16)?;
        sync.set_loss_scale(0.5)?;
        sync.average(&mut grads)?;
        let found = download_all(cuda, &grads);
        assert!(
            found
                .iter()
                .flatten()
                .zip(values.iter().flatten())
                .all(|(found, value)| found.to_f32() == value.to_f32() * 2.0)
        );
        Ok(())
    });
}

#[test]
fn thousands_of_tensors_take_one_launch_of_each_kernel_and_no_allocation() {
    let Some(harness) = stand_in(2) else { return };
    harness.run_all(|group| {
        let (cuda, lengths) = (&attach(group)?, [5; 2000]);
        let mut grads = upload_all(
            cuda,
            &tensors(&lengths, |tensor, _| (tensor % 100 * 2 * group.rank()) as f32),
        );
        let mut sync = GradSync::new(cuda, &lengths, Wire::F16)?;
        sync.average(&mut grads)?;
        let (launches, allocations) = (counter("launches"), counter("allocations"));
        sync.average(&mut grads)?;
        // Measure, pack, unpack and the sum of squares.
        assert_eq!((counter("launches") - launches, counter("allocations") - allocations), (4, 0));
        assert!(download_all(cuda, &grads) == tensors(&lengths, |tensor, _| (tensor % 100) as f32));
        Ok(())
    });
}

#[test]
fn a_model_without_elements_is_valid() {
    gpus(2).run_all(|group| {
        let cuda = &attach(group)?;
        for lengths in [&[][..], &[0, 0]] {
            let mut grads = upload_all(cuda, &tensors(lengths, |_, _| 0.0_f32));
            let mut sync = GradSync::new(cuda, lengths, Wire::F16)?;
            assert_eq!(sync.average(&mut grads)?.norm(), 0.0);
            assert_eq!(sync.begin(&mut grads)?.finish()?.norm(), 0.0);
        }
        Ok(())
    });
}
