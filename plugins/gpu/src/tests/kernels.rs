//! Each kernel, at sizes that ONNX's own cases are too small to reach.

use coreloom_abi::{DType, Tensor};

use super::{Case, gpu};

#[test]
fn products_are_right_in_every_tile_and_when_cut_into_parts() {
    let Some(gpu) = gpu() else { return };
    let shapes: [(&[usize], &[usize]); 9] = [
        (&[2, 125, 40], &[40, 252]),
        (&[250, 19], &[19, 253]),
        (&[120, 36], &[36, 124]),
        (&[3, 1000], &[1000, 20]),
        (&[61, 777], &[777, 63]),
        (&[2, 1, 33, 7], &[3, 7, 35]),
        (&[9], &[2, 9, 5]),
        (&[4, 0], &[0, 4]),
        (&[0, 4], &[4, 4]),
    ];
    for (left, right) in shapes {
        let mut case = Case::new();
        let (x, weights) = (case.input(left), case.weight(right));
        let (product, bias) = (
            case.op("MatMul", &[x, weights]),
            case.weight(&right[right.len() - 1..]),
        );
        let sum = case.op("Add", &[product, bias]);
        let y = case.op("Gelu", &[sum]);
        case.output(y);
        case.check(&gpu);
    }
}

#[test]
fn an_addend_larger_than_the_product_is_added_afterwards() {
    let Some(gpu) = gpu() else { return };
    let mut case = Case::new();
    let (x, weights, bias) = (
        case.input(&[5, 8]),
        case.weight(&[12, 8]),
        case.weight(&[12]),
    );
    let gemm = case
        .graph
        .node("Gemm", &[x, weights, bias])
        .attr("transB", 1);
    let product = gemm.attr("alpha", 0.5).attr("beta", 2.0).output();
    let larger = case.input(&[3, 5, 12]);
    let sum = case.op("Add", &[product, larger]);
    let y = case.op("Relu", &[sum]);
    case.output(y);
    case.check(&gpu);
}

#[test]
fn convolutions_are_right_in_every_form() {
    let Some(gpu) = gpu() else { return };
    // The input, the weights, and the stride, dilation and padding.
    let forms: [(&[usize], &[usize], [i64; 3]); 10] = [
        (&[2, 3, 23, 19], &[16, 3, 7, 7], [2, 1, 3]),
        (&[2, 16, 15, 17], &[128, 16, 3, 3], [1, 1, 1]),
        (&[1, 64, 5, 5], &[20, 64, 3, 3], [1, 2, 2]),
        (&[2, 24, 9, 9], &[40, 24, 1, 1], [1, 1, 0]),
        (&[2, 24, 9, 9], &[40, 24, 1, 1], [2, 1, 0]),
        (&[2, 16, 8, 7], &[12, 4, 3, 2], [1, 1, 1]),
        (&[2, 6, 8, 7], &[12, 1, 3, 3], [1, 1, 1]),
        (&[2, 24, 11, 9], &[24, 1, 5, 5], [2, 1, 2]),
        (&[2, 7, 30], &[7, 1, 3], [1, 3, 3]),
        (&[2, 8, 30], &[10, 8, 5], [3, 1, 2]),
    ];
    for (input, filters, [stride, dilation, pad]) in forms {
        let (mut case, axes) = (Case::new(), input.len() - 2);
        // Channels-last, as every layer but the first gets them.
        let x = case.input(&[&input[..1], &input[2..], &input[1..2]].concat());
        let x = case.transpose(x, if axes == 1 { &[0, 2, 1] } else { &[0, 3, 1, 2] });
        let (weights, bias) = (case.weight(filters), case.weight(&filters[..1]));
        let conv = (case.graph.node("Conv", &[x, weights, bias]))
            .attr("group", (input[1] / filters[1]) as i64)
            .attr("strides", vec![stride; axes])
            .attr("dilations", vec![dilation; axes])
            .attr("pads", vec![pad; 2 * axes]);
        let sums = conv.output();
        let y = case.op("HardSwish", &[sums]);
        case.output(y);
        case.check(&gpu);
    }
}

