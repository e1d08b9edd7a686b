//! A core's arithmetic, as the default device gets it out of one small matrix product.

use coreloom_abi::import::{Instance, Program};
use coreloom_abi::{DType, Machine, Result, Setting, Tensor, run_alone};
use coreloom_graph::GraphBuilder;

use super::Work;

/// Large enough to hide the cost of a request, and small enough for most L2 caches.
const ROWS: usize = 192;
const WIDTH: usize = 256;

#[derive(Clone)]
pub(super) struct Product {
    program: Program,
    left: [Tensor<'static>; 1],
}

impl Product {
    pub fn compile(device: &Instance, machine: &Machine) -> Result<Self> {
        // Varied bits, because a core that multiplies zeros draws less power and runs faster.
        let mut random = fastrand::Rng::with_seed(0);
        let mut matrix = |rows: usize| {
            let elements = (0..rows * WIDTH).map(|_| random.f32() - 0.5);
            Tensor::new([rows, WIDTH], elements.collect())
        };
        let mut graph = GraphBuilder::new(17);
        let left = graph.input("left", DType::F32, vec![ROWS.into(), WIDTH.into()]);
        let right = graph.tensor(matrix(WIDTH)?);
        let product = graph.op("MatMul", &[left, right]);
        graph.output("product", product);
        let setting = Setting::new(machine.clone());
        let product = Self {
            program: device.compile_program(graph.build()?.to_model(), &setting)?,
            left: [matrix(ROWS)?],
        };
        product.run(&mut Vec::new())?;
        Ok(product)
    }

    /// One thread's share: the same product, over and over.
    pub fn work(&self) -> Work {
        let (product, mut scratch) = (self.clone(), Vec::new());
        Box::new(move || {
            let result = product.run(&mut scratch);
            result.expect("the same request has succeeded before");
            (2 * ROWS * WIDTH * WIDTH) as u64
        })
    }

    fn run(&self, scratch: &mut Vec<u8>) -> Result<()> {
        let mut request = self.program.begin(&self.left, |_| true)?;
        run_alone(&mut request, scratch).map(drop)
    }
}
