//! `If`, `Loop` and `Scan`.

use coreloom_abi::{DType, Result, Tensor};
use coreloom_graph::{Graph, Value};

use super::emit::{Emitter, Val};
use super::site::Site;
use super::{refuse, refuse_if};

pub fn branch<'e>(site: &Site<'e>) -> Result<Vec<Val<'e>>> {
    let arm = |name| site.emitter().graph(&[], || site.inline(name, &[]));
    either(site.input(0)?, arm("then_branch")?, arm("else_branch")?)
}

fn either(condition: Val, yes: Graph, no: Graph) -> Result<Vec<Val>> {
    let count = yes.outputs.len();
    if count != no.outputs.len() {
        return refuse("its branches have different numbers of outputs");
    }
    let node = condition.node("If").attr("then_branch", yes);
    Ok(node.attr("else_branch", no).outputs(count))
}

/// The loop's inputs, and what it stacks.
pub struct Loop<'e> {
    pub trips: Option<Val<'e>>,
    pub condition: Option<Val<'e>>,
    pub states: Vec<Val<'e>>,
    /// For each stacked output, its value after no trips.
    pub empty_stacks: Vec<Val<'e>>,
}

impl<'e> Loop<'e> {
    /// `body` maps the trip's number, the condition and the states to the next condition, the next
    /// states and the items to stack. Gives the last states and the stacks.
    pub fn emit(
        self,
        emitter: &'e Emitter,
        body: impl FnOnce(&[Val<'e>]) -> Result<Vec<Val<'e>>>,
    ) -> Result<Vec<Val<'e>>> {
        let inputs: Vec<_> = (0..2 + self.states.len())
            .map(|_| emitter.fresh())
            .collect();
        let body = emitter.graph(&inputs, || body(&inputs))?;
        let count = self.states.len() + self.empty_stacks.len();
        if body.outputs.len() != 1 + count {
            return refuse("its body has too few outputs");
        }
        let [trips, condition] = [self.trips, self.condition].map(|it| it.map(Val::scalar));
        let states: Vec<_> = self.states.iter().copied().map(Some).collect();
        let run = || {
            let node = emitter.node("Loop", &[]).optional(&[trips, condition]);
            Ok(node.optional(&states).attr("body", body).outputs(count))
        };
        if self.empty_stacks.is_empty() {
            return run();
        }
        // After no trips, rten would give no stacks at all.
        let yes = emitter.val(1);
        let has_trips = trips.map_or(yes, |trips| trips.zip("Greater", 0));
        let skip = || Ok([self.states, self.empty_stacks].concat());
        let enters = has_trips.zip("And", condition.unwrap_or(yes));
        either(enters, emitter.graph(&[], run)?, emitter.graph(&[], skip)?)
    }
}

/// Stacks of none of the body's outputs from `first` on. An open dimension is taken as 0.
fn empty_stacks<'e>(site: &Site<'e>, first: usize) -> Result<Vec<Val<'e>>> {
    let body = site.body("body")?;
    let empty = |item: &Value| {
        let dims = item.shape.iter().flatten();
        let sizes = dims.map(|dim| dim.fixed().unwrap_or(0));
        let shape: Vec<usize> = std::iter::once(0).chain(sizes).collect();
        let tensor = Tensor::from_bytes(item.dtype().unwrap_or(DType::F32), shape, &[])?;
        Ok(site.emitter().constant(tensor))
    };
    let items = body.outputs.iter().skip(first);
    items.map(|&id| empty(&body[id])).collect()
}

pub fn repeat<'e>(site: &Site<'e>) -> Result<Vec<Val<'e>>> {
    let states = (2..site.inputs.len()).map(|position| site.input(position));
    let states = states.collect::<Result<Vec<_>>>()?;
    let header = Loop {
        trips: site.optional(0),
        condition: site.optional(1),
        empty_stacks: empty_stacks(site, 1 + states.len())?,
        states,
    };
    header.emit(site.emitter(), |inputs| site.inline("body", inputs))
}

pub fn scan<'e>(site: &Site<'e>) -> Result<Vec<Val<'e>>> {
    refuse_if(site.node.opset < 9, "the form of opset 8")?;
    let inputs = (0..site.inputs.len()).map(|position| site.input(position));
    let mut states = inputs.collect::<Result<Vec<_>>>()?;
    let scanned = usize::try_from(site.required_int("num_scan_inputs")?).unwrap_or(0);
    if !(1..=states.len()).contains(&scanned) {
        return refuse("`num_scan_inputs` does not match its inputs");
    }
    let sources = states.split_off(states.len() - scanned);
    let setting = |name: &str, position: usize| -> Result<i64> {
        let list = site.node.ints(name)?.unwrap_or_default();
        Ok(list.get(position).copied().unwrap_or(0))
    };
    let (carried, trips) = (
        states.len(),
        sources[0].size(setting("scan_input_axes", 0)?),
    );
    let header = Loop {
        trips: Some(trips),
        condition: None,
        empty_stacks: empty_stacks(site, carried)?,
        states,
    };
    let mut outputs = header.emit(site.emitter(), |inputs| {
        let (trip, mut arguments) = (inputs[0], inputs[2..].to_vec());
        for (position, source) in sources.iter().enumerate() {
            let backwards = setting("scan_input_directions", position)? != 0;
            let index = if backwards { trips - 1 - trip } else { trip };
            arguments.push(source.gather(setting("scan_input_axes", position)?, index));
        }
        Ok([vec![inputs[1]], site.inline("body", &arguments)?].concat())
    })?;
    let body = site.body("body")?;
    for (position, stack) in outputs[carried..].iter_mut().enumerate() {
        if setting("scan_output_directions", position)? != 0 {
            *stack = stack.reverse(0);
        }
        let item = &body[body.outputs[carried + position]];
        *stack = move_first_axis(*stack, item, setting("scan_output_axes", position)?)?;
    }
    Ok(outputs)
}

fn move_first_axis<'e>(stack: Val<'e>, item: &Value, axis: i64) -> Result<Val<'e>> {
    if axis == 0 {
        return Ok(stack);
    }
    let Some(rank) = item.rank().map(|rank| rank as i64 + 1) else {
        return refuse("the rank of a scanned output is unknown");
    };
    let mut order: Vec<i64> = (1..rank).collect();
    order.insert(axis.rem_euclid(rank) as usize, 0);
    Ok(stack.transpose(order))
}
