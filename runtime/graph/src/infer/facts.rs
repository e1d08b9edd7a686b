//! What is known of a value during inference, and a node's view of that.

use coreloom_abi::DType;

use super::expr::Expr;
use crate::{Node, Type, Value};

/// Tensors up to this size have their elements followed, since they may be shapes, axes or pads.
pub(super) const MAX_ELEMENTS: usize = 128;

pub(super) type Shape = Vec<Expr>;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Facts {
    pub ty: Type,
    pub shape: Option<Shape>,
    /// Only with a fixed shape that holds exactly so many.
    pub elements: Option<Vec<Scalar>>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Scalar {
    /// Any integer or bool.
    Int(Expr),
    /// Only `float32`.
    Float(f32),
    Unknown,
}

impl Scalar {
    pub fn expr(&self) -> Option<&Expr> {
        match self {
            Self::Int(expr) => Some(expr),
            _ => None,
        }
    }

    pub fn int(&self) -> Option<i64> {
        self.expr()?.int()
    }

    /// The size that this element stands for.
    pub fn to_size(&self) -> Expr {
        let size = self.expr().filter(|it| it.at_least(0) || it.grows());
        size.cloned().unwrap_or_else(Expr::unknown)
    }
}

impl Facts {
    /// What a constant or an input states of itself.
    pub fn of(value: &Value) -> Self {
        let small = value
            .constant
            .as_ref()
            .filter(|it| it.len() <= MAX_ELEMENTS);
        let elements = small.and_then(|constant| match constant.dtype()? {
            DType::F32 => Some(constant.to_f32s()?.into_iter().map(Scalar::Float).collect()),
            _ => Some(
                constant
                    .to_i64s()?
                    .into_iter()
                    .map(|int| Scalar::Int(int.into()))
                    .collect(),
            ),
        });
        Self {
            ty: value.ty,
            shape: (value.shape.as_ref()).map(|dims| dims.iter().map(Expr::of_input).collect()),
            elements,
        }
    }

    pub fn shaped(ty: Type, shape: Option<Shape>) -> Self {
        let elements = None;
        Self {
            ty,
            shape,
            elements,
        }
    }

    /// What holds for a value that is either of two.
    pub fn either(&self, other: &Self) -> Self {
        let same = |(a, b): (&Expr, &Expr)| if a == b { a.clone() } else { Expr::unknown() };
        let shapes = self.shape.as_ref().zip(other.shape.as_ref());
        let shape = shapes.filter(|(a, b)| a.len() == b.len());
        let ty = if self.ty == Type::Unknown {
            other.ty
        } else {
            self.ty
        };
        Self::shaped(ty, shape.map(|(a, b)| a.iter().zip(b).map(same).collect()))
    }

    /// About the memory of a copy.
    pub fn bytes(&self) -> usize {
        let dims = self.shape.iter().flatten().map(Expr::bytes);
        let element = |it: &Scalar| it.expr().map_or(size_of::<Scalar>(), Expr::bytes);
        size_of::<Self>()
            + dims
                .chain(self.elements.iter().flatten().map(element))
                .sum::<usize>()
    }

    pub fn fixed_shape(&self) -> Option<Vec<usize>> {
        self.shape.as_ref()?.iter().map(Expr::size).collect()
    }

    /// The number of elements, if it is fixed and small enough to follow.
    pub fn small_len(&self) -> Option<usize> {
        let shape = self.fixed_shape()?;
        let span = shape
            .iter()
            .try_fold(1usize, |len, &dim| len.checked_mul(dim.max(1)))?;
        (span <= MAX_ELEMENTS).then(|| shape.iter().product())
    }
}

/// A node and the facts of its graph. Every question may go unanswered.
#[derive(Clone, Copy)]
pub(super) struct Call<'a> {
    pub node: &'a Node,
    pub facts: &'a [Facts],
}

