//! Tensors large enough for vectors, parts and many units, in each layout.

use coreloom_abi::{DType, Machine, Setting, StepDevice, Tensor};
use coreloom_graph::{Dim, GraphBuilder};

use super::{Case, agree};
use crate::Cpu;
use crate::testing::{assert_close, random, run};

const SHAPE: [usize; 4] = [2, 20, 14, 18];

/// A graph that runs a case on `[0, 1, 2, 3]` of an input that is stored in `order`.
fn stored_in(order: [i64; 4], case: &Case) -> GraphBuilder {
    let mut graph = GraphBuilder::new(case.opset);
    let stored = graph.input("x", DType::F32, vec![Dim::Unknown; 4]);
    let back = [0, 1, 2, 3].map(|axis| order.iter().position(|&it| it == axis).unwrap() as i64);
    let x = graph
        .node("Transpose", &[stored])
        .attr("perm", back)
        .output();
    let others = case
        .inputs
        .iter()
        .map(|input| input.clone().map(|input| graph.tensor(input)));
    let inputs: Vec<_> = [Some(x)].into_iter().chain(others).collect();
    case.add_to(&mut graph, &inputs);
    graph
}

/// The first input is left out. `random[shape]` stands for a tensor of seeded floats.
fn parse(text: &str) -> Case {
    let spell = |part: &str| match part.trim().strip_prefix("random") {
        None => part.to_owned(),
        Some(shape) => {
            let sizes: Vec<usize> = shape
                .trim_matches(['[', ']'])
                .split(',')
                .map(|size| size.parse().unwrap())
                .collect();
            let elements = random(&sizes, 2);
            elements
                .as_slice::<f32>()
                .unwrap()
                .iter()
                .fold(format!("f32{shape}"), |text, x| format!("{text} {x}"))
        }
    };
    Case::parse(&text.split('|').map(spell).collect::<Vec<_>>().join("|"))
}

#[test]
fn layout_changes_no_answer_and_channels_last_needs_no_copy() {
    // With the copies that each makes by its nature.
    let cases = [
        ("Mish", 0),
        ("Mul | random[20,1,1]", 0),
        ("Sub | random[2,1,14,18]", 0),
        ("Less | random[18]", 0),
        (
            "BatchNormalization epsilon=2.0 | random[20] | random[20] | random[20] | random[20]",
            0,
        ),
        (
            "GroupNormalization num_groups=4 | random[20] | random[20]",
            0,
        ),
        ("LpNormalization axis=1", 0),
        ("LRN size=5 alpha=1.0", 0),
        ("LogSoftmax axis=1", 0),
        ("MaxPool kernel_shape=3,3 strides=2,2 pads=1,1,1,1", 0),
        ("AveragePool kernel_shape=2,3 pads=0,1,1,2", 0),
        ("GlobalAveragePool", 0),
        ("ReduceL1 | i64[2] 0 2", 0),
        ("ArgMin axis=1", 0),
        ("CumSum | i64[] 2", 0),
        ("Gather axis=3 | i64[3] 17 0 4", 0),
        ("Resize | - | f32[4] 1 1 2 1.5", 0),
        ("Resize mode=cubic antialias=1 | - | f32[4] 1 1 0.4 2", 0),
        ("QuantizeLinear | f32[] 0.01 | u8[] 90", 0),
        ("Pad mode=reflect | i64[8] 0 0 1 2 0 0 3 0", 0),
        ("Pad | i64[8] 0 0 0 9 0 0 0 0", 2),
        ("Concat axis=1 | random[2,9,14,18]", 2),
        ("Tile | i64[4] 1 2 1 2", 1),
        ("DepthToSpace blocksize=2", 1),
    ];
    let x = random(&SHAPE, 1);
    for (text, copies) in cases {
        let case = parse(text);
        let [dense, channels_last, scrambled] =
            [[0, 1, 2, 3], [0, 2, 3, 1], [3, 1, 0, 2]].map(|order| {
                let transpose = Case {
                    attributes: vec![("perm".into(), order.into())],
                    ..Case::parse("Transpose")
                };
                let stored = run(
                    &stored_in([0, 1, 2, 3], &transpose),
                    std::slice::from_ref(&x),
                )
                .unwrap();
                run(&stored_in(order, &case), &stored).unwrap().remove(0)
            });
        assert!(
            agree(&channels_last, &dense) && agree(&scrambled, &dense),
            "{text}"
        );

        let (model, setting) = (
            stored_in([0, 2, 3, 1], &case).build().unwrap().to_model(),
            Setting::new(Machine::flat(1)),
        );
        let steps = Cpu::default()
            .describe(model, &setting, &[vec![2, 14, 18, 20]])
            .unwrap()
            .steps;
        let found = steps
            .iter()
            .filter(|(label, _)| label.ends_with("copy") && !label.starts_with("Output"));
        assert!(found.count() <= copies, "{text}: {steps:?}");
    }
}

