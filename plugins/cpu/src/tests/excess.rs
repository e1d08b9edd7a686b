//! Small models that ask for far more memory or time than their size suggests.

use coreloom_abi::{DType, Device, ErrorKind, Machine, Setting, StepDevice, Tensor};
use coreloom_graph::{Graph, GraphBuilder, ValueId, dims};

use crate::testing::{random, run};
use crate::{Cpu, rewrite};

/// Ones of this shape, as a view of a single number.
fn ones(graph: &mut GraphBuilder, shape: &[i64]) -> ValueId {
    let operands = [graph.scalar(1f32), graph.ints(shape)];
    graph.op("Expand", &operands)
}

fn with_output(mut graph: GraphBuilder, y: ValueId) -> Graph {
    graph.output("y", y);
    graph.build().unwrap()
}

/// Why compiling, or else beginning a request, fails under a budget of 16 MiB.
fn refusal(graph: &Graph, inputs: &[Tensor<'_>]) -> ErrorKind {
    let mut setting = Setting::new(Machine::flat(1));
    setting.memory_bytes = Some(16 << 20);
    let program = Cpu::default().compile(graph.to_model(), &setting);
    let begun = program.and_then(|it| {
        it.begin(inputs.to_vec(), &|bytes| bytes < 16 << 20)
            .map(drop)
    });
    begun.unwrap_err().kind
}

fn steps(graph: &Graph, shapes: &[Vec<usize>]) -> usize {
    let setting = Setting::new(Machine::flat(1));
    let description = Cpu::default().describe(graph.to_model(), &setting, shapes);
    description.unwrap().steps.len()
}

#[test]
fn a_deep_product_has_few_loops() {
    let mut graph = GraphBuilder::new(17);
    let operands = [[128, 1 << 34], [1 << 34, 16]].map(|shape| ones(&mut graph, &shape));
    let y = graph.op("MatMul", &operands);
    assert!(steps(&with_output(graph, y), &[]) < 5000);
}

#[test]
fn a_widely_padded_convolution_has_few_loops() {
    let mut graph = GraphBuilder::new(17);
    let x = graph.input("x", DType::F32, dims![1, 64, "high", "wide"]);
    let filters = graph.tensor(random(&[64, 64, 3, 3], 1));
    let y = graph
        .node("Conv", &[x, filters])
        .attr("pads", [1 << 16; 4])
        .output();
    assert!(steps(&with_output(graph, y), &[vec![1, 64, 1, 1]]) < 50_000);
}

#[test]
fn the_padding_of_countless_channels_is_refused() {
    let mut graph = GraphBuilder::new(17);
    let x = ones(&mut graph, &[1, 1 << 36, 2]);
    let y = graph.op("Conv", &[x, x]);
    assert_eq!(refusal(&with_output(graph, y), &[]), ErrorKind::OutOfMemory);
}

#[test]
fn large_scratch_counts_against_the_budget() {
    let mut graph = GraphBuilder::new(17);
    let x = graph.input("x", DType::F32, dims![1, 1, 1, 1]);
    let filter = graph.tensor(random(&[1, 1, 1 << 16, 1], 1));
    let y = graph
        .node("Conv", &[x, filter])
        .attr("pads", [1 << 16, 0, 400, 0])
        .output();
    let kind = refusal(&with_output(graph, y), &[random(&[1; 4], 2)]);
    assert_eq!(kind, ErrorKind::OutOfMemory);
}

#[test]
fn one_weight_is_not_packed_without_end() {
    let mut graph = GraphBuilder::new(17);
    let x = graph.input("x", DType::F32, dims![1, 256]);
    let weight = graph.tensor(random(&[256, 256], 1));
    let y = (0..200).fold(x, |x, _| graph.op("MatMul", &[x, weight]));
    let kind = refusal(&with_output(graph, y), &[random(&[1, 256], 2)]);
    assert_eq!(kind, ErrorKind::OutOfMemory);
}

#[test]
fn empty_weights_get_no_bias_for_each_column() {
    let mut graph = GraphBuilder::new(17);
    let x = graph.input("x", DType::F32, dims![1, 0]);
    let weight = graph.constant([0, 1 << 40], Vec::<f32>::new());
    let products = [(); 2].map(|()| graph.op("MatMul", &[x, weight]));
    let y = graph.op("Mul", &products);
    let kind = refusal(&with_output(graph, y), &[random(&[1, 0], 1)]);
    assert_eq!(kind, ErrorKind::OutOfMemory);
}

#[test]
fn an_empty_weight_of_impossible_size_is_refused() {
    let mut graph = GraphBuilder::new(17);
    let x = graph.input("x", DType::F32, dims![1, "depth"]);
    let weight = graph.constant([0, 1 << 50, 1], Vec::<f32>::new());
    let y = graph.op("MatMul", &[x, weight]);
    let refusals = Cpu::default().query(with_output(graph, y).to_model());
    assert!(refusals.unwrap()[0].reason.contains("too large"));
}

#[test]
fn rewrites_make_no_constants_from_huge_ones() {
    let mut graph = GraphBuilder::new(17);
    let x = graph.input("x", DType::F32, dims![1, 1, 1]);
    let filters = graph.constant([1 << 25, 0, 1], Vec::<f32>::new());
    let factors = graph.constant([1 << 25, 1], vec![0f32; 1 << 25]);
    let sums = graph.op("Conv", &[x, filters]);
    let scaled = graph.op("Mul", &[sums, factors]);
    let sizes = graph.ints(&[1; 1000]);
    let shape = graph
        .node("Concat", &[sizes, sizes])
        .attr("axis", 0)
        .output();
    let y = graph.op("Reshape", &[scaled, shape]);
    let mut graph = with_output(graph, y);
    let before = graph.values.len();
    rewrite::fuse(&mut graph);
    assert_eq!(graph.values.len(), before);
}

/// Either takes hours if it visits the positions between those that matter.
#[test]
fn the_gaps_of_sparse_windows_are_skipped() {
    const LEN: usize = 1 << 18;
    let mut graph = GraphBuilder::new(17);
    let x = graph.input("x", DType::F32, dims![1, 1, LEN]);
    let filter = graph.constant([1, 1, 2], vec![1f32; 2]);
    let spread = graph
        .node("ConvTranspose", &[x, filter])
        .attr("dilations", [LEN as i64])
        .output();
    graph.output("spread", spread);
    let shape = graph.ints(&[-1, 1, 1]);
    let lines = graph.op("Reshape", &[x, shape]);
    let pooled = (graph.node("MaxPool", &[lines]))
        .attr("kernel_shape", [1 << 30])
        .attr("strides", [(1 << 30) - 1])
        .attr("pads", [(1 << 30) - 1; 2])
        .output();
    graph.output("pooled", pooled);
    let input = random(&[1, 1, LEN], 1);
    let outputs = run(&graph, std::slice::from_ref(&input)).unwrap();
    let [x, spread, pooled] =
        [&input, &outputs[0], &outputs[1]].map(|it| it.as_slice::<f32>().unwrap());
    assert!(spread == x.repeat(2));
    assert!(pooled.iter().eq(x.iter().flat_map(|x| [x, x])));
}

#[test]
fn a_long_list_of_positions_is_made_by_the_workers() {
    let mut rng = fastrand::Rng::with_seed(1);
    // Stretches in which all, some and none are set.
    let mask: Vec<_> = (0..100_003)
        .map(|at| rng.usize(..2) < at / 1000 % 3)
        .collect();
    let expected: Vec<_> = (0..mask.len() as i64)
        .filter(|&at| mask[at as usize])
        .collect();
    let mut graph = GraphBuilder::new(17);
    let x = graph.input("x", DType::Bool, dims!["n"]);
    let y = graph.op("NonZero", &[x]);
    graph.output("y", y);
    let outputs = run(&graph, &[Tensor::new([mask.len()], mask).unwrap()]).unwrap();
    assert!(outputs[0].as_slice::<i64>().unwrap() == expected);
}
