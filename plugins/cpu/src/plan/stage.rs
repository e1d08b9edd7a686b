//! Driving the operators, and what comes of it: a stretch of loops and the memory that they need.

use coreloom_abi::{DType, Error, Result};
use coreloom_graph::ValueId;
use coreloom_kernels::Kernels;

use super::planner::Storage;
use super::{
    Bound, BufferId, Buffers, Inputs, Operator, Planner, Target, Task, View, Weight, arena,
    checked_bytes,
};
use crate::memory::{Block, with_scratch};

/// The most time and bytes that one operator may spend on running while planning.
const FOLD_NANOSECONDS: u64 = 20_000;
const FOLD_BYTES: usize = 64 << 10;

/// The most bytes that all the operators of a stage may make that way, outside the memory budget.
const STAGE_FOLD_BYTES: usize = 64 << 20;

/// The loops of a stage, which are made before the budget is asked. They would run for minutes.
const MAX_TASKS: usize = 1 << 21;

/// Scratch up to this size belongs to the workers. Any larger counts as the request's memory.
const FREE_SCRATCH_BYTES: usize = 4 << 20;

/// A graph as operators.
pub struct Flow {
    pub target: Target,
    pub instructions: Vec<Instruction>,
    /// By value id, the constants that operators read as ordinary inputs.
    pub weights: Vec<Option<Weight>>,
    pub inputs: Vec<ValueId>,
    pub outputs: Vec<ValueId>,
}

pub struct Instruction {
    pub op: String,
    /// How errors name the node.
    pub node: String,
    pub operator: Operator,
    pub inputs: Vec<Option<ValueId>>,
    /// Each with its type in the graph, which its readers were built for.
    pub outputs: Vec<Option<(ValueId, Option<DType>)>>,
}

impl Instruction {
    /// A malformed node can give a type other than the one that the graph says.
    fn check(&self, views: &[View]) -> Result<()> {
        for (position, output) in self.outputs.iter().enumerate() {
            match (output, views.get(position)) {
                (Some(_), None) => {
                    return Err(Error::new("it has more outputs than the operator gives"));
                }
                (Some((_, Some(stated))), Some(View { dtype, .. })) if dtype != stated => {
                    return Err(Error::new(format!(
                        "output {position} is {dtype}, not {stated}"
                    )));
                }
                _ => {}
            }
        }
        Ok(())
    }
}

/// The loops up to the outputs, or up to an operator that needs their results to plan.
pub struct Stage {
    pub tasks: Vec<Task>,
    pub arena_bytes: usize,
    /// The largest scratch area, if it counts as the request's.
    scratch_bytes: usize,
    pub(super) storage: Vec<Storage>,
    pub(super) buffers: Buffers,
    /// The offsets of the buffers that lie in the arena.
    pub(super) offsets: Vec<(BufferId, usize)>,
    end: End,
}

enum End {
    /// Each is the whole of a buffer of its own, outside the arena.
    Outputs(Vec<View>),
    /// The instruction to go on from, the values so far, and the buffers that are read again.
    Resume(usize, Vec<Option<View>>, Vec<BufferId>),
}

impl Flow {
    /// The first stage for inputs of these types and shapes. It serves every such request.
    pub fn plan(&self, inputs: &[(DType, Vec<usize>)]) -> Result<Stage> {
        let mut planner = Planner::new(self.target);
        let mut values = vec![None; self.weights.len()];
        for (position, (id, (dtype, shape))) in self.inputs.iter().zip(inputs).enumerate() {
            checked_bytes(*dtype, shape)?;
            values[id.0] = Some(planner.add(Storage::Input(position), *dtype, shape));
        }
        self.plan_from(0, planner, values)
    }

    /// The stage after one that has run, unless that was the last. The inputs must outlive it.
    pub fn resume(&self, stage: &Stage, bound: &Bound) -> Option<Result<Stage>> {
        let End::Resume(next, values, live) = &stage.end else {
            return None;
        };
        let mut planner = Planner::new(self.target);
        planner.buffers = bound.buffers.clone();
        planner.storage = vec![Storage::Absent; stage.storage.len()];
        for &BufferId(buffer) in live {
            let known = bound.blocks[buffer].clone().map(Storage::Known);
            planner.storage[buffer] = known.unwrap_or_else(|| stage.storage[buffer].clone());
        }
        Some(self.plan_from(*next, planner, values.clone()))
    }

    /// The node that needs values before planning can go on, if the stage ends at one.
    pub fn waiting_node(&self, stage: &Stage) -> Option<&str> {
        match stage.end {
            End::Resume(next, ..) => Some(&self.instructions[next].node),
            End::Outputs(_) => None,
        }
    }

