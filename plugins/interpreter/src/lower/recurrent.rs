//! `RNN`, `GRU` and `LSTM`. rten has the plain forms of the last two; the rest become loops.

use coreloom_abi::Result;
use coreloom_graph::Node;

use super::control::Loop;
use super::emit::Val;
use super::site::Site;
use super::{refuse, refuse_if};

const BIAS: usize = 3;
const LENGTHS: usize = 4;
const FIRST_STATE: usize = 5;
const PEEPHOLES: usize = 7;

pub fn lower<'e>(site: &mut Site<'e>) -> Result<Vec<Val<'e>>> {
    let node = site.original;
    // rten would ignore these inputs, and fail on the other kind of GRU only when it runs.
    let is_plain = site.optional(LENGTHS).is_none()
        && site.optional(PEEPHOLES).is_none()
        && (node.is("LSTM") || node.flag_or("linear_before_reset", false)?);
    if is_plain && let Ok(outputs) = site.keep() {
        return Ok(outputs);
    }
    refuse_if(node.flag_or("input_forget", false)?, "`input_forget`")?;
    let batch_first = node.flag_or("layout", false)?;
    if batch_first {
        for position in [0, FIRST_STATE, FIRST_STATE + 1] {
            if let Some(input) = site.optional(position) {
                site.inputs[position] = Some(input.transpose([1, 0, 2]));
            }
        }
    }
    let mut outputs = match node.string_or("direction", "forward")? {
        "forward" => pass(site, 0, false)?,
        "reverse" => pass(site, 0, true)?,
        "bidirectional" => {
            let both = pass(site, 0, false)?.into_iter().zip(pass(site, 1, true)?);
            let join = |(position, (a, b)): (usize, (Val<'e>, _))| {
                a.concat(i64::from(position == 0), &[b])
            };
            both.enumerate().map(join).collect()
        }
        other => return refuse(format!("the direction {other:?} is unknown")),
    };
    if batch_first {
        outputs[0] = outputs[0].transpose([2, 0, 1, 3]);
        (outputs[1..].iter_mut()).for_each(|state| *state = state.transpose([1, 0, 2]));
    }
    Ok(outputs)
}

/// The operator's outputs for one direction.
fn pass<'e>(site: &Site<'e>, direction: usize, backwards: bool) -> Result<Vec<Val<'e>>> {
    let emitter = site.emitter();
    let own = |position| Some(site.optional(position)?.gather(0, direction as i64));
    let weights = |position| -> Result<Val<'e>> {
        let own = site.input(position)?.gather(0, direction as i64);
        Ok(own.transpose([1, 0]))
    };
    let (x, recurrence) = (site.input(0)?, weights(2)?);
    let filled = |value: Val<'e>, shape| value.zip("Expand", shape);
    let batch = x.size(1).zip("Unsqueeze", [0]);
    let lengths = (site.optional(LENGTHS)).unwrap_or_else(|| filled(x.size(0), batch));
    let ordered = |steps: Val<'e>| match backwards {
        true => steps.zip("ReverseSequence", lengths),
        false => steps,
    };
    let no_bias = || filled(emitter.val(0.0), recurrence.size(1) * [2]);
    let [input_bias, state_bias] = own(BIAS).unwrap_or_else(no_bias).split(0);
    let driven = ordered(x).zip("MatMul", weights(1)?) + input_bias;

    let state_shape = batch.concat(0, &[recurrence.size(0).zip("Unsqueeze", [0])]);
    let zeros = filled(emitter.val(0.0), state_shape);
    let states = FIRST_STATE..=FIRST_STATE + usize::from(site.node.is("LSTM"));
    let cell = Cell {
        node: site.original,
        activations: activations(site.original, direction)?,
        clip: site.node.float("clip")?,
        recurrence,
        state_bias,
        peepholes: own(PEEPHOLES),
    };
    let header = Loop {
        trips: Some(x.size(0)),
        condition: None,
        states: states.map(|it| own(it).unwrap_or(zeros)).collect(),
        empty_stacks: vec![zeros.zip("Unsqueeze", [0]).zip("Tile", [0, 1, 1])],
    };
    let mut outputs = header.emit(emitter, |inputs| {
        let (step, states) = (inputs[0], &inputs[2..]);
        let next = cell.step(driven.gather(0, step), states)?;
        let is_live = step.zip("Less", lengths.zip("Unsqueeze", [1]));
        let kept = (next.iter().zip(states)).map(|(&new, &old)| is_live.select(new, old));
        let item = is_live.select(next[0], 0.0);
        Ok([vec![inputs[1]], kept.collect(), vec![item]].concat())
    })?;
    outputs.rotate_right(1);
    outputs[0] = ordered(outputs[0]).zip("Unsqueeze", [1]);
    (outputs[1..].iter_mut()).for_each(|state| *state = state.zip("Unsqueeze", [0]));
    Ok(outputs)
}

