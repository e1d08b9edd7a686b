//! One request: stepping through the loops of its stages.

use std::ops::Range;
use std::sync::Arc;

use coreloom_abi::{Budget, Progress, Result, Step, Tensor};

use crate::memory::Block;
use crate::plan::{Bound, Stage};
use crate::program::Program;

/// A loop this short is done before another worker would have heard of it.
pub const INLINE_NANOSECONDS: u64 = 1_500;

/// The most that one call of `next` computes, since nothing can preempt it.
const INLINE_TOTAL_NANOSECONDS: u64 = 30_000;

pub struct Request<'a> {
    program: &'a Program,
    budget: &'a dyn Budget,
    stage: Arc<Stage>,
    bound: Bound,
    /// The number of the stage's tasks that have been handed out.
    started: usize,
    /// The first stage's arena, which goes back to the program.
    arena: Option<Block>,
    /// The arenas of later stages that are still in use.
    later: Vec<Block>,
    /// What the budget has granted for arenas that have since been freed.
    spare_bytes: u64,
    inputs: Vec<Tensor<'a>>,
}

impl<'a> Request<'a> {
    pub fn new(
        program: &'a Program,
        inputs: Vec<Tensor<'a>>,
        budget: &'a dyn Budget,
    ) -> Result<Self> {
        let stage = program.first_stage(&inputs)?;
        budget.reserve(stage.bytes_outside_arena())?;
        let arena = program.take_arena(stage.arena_bytes, budget)?;
        // SAFETY: the request keeps the inputs and has the arena to itself.
        let bound = unsafe { stage.bind(&inputs, &arena)? };
        Ok(Self {
            program,
            budget,
            stage,
            bound,
            started: 0,
            arena: Some(arena),
            later: Vec::new(),
            spare_bytes: 0,
            inputs,
        })
    }

    fn enter(&mut self, stage: Stage) -> Result<()> {
        (self.stage, self.bound, self.started) = (Arc::new(stage), Bound::default(), 0);
        let freed = self.later.extract_if(.., |arena| !arena.is_shared());
        self.spare_bytes += freed.map(|arena| arena.len() as u64).sum::<u64>();
        let bytes = self.stage.working_bytes();
        self.budget
            .reserve(bytes.saturating_sub(self.spare_bytes))?;
        self.spare_bytes = self.spare_bytes.saturating_sub(bytes);
        let arena = Block::new(self.stage.arena_bytes)?;
        // SAFETY: the request keeps the inputs, and the arena is new.
        self.bound = unsafe { self.stage.bind(&self.inputs, &arena)? };
        self.later.push(arena);
        Ok(())
    }
}

impl coreloom_abi::Request for Request<'_> {
    fn next(&mut self) -> Result<Progress<'_>> {
        let mut spent = 0;
        loop {
            let Some(task) = self.stage.tasks.get(self.started) else {
                match self.program.flow.resume(&self.stage, &self.bound) {
                    Some(stage) => self.enter(stage?)?,
                    None => {
                        // SAFETY: every loop has run.
                        return unsafe { self.stage.take_outputs(&self.bound) }.map(Progress::Done);
                    }
                }
                continue;
            };
            self.started += 1;
            let time = task.nanoseconds();
            spent += time.min(INLINE_NANOSECONDS) + 100;
            if time > INLINE_NANOSECONDS || spent > INLINE_TOTAL_NANOSECONDS {
                break;
            }
            task.run_here(&self.bound.buffers)?;
        }
        let task = &self.stage.tasks[self.started - 1];
        Ok(Progress::Step(Step::new(
            &task.label,
            task.work,
            task.scratch_bytes,
        )))
    }

    unsafe fn run(&self, units: Range<usize>, scratch: &mut [u8]) -> Result<()> {
        let task = &self.stage.tasks[self.started - 1];
        assert!(units.end <= task.work.units && scratch.len() >= task.scratch_bytes);
        (task.body)(&self.bound.buffers, units, scratch).map_err(|error| error.context(&task.label))
    }
}

impl Drop for Request<'_> {
    fn drop(&mut self) {
        self.program.return_arena(self.arena.take());
    }
}

/// Runs a whole request on this thread.
pub fn run_here(program: &Program, inputs: Vec<Tensor<'_>>) -> Result<Vec<Tensor<'static>>> {
    use coreloom_abi::Request as _;
    let mut request = Request::new(program, inputs, &|_| true)?;
    loop {
        if let Progress::Done(outputs) = request.next()? {
            return Ok(outputs);
        }
        request.stage.tasks[request.started - 1].run_here(&request.bound.buffers)?;
    }
}
