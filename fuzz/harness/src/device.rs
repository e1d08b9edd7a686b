//! Takes a graph where a host would: through the partitioner, and onto the `cpu` device.

use std::collections::BTreeMap;

use coreloom_abi::{Device, Machine, Program, Progress, Setting, StepDevice, Tensor, byte_len};
use coreloom_cpu::Cpu;
use coreloom_graph::partition::{Candidate, Request, partition};
use coreloom_graph::{Graph, Value};

/// A model may rightly ask for more memory and work than this, but not of a fuzzer.
const MAX_BYTES: u64 = 1 << 20;
const MAX_FLOPS: u64 = 1 << 25;

/// Says whether the graph ran to its end. Its outputs are then as inferred, and do not depend on
/// how its loops are cut or on what an earlier request left in memory.
pub fn exercise(graph: &Graph, inputs: &[Tensor<'static>]) -> bool {
    graph.row_mixing();
    if graph.weight_bytes() > MAX_BYTES || !split(graph) {
        return false;
    }
    let (cpu, mut setting) = (Cpu::default(), Setting::new(Machine::flat(4)));
    setting.memory_bytes = Some(MAX_BYTES);
    let shapes: Vec<_> = inputs.iter().map(|input| input.shape().to_vec()).collect();
    drop(cpu.describe(graph.to_model(), &setting, &shapes));
    let Ok(program) = cpu.compile(graph.to_model(), &setting) else {
        return false;
    };
    let Some(outputs) = run(&*program, inputs, 1) else {
        return false;
    };
    assert_eq!(run(&*program, inputs, 5).as_ref(), Some(&outputs));
    let inferred = graph.with_input_shapes(&shapes).unwrap();
    for (&id, output) in inferred.outputs.iter().zip(&outputs) {
        let value = &inferred[id];
        assert!(describes(value, output), "{value} came out as {output:?}");
    }
    true
}

/// Splits the graph between `cpu` and a device that takes all. Says whether `cpu` takes all too.
fn split(graph: &Graph) -> bool {
    let cpu = Cpu::default();
    let refusals = cpu.query(graph.to_model()).unwrap();
    let any = Candidate::new("any", "Any", vec![Ok(()); graph.nodes.len()]);
    let mut first = Candidate::new("cpu", "Cpu", any.verdicts.clone());
    for refusal in &refusals {
        first.verdicts[refusal.node] = Err(refusal.reason.clone());
    }
    let pieces = partition(&Request {
        graph,
        devices: &[first, any],
        assign: &BTreeMap::new(),
        replicate: false,
        estimate: &|_, piece| Ok(cpu.estimate(piece.to_model()).unwrap()),
    });
    pieces.is_ok() && refusals.is_empty()
}

/// Runs each loop in about so many blocks, the last first.
fn run(
    program: &dyn Program,
    inputs: &[Tensor<'static>],
    blocks: usize,
) -> Option<Vec<Tensor<'static>>> {
    let budget = |bytes| bytes <= MAX_BYTES;
    let mut request = program.begin(inputs.to_vec(), &budget).ok()?;
    loop {
        let (work, scratch_bytes) = match request.next().ok()? {
            Progress::Step(step) => (step.work, step.scratch_bytes),
            Progress::Done(outputs) => return Some(outputs),
        };
        if work.flops.max(work.bytes) > MAX_FLOPS || scratch_bytes as u64 > MAX_BYTES {
            return None;
        }
        let mut room = vec![0xff; scratch_bytes + 63];
        let start = room.as_ptr().align_offset(64);
        let block = work.units.div_ceil(blocks);
        for first in (0..work.units).step_by(block).rev() {
            let units = first..work.units.min(first + block);
            // SAFETY: the units lie within the step, and each runs once.
            unsafe { request.run(units, &mut room[start..][..scratch_bytes]) }.ok()?;
        }
    }
}

fn describes(value: &Value, tensor: &Tensor<'_>) -> bool {
    let fits = |dims: &Vec<coreloom_graph::Dim>| {
        let mut pairs = dims.iter().zip(tensor.shape());
        dims.len() == tensor.shape().len()
            && pairs.all(|(dim, &size)| dim.fixed().is_none_or(|fixed| fixed == size))
    };
    value.dtype().is_none_or(|dtype| dtype == tensor.dtype())
        && value.shape.as_ref().is_none_or(fits)
}

/// Zeros for each input, if all are small. An open dimension is 2.
pub fn blank_inputs(graph: &Graph) -> Option<Vec<Tensor<'static>>> {
    let blank = |value: &Value| {
        let dims = value.shape.as_ref()?.iter();
        let shape: Vec<_> = dims.map(|dim| dim.fixed().unwrap_or(2)).collect();
        let len = byte_len(value.dtype()?, &shape).ok();
        let zeros = vec![0; len.filter(|&len| len as u64 <= MAX_BYTES)?];
        Tensor::from_bytes(value.dtype()?, shape, &zeros).ok()
    };
    graph.inputs.iter().map(|&id| blank(&graph[id])).collect()
}
