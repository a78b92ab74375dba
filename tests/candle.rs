//! Models written in candle. They are apart from the suite, which need not be rebuilt with it.

use allhands::train::candle::{Replica, broadcast};
use allhands::{Error, Wire};
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Result, Tensor, Var};
use candle_nn::VarMap;

fn model(vars: impl IntoIterator<Item = (String, Tensor)>) -> Result<VarMap> {
    let map = VarMap::new();
    for (name, tensor) in vars {
        map.data().lock().unwrap().insert(name, Var::from_tensor(&tensor)?);
    }
    Ok(map)
}

fn var(map: &VarMap, name: &str) -> Var {
    map.data().lock().unwrap()[name].clone()
}

#[test]
fn a_broadcast_keeps_every_bit_of_every_type() -> Result<()> {
    let results = allhands::spawn(3, |group| -> Result<_> {
        let rank = group.rank() as i64;
        let vars = model([
            ("count".to_owned(), Tensor::new(i64::MAX - rank, &Device::Cpu)?),
            ("weight".to_owned(), Tensor::new(&[[0.1 + rank as f64], [0.3]], &Device::Cpu)?),
        ])?;
        broadcast(group, &vars, 2)?;
        Ok((var(&vars, "count").to_scalar::<i64>()?, var(&vars, "weight").to_vec2::<f64>()?))
    })?;
    assert_eq!(results, vec![(i64::MAX - 2, vec![vec![2.1], vec![0.3]]); 3]);
    Ok(())
}

#[test]
fn each_gradient_meets_its_namesake_and_missing_ones_count_as_zero() -> Result<()> {
    allhands::spawn(2, |group| -> Result<()> {
        let name = |index: usize| format!("layer{index:02}");
        let dtype = |index| if index == 3 { DType::BF16 } else { DType::F32 };
        let tensor = |index| Ok((name(index), Tensor::ones((2, 3), dtype(index), &Device::Cpu)?));
        let vars = model((0..20).map(tensor).collect::<Result<Vec<_>>>()?)?;
        let mut replica = Replica::new(group, &vars, Wire::F16)?;

        // No rank uses layer 0, and only rank 0 uses layer 1.
        let mut grads = GradStore::default();
        for index in 1 + group.rank()..20 {
            let slope = (index + 2 * group.rank()) as f64;
            grads.extend((var(&vars, &name(index)).sum_all()? * slope)?.backward()?)?;
        }
        let step = replica.average(&mut grads)?;
        assert_eq!((step.unused(), &*replica.names()[0]), (&[0][..], "layer00"));
        assert!(grads.get(&var(&vars, "layer00")).is_none());
        for index in 1..20 {
            let grad = grads.get(&var(&vars, &name(index))).unwrap();
            let expected = if index == 1 { 0.5 } else { index as f32 + 1.0 };
            assert_eq!(grad.dtype(), dtype(index));
            assert_eq!(grad.to_dtype(DType::F32)?.to_vec2::<f32>()?, [[expected; 3]; 2]);
        }
        Ok(())
    })?;
    Ok(())
}

#[test]
fn models_that_differ_in_shape_are_an_error_on_every_rank() -> Result<()> {
    allhands::spawn(2, |group| -> Result<()> {
        let shape = [(2, 3), (3, 2)][group.rank()];
        let vars = model([("w".to_owned(), Tensor::ones(shape, DType::F32, &Device::Cpu)?)])?;
        let Err(Error::InvalidArgument(message)) = Replica::new(group, &vars, Wire::F16) else {
            panic!("the models should be refused");
        };
        assert_eq!(
            message,
            "models differ: rank 0 has w (F32 [2, 3]) where rank 1 has w (F32 [3, 2])"
        );
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_mean_too_large_for_its_variable_makes_the_step_non_finite() -> Result<()> {
    allhands::spawn(2, |group| -> Result<()> {
        let vars = model([("w".to_owned(), Tensor::ones(1, DType::F16, &Device::Cpu)?)])?;
        let mut replica = Replica::new(group, &vars, Wire::F16)?;
        for (scale, is_finite) in [(1.0, true), (0.5, false)] {
            replica.set_loss_scale(scale)?;
            let mut grads = (var(&vars, "w").sum_all()? * 40_000.0)?.backward()?;
            assert_eq!(replica.average(&mut grads)?.is_finite(), is_finite);
        }
        Ok(())
    })?;
    Ok(())
}
