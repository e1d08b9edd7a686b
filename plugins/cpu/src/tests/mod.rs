//! What the device as a whole promises about memory, describing and malformed nodes.

mod excess;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use coreloom_abi::{DType, Device, Isa, Machine, Setting, StepDevice, Tensor};
use coreloom_graph::{GraphBuilder, dims};

use crate::Cpu;
use crate::testing::{finish, random};

/// The bytes of weights, those that a request asks its budget for, and its first output.
fn measure(
    cpu: &Cpu,
    graph: &GraphBuilder,
    limit: Option<u64>,
    inputs: &[Tensor<'_>],
) -> (u64, u64, Tensor<'static>) {
    let mut setting = Setting::new(Machine::flat(1));
    setting.memory_bytes = limit;
    let program = cpu
        .compile(graph.build().unwrap().to_model(), &setting)
        .unwrap();
    let asked = AtomicU64::new(0);
    let budget = |bytes| asked.fetch_add(bytes, Relaxed) < u64::MAX;
    let request = program.begin(inputs.to_vec(), &budget).unwrap();
    let output = finish(request, usize::MAX).unwrap().remove(0);
    (program.weight_bytes(), asked.load(Relaxed), output)
}

#[test]
fn stages_that_wait_for_values_free_each_others_memory() {
    let mut graph = GraphBuilder::new(17);
    let mut x = graph.input("x", DType::F32, dims![50_000]);
    let mut shape = graph.input("shape", DType::I64, dims![1]);
    for _ in 0..20 {
        // Made of the data, and always 50,000.
        let top = graph.node("ArgMax", &[x]).output();
        let zero = graph.op("Sub", &[top, top]);
        shape = graph.op("Add", &[shape, zero]);
        x = graph.op("Neg", &[x]);
        x = graph.op("Reshape", &[x, shape]);
    }
    graph.output("y", x);
    let inputs = [
        random(&[50_000], 1),
        Tensor::new([1], vec![50_000i64]).unwrap(),
    ];
    let (_, working, output) = measure(&Cpu::default(), &graph, None, &inputs);
    assert_eq!(output, inputs[0]);
    assert!(working < 6 * 200_000, "{working}");
}

#[test]
fn a_constant_is_not_expanded_past_the_memory_limit() {
    let mut graph = GraphBuilder::new(17);
    let x = graph.input("x", DType::F32, dims!["n"]);
    let (one, size, start) = (graph.scalar(1f32), graph.ints(&[1 << 20]), graph.ints(&[0]));
    let (ones, end) = (graph.op("Expand", &[one, size]), graph.op("Shape", &[x]));
    let y = graph.op("Slice", &[ones, start, end]);
    graph.output("y", y);
    let (weights, _, output) = measure(&Cpu::default(), &graph, Some(1 << 20), &[random(&[2], 1)]);
    assert!(weights < 1000 && output.as_slice::<f32>().unwrap() == [1.0; 2]);
}

#[test]
fn a_constant_that_takes_too_long_is_left_to_requests() {
    let mut graph = GraphBuilder::new(17);
    let pixel = graph.constant([1; 4], vec![1f32]);
    let shape = graph.ints(&[1, 1, 2048, 2048]);
    let filter = graph.op("ConstantOfShape", &[shape]);
    let sums = graph.node("Conv", &[pixel, filter]).attr("pads", [2047; 4]);
    let sums = sums.output();
    graph.output("y", sums);
    let (model, setting) = (
        graph.build().unwrap().to_model(),
        Setting::new(Machine::flat(1)),
    );
    let steps = Cpu::default().describe(model, &setting, &[]).unwrap().steps;
    assert!(steps.iter().any(|(label, _)| label.starts_with("Conv")));
}

#[test]
fn describing_computes_what_follows_from_shapes() {
    let mut graph = GraphBuilder::new(17);
    let x = graph.input("x", DType::F32, dims!["n"]);
    let size = graph.op("Shape", &[x]);
    let size = graph.node("Cast", &[size]).attr("to", 1).output();
    let root = graph.op("Sqrt", &[size]);
    let root = graph.node("Cast", &[root]).attr("to", 7).output();
    let y = graph.op("ConstantOfShape", &[root]);
    graph.output("y", y);
    let (model, setting) = (
        graph.build().unwrap().to_model(),
        Setting::new(Machine::flat(1)),
    );
    let description = Cpu::default().describe(model, &setting, &[vec![1 << 20]]);
    assert_eq!(description.unwrap().working_bytes, 4 << 10);
}

#[test]
fn a_mask_is_not_copied_for_each_head() {
    let mut graph = GraphBuilder::new(17);
    let x = graph.input("x", DType::F32, dims![16, 200, 4]);
    let (keys, mask) = (
        graph
            .node("Transpose", &[x])
            .attr("perm", [0, 2, 1])
            .output(),
        graph.tensor(random(&[200, 1], 1)),
    );
    let scores = graph.op("MatMul", &[x, keys]);
    let masked = graph.op("Add", &[scores, mask]);
    let weights = graph.op("Softmax", &[masked]);
    let y = graph.op("MatMul", &[weights, x]);
    graph.output("y", y);
    let (_, working, _) = measure(&Cpu::default(), &graph, None, &[random(&[16, 200, 4], 2)]);
    assert!(working < 16 * 200 * 200, "{working}");
}

#[test]
fn winograd_gives_way_to_memory_and_to_its_option() {
    let mut graph = GraphBuilder::new(17);
    let inputs = [
        graph.input("x", DType::F32, dims![1, 32, 24, 24]),
        graph.tensor(random(&[32, 32, 3, 3], 1)),
    ];
    let y = graph.op("Conv", &inputs);
    graph.output("y", y);
    let without: Cpu = coreloom_abi::options::parse("Cpu(winograd: false)").unwrap();
    for (cpu, limit, taps) in [
        (Cpu::default(), None, 36),
        (Cpu::default(), Some(80_000), 16),
        (Cpu::default(), Some(40_000), 9),
        (without, None, 9),
    ] {
        assert_eq!(
            measure(&cpu, &graph, limit, &[random(&[1, 32, 24, 24], 2)]).0,
            4 * 32 * 32 * taps
        );
    }
}

#[test]
fn describing_never_computes_from_values_that_it_left_out() {
    for dtype in [DType::I64, DType::F32] {
        let mut graph = GraphBuilder::new(17);
        let x = graph.input("x", DType::I64, dims![1]);
        let bounds = [1i64, 20_000, 1].map(|bound| graph.scalar(bound));
        let range = graph.op("Range", &bounds);
        let cast = graph
            .node("Cast", &[range])
            .attr("to", dtype as i64)
            .output();
        let top = graph.op("ReduceMax", &[cast]);
        let divisor = graph
            .node("Cast", &[top])
            .attr("to", DType::I64 as i64)
            .output();
        let quotient = graph.op("Div", &[bounds[1], divisor]);
        let y = graph.op("Add", &[x, quotient]);
        graph.output("y", y);
        let (model, setting) = (
            graph.build().unwrap().to_model(),
            Setting::new(Machine::flat(1)),
        );
        Cpu::default()
            .describe(model, &setting, &[vec![1]])
            .unwrap();
    }
}

#[test]
fn a_node_cannot_pose_as_a_fused_one() {
    for (op, inputs, attribute) in [
        ("MatMul", 3, "unused"),
        ("Conv", 5, "unused"),
        ("Gemm", 2, "activation"),
    ] {
        let mut graph = GraphBuilder::new(17);
        let x = graph.input("x", DType::F32, dims![1, 1, 1]);
        let y = graph
            .node(op, &vec![x; inputs])
            .attr(attribute, [99f32; 3])
            .output();
        graph.output("y", y);
        let refusals = Cpu::default()
            .query(graph.build().unwrap().to_model())
            .unwrap();
        assert!(refusals[0].reason.contains("ONNX does not define"), "{op}");
    }
}

#[test]
fn a_description_is_for_the_given_machine_and_not_for_this_one() {
    let mut graph = GraphBuilder::new(17);
    let x = graph.input("x", DType::F32, dims![4096, 64]);
    let weight = graph.tensor(random(&[64, 1], 1));
    let y = graph.op("MatMul", &[x, weight]);
    graph.output("y", y);
    let graph = graph.build().unwrap();
    let bytes = [Isa::Neon, Isa::Avx2, Isa::Avx512].map(|isa| {
        let mut setting = Setting::new(Machine::flat(1));
        setting.machine.isa = isa;
        let described = Cpu::default().describe(graph.to_model(), &setting, &[vec![4096, 64]]);
        let steps = described.unwrap().steps;
        steps.iter().map(|(_, work)| work.bytes).sum::<u64>()
    });
    // The one column is padded to a whole vector, unless the user has set a limit.
    let is_limited = std::env::var_os("CORELOOM_MAX_ISA").is_some();
    assert!(is_limited || bytes[0] < bytes[1] && bytes[1] < bytes[2]);
}