/// A stem, a residual block with batch normalisation, squeeze and excitation, and a classifier.
pub fn image_model() -> Case {
    let mut case = Case::new();
    let x = case.input(&[2, 3, 20, 20]);
    let conv = |case: &mut Case, x, shape: &[usize]| {
        let weights = case.weight(shape);
        let node = case.graph.node("Conv", &[x, weights]);
        node.attr("auto_pad", "SAME_UPPER").output()
    };
    let stem = conv(&mut case, x, &[8, 3, 3, 3]);
    let pool = case
        .graph
        .node("MaxPool", &[stem])
        .attr("kernel_shape", [3, 3]);
    let pooled = pool.attr("strides", [2, 2]).attr("pads", [1; 4]).output();
    let inner = conv(&mut case, pooled, &[8, 8, 3, 3]);
    let [scale, shift, mean] = [(); 3].map(|()| case.weight(&[8]));
    let variance = case.graph.constant([8], vec![40f32; 8]);
    let normal = case.op("BatchNormalization", &[inner, scale, shift, mean, variance]);
    let sum = case.op("Add", &[normal, pooled]);
    let block = case.op("Relu", &[sum]);
    let squeezed = case.with_lists("ReduceMean", block, &[&[2, 3]]);
    let excited = conv(&mut case, squeezed, &[8, 8, 1, 1]);
    let gate = case.op("HardSigmoid", &[excited]);
    let gated = case.op("Mul", &[block, gate]);
    let features = case.op("GlobalAveragePool", &[gated]);
    let (flat, weights) = (case.op("Flatten", &[features]), case.weight(&[10, 8]));
    let y = case
        .graph
        .node("Gemm", &[flat, weights])
        .attr("transB", 1)
        .output();
    case.output(y);
    case
}

/// Tokens and their mask, in which a whole sequence is padding.
pub fn tokens(batch: usize, len: usize) -> Vec<Tensor<'static>> {
    let ids = (0..batch * len).map(|at| (7 * at % 50) as i64);
    let mask = (0..batch * len).map(|at| i64::from(at / len != 1 && at % len <= len / 2));
    [ids.collect(), mask.collect()]
        .map(|it: Vec<_>| Tensor::new([batch, len], it).unwrap())
        .into()
}

/// Embeddings and one layer of attention with two heads, with its shapes computed as exporters do.
pub fn text_model() -> Case {
    let mut case = Case::new();
    let [ids, mask] = <[_; 2]>::try_from(tokens(3, 37))
        .unwrap()
        .map(|it| case.given(it));
    let (table, sizes) = (case.weight(&[50, 16]), case.op("Shape", &[ids]));
    let embedded = case.op("Gather", &[table, ids]);
    let tail = case.graph.ints(&[2, 8]);
    let split = case
        .graph
        .node("Concat", &[sizes, tail])
        .attr("axis", 0)
        .output();
    let [queries, keys, values] = [[0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]].map(|axes| {
        let weights = case.weight(&[16, 16]);
        let projected = case.op("MatMul", &[embedded, weights]);
        let heads = case.op("Reshape", &[projected, split]);
        case.transpose(heads, &axes)
    });
    let mask = case.with_lists("Unsqueeze", mask, &[&[1, 2]]);
    let is_seen = case
        .graph
        .node("Cast", &[mask])
        .attr("to", DType::Bool as i64)
        .output();
    let [zero, never, root] = [0.0, f32::NEG_INFINITY, 8f32.sqrt()].map(|it| case.graph.scalar(it));
    let bias = case.op("Where", &[is_seen, zero, never]);
    let scores = case.op("MatMul", &[queries, keys]);
    let scaled = case.op("Div", &[scores, root]);
    let masked = case.op("Add", &[scaled, bias]);
    let weights = case.op("Softmax", &[masked]);
    let is_nan = case.op("IsNaN", &[weights]);
    let weights = case.op("Where", &[is_nan, zero, weights]);
    let mixed = case.op("MatMul", &[weights, values]);
    let mixed = case.transpose(mixed, &[0, 2, 1, 3]);
    let joined = case.with_lists("Reshape", mixed, &[&[0, 0, 16]]);
    let projection = case.weight(&[16, 16]);
    let projected = case.op("MatMul", &[joined, projection]);
    let sum = case.op("Add", &[projected, embedded]);
    let (scale, shift) = (case.weight(&[16]), case.weight(&[16]));
    let y = case.op("LayerNormalization", &[sum, scale, shift]);
    case.output(y);
    case
}

