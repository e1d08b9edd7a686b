//! A compiled model, with the plans and arenas that it keeps between requests.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use coreloom_abi::{Budget, DType, Error, Result, Tensor};

use crate::memory::Block;
use crate::plan::{Flow, Stage};
use crate::request::Request;

/// The most that the plans for recent shapes take together. The newest is kept whatever its size.
const PLAN_CACHE_BYTES: usize = 8 << 20;
const PLAN_CACHE_ENTRIES: usize = 64;

type Shapes = Vec<Vec<usize>>;

pub struct Program {
    pub flow: Flow,
    /// The types that the operators were built for.
    input_types: Vec<DType>,
    weight_bytes: u64,
    /// The most recently used first.
    plans: Mutex<VecDeque<(Shapes, Arc<Stage>)>>,
    arenas: Mutex<Vec<Block>>,
}

/// The lists are valid whenever they are unlocked, so a panic elsewhere does not spoil them.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Program {
    pub fn new(flow: Flow, input_types: Vec<DType>, weight_bytes: u64) -> Self {
        Self {
            flow,
            input_types,
            weight_bytes,
            plans: Mutex::default(),
            arenas: Mutex::default(),
        }
    }

    /// Plans for inputs of these shapes, without the cache.
    pub fn plan(&self, shapes: &[Vec<usize>]) -> Result<Stage> {
        if shapes.len() != self.input_types.len() {
            let (given, wanted) = (shapes.len(), self.input_types.len());
            return Err(Error::invalid_input(format!(
                "{given} inputs were given for {wanted}"
            )));
        }
        let types = self.input_types.iter().copied();
        self.flow
            .plan(&types.zip(shapes.to_vec()).collect::<Vec<_>>())
    }

    pub fn first_stage(&self, inputs: &[Tensor<'_>]) -> Result<Arc<Stage>> {
        if !inputs
            .iter()
            .map(Tensor::dtype)
            .eq(self.input_types.iter().copied())
        {
            let message = format!(
                "the inputs are {inputs:?}, and the model takes {:?}",
                self.input_types
            );
            return Err(Error::invalid_input(message));
        }
        let mut plans = lock(&self.plans);
        let fits = |shapes: &Shapes| shapes.iter().eq(inputs.iter().map(Tensor::shape));
        let found = plans.iter().position(|(shapes, _)| fits(shapes));
        if let Some(entry) = found.and_then(|position| plans.remove(position)) {
            plans.push_front(entry);
            return Ok(plans[0].1.clone());
        }
        drop(plans);

        let shapes: Shapes = inputs.iter().map(|input| input.shape().to_vec()).collect();
        let stage = Arc::new(self.plan(&shapes)?);
        let mut plans = lock(&self.plans);
        plans.push_front((shapes, stage.clone()));
        let mut bytes = 0;
        let within = plans
            .iter()
            .take(PLAN_CACHE_ENTRIES)
            .take_while(|(_, stage)| {
                bytes += stage.size_bytes();
                bytes <= PLAN_CACHE_BYTES
            });
        let keep = within.count().max(1);
        plans.truncate(keep);
        Ok(stage)
    }

    /// An arena of at least `bytes`. The one that was used last is the likeliest to be in cache.
    pub fn take_arena(&self, bytes: usize, budget: &dyn Budget) -> Result<Block> {
        // One that does not fit is dropped, so there are never more than requests at once.
        let idle = lock(&self.arenas).pop();
        if let Some(arena) = idle.filter(|arena| arena.len() >= bytes)
            && budget.try_reserve(arena.len() as u64)
        {
            return Ok(arena);
        }
        // With room to spare, a slightly larger request need not fault in a new one.
        if budget.try_reserve(Block::roomy(bytes) as u64) {
            return Block::new(Block::roomy(bytes));
        }
        budget.reserve(bytes as u64)?;
        Block::new(bytes)
    }

    pub fn return_arena(&self, arena: Option<Block>) {
        lock(&self.arenas).extend(arena);
    }
}

impl coreloom_abi::Program for Program {
    fn begin<'a>(
        &'a self,
        inputs: Vec<Tensor<'a>>,
        budget: &'a dyn Budget,
    ) -> Result<Box<dyn coreloom_abi::Request + 'a>> {
        Ok(Box::new(Request::new(self, inputs, budget)?))
    }

    fn weight_bytes(&self) -> u64 {
        self.weight_bytes
    }

    fn idle_bytes(&self) -> u64 {
        lock(&self.arenas)
            .iter()
            .map(|arena| arena.len() as u64)
            .sum()
    }

    fn trim(&self) {
        lock(&self.arenas).clear();
    }
}

#[cfg(test)]
mod tests {
    use coreloom_graph::{GraphBuilder, dims};
    use coreloom_kernels::{Isa, Kernels};

    use super::*;
    use crate::compile::{self, Purpose};
    use crate::plan::Target;
    use crate::request::run_here;

    /// A chain of so many `Softmax`es, after a request of every shape up to `most`.
    fn after_many_shapes(nodes: usize, most: [usize; 2]) -> Program {
        let mut graph = GraphBuilder::new(17);
        let x = graph.input("x", DType::F32, dims!["rows", "columns"]);
        let y = (0..nodes).fold(x, |x, _| graph.op("Softmax", &[x]));
        graph.output("y", y);
        let target = Target {
            kernels: Kernels::up_to(Isa::Portable),
            l2_bytes: 1 << 20,
            cores: 1,
        };
        let program = compile::program(graph.build().unwrap(), target, Purpose::Run, None, true);
        let (program, zeros) = (program.unwrap(), vec![0f32; most[0] * most[1]]);
        for shape in (1..=most[0]).flat_map(|rows| (1..=most[1]).map(move |it| [rows, it])) {
            let x = Tensor::from_slice(shape, &zeros[..shape[0] * shape[1]]).unwrap();
            run_here(&program, vec![x]).unwrap();
        }
        program
    }

    #[test]
    fn what_is_kept_levels_off_however_many_shapes_come() {
        let program = after_many_shapes(2, [40, 40]);
        assert_eq!(lock(&program.plans).len(), PLAN_CACHE_ENTRIES);
        assert_eq!(lock(&program.arenas).len(), 1);
    }

    #[test]
    fn large_plans_are_kept_only_within_their_bytes() {
        let program = after_many_shapes(500, [5, 6]);
        let plans = lock(&program.plans);
        let bytes: usize = plans.iter().map(|(_, stage)| stage.size_bytes()).sum();
        assert!(plans.len() < 5 * 6);
        assert!((PLAN_CACHE_BYTES / 2..=PLAN_CACHE_BYTES).contains(&bytes));
    }
}
