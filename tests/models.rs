//! Small models with seeded weights, for tests to save and run.

use coreloom::{DType, Tensor};
use coreloom_graph::{GraphBuilder, ValueId};

/// Seeded floats between `-scale` and `scale`.
pub fn noise(seed: u64, shape: &[usize], scale: f32) -> Tensor<'static> {
    let mut random = fastrand::Rng::with_seed(seed);
    let elements = (0..shape.iter().product()).map(|_: usize| scale * (2.0 * random.f32() - 1.0));
    Tensor::new(shape, elements.collect()).unwrap()
}

/// `sum = a + b`, for floats of shape `[rows, 3]`.
pub fn adder() -> Vec<u8> {
    let mut graph = GraphBuilder::new(17);
    let inputs =
        ["a", "b"].map(|name| graph.input(name, DType::F32, vec!["rows".into(), 3.into()]));
    let sum = graph.op("Add", &inputs);
    graph.output("sum", sum);
    graph.build().unwrap().to_bytes()
}

/// `y = max(x, 0)`, for floats of shape `[rows, 3]`.
pub fn rectifier() -> Vec<u8> {
    let mut graph = GraphBuilder::new(17);
    let x = graph.input("x", DType::F32, vec!["rows".into(), 3.into()]);
    let y = graph.op("Relu", &[x]);
    graph.output("y", y);
    graph.build().unwrap().to_bytes()
}

/// A residual network from `image`, `[batch, 3, 32, 32]`, to ten `logits`.
pub fn classifier() -> Vec<u8> {
    let mut net = Net::new();
    let shape = vec!["batch".into(), 3.into(), 32.into(), 32.into()];
    let image = net.graph.input("image", DType::F32, shape);
    let stem = net.conv(image, [40, 3, 3, 3]);
    let stem = net.graph.op("Relu", &[stem]);
    let inner = net.conv(stem, [24, 40, 3, 3]);
    let inner = net.graph.op("Relu", &[inner]);
    let inner = net.conv(inner, [40, 24, 1, 1]);
    let sum = net.graph.op("Add", &[inner, stem]);
    let sum = net.graph.op("Relu", &[sum]);
    let pooled = net.graph.op("GlobalAveragePool", &[sum]);
    let flat = net.graph.op("Flatten", &[pooled]);
    let logits = net.linear(flat, 40, 10);
    net.graph.output("logits", logits);
    net.graph.build().unwrap().to_bytes()
}

/// One transformer layer from `ids` below 100 and `mask`, both `[batch, length]`, to `states`.
pub fn encoder() -> Vec<u8> {
    const WIDTH: usize = 96;
    let mut net = Net::new();
    let [ids, mask] = ["ids", "mask"].map(|name| {
        let shape = vec!["batch".into(), "length".into()];
        net.graph.input(name, DType::I64, shape)
    });
    let table = net.weight(&[100, WIDTH], 1);
    let x = net.graph.op("Gather", &[table, ids]);
    let [query, key, value] = [(); 3].map(|()| net.linear(x, WIDTH, WIDTH));

    let graph = &mut net.graph;
    let (one, huge, axis) = (graph.scalar(1f32), graph.scalar(1e9f32), graph.ints(&[1]));
    let mask = graph.node("Cast", &[mask]).attr("to", 1).output();
    let mask = graph.op("Sub", &[mask, one]);
    let mask = graph.op("Mul", &[mask, huge]);
    let mask = graph.op("Unsqueeze", &[mask, axis]);
    let key = graph
        .node("Transpose", &[key])
        .attr("perm", vec![0, 2, 1])
        .output();
    let scores = graph.op("MatMul", &[query, key]);
    let scores = graph.op("Add", &[scores, mask]);
    let attention = graph.op("Softmax", &[scores]);
    let mixed = graph.op("MatMul", &[attention, value]);
    let x = graph.op("Add", &[x, mixed]);

    let hidden = net.linear(x, WIDTH, 4 * WIDTH);
    let hidden = net.graph.op("Relu", &[hidden]);
    let x = net.linear(hidden, 4 * WIDTH, WIDTH);
    let (scale, shift) = (net.weight(&[WIDTH], 1), net.weight(&[WIDTH], 1));
    let states = net.graph.op("LayerNormalization", &[x, scale, shift]);
    net.graph.output("states", states);
    net.graph.build().unwrap().to_bytes()
}

struct Net {
    graph: GraphBuilder,
    weights: u64,
}

impl Net {
    fn new() -> Self {
        let graph = GraphBuilder::new(17);
        Self { graph, weights: 0 }
    }

    /// Scaled so that a sum of `terms` products keeps the size of its inputs.
    fn weight(&mut self, shape: &[usize], terms: usize) -> ValueId {
        self.weights += 1;
        let scale = (3.0 / terms as f32).sqrt();
        self.graph.tensor(noise(self.weights, shape, scale))
    }

    fn conv(&mut self, x: ValueId, shape: [usize; 4]) -> ValueId {
        let weight = self.weight(&shape, shape[1..].iter().product());
        let bias = self.weight(&shape[..1], 100);
        let node = self.graph.node("Conv", &[x, weight, bias]);
        node.attr("pads", vec![shape[2] as i64 / 2; 4]).output()
    }

    fn linear(&mut self, x: ValueId, from: usize, to: usize) -> ValueId {
        let (weight, bias) = (self.weight(&[from, to], from), self.weight(&[to], 100));
        let product = self.graph.op("MatMul", &[x, weight]);
        self.graph.op("Add", &[product, bias])
    }
}