#[test]
fn whole_small_models_are_right() {
    let Some(gpu) = gpu() else { return };
    image_model().check(&gpu);
    text_model().check(&gpu);
}

#[test]
fn rows_are_right_for_every_size_of_team() {
    let Some(gpu) = gpu() else { return };
    for (shape, axes) in [
        ([3, 7, 5], [0, 1, 2]),
        ([2, 5, 301], [0, 1, 2]),
        ([1, 2, 4100], [0, 1, 2]),
        ([2, 70, 9], [0, 2, 1]),
    ] {
        let mut case = Case::new();
        let x = case.input(&shape);
        let x = case.transpose(x, &axes);
        let scale = case.weight(&[shape[axes[2] as usize]]);
        let outputs = [
            case.op("Softmax", &[x]),
            case.op("LayerNormalization", &[x, scale]),
            case.with_lists("ReduceMax", x, &[&[-1]]),
            case.with_lists("ReduceL2", x, &[&[0, 2]]),
        ];
        outputs.into_iter().for_each(|y| case.output(y));
        case.check(&gpu);
    }
}

#[test]
fn views_are_read_and_written_where_they_lie() {
    let Some(gpu) = gpu() else { return };
    let mut case = Case::new();
    let x = case.input(&[4, 12, 8]);
    let backwards = case.with_lists("Slice", x, &[&[-1], &[-99], &[2], &[-2]]);
    let unaligned = case.with_lists("Slice", x, &[&[1], &[5], &[2]]);
    let weights = case.weight(&[4, 8]);
    let [a, b] = [backwards, unaligned].map(|left| case.op("MatMul", &[left, weights]));
    let turned = case.transpose(x, &[1, 0, 2]);
    let reshaped = case.with_lists("Reshape", turned, &[&[4, 12, 8]]);
    let joined = case
        .graph
        .node("Concat", &[a, reshaped, b])
        .attr("axis", 1)
        .output();
    let padded = case.with_lists("Pad", joined, &[&[1, -3, 2, 0, 2, -1]]);
    let rest = case.with_lists("Slice", x, &[&[3], &[4], &[0]]);
    [padded, rest, backwards]
        .into_iter()
        .for_each(|y| case.output(y));
    case.check(&gpu);
}

#[test]
fn extreme_arguments_give_what_the_cpu_gives() {
    let Some(gpu) = gpu() else { return };
    let mut case = Case::new();
    let extremes = vec![-200.0, -20.0, -3.0, -0.0, 0.5, 20.0, 200.0, f32::NAN];
    let x = case.given(Tensor::new([8], extremes).unwrap());
    for op in [
        "Tanh", "Sigmoid", "Erf", "Gelu", "Softplus", "Mish", "Elu", "Relu", "IsNaN",
    ] {
        let y = case.op(op, &[x]);
        case.output(y);
    }
    let exponents = case.graph.constant([5, 1], vec![0f32, 1.0, 2.0, 3.0, 0.5]);
    let y = case.op("Pow", &[x, exponents]);
    case.output(y);
    case.check(&gpu);
}

#[test]
fn a_whole_quotient_is_exact() {
    let Some(gpu) = gpu() else { return };
    let (mut case, numbers) = (Case::new(), || (1..=100).map(|n| n as f32));
    let products = numbers().flat_map(|a| numbers().map(move |b| a * b));
    let x = case.given(Tensor::new([100, 100], products.collect()).unwrap());
    let divisors = case.graph.constant([100], numbers().collect());
    let quotients = case.op("Div", &[x, divisors]);
    let y = case.op("Floor", &[quotients]);
    case.output(y);
    case.check(&gpu);
}
