//! A compiled model, which runs its steps one after another on the thread that enters it.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use coreloom_abi::{Error, Program, Result, Run, Session, Tensor, Upload, run_alone};

use crate::{Fault, Simulated, taking};

pub struct Loaded {
    program: Box<dyn Program>,
    options: Simulated,
    runs: AtomicU64,
}

impl Loaded {
    pub fn new(program: Box<dyn Program>, options: Simulated) -> Self {
        Self {
            program,
            options,
            runs: AtomicU64::new(0),
        }
    }

    /// Computes from the device's own copies of the inputs, where it has them.
    fn answer(&self, run: &Run) -> Result<Vec<Tensor<'static>>> {
        let (mut inputs, mut upload_ms) = (run.inputs().to_vec(), 0.0);
        for (index, input) in inputs.iter_mut().enumerate() {
            match run.uploaded::<Tensor<'static>>(index) {
                Some(copy) => *input = copy.clone(),
                None => upload_ms = self.options.upload_ms,
            }
        }
        taking(upload_ms + self.options.run_ms, || self.compute(inputs))
    }

    fn compute(&self, inputs: Vec<Tensor<'_>>) -> Result<Vec<Tensor<'static>>> {
        let mut request = self.program.begin(inputs, &|_: u64| true)?;
        run_alone(&mut *request, &mut Vec::new())
    }
}

impl Session for Loaded {
    fn start(&self, run: Run) {
        let earlier = self.runs.fetch_add(1, Relaxed);
        let compute = || self.answer(&run);
        let outputs = match self.options.fault {
            Some(Fault::Hang { after }) if earlier >= after => return std::mem::forget(run),
            Some(Fault::Fail { after }) if earlier >= after => {
                Err(Error::new("the device was lost, as its `fault` says"))
            }
            Some(Fault::Wrong { by }) => {
                compute().and_then(|all| all.into_iter().map(|it| shifted(it, by)).collect())
            }
            _ => compute(),
        };
        run.finish(outputs);
    }

    fn concurrency(&self) -> usize {
        self.options.concurrency()
    }

    fn weight_bytes(&self) -> u64 {
        self.program.weight_bytes()
    }

    fn upload(&self, tensor: &Tensor<'_>) -> Result<Option<Upload>> {
        let copy = Tensor::from_bytes(tensor.dtype(), tensor.shape(), tensor.as_bytes())?;
        Ok(Some(Arc::new(copy)))
    }
}

/// `tensor` with `by` added to each element, if it is of float32.
fn shifted(tensor: Tensor<'static>, by: f32) -> Result<Tensor<'static>> {
    match tensor.as_slice::<f32>() {
        Ok(elements) => Tensor::new(tensor.shape(), elements.iter().map(|x| x + by).collect()),
        Err(_) => Ok(tensor),
    }
}