    fn plan_from(
        &self,
        first: usize,
        mut planner: Planner,
        mut values: Vec<Option<View>>,
    ) -> Result<Stage> {
        for (position, instruction) in self.instructions.iter().enumerate().skip(first) {
            let mut view =
                |id: &Option<ValueId>| id.map(|id| self.view(id, &mut planner, &mut values));
            let inputs = Inputs(instruction.inputs.iter().map(&mut view).collect());
            match planner.apply(instruction, &inputs) {
                Ok(outputs) => {
                    for (id, view) in instruction.outputs.iter().zip(outputs) {
                        id.inspect(|(id, _)| values[id.0] = Some(view));
                    }
                }
                // With no loop before it, an operator can still be waiting for the request's inputs.
                Err(_)
                    if planner.needs_value && (position > first || !planner.has_all_values()) =>
                {
                    let later = self.instructions[position..].iter();
                    let read = later
                        .flat_map(|next| next.inputs.iter().flatten())
                        .chain(&self.outputs);
                    planner.used = read
                        .filter_map(|id| Some(values[id.0].as_ref()?.buffer))
                        .collect();
                    planner.keep_used_until(usize::MAX);
                    let live = planner.used.clone();
                    return Ok(planner.finish(End::Resume(position, values, live)));
                }
                Err(error) => return Err(error.context(&instruction.node)),
            }
        }
        planner.label = "Output".into();
        let mut outputs = Vec::new();
        for &id in &self.outputs {
            let view = self.view(id, &mut planner, &mut values);
            outputs.push(planner.standalone(&view)?);
        }
        Ok(planner.finish(End::Outputs(outputs)))
    }

    fn view(&self, id: ValueId, planner: &mut Planner, values: &mut [Option<View>]) -> View {
        let view = values[id.0].get_or_insert_with(|| {
            let weight = self.weights[id.0].as_ref();
            planner.weight(weight.expect("a value is computed before it is read"))
        });
        view.clone()
    }
}

impl Planner {
    /// Plans one operator. If it fails, it leaves nothing behind.
    fn apply(&mut self, instruction: &Instruction, inputs: &Inputs) -> Result<Vec<View>> {
        let (first_buffer, first_task) = (self.storage.len(), self.tasks.len());
        self.used.clear();
        self.used.extend(inputs.iter().map(|view| view.buffer));
        self.label.clone_from(&instruction.op);
        let outputs = (instruction.operator)(self, inputs).and_then(|outputs| {
            instruction.check(&outputs)?;
            match self.tasks.len() <= MAX_TASKS {
                true => Ok(outputs),
                false => Err(Error::invalid_input(format!(
                    "the request takes more than the limit of {MAX_TASKS} loops"
                ))),
            }
        });
        if outputs.is_err() {
            self.undo(first_buffer, first_task);
        } else if self.tasks.len() > first_task {
            let (asked, here) = (
                self.target.kernels,
                Kernels::up_to(self.target.kernels.isa()),
            );
            match self.is_worth_folding(first_buffer, first_task) {
                // Another machine's kernels cannot run, so it is planned again with this one's.
                true if asked != here => {
                    self.undo(first_buffer, first_task);
                    self.target.kernels = here;
                    let outputs = self.apply(instruction, inputs);
                    self.target.kernels = asked;
                    return outputs;
                }
                true => self.fold(first_buffer, first_task)?,
                false => self.keep_used_until(self.tasks.len()),
            }
        }
        outputs
    }

    fn undo(&mut self, first_buffer: usize, first_task: usize) {
        self.tasks.truncate(first_task);
        self.storage.truncate(first_buffer);
        self.copies.retain(|_, copy| copy.buffer.0 < first_buffer);
    }

    fn has_all_values(&self) -> bool {
        !self
            .storage
            .iter()
            .any(|storage| matches!(storage, Storage::Input(_)))
    }

    fn is_worth_folding(&self, first_buffer: usize, first_task: usize) -> bool {
        let mut new_bytes = 0usize;
        let all_known = self
            .used
            .iter()
            .all(|buffer| match &self.storage[buffer.0] {
                Storage::Work { bytes, .. } => {
                    new_bytes = new_bytes.saturating_add(*bytes);
                    buffer.0 >= first_buffer
                }
                storage => matches!(storage, Storage::Known(_)),
            });
        let time = self.tasks[first_task..].iter().map(Task::nanoseconds);
        let most_bytes = FOLD_BYTES.min(STAGE_FOLD_BYTES - self.folded_bytes);
        all_known && new_bytes <= most_bytes && time.sum::<u64>() <= FOLD_NANOSECONDS
    }

    /// Runs the current operator's loops now, which makes its results known.
    fn fold(&mut self, first_buffer: usize, first_task: usize) -> Result<()> {
        for buffer in first_buffer..self.storage.len() {
            if let Storage::Work { bytes, .. } = self.storage[buffer] {
                self.store(BufferId(buffer), Storage::Known(Block::new(bytes)?));
                self.folded_bytes += bytes;
            }
        }
        let mut tasks = self.tasks.drain(first_task..);
        tasks.try_for_each(|task| task.run_here(&self.buffers))
    }

