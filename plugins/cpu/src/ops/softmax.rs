//! `Softmax` and `LogSoftmax`.

use coreloom_abi::{DType, Result};
use coreloom_kernels::Kernels;

use super::Site;
use crate::plan::{Cost, Operator};

pub fn softmax(site: &mut Site<'_>) -> Result<Operator> {
    site.require_all(1, DType::F32)?;
    // Before opset 13, the axis and all after it count as one.
    let flattens = site.node.opset < 13;
    let axis = site.node.int_or("axis", if flattens { 1 } else { -1 })?;
    let kernel = if site.node.is("Softmax") {
        Kernels::softmax
    } else {
        Kernels::log_softmax
    };
    Ok(Box::new(move |planner, inputs| {
        let input = inputs.at(0)?;
        let (axis, last) = (super::axis(axis, input.rank())?, input.rank() - 1);
        let moved = if flattens { last } else { axis };
        let len = input.shape[axis..=moved].iter().product();
        let input = planner.dense(&input.move_axis(moved, last))?;
        let output = planner.tensor(DType::F32, &input.shape)?;
        let (kernels, cost) = (
            planner.target.kernels,
            Cost::new(48 * input.len() as u64, 2 * input.bytes()),
        );
        planner.fill(&output, len, cost, move |buffers, rows, output| {
            kernel(
                kernels,
                len,
                &buffers.read(&input)[rows.start * len..rows.end * len],
                output,
            );
            Ok(())
        });
        Ok(vec![output.move_axis(last, moved)])
    }))
}

#[cfg(test)]
mod tests {
    use coreloom_abi::Tensor;
    use coreloom_graph::{GraphBuilder, dims};

    use super::*;
    use crate::testing::{assert_close, run};

    #[test]
    fn the_axis_means_what_the_opset_says() {
        let input = [1.0f32, 1.0, 3.0, 5.0].map(f32::ln);
        for (opset, expected) in [
            (11, [0.1, 0.1, 0.3, 0.5]),
            (13, [0.25, 1.0 / 6.0, 0.75, 5.0 / 6.0]),
        ] {
            let mut graph = GraphBuilder::new(opset);
            let x = graph.input("x", DType::F32, dims![1, 2, 2]);
            let y = graph.node("Softmax", &[x]).attr("axis", 1).output();
            graph.output("y", y);
            let outputs = run(&graph, &[Tensor::from_slice([1, 2, 2], &input).unwrap()]).unwrap();
            assert_close(&outputs[0], &[1, 2, 2], &expected, 1e-6);
        }
    }
}
