//! What the device's tests share.

use coreloom_abi::{Device, Machine, Progress, Result, Setting, StepDevice, Tensor};
use coreloom_graph::GraphBuilder;

use crate::Cpu;
use crate::memory::Block;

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
    let [whole, by_unit] = [false, true].map(|by_unit| {
        let mut request = program.begin(inputs.to_vec(), &|_| true)?;
        loop {
            let (units, mut scratch) = match request.next()? {
                Progress::Step(step) => (step.work.units, Block::new(step.scratch_bytes)?),
                Progress::Done(outputs) => return Ok(outputs),
            };
            let block = if by_unit { 1 } else { units };
            for start in (0..units).step_by(block).rev() {
                // SAFETY: the scratch is ours, and each unit runs once.
                unsafe {
                    scratch.as_mut_slice().fill(0xffu8);
                    request.run(start..start + block, scratch.as_mut_slice())?;
                }
            }
        }
    });
    assert_eq!(whole, by_unit);
    whole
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
