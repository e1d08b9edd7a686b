//! Inputs for warming up and measuring: read from `samples`, or generated from `shapes`.

use std::collections::{BTreeMap, HashMap};
use std::f32::consts::TAU;

use coreloom_abi::{DType, Element, Error, Result, Tensor, bf16, byte_len, f16};
use coreloom_graph::{Dim, Value};

use crate::config::{ByteSize, ModelConfig};
use crate::npy::{self, Arrays};

/// A larger input is a mistake in `shapes`, and not worth exhausting the memory for.
const MAX_GENERATED_BYTES: u64 = 4 << 30;

/// At least one full set of inputs for a model whose inputs are `declared`: its `samples`, or
/// else one generated set of seeded normal floats, and ones for integers.
pub fn sample_inputs(declared: &[Value], config: &ModelConfig) -> Result<Vec<Arrays>> {
    if !config.samples.is_empty() {
        return config.samples.iter().map(npy::read_npz).collect();
    }
    let shapes = input_shapes(declared, &config.shapes)?;
    let generate = |(input, shape): (&Value, _)| {
        let context = |error: Error| error.context(format!("input {:?}", input.name));
        Ok((input.name.clone(), generate(input, shape).map_err(context)?))
    };
    let inputs: Result<_> = declared.iter().zip(shapes).map(generate).collect();
    Ok(vec![inputs?])
}

/// The shape of each of the `declared` inputs. A shape `given` for one also fixes the named
/// dimensions that it shares with the others, and a dimension left open is 1.
pub fn input_shapes(
    declared: &[Value],
    given: &BTreeMap<String, Vec<usize>>,
) -> Result<Vec<Vec<usize>>> {
    let mut named = HashMap::new();
    for (name, shape) in given {
        let Some(input) = declared.iter().find(|input| input.name == *name) else {
            let names: Vec<_> = declared.iter().map(|input| &input.name).collect();
            return Err(Error::invalid_input(format!(
                "a shape is given for {name:?}, but the model's inputs are {names:?}"
            )));
        };
        let Some(dims) = &input.shape else { continue };
        let fits = |(dim, &size): (&Dim, _)| dim.fixed().is_none_or(|fixed| fixed == size);
        if dims.len() != shape.len() || !dims.iter().zip(shape).all(fits) {
            let dims: Vec<_> = dims.iter().map(Dim::to_string).collect();
            return Err(Error::invalid_input(format!(
                "the shape {shape:?} is given for {name:?}, but the model expects [{}]",
                dims.join(", ")
            )));
        }
        for (dim, &size) in dims.iter().zip(shape) {
            if let Dim::Named(dim) = dim {
                named.entry(dim).or_insert(size);
            }
        }
    }
    let size = |dim: &Dim| match dim {
        Dim::Fixed(size) => *size,
        Dim::Named(name) => named.get(name).copied().unwrap_or(1),
        _ => 1,
    };
    let shape = |input: &Value| match (given.get(&input.name), &input.shape) {
        (Some(shape), _) => Ok(shape.clone()),
        (None, Some(dims)) => Ok(dims.iter().map(size).collect()),
        (None, None) => Err(Error::invalid_input(format!(
            "the model states no shape for its input {:?}; give one in `shapes`",
            input.name
        ))),
    };
    declared.iter().map(shape).collect()
}

fn generate(input: &Value, shape: Vec<usize>) -> Result<Tensor<'static>> {
    let no_tensor = || Error::invalid_input(format!("no {} can be generated", input.ty));
    let dtype = input.dtype().ok_or_else(no_tensor)?;
    if byte_len(dtype, &shape)? as u64 > MAX_GENERATED_BYTES {
        let limit = ByteSize(MAX_GENERATED_BYTES);
        return Err(Error::invalid_input(format!(
            "the shape {shape:?} is past the limit of {limit} for a generated input"
        )));
    }
    let mut random = super::random(0, &input.name);
    // The Box-Muller transform.
    let mut normal = || (-2.0 * (1.0 - random.f32()).ln()).sqrt() * (TAU * random.f32()).cos();
    match dtype {
        DType::F16 => fill(shape, || f16::from_f32(normal())),
        DType::BF16 => fill(shape, || bf16::from_f32(normal())),
        DType::F32 => fill(shape, normal),
        DType::F64 => fill(shape, || f64::from(normal())),
        _ => {
            let mut one = 1u64.to_le_bytes()[..dtype.size()].to_vec();
            if cfg!(target_endian = "big") {
                one.reverse();
            }
            let ones = one.repeat(shape.iter().product());
            Tensor::from_bytes(dtype, shape, &ones)
        }
    }
}

fn fill<T: Element>(shape: Vec<usize>, next: impl FnMut() -> T) -> Result<Tensor<'static>> {
    let elements = std::iter::repeat_with(next).take(shape.iter().product());
    Tensor::new(shape, elements.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn declared() -> Vec<Value> {
        let input = |name, dtype: DType, shape: Vec<Dim>| {
            let mut value = Value::named(name);
            (value.ty, value.shape) = (dtype.into(), Some(shape));
            value
        };
        vec![
            input("ids", DType::I64, vec!["batch".into(), "length".into()]),
            input(
                "x",
                DType::F32,
                vec!["length".into(), "other".into(), 100.into()],
            ),
        ]
    }

    fn generated(name: &str, shape: &[usize]) -> Result<Arrays> {
        let mut config = ModelConfig::new("unused.onnx");
        config.shapes.insert(name.into(), shape.to_vec());
        Ok(sample_inputs(&declared(), &config)?.remove(0))
    }

    #[test]
    fn one_shape_fixes_the_dimensions_that_it_shares() {
        let inputs = generated("ids", &[2, 64]).unwrap();
        assert_eq!(inputs[0].1, Tensor::new([2, 64], vec![1i64; 128]).unwrap());
        assert_eq!(inputs[1].1.shape(), [64, 1, 100]);
        assert_eq!(inputs, generated("ids", &[2, 64]).unwrap());

        let floats = inputs[1].1.as_slice::<f32>().unwrap();
        let moment = |power| floats.iter().map(|x| x.powi(power)).sum::<f32>() / 6400.0;
        assert!(moment(1).abs() < 0.05 && (moment(2) - 1.0).abs() < 0.06);
    }

    #[test]
    fn wrong_shapes_say_what_was_expected() {
        for (name, shape, expected) in [
            ("id", &[1, 2][..], r#"inputs are ["ids", "x"]"#),
            ("ids", &[1], "expects [batch, length]"),
            ("x", &[1, 1, 99], "expects [length, other, 100]"),
            ("ids", &[1 << 20, 1 << 20], "limit of 4 GiB"),
        ] {
            let error = generated(name, shape).unwrap_err();
            assert!(error.message.contains(expected), "{error}");
        }
    }
}
