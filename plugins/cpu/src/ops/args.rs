//! Reading the axes, sizes and types that operators are given.

use coreloom_abi::{DType, Error, MAX_RANK, Result};

use super::lanes::{self, Lane};
use super::{Site, axis};
use crate::plan::{Inputs, Operator, Planner, View};

/// An operator with one output.
pub fn single(
    plan: impl Fn(&mut Planner, &Inputs) -> Result<View> + Send + Sync + 'static,
) -> Result<Operator> {
    Ok(Box::new(move |planner, inputs| {
        Ok(vec![plan(planner, inputs)?])
    }))
}

/// Fails the request, with this message, unless a condition on its shapes or values holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err(coreloom_abi::Error::invalid_input(format!($($message)*)));
        }
    };
}
pub(crate) use ensure;

/// Refuses the node, with this reason, if a condition holds.
macro_rules! refuse_if {
    ($condition:expr, $($reason:tt)*) => {
        if $condition {
            return Err(coreloom_abi::Error::new(format!($($reason)*)));
        }
    };
}
pub(crate) use refuse_if;

/// Fails the request unless `input` has an axis of channels after that of its batch.
pub fn ensure_channels(input: &View) -> Result<()> {
    ensure!(
        input.rank() >= 2,
        "an input of shape {:?} has no channels",
        input.shape
    );
    Ok(())
}

impl Site<'_> {
    /// The type that the inputs at these positions share. Only the first is required.
    pub fn common_type(&self, positions: impl IntoIterator<Item = usize>) -> Result<DType> {
        let mut positions = positions.into_iter();
        let dtype = self.dtype(positions.next().unwrap_or(0))?;
        for position in positions.filter(|&position| self.input(position).is_some()) {
            let found = self.dtype(position)?;
            refuse_if!(found != dtype, "input {position} is {found}, not {dtype}");
        }
        Ok(dtype)
    }

    /// Refuses the node unless its first `count` inputs are there.
    pub fn require_inputs(&self, count: usize) -> Result<()> {
        (0..count).try_for_each(|position| self.dtype(position).map(drop))
    }

    /// Refuses the node unless an input is there and holds indices or sizes.
    pub fn require_indices(&self, position: usize) -> Result<()> {
        let dtype = self.dtype(position)?;
        refuse_if!(
            !matches!(dtype, DType::I32 | DType::I64),
            "input {position} is {dtype}, not int32 or int64"
        );
        Ok(())
    }

    /// Refuses the node if it asks for more than its first `count` outputs.
    pub fn limit_outputs(&self, count: usize) -> Result<()> {
        let extra =
            (count..self.node.outputs.len()).find(|&position| self.node.output(position).is_some());
        extra.map_or(Ok(()), |position| {
            Err(Error::new(format!("output {position} is not implemented")))
        })
    }

    pub fn required_int(&self, name: &str) -> Result<i64> {
        let missing = || Error::new(format!("the attribute `{name}` is missing"));
        self.node.int(name)?.ok_or_else(missing)
    }

    /// The element type that an attribute names, unless it is absent or 0.
    pub fn type_attribute(&self, name: &str) -> Result<Option<DType>> {
        let code = self.node.int(name)?.filter(|&code| code != 0);
        let ty = code.map(|code| coreloom_graph::Type::from_onnx(code.try_into().unwrap_or(0)));
        let dtype = ty.map(|ty| {
            ty.dtype()
                .ok_or_else(|| Error::new(format!("`{name}` is {ty}")))
        });
        dtype.transpose()
    }
}

/// A list of integers that is an attribute in old opsets and an input in new ones.
pub struct IntList {
    attribute: Option<Vec<i64>>,
    position: usize,
}

impl IntList {
    pub fn optional(site: &Site<'_>, name: &str, position: usize) -> Result<Self> {
        if site.input(position).is_some() {
            site.require_indices(position)?;
        }
        Ok(Self {
            attribute: site.node.ints(name)?.map(Vec::from),
            position,
        })
    }

    pub fn required(site: &Site<'_>, name: &str, position: usize) -> Result<Self> {
        let list = Self::optional(site, name, position)?;
        refuse_if!(
            list.attribute.is_none() && site.input(position).is_none(),
            "`{name}` is missing"
        );
        Ok(list)
    }

    /// Empty if it is not given.
    pub fn get(&self, planner: &mut Planner, inputs: &Inputs) -> Result<Vec<i64>> {
        /// Far more than any list of axes, sizes or parts.
        const MAX_LEN: usize = MAX_RANK << 11;
        let Some(view) = inputs.get(self.position) else {
            return Ok(self.attribute.clone().unwrap_or_default());
        };
        ensure!(
            view.len() <= MAX_LEN,
            "input {} has {} entries; the limit is {MAX_LEN}",
            self.position,
            view.len()
        );
        planner.ints(view)
    }
}

/// Distinct axes, which may count from the end.
pub fn axes(list: &[i64], rank: usize) -> Result<Vec<usize>> {
    let mut axes = Vec::new();
    for &entry in list {
        let axis = axis(entry, rank)?;
        ensure!(!axes.contains(&axis), "the axes {list:?} name {axis} twice");
        axes.push(axis);
    }
    Ok(axes)
}

/// As [`axes`], but an empty list means all.
pub fn axes_or_all(list: &[i64], rank: usize) -> Result<Vec<usize>> {
    if list.is_empty() {
        Ok((0..rank).collect())
    } else {
        axes(list, rank)
    }
}

pub fn sizes(list: &[i64]) -> Result<Vec<usize>> {
    ensure!(
        list.iter().all(|&size| size >= 0),
        "the sizes {list:?} include a negative one"
    );
    Ok(list.iter().map(|&size| size as usize).collect())
}

/// An input that holds one element, as a view of rank 0.
pub fn scalar(view: &View) -> Result<View> {
    ensure!(
        view.len() == 1,
        "expected one value, not a tensor of shape {:?}",
        view.shape
    );
    Ok(view.reshaped(&[]).expect("one element takes any shape"))
}

/// The value of an input that holds one element. It waits for it as [`Planner::values`] does.
pub fn number<L: Lane>(planner: &mut Planner, view: &View) -> Result<L> {
    let view = scalar(view)?;
    Ok(lanes::first(planner.known_buffers(&view)?, &view))
}
