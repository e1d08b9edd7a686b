//! What the device's tests share.

use coreloom_abi::{Device, Machine, Progress, Request, Result, Setting, StepDevice, Tensor};
use coreloom_graph::GraphBuilder;

use crate::Cpu;
use crate::memory::with_scratch;

/// Seeded floats between -1 and 1.
pub fn random(shape: &[usize], seed: u64) -> Tensor<'static> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let elements = (0..shape.iter().product()).map(|_| 2.0 * rng.f32() - 1.0);
    Tensor::new(shape, elements.collect()).unwrap()
}

/// Runs a graph twice: each loop whole, and then unit by unit backwards in the first run's used
/// arena. The two must agree to the bit.
pub fn run(graph: &GraphBuilder, inputs: &[Tensor<'_>]) -> Result<Vec<Tensor<'static>>> {
    let (cpu, graph) = (Cpu::default(), graph.build()?);
    assert_eq!(cpu.query(graph.to_model())?, []);
    let program = cpu.compile(graph.to_model(), &Setting::new(Machine::flat(4)))?;
    let [whole, by_unit] =
        [usize::MAX, 1].map(|block| finish(program.begin(inputs.to_vec(), &|_| true)?, block));
    assert_eq!(whole, by_unit);
    whole
}

/// Runs each loop in blocks of so many units, the last first, with rubbish in the scratch.
pub fn finish(mut request: Box<dyn Request + '_>, block: usize) -> Result<Vec<Tensor<'static>>> {
    loop {
        let (units, scratch_bytes) = match request.next()? {
            Progress::Step(step) => (step.work.units, step.scratch_bytes),
            Progress::Done(outputs) => return Ok(outputs),
        };
        with_scratch(scratch_bytes, |scratch| {
            (0..units).step_by(block).rev().try_for_each(|start| {
                scratch.fill(0xff);
                // SAFETY: each unit of the step runs once.
                unsafe { request.run(start..start + block.min(units - start), scratch) }
            })
        })?;
    }
}

/// The tolerance is absolute below 1 and relative above.
#[track_caller]
pub fn assert_close(actual: &Tensor<'_>, shape: &[usize], expected: &[f32], tolerance: f32) {
    assert_eq!((actual.shape(), actual.len()), (shape, expected.len()));
    for (index, (actual, expected)) in actual
        .as_slice::<f32>()
        .unwrap()
        .iter()
        .zip(expected)
        .enumerate()
    {
        let close = (actual - expected).abs() <= tolerance * expected.abs().max(1.0);
        assert!(close, "element {index} is {actual}, not {expected}");
    }
}
