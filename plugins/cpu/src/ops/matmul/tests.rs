use coreloom_abi::{DType, Tensor};
use coreloom_graph::{Dim, GraphBuilder, ValueId};

use crate::testing::{assert_close, random, run};

/// A constant, or an input that is added to `inputs`.
pub fn operand(
    graph: &mut GraphBuilder,
    inputs: &mut Vec<Tensor<'static>>,
    tensor: &Tensor<'static>,
    is_constant: bool,
) -> ValueId {
    if is_constant {
        return graph.tensor(tensor.clone());
    }
    inputs.push(tensor.clone());
    let shape = tensor
        .shape()
        .iter()
        .map(|&size| Dim::Fixed(size))
        .collect();
    graph.input(&format!("input{}", inputs.len()), DType::F32, shape)
}

#[test]
fn matmul_broadcasts_and_takes_vectors() {
    // The shapes, the output's, and the batches, rows, depth and columns that they amount to.
    type Shape = &'static [usize];
    let cases: [(Shape, Shape, Shape, [usize; 4]); 9] = [
        (&[5], &[5], &[], [1, 1, 5, 1]),
        (&[3, 5], &[5], &[3], [1, 3, 5, 1]),
        (&[5], &[2, 5, 70], &[2, 70], [2, 1, 5, 70]),
        (&[2, 7, 9], &[9, 130], &[2, 7, 130], [2, 7, 9, 130]),
        (&[1, 7, 9], &[3, 9, 4], &[3, 7, 4], [3, 7, 9, 4]),
        (&[3, 0], &[0, 4], &[3, 4], [1, 3, 0, 4]),
        (&[0, 3], &[3, 4], &[0, 4], [1, 0, 3, 4]),
        (&[250, 8], &[8, 65], &[250, 65], [1, 250, 8, 65]),
        (&[49, 1600], &[1600, 70], &[49, 70], [1, 49, 1600, 70]),
    ];
    for (left, right, shape, [batches, m, k, n]) in cases {
        let (a, b) = (random(left, 1), random(right, 2));
        let (x, w) = (a.as_slice::<f32>().unwrap(), b.as_slice::<f32>().unwrap());
        let element = |at: usize| {
            let (batch, row, column) = (at / (m * n), at / n, at % n);
            (0..k)
                .map(|d| x[(row * k + d) % x.len()] * w[((batch * k + d) * n + column) % w.len()])
                .sum()
        };
        let expected: Vec<f32> = (0..batches * m * n).map(element).collect();
        for is_constant in [false, true] {
            let (mut graph, mut inputs) = (GraphBuilder::new(17), Vec::new());
            let operands = [(&a, false), (&b, is_constant)]
                .map(|(t, c)| operand(&mut graph, &mut inputs, t, c));
            let y = graph.op("MatMul", &operands);
            graph.output("y", y);
            assert_close(&run(&graph, &inputs).unwrap()[0], shape, &expected, 1e-4);
        }
    }
}

#[test]
fn gemm_follows_its_attributes_when_fused() {
    for seed in 0..40 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let [m, k, n] = [9, 9, 80].map(|most| rng.usize(1..most));
        let (flip_a, flip_b) = (rng.bool(), rng.bool());
        let [alpha, beta] = [(); 2].map(|()| [1.0, 1.0, 0.0, -0.5][rng.usize(..4)]);
        let (c_rows, c_columns) = ([1, m][rng.usize(..2)], [1, n][rng.usize(..2)]);
        let shapes = [
            if flip_a { [k, m] } else { [m, k] },
            if flip_b { [n, k] } else { [k, n] },
            [c_rows, c_columns],
            [m, n],
        ];
        let tensors = shapes.map(|shape| random(&shape, rng.u64(..)));
        let (mut graph, mut inputs) = (GraphBuilder::new(17), Vec::new());
        let ids = [0, 1, 2, 3]
            .map(|i| operand(&mut graph, &mut inputs, &tensors[i], i > 0 && rng.bool()));
        let node = graph
            .node("Gemm", &ids[..3])
            .attr("alpha", alpha)
            .attr("beta", beta);
        let y = node
            .attr("transA", flip_a as i64)
            .attr("transB", flip_b as i64)
            .output();
        let y = graph.op("Add", &[ids[3], y]);
        let y = graph.op("Relu", &[y]);
        graph.output("y", y);
        let [a, b, c, residual] = tensors.each_ref().map(|t| t.as_slice::<f32>().unwrap());
        let element = |at: usize| {
            let (i, j) = (at / n, at % n);
            let term = |d| {
                a[if flip_a { d * m + i } else { i * k + d }]
                    * b[if flip_b { j * k + d } else { d * n + j }]
            };
            let sum = alpha * (0..k).map(term).sum::<f32>()
                + beta * c[i % c_rows * c_columns + j % c_columns];
            (sum + residual[at]).max(0.0)
        };
        let expected: Vec<_> = (0..m * n).map(element).collect();
        assert_close(&run(&graph, &inputs).unwrap()[0], &[m, n], &expected, 1e-5);
    }
}
