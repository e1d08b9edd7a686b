//! The standard operators, each as a graph of one node. `cargo xtask conformance` adds ONNX's cases.

mod case;
mod large;

use coreloom_abi::{DType, Device, Machine, Result, Setting, StepDevice, Tensor, byte_len};
use coreloom_graph::Attribute;

use crate::Cpu;
use crate::testing::{finish, run};
use case::{Case, tensor};

/// Each case, with what is expected of it.
fn cases() -> impl Iterator<Item = (Case, &'static str)> {
    let lines = include_str!("cases.txt").lines();
    lines
        .filter_map(|line| line.split_once(" => ").filter(|_| !line.starts_with('#')))
        .map(|(node, expected)| {
            let outputs = expected.split('|').count();
            (
                Case {
                    outputs,
                    ..Case::parse(node)
                },
                expected,
            )
        })
}

fn agree(actual: &Tensor<'_>, expected: &Tensor<'_>) -> bool {
    let (Ok(a), Ok(b)) = (actual.as_slice::<f32>(), expected.as_slice::<f32>()) else {
        return actual == expected;
    };
    let close = |(a, b): (&f32, &f32)| {
        a == b || a.is_nan() && b.is_nan() || (a - b).abs() <= 2e-5 * b.abs().clamp(1.0, 1e9)
    };
    actual.shape() == expected.shape() && a.iter().zip(b).all(close)
}

#[test]
fn each_case_gives_its_answer_whichever_inputs_are_constant() {
    for ((case, expected), constants) in
        cases().flat_map(|case| [0, 1, usize::MAX].map(|from| (case.clone(), from)))
    {
        let (graph, inputs) = case.graph(constants);
        println!("{case:?}, constants from {constants}: {expected}");
        if let Some(reason) = expected.strip_prefix("refused: ") {
            let refusals = Cpu::default()
                .query(graph.build().unwrap().to_model())
                .unwrap();
            assert!(refusals[0].reason.contains(reason), "{refusals:?}");
        } else if let Some(message) = expected.strip_prefix("error: ") {
            let error = run(&graph, &inputs).unwrap_err();
            // A bar after the message stands for one more output.
            let message = message.trim_end_matches([' ', '|']);
            assert!(error.message.contains(message), "{error}");
        } else {
            for (actual, expected) in run(&graph, &inputs)
                .unwrap()
                .iter()
                .zip(expected.split('|'))
            {
                assert!(
                    agree(actual, &tensor(expected)),
                    "{actual:?} {:?}",
                    actual.as_slice::<f32>()
                );
            }
        }
    }
}

/// Changes an attribute, or an input's shape, type or values, to something awkward.
fn spoil(case: &mut Case, rng: &mut fastrand::Rng) {
    const INTS: [i64; 12] = [
        0,
        1,
        2,
        3,
        -1,
        -2,
        33,
        1 << 30,
        1 << 40,
        -1 << 40,
        i64::MAX,
        i64::MIN,
    ];
    const FLOATS: [f32; 8] = [0.0, -1.0, 0.3, 3.0, 1e-30, 1e30, f32::INFINITY, f32::NAN];
    let (int, float) = (rng.choice(INTS).unwrap(), rng.choice(FLOATS).unwrap());
    let position = rng.usize(..case.attributes.len() + case.inputs.len());
    let Some(input) = case.inputs.get_mut(position) else {
        match &mut case.attributes[position - case.inputs.len()].1 {
            Attribute::Int(value) => *value = int,
            Attribute::Ints(values) => *rng.choice(values).unwrap() = int,
            Attribute::Float(value) => *value = float,
            _ => {}
        }
        return;
    };
    let Some(old) = input.take().filter(|_| rng.u8(..) > 8) else {
        return;
    };
    let (mut dtype, mut shape, mut bytes) =
        (old.dtype(), old.shape().to_vec(), old.as_bytes().to_vec());
    match rng.u8(..11) {
        0 => dtype = *rng.choice(DType::ALL).unwrap(),
        1 => shape.insert(rng.usize(..=shape.len()), rng.usize(..3)),
        2 => drop(shape.pop()),
        // Without elements, the other sizes can be anything.
        6 if !shape.is_empty() => {
            for size in [int.unsigned_abs() as usize >> 6, 0] {
                *rng.choice(&mut shape).unwrap() = size;
            }
        }
        3..6 => rng
            .choice(&mut shape)
            .into_iter()
            .for_each(|size| *size = rng.usize(..4)),
        _ => {
            let value = if dtype == DType::F32 {
                float.to_bits().into()
            } else {
                int
            }
            .to_le_bytes();
            let element = rng.choice(bytes.chunks_exact_mut(dtype.size()));
            element
                .into_iter()
                .for_each(|element| element.copy_from_slice(&value[..dtype.size()]));
        }
    }
    bytes.resize(
        byte_len(dtype, &shape)
            .ok()
            .filter(|&len| len < 4096)
            .unwrap_or(0),
        0,
    );
    *input = Tensor::from_bytes(dtype, shape, &bytes).ok();
}

/// Runs a case within a small memory budget.
fn attempt(case: &Case, constants: usize) -> Result<()> {
    let (graph, inputs) = case.graph(constants);
    let graph = graph.build()?;
    let program = Cpu::default().compile(graph.to_model(), &Setting::new(Machine::flat(1)))?;
    let request = program.begin(inputs, &|bytes| bytes < 1 << 20)?;
    finish(request, usize::MAX).map(drop)
}

#[test]
fn spoiled_cases_run_or_fail_but_never_panic() {
    let (mut rng, mut ran, mut failed) = (fastrand::Rng::with_seed(1), 0, 0);
    for (case, _) in cases() {
        for _ in 0..60 {
            let mut case = case.clone();
            (0..rng.u8(1..4)).for_each(|_| spoil(&mut case, &mut rng));
            println!("{case:?}");
            match attempt(&case, rng.usize(1..4)) {
                Ok(()) => ran += 1,
                Err(_) => failed += 1,
            }
        }
    }
    assert!(
        ran > failed / 4 && failed > ran / 4,
        "{ran} ran and {failed} failed"
    );
}
