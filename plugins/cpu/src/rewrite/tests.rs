use coreloom_abi::{DType, Tensor};
use coreloom_graph::{GraphBuilder, ValueId, dims};

use crate::testing::{assert_close, random, run};

const SHAPE: [usize; 3] = [2, 150, 64];

/// A graph that is built a node at a time, and can also be run that way.
struct Model {
    graph: GraphBuilder,
    /// Each node as a model of its own would compute it, since no rewrite sees past one node.
    values: Vec<(ValueId, Tensor<'static>)>,
}

type Attributes<'a> = &'a [(&'a str, coreloom_graph::Attribute)];

impl Model {
    fn constant(&mut self, tensor: Tensor<'static>) -> ValueId {
        self.values
            .push((self.graph.tensor(tensor.clone()), tensor));
        self.values.last().unwrap().0
    }

    fn weight(&mut self, shape: &[usize]) -> ValueId {
        self.constant(random(shape, self.values.len() as u64))
    }

    fn value(&self, id: ValueId) -> Tensor<'static> {
        self.values
            .iter()
            .find(|value| value.0 == id)
            .unwrap()
            .1
            .clone()
    }

    fn node<const N: usize>(
        &mut self,
        op: &str,
        inputs: &[ValueId],
        attributes: Attributes,
    ) -> [ValueId; N] {
        let add = |graph: &mut GraphBuilder, inputs: &[ValueId]| -> [ValueId; N] {
            let with = attributes
                .iter()
                .fold(graph.node(op, inputs), |node, (name, value)| {
                    node.attr(name, value.clone())
                });
            with.outputs()
        };
        let mut alone = GraphBuilder::new(17);
        let constants: Vec<_> = inputs
            .iter()
            .map(|&id| alone.tensor(self.value(id)))
            .collect();
        for (position, id) in add(&mut alone, &constants).into_iter().enumerate() {
            alone.output(&format!("y{position}"), id);
        }
        let outputs = add(&mut self.graph, inputs);
        self.values
            .extend(outputs.into_iter().zip(run(&alone, &[]).unwrap()));
        outputs
    }

    fn op(&mut self, op: &str, inputs: &[ValueId]) -> ValueId {
        self.node::<1>(op, inputs, &[])[0]
    }

    /// Applies operators in turn, each to the last result and perhaps a number.
    fn chain(&mut self, x: ValueId, steps: &[(&str, Option<f32>)]) -> ValueId {
        steps.iter().fold(x, |x, &(op, number)| {
            let number = number.map(|number| self.constant(Tensor::scalar(number)));
            self.op(op, &[x].into_iter().chain(number).collect::<Vec<_>>())
        })
    }

    fn with(&mut self, op: &str, x: ValueId, shape: &[usize]) -> ValueId {
        let weight = self.weight(shape);
        self.op(op, &[x, weight])
    }

    fn linear(&mut self, x: ValueId) -> ValueId {
        let product = self.with("MatMul", x, &[64, 64]);
        self.with("Add", product, &[64])
    }
}

/// The model must fuse to these operators, and still give what its nodes give one by one.
#[track_caller]
fn check(expected_ops: &str, build: impl Fn(&mut Model, ValueId) -> ValueId) {
    let (mut graph, input) = (GraphBuilder::new(17), random(&SHAPE, 99));
    let x = graph.input("x", DType::F32, dims!["batch", 150, 64]);
    let mut model = Model {
        graph,
        values: vec![(x, input.clone())],
    };
    let y = build(&mut model, x);
    model.graph.output("y", y);
    let mut fused = model.graph.build().unwrap();
    super::fuse(&mut fused);
    let ops: Vec<_> = fused.nodes.iter().map(|node| node.op.as_str()).collect();
    assert_eq!(ops.join(" "), expected_ops);
    let (actual, expected) = (run(&model.graph, &[input]).unwrap(), model.value(y));
    assert_close(
        &actual[0],
        expected.shape(),
        expected.as_slice().unwrap(),
        2e-4,
    );
}

#[test]
fn each_spelling_of_gelu_joins_its_product() {
    let erf = |m: &mut Model, x| {
        m.chain(
            x,
            &[
                ("Div", Some(2f32.sqrt())),
                ("Erf", None),
                ("Add", Some(1.0)),
            ],
        )
    };
    let tanh = |m: &mut Model, x| {
        let term = m.chain(x, &[("Pow", Some(3.0)), ("Mul", Some(0.044715))]);
        let sum = m.op("Add", &[x, term]);
        m.chain(
            sum,
            &[("Mul", Some(0.7978846)), ("Tanh", None), ("Add", Some(1.0))],
        )
    };
    for (gate, halved) in [erf, tanh]
        .into_iter()
        .flat_map(|gate| (0..3).map(move |i| (gate, i)))
    {
        check("MatMul", |m, x| {
            let half = |m: &mut Model, id, place| {
                if place == halved {
                    m.chain(id, &[("Mul", Some(0.5))])
                } else {
                    id
                }
            };
            let x = m.linear(x);
            let gate = gate(m, x);
            let factors = [half(m, x, 0), half(m, gate, 1)];
            let product = m.op("Mul", &factors);
            half(m, product, 2)
        });
    }
}

#[test]
fn swish_is_recognised_only_of_one_value() {
    for (ops, other) in [("Swish", false), ("Mul Sigmoid Neg Mul", true)] {
        check(ops, |m, x| {
            let gate = m.chain(x, &[("Mul", Some(1.702)), ("Sigmoid", None)]);
            let x = if other { m.op("Neg", &[x]) } else { x };
            m.op("Mul", &[gate, x])
        });
    }
}

#[test]
fn layer_norm_is_recognised_only_over_the_last_axis() {
    for (ops, axis) in [
        ("LayerNormalization", -1),
        ("ReduceMean Sub Pow ReduceMean Add Sqrt Div Mul Add", 1),
    ] {
        check(ops, |m, x| {
            let [mean] = m.node("ReduceMean", &[x], &[("axes", [axis].into())]);
            let centred = m.op("Sub", &[x, mean]);
            let squares = m.chain(centred, &[("Pow", Some(2.0))]);
            let [variance] = m.node("ReduceMean", &[squares], &[("axes", [axis].into())]);
            let spread = m.chain(variance, &[("Add", Some(0.1)), ("Sqrt", None)]);
            let normal = m.op("Div", &[centred, spread]);
            let scaled = m.with("Mul", normal, &[64]);
            m.with("Add", scaled, &[64])
        });
    }
}

#[test]
fn attention_and_its_projections_become_two_operators() {
    for (guarded, mask_shape) in [(false, &[2, 1, 150][..]), (true, &[3, 1, 150, 150])] {
        check("Projections Transpose Attention", |m, x| {
            let [q, k, v] = [(); 3].map(|()| m.linear(x));
            let [k] = m.node("Transpose", &[k], &[("perm", [0, 2, 1].into())]);
            let q = m.chain(q, &[("Mul", Some(0.1))]);
            let scores = m.op("MatMul", &[q, k]);
            let scores = m.chain(scores, &[("Div", Some(8.0))]);
            let masked = m.with("Add", scores, mask_shape);
            let mut weights = m.op("Softmax", &[masked]);
            if guarded {
                let inputs = [
                    m.op("IsNaN", &[weights]),
                    m.constant(Tensor::scalar(0f32)),
                    weights,
                ];
                weights = m.op("Where", &inputs);
            }
            m.op("MatMul", &[weights, v])
        });
    }
}

#[test]
fn a_convolution_takes_what_follows_it() {
    for residual_shape in [&[2, 5, 64][..], &[3, 1, 1, 64]] {
        check("Conv", |m, x| {
            let sums = m.with("Conv", x, &[5, 150, 1]);
            let [scale, bias, mean] = [(); 3].map(|()| m.weight(&[5]));
            let variance = m.constant(Tensor::new([5], vec![2f32; 5]).unwrap());
            let normal = m.op("BatchNormalization", &[sums, scale, bias, mean, variance]);
            let scaled = m.with("Mul", normal, &[5, 1]);
            let sum = m.with("Add", scaled, residual_shape);
            m.op("Sigmoid", &[sum])
        });
    }
}

#[test]
fn a_depthwise_convolution_takes_the_expansion_before_it() {
    // Only the larger expansions are worth doing a band at a time.
    for (channels, stride) in [(3, 1), (30, 1), (30, 2)] {
        check("Reshape Conv", |m, x| {
            let shape = m.constant(Tensor::new([4], vec![2i64, 2, 100, 48]).unwrap());
            let image = m.op("Reshape", &[x, shape]);
            let inputs = [image, m.weight(&[channels, 2, 1, 1]), m.weight(&[channels])];
            let expanded = m.op("Conv", &inputs);
            let inputs = [
                m.op("HardSwish", &[expanded]),
                m.weight(&[channels, 1, 3, 3]),
            ];
            let attributes = [
                ("group", (channels as i64).into()),
                ("pads", [1; 4].into()),
                ("strides", [stride; 2].into()),
            ];
            let [sums] = m.node("Conv", &inputs, &attributes);
            m.op("Relu", &[sums])
        });
    }
}

#[test]
fn a_shape_becomes_constant_only_where_axes_keep_their_places() {
    for (ops, axis) in [
        ("Reshape", 0i64),
        ("Shape Gather Unsqueeze Concat Reshape", 1),
    ] {
        check(ops, |m, x| {
            let inputs = [m.op("Shape", &[x]), m.constant(Tensor::scalar(axis))];
            let [first, rest] = [vec![0i64], vec![-1, 8]]
                .map(|ints| m.constant(Tensor::new([ints.len()], ints).unwrap()));
            let size = m.op("Gather", &inputs);
            let list = m.op("Unsqueeze", &[size, first]);
            let [shape] = m.node("Concat", &[list, rest], &[("axis", 0.into())]);
            m.op("Reshape", &[x, shape])
        });
    }
}

#[test]
fn a_product_that_two_nodes_read_stays_whole() {
    check("MatMul Relu Sub", |m, x| {
        let sums = m.linear(x);
        let positive = m.op("Relu", &[sums]);
        m.op("Sub", &[positive, sums])
    });
}

#[test]
fn dynamic_quantisation_is_fused_and_merged() {
    for (ops, products, dtype) in [
        ("DynamicMatMul", 1, DType::U8),
        ("DynamicProjections Sub", 2, DType::I8),
    ] {
        check(ops, |m, x| {
            let [bytes, step, zero] = m.node("DynamicQuantizeLinear", &[x], &[]);
            let product = |seed: u64| {
                let mut rng = fastrand::Rng::with_seed(seed);
                let [weights, zeros] = [&[64, 64][..], &[64]].map(|shape| {
                    let bytes: Vec<_> = (0..shape.iter().product()).map(|_| rng.u8(..)).collect();
                    m.constant(Tensor::from_bytes(dtype, shape, &bytes).unwrap())
                });
                let sums = m.op("MatMulInteger", &[bytes, weights, zero, zeros]);
                let [floats] = m.node("Cast", &[sums], &[("to", 1.into())]);
                let factor = m.with("Mul", step, &[64]);
                let scaled = m.op("Mul", &[floats, factor]);
                m.with("Add", scaled, &[64])
            };
            let outputs: Vec<_> = (0..products).map(product).collect();
            m.op(
                if products == 1 { "Add" } else { "Sub" },
                &[outputs[0], *outputs.get(1).unwrap_or(&x)],
            )
        });
    }
}