impl<'a> Call<'a> {
    pub fn op(self) -> &'a str {
        &self.node.op
    }

    pub fn has(self, position: usize) -> bool {
        self.node.input(position).is_some()
    }

    pub fn input(self, position: usize) -> Option<&'a Facts> {
        Some(&self.facts[self.node.input(position)?.0])
    }

    pub fn ty(self, position: usize) -> Type {
        self.input(position).map_or(Type::Unknown, |facts| facts.ty)
    }

    pub fn shape(self, position: usize) -> Option<&'a [Expr]> {
        self.input(position)?.shape.as_deref()
    }

    pub fn dim(self, position: usize, axis: usize) -> Option<Expr> {
        self.shape(position)?.get(axis).cloned()
    }

    /// The shapes of all inputs that are there.
    pub fn shapes(self) -> Option<Vec<&'a [Expr]>> {
        let given = (0..self.node.inputs.len()).filter(|&position| self.has(position));
        given.map(|position| self.shape(position)).collect()
    }

    /// The elements of a small input, unknown ones included.
    pub fn elements(self, position: usize) -> Option<Vec<Scalar>> {
        let facts = self.input(position)?;
        let blank = || Some(vec![Scalar::Unknown; facts.small_len()?]);
        facts.elements.clone().or_else(blank)
    }

    pub fn scalar(self, position: usize) -> Option<Scalar> {
        let [only] = self.elements(position)?.try_into().ok()?;
        Some(only)
    }

    /// An input that lists sizes.
    pub fn sizes(self, position: usize) -> Option<Shape> {
        Some(
            self.elements(position)?
                .iter()
                .map(Scalar::to_size)
                .collect(),
        )
    }

    pub fn ints(self, position: usize) -> Option<Vec<i64>> {
        self.elements(position)?.iter().map(Scalar::int).collect()
    }

    /// An integer attribute, or its default.
    pub fn attr(self, name: &str, default: i64) -> Option<i64> {
        self.node.int_or(name, default).ok()
    }

    pub fn attr_ints(self, name: &str) -> Option<&'a [i64]> {
        self.node.ints(name).ok()?
    }

    pub fn attr_str(self, name: &str, default: &'a str) -> Option<&'a str> {
        self.node.string_or(name, default).ok()
    }

    /// A list that older opsets have as an attribute and newer ones as an input. Empty if absent.
    pub fn list(self, name: &str, position: usize) -> Option<Vec<i64>> {
        match self.has(position) {
            true => self.ints(position),
            false => Some(self.node.ints(name).ok()?.unwrap_or_default().into()),
        }
    }

    /// The `axis` attribute, as an axis of the first input.
    pub fn axis(self, default: i64) -> Option<usize> {
        axis(self.attr("axis", default)?, self.shape(0)?.len())
    }
}

/// An axis that may count from the end.
pub(super) fn axis(axis: i64, rank: usize) -> Option<usize> {
    let axis = if axis < 0 { axis + rank as i64 } else { axis };
    usize::try_from(axis).ok().filter(|&axis| axis < rank)
}

/// Axes that may count from the end, and may not repeat.
pub(super) fn axes(list: &[i64], rank: usize) -> Option<Vec<usize>> {
    let mut axes = Vec::new();
    for &entry in list {
        axes.push(axis(entry, rank).filter(|axis| !axes.contains(axis))?);
    }
    Some(axes)
}

/// Like [`axes`], where an empty list means all.
pub(super) fn axes_or_all(list: &[i64], rank: usize) -> Option<Vec<usize>> {
    match list {
        [] => Some((0..rank).collect()),
        _ => axes(list, rank),
    }
}

pub(super) fn unknown_shape(rank: usize) -> Shape {
    (0..rank).map(|_| Expr::unknown()).collect()
}

pub(super) fn broadcast(shapes: &[&[Expr]]) -> Option<Shape> {
    let rank = shapes.iter().map(|shape| shape.len()).max()?;
    let mut result = vec![Expr::from(1); rank];
    for shape in shapes {
        for (size, dim) in result.iter_mut().rev().zip(shape.iter().rev()) {
            *size = std::mem::take(size).broadcast(dim.clone());
        }
    }
    Some(result)
}