    fn keep_used_until(&mut self, end: usize) {
        for buffer in &self.used {
            if let Storage::Work { tasks, .. } = &mut self.storage[buffer.0] {
                tasks.end = end;
            }
        }
    }

    /// `view` as the whole of a buffer that loops write, copied there if it is anything else.
    fn standalone(&mut self, view: &View) -> Result<View> {
        let storage = &self.storage[view.buffer.0];
        let whole = matches!(storage, Storage::Work { bytes, .. } if *bytes as u64 == view.bytes());
        if whole && view.is_dense() {
            return Ok(view.clone());
        }
        self.used = vec![view.buffer];
        let copy = self.tensor(view.dtype, &view.shape)?;
        self.copy(view, &copy);
        self.keep_used_until(self.tasks.len());
        Ok(copy)
    }

    fn finish(self, end: End) -> Stage {
        let is_output = |buffer| matches!(&end, End::Outputs(views) if views.iter().any(|v| v.buffer == buffer));
        let (mut ids, mut sizes) = (Vec::new(), Vec::new());
        for (buffer, storage) in (0..).map(BufferId).zip(&self.storage) {
            if let Storage::Work { bytes, tasks } = storage
                && !is_output(buffer)
            {
                ids.push(buffer);
                sizes.push((*bytes, tasks.clone()));
            }
        }
        let (offsets, arena_bytes) = arena::lay_out(&sizes);
        let scratches = self.tasks.iter().map(|task| task.scratch_bytes);
        Stage {
            scratch_bytes: scratches
                .filter(|&bytes| bytes > FREE_SCRATCH_BYTES)
                .max()
                .unwrap_or(0),
            tasks: self.tasks,
            arena_bytes,
            storage: self.storage,
            buffers: self.buffers,
            offsets: ids.into_iter().zip(offsets).collect(),
            end,
        }
    }
}

impl Task {
    /// Runs the whole loop on this thread.
    pub fn run_here(&self, buffers: &Buffers) -> Result<()> {
        with_scratch(self.scratch_bytes, |scratch| {
            (self.body)(buffers, 0..self.work.units, scratch)
        })
    }
}

impl Stage {
    pub fn output_bytes(&self) -> u64 {
        self.outputs()
            .iter()
            .map(View::bytes)
            .fold(0, u64::saturating_add)
    }

    /// All that a request needs for the stage.
    pub fn working_bytes(&self) -> u64 {
        self.bytes_outside_arena()
            .saturating_add(self.arena_bytes as u64)
    }

    pub fn bytes_outside_arena(&self) -> u64 {
        self.output_bytes()
            .saturating_add(self.scratch_bytes as u64)
    }

    /// About what keeping the stage costs. Weights, which it shares, count as small.
    pub fn size_bytes(&self) -> usize {
        let own = |storage: &Storage| match storage {
            Storage::Known(block) => block.len().min(FOLD_BYTES),
            _ => 0,
        };
        self.storage
            .iter()
            .map(|storage| 192 + own(storage))
            .sum::<usize>()
            + 768 * self.tasks.len()
    }

    /// None, unless this is the last stage.
    pub fn outputs(&self) -> &[View] {
        match &self.end {
            End::Outputs(views) => views,
            End::Resume(..) => &[],
        }
    }
}

#[cfg(test)]
mod tests {
    use coreloom_abi::Machine;

    use super::*;
    use crate::plan::Cost;

    /// Plans `count` operators, each of which makes a tensor and emits some loops.
    fn plan(count: usize, bytes: usize, loops: usize) -> Result<Stage> {
        let instruction = |_| Instruction {
            op: String::new(),
            node: String::new(),
            operator: Box::new(move |planner, _| {
                let output = planner.tensor(DType::U8, &[bytes])?;
                (0..loops).for_each(|_| planner.emit(1, Cost::default(), 0, |_, _, _| Ok(())));
                Ok(vec![output])
            }),
            inputs: Vec::new(),
            outputs: Vec::new(),
        };
        let flow = Flow {
            target: crate::device::target(&Machine::flat(1))?,
            instructions: (0..count).map(instruction).collect(),
            weights: Vec::new(),
            inputs: Vec::new(),
            outputs: Vec::new(),
        };
        flow.plan(&[])
    }

    #[test]
    fn only_so_much_is_computed_while_planning() {
        let stage = plan(STAGE_FOLD_BYTES / FOLD_BYTES + 3, FOLD_BYTES, 1);
        assert_eq!(stage.unwrap().tasks.len(), 3);
    }

    #[test]
    fn a_stage_of_too_many_loops_is_refused() {
        let error = plan(1000, 2 * FOLD_BYTES, MAX_TASKS / 999).err().unwrap();
        assert!(error.message.contains("loops"), "{error}");
    }
}