fn run_case(text: &str, inputs: &[&Tensor<'static>]) -> Tensor<'static> {
    let mut case = Case::parse(text);
    case.inputs
        .splice(0..0, inputs.iter().map(|&input| Some(input.clone())));
    let (graph, inputs) = case.graph(inputs.len());
    run(&graph, &inputs).unwrap().remove(0)
}

/// Where the element at `position` of `shape` is in a tensor that broadcasts to it.
fn source(position: usize, shape: &[usize], smaller: &[usize]) -> usize {
    let place = |axis: usize| position / shape[axis + 1..].iter().product::<usize>() % shape[axis];
    (0..shape.len()).fold(0, |offset, axis| {
        offset * smaller[axis] + place(axis) % smaller[axis]
    })
}

#[test]
fn broadcasting_and_reducing_match_plain_loops() {
    let mut rng = fastrand::Rng::with_seed(1);
    for seed in 0..60 {
        let mut shape = [rng.usize(1..4), rng.usize(1..20), rng.usize(1..300)];
        if seed % 6 == 0 {
            shape = [2, 1, 9000];
        }
        rng.shuffle(&mut shape);
        let small = shape.map(|size| if rng.bool() { size } else { 1 });
        let (a, b) = (random(&shape, seed), random(&small, seed + 1));
        let (mut differences, mut sums) = (Vec::new(), vec![0.0; b.len()]);
        for (position, x) in a.as_slice::<f32>().unwrap().iter().enumerate() {
            let at = source(position, &shape, &small);
            differences.push(b.as_slice::<f32>().unwrap()[at] - x);
            sums[at] += f64::from(x * x);
        }
        assert_close(&run_case("Sub", &[&b, &a]), &shape, &differences, 0.0);
        let axes: Vec<_> = (0..3i64)
            .filter(|&axis| small[axis as usize] == 1)
            .collect();
        let axes = Tensor::new([axes.len()], axes).unwrap();
        let sums: Vec<_> = sums.iter().map(|&sum| sum as f32).collect();
        assert_close(
            &run_case("ReduceSumSquare noop_with_empty_axes=1", &[&a, &axes]),
            &small,
            &sums,
            1e-5,
        );
    }
}

#[test]
fn long_rows_are_normalised_like_short_ones() {
    let (x, one) = (
        random(&[2, 1, 40_000], 1),
        Tensor::new([1], vec![1f32]).unwrap(),
    );
    let expected = x.as_slice::<f32>().unwrap().chunks(40_000).flat_map(|row| {
        let moment = |power, centre: f64| {
            row.iter()
                .map(|&x| (x as f64 - centre).powi(power))
                .sum::<f64>()
                / 4e4
        };
        let (mean, variance) = (moment(1, 0.0), moment(2, moment(1, 0.0)));
        row.iter()
            .map(move |&x| ((x as f64 - mean) / (variance + 1e-5).sqrt() + 1.0) as f32)
    });
    let expected: Vec<_> = expected.collect();
    for op in ["LayerNormalization", "InstanceNormalization"] {
        assert_close(&run_case(op, &[&x, &one, &one]), x.shape(), &expected, 1e-5);
    }
}

#[test]
fn top_k_of_a_long_row_is_the_start_of_its_sorting() {
    let x = random(&[3000], 1);
    let mut sorted = x.as_slice::<f32>().unwrap().to_vec();
    sorted.sort_by(|a, b| b.total_cmp(a));
    assert_close(&run_case("TopK | i64[1] 7", &[&x]), &[7], &sorted[..7], 0.0);
}

#[test]
fn a_recurrence_carries_its_state_from_loop_to_loop() {
    let (steps, batch, len) = (12, 2, 260);
    let scaled = |shape: &[usize], seed| run_case("Mul | f32[] 0.05", &[&random(shape, seed)]);
    let (x, w, r) = (
        random(&[steps, batch, len], 1),
        scaled(&[2, len, len], 2),
        scaled(&[2, len, len], 3),
    );
    let [xs, ws, rs] = [&x, &w, &r].map(|tensor| tensor.as_slice::<f32>().unwrap());
    let dot = |a: &[f32], b: &[f32]| a[..len].iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    let mut expected = vec![0.0; 2 * xs.len()];
    for (way, sequence) in [0, 1]
        .into_iter()
        .flat_map(|way| (0..batch).map(move |it| (way, it)))
    {
        let mut state = vec![0.0; len];
        for step in (0..steps).map(|turn| if way == 0 { turn } else { steps - 1 - turn }) {
            let input = &xs[(step * batch + sequence) * len..];
            let rows = (0..len).map(|feature| (way * len + feature) * len);
            state = rows
                .map(|row| (dot(input, &ws[row..]) + dot(&state, &rs[row..])).tanh())
                .collect();
            expected[((2 * step + way) * batch + sequence) * len..][..len].copy_from_slice(&state);
        }
    }
    let actual = run_case("RNN hidden_size=260 direction=bidirectional", &[&x, &w, &r]);
    assert_close(&actual, &[steps, 2, batch, len], &expected, 1e-5);
}
