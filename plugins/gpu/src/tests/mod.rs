//! Small graphs on the GPU, against the `cpu` device.

mod exit;
mod kernels;
mod plans;
mod requests;

use std::io::Write;
use std::sync::{Arc, LazyLock};

use coreloom_abi::{DType, Result, Tensor};
use coreloom_cpu::shared::Routine;
use coreloom_graph::{Dim, GraphBuilder, ValueId};

use crate::hardware::Context;
use crate::plan::Limits;
use crate::query;
use crate::session::Loaded;

/// Those of a large card, but for a grid so narrow that most dispatches need both of its axes.
const LIMITS: Limits = Limits {
    tensor_bytes: 64 << 20,
    workgroups_per_axis: 50,
    busy_workgroups: 4,
    large_tiles: true,
};

/// A context of its own. Without an adapter it says that the test is left out, unless
/// `CORELOOM_REQUIRE_GPU` is set.
fn open() -> Option<Context> {
    let context = Context::open(None, 0).inspect_err(|error| {
        assert!(
            std::env::var_os("CORELOOM_REQUIRE_GPU").is_none(),
            "{error}"
        );
        // The harness would hide what `eprintln` writes.
        let test = std::thread::current().name().unwrap_or_default().to_owned();
        _ = writeln!(std::io::stderr(), "LEFT OUT: {test}, since {error}");
    });
    context.ok()
}

/// The context that tests share, so that they share shaders.
fn gpu() -> Option<Arc<Context>> {
    static SHARED: LazyLock<Option<Arc<Context>>> = LazyLock::new(|| {
        let mut context = Context::open(None, 0).ok()?;
        context.limits = LIMITS;
        Some(Arc::new(context))
    });
    SHARED.clone().or_else(|| open().map(Arc::new))
}

/// Seeded floats between -1 and 1.
fn random(shape: &[usize], seed: usize) -> Tensor<'static> {
    let mut rng = fastrand::Rng::with_seed(seed as u64);
    let elements = (0..shape.iter().product()).map(|_| 2.0 * rng.f32() - 1.0);
    Tensor::new(shape, elements.collect()).unwrap()
}

/// A graph, with inputs for it. Their sizes are open, so it takes others too.
struct Case {
    graph: GraphBuilder,
    inputs: Vec<Tensor<'static>>,
    seed: usize,
}

impl Case {
    fn new() -> Self {
        Self {
            graph: GraphBuilder::new(20),
            inputs: Vec::new(),
            seed: 0,
        }
    }

    fn given(&mut self, tensor: Tensor<'static>) -> ValueId {
        let (name, dims) = (
            format!("x{}", self.inputs.len()),
            vec![Dim::Unknown; tensor.shape().len()],
        );
        let id = self.graph.input(&name, tensor.dtype(), dims);
        self.inputs.push(tensor);
        id
    }

    fn input(&mut self, shape: &[usize]) -> ValueId {
        self.seed += 1;
        self.given(random(shape, self.seed))
    }

    fn weight(&mut self, shape: &[usize]) -> ValueId {
        self.seed += 1;
        self.graph.tensor(random(shape, self.seed))
    }

    fn op(&mut self, op: &str, inputs: &[ValueId]) -> ValueId {
        self.graph.op(op, inputs)
    }

    /// An operator whose further inputs are lists of integers.
    fn with_lists(&mut self, op: &str, input: ValueId, lists: &[&[i64]]) -> ValueId {
        let lists = lists.iter().map(|list| self.graph.ints(list));
        let inputs = Vec::from_iter([input].into_iter().chain(lists));
        self.graph.op(op, &inputs)
    }

    fn transpose(&mut self, input: ValueId, axes: &[i64]) -> ValueId {
        self.graph
            .node("Transpose", &[input])
            .attr("perm", axes)
            .output()
    }

    fn output(&mut self, id: ValueId) {
        self.graph.output(&format!("y{}", id.0), id);
    }

    fn load(&self, context: &Arc<Context>) -> Result<Loaded> {
        let graph = self.graph.build()?;
        assert_eq!(query::refusals(&graph)?, []);
        Loaded::new(context.clone(), graph, None)
    }

    fn on_cpu(&self, inputs: &[Tensor<'_>]) -> Vec<Tensor<'static>> {
        let routine = Routine::new(self.graph.build().unwrap()).unwrap();
        routine.run(inputs.to_vec()).unwrap()
    }

    /// Runs twice, since the second run finds its buffers used.
    #[track_caller]
    fn check(&self, context: &Arc<Context>) {
        let model = self.load(context).unwrap();
        let [first, second] = [(); 2].map(|()| run(&model, &self.inputs).unwrap());
        assert_close(&first, &self.on_cpu(&self.inputs));
        assert_eq!(first, second);
    }
}

fn run(model: &Loaded, inputs: &[Tensor<'_>]) -> Result<Vec<Tensor<'static>>> {
    model.run(inputs, |_| None)
}

/// Floats may be off by 2e-5 of the largest in their output.
#[track_caller]
fn assert_close(found: &[Tensor<'_>], expected: &[Tensor<'_>]) {
    assert_eq!(format!("{found:?}"), format!("{expected:?}"));
    for (output, (found, expected)) in found.iter().zip(expected).enumerate() {
        if found.dtype() != DType::F32 {
            assert_eq!(found, expected, "output {output}");
            continue;
        }
        let [found, expected] = [found, expected].map(|it| it.as_slice::<f32>().unwrap());
        let sizes = expected.iter().map(|x| x.abs()).filter(|x| x.is_finite());
        let tolerance = 2e-5 * sizes.fold(0.0, f32::max);
        for (at, (a, b)) in found.iter().zip(expected).enumerate() {
            let is_close = a == b || (a - b).abs() <= tolerance || a.is_nan() && b.is_nan();
            assert!(is_close, "element {at} of output {output} is {a}, not {b}");
        }
    }
}