/// An operator, with its attributes.
type Activation = (String, Vec<(&'static str, f32)>);

/// Those of one direction. The lists of alphas and betas skip the functions that have none.
fn activations(node: &Node, direction: usize) -> Result<Vec<Activation>> {
    let defaults: &[&str] = match node.op.as_str() {
        "RNN" => &["Tanh"],
        "GRU" => &["Sigmoid", "Tanh"],
        _ => &["Sigmoid", "Tanh", "Tanh"],
    };
    let Some(names) = node.strings("activations")? else {
        return Ok(defaults.iter().map(|&op| (op.into(), Vec::new())).collect());
    };
    let mut alphas = node.floats("activation_alpha")?.unwrap_or_default().iter();
    let mut betas = node.floats("activation_beta")?.unwrap_or_default().iter();
    let mut all = Vec::new();
    for name in names {
        let (alpha, beta) = match name.as_str() {
            "Relu" | "Sigmoid" | "Softplus" | "Softsign" | "Tanh" => (None, None),
            "Elu" | "LeakyRelu" => (alphas.next(), None),
            "HardSigmoid" => (alphas.next(), betas.next()),
            other => return refuse(format!("the activation {other} is not supported")),
        };
        let given = [alpha.map(|&it| ("alpha", it)), beta.map(|&it| ("beta", it))];
        all.push((name.clone(), given.into_iter().flatten().collect()));
    }
    match all.chunks_exact(defaults.len()).nth(direction) {
        Some(own) => Ok(own.to_vec()),
        None => refuse("it has too few activations"),
    }
}

/// What every step of one direction shares.
struct Cell<'e> {
    node: &'e Node,
    activations: Vec<Activation>,
    clip: Option<f32>,
    /// Transposed, with the gates side by side.
    recurrence: Val<'e>,
    state_bias: Val<'e>,
    peepholes: Option<Val<'e>>,
}

impl<'e> Cell<'e> {
    fn activate(&self, position: usize, x: Val<'e>) -> Val<'e> {
        let (op, attributes) = &self.activations[position];
        let gate_limit = self.clip.filter(|_| position < 2);
        let mut node = gate_limit.map_or(x, |it| x.clip(-it, it)).node(op);
        for &(name, value) in attributes {
            node = node.attr(name, value);
        }
        node.output()
    }

    /// The next states, from the input's share of each gate and the last states.
    fn step(&self, driven: Val<'e>, states: &[Val<'e>]) -> Result<Vec<Val<'e>>> {
        let hidden = states[0];
        let recurred = hidden.zip("MatMul", self.recurrence) + self.state_bias;
        Ok(match self.node.op.as_str() {
            "RNN" => vec![self.activate(0, driven + recurred)],
            "GRU" => vec![self.gru(driven, recurred, hidden)?],
            _ => self.lstm(driven + recurred, states[1]),
        })
    }

    fn gru(&self, driven: Val<'e>, recurred: Val<'e>, hidden: Val<'e>) -> Result<Val<'e>> {
        let (driven, recurred) = (driven.split::<3>(1), recurred.split::<3>(1));
        let [update, reset] = [0, 1].map(|gate| self.activate(0, driven[gate] + recurred[gate]));
        let remembered = match self.node.flag_or("linear_before_reset", false)? {
            true => reset * recurred[2],
            false => {
                let weights = self.recurrence.split::<3>(1)[2];
                (reset * hidden).zip("MatMul", weights) + self.state_bias.split::<3>(0)[2]
            }
        };
        let candidate = self.activate(1, driven[2] + remembered);
        Ok(candidate + update * (hidden - candidate))
    }

    fn lstm(&self, gates: Val<'e>, cell: Val<'e>) -> Vec<Val<'e>> {
        let gates = gates.split::<4>(1);
        let peepholes = self.peepholes.map(|all| all.split::<3>(0));
        let gate = |position: usize, cell: Val<'e>| {
            let sum = gates[position];
            self.activate(0, peepholes.map_or(sum, |it| sum + it[position] * cell))
        };
        let cell = gate(2, cell) * cell + gate(0, cell) * self.activate(1, gates[3]);
        vec![gate(1, cell) * self.activate(2, cell), cell]
    }
}
