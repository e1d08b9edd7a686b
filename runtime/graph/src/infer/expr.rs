//! Sizes as polynomials in symbols, so that `batch * 12 * 32 / 384` is seen to be `batch`.

use std::fmt::Write;
use std::ops::{Add, Mul, Sub};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::Dim;

/// A formula of more symbols than this becomes an unknown, which bounds the work on any file.
const MAX_WEIGHT: usize = 64;

/// A number that is not negative.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Symbol {
    Named(Arc<str>),
    /// A dimension of an input that has no name.
    Unnamed(u64),
    /// A size of which nothing is known. It may depend on values.
    Unknown(u64),
    Derived(Function, Arc<[Expr; 2]>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Function {
    Quotient,
    Min,
    Max,
    Broadcast,
    /// A size times a float, given by its bits, rounded down.
    Scaled,
}

impl Symbol {
    fn formula(&self) -> Option<String> {
        let (function, args) = match self {
            Self::Named(name) => return Some(name.to_string()),
            Self::Derived(function, args) => (function, args),
            Self::Unnamed(_) | Self::Unknown(_) => return None,
        };
        let name = match function {
            Function::Quotient => "div",
            Function::Min => "min",
            Function::Max => "max",
            Function::Broadcast => "broadcast",
            Function::Scaled => return None,
        };
        Some(format!(
            "{name}({},{})",
            args[0].formula()?,
            args[1].formula()?
        ))
    }
}

/// Equal expressions are equal numbers. Unequal ones may be too.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Expr {
    constant: i64,
    /// Sorted products of symbols, none empty, each with a coefficient that is not zero.
    terms: Vec<Term>,
}

type Term = (Vec<Symbol>, i64);

fn unique() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Expr {
    pub fn unknown() -> Self {
        Symbol::Unknown(unique()).into()
    }

    pub fn of_input(dim: &Dim) -> Self {
        match dim {
            Dim::Fixed(size) => Self::of_size(*size),
            Dim::Named(name) => Symbol::Named(name.clone()).into(),
            Dim::Unknown => Symbol::Unnamed(unique()).into(),
        }
    }

    pub fn of_size(size: usize) -> Self {
        i64::try_from(size).map_or_else(|_| Self::unknown(), Self::from)
    }

    pub fn int(&self) -> Option<i64> {
        self.terms.is_empty().then_some(self.constant)
    }

    pub fn size(&self) -> Option<usize> {
        self.int()?.try_into().ok()
    }

    pub fn is(&self, int: i64) -> bool {
        self.int() == Some(int)
    }

    /// Whether it is certain to be at least `bound`.
    pub fn at_least(&self, bound: i64) -> bool {
        self.constant >= bound && self.terms.iter().all(|term| term.1 > 0)
    }

    /// Whether it is a formula that grows with some symbol, as a size would.
    pub fn grows(&self) -> bool {
        self.terms.iter().any(|term| term.1 > 0)
    }

    /// Whether any symbol in it, at any depth, passes `test`.
    pub fn mentions(&self, test: &impl Fn(&Symbol) -> bool) -> bool {
        self.symbols().any(|symbol| match symbol {
            Symbol::Derived(_, args) => args.iter().any(|arg| arg.mentions(test)),
            _ => test(symbol),
        })
    }

    pub fn product<'a>(factors: impl IntoIterator<Item = &'a Self>) -> Self {
        (factors.into_iter()).fold(1.into(), |product, factor| product * factor.clone())
    }

    /// The quotient, if `divisor` is a single term that divides every term of this.
    pub fn exact_div(&self, divisor: &Self) -> Option<Self> {
        let divisor: Vec<Term> = divisor.all_terms().collect();
        let [(symbols, by)] = &divisor[..] else {
            return None;
        };
        let divide = |(mut rest, coefficient): Term| {
            for symbol in symbols {
                rest.remove(rest.iter().position(|it| it == symbol)?);
            }
            (coefficient.checked_rem(*by)? == 0).then(|| (rest, coefficient / by))
        };
        Self::sum(self.all_terms().map(divide))
    }

    /// The quotient rounded down, of a dividend that is not negative and a positive divisor.
    pub fn floor_div(self, divisor: Self) -> Self {
        match (self.int(), divisor.int()) {
            (Some(a), Some(b)) if b > 0 => a.div_euclid(b).into(),
            (_, Some(..=0)) => Self::unknown(),
            _ => (self.exact_div(&divisor))
                .unwrap_or_else(|| Self::derived(Function::Quotient, self, divisor)),
        }
    }

    pub fn ceil_div(self, divisor: i64) -> Self {
        (self + divisor - 1).floor_div(divisor.into())
    }

    /// The lesser of two numbers that are not negative.
    pub fn least(self, other: Self) -> Self {
        match self.compare(&other) {
            Some(true) => other,
            Some(false) => self,
            None => Self::derived(Function::Min, self, other),
        }
    }

    /// The greater of two numbers, of which one is not negative.
    pub fn greatest(self, other: Self) -> Self {
        match self.compare(&other) {
            Some(true) => self,
            Some(false) => other,
            None => Self::derived(Function::Max, self, other),
        }
    }

    /// Whether this is certainly at least `other` (true) or at most `other` (false).
    fn compare(&self, other: &Self) -> Option<bool> {
        let exceeds = |a: &Self, b: &Self| match (a.int(), b.int()) {
            (Some(a), Some(b)) => a >= b,
            _ => a.checked_sub(b).is_some_and(|gap| gap.at_least(0)),
        };
        (exceeds(self, other).then_some(true)).or_else(|| exceeds(other, self).then_some(false))
    }

    /// The size that two sizes broadcast to, given that they do.
    pub fn broadcast(self, other: Self) -> Self {
        match (self.int(), other.int()) {
            _ if self == other => self,
            (Some(1), _) => other,
            (_, Some(1)) => self,
            (Some(_), Some(_)) => Self::unknown(),
            (Some(_), None) => self,
            (None, Some(_)) => other,
            _ if self.absorbs(&other) => self,
            _ if other.absorbs(&self) => other,
            _ if self < other => Self::derived(Function::Broadcast, self, other),
            _ => Self::derived(Function::Broadcast, other, self),
        }
    }

    /// Whether broadcasting with `other` can only give this. `n` against `min(n, 512)` is how
    /// position embeddings meet a sequence.
    fn absorbs(&self, other: &Self) -> bool {
        let is_capped =
            |[a, b]: &[Self; 2]| (a == self && b.at_least(1)) || (b == self && a.at_least(1));
        other.arguments(Function::Min).is_some_and(is_capped)
            || (self.arguments(Function::Broadcast)).is_some_and(|args| args.contains(other))
    }

    /// A size times a factor, rounded down.
    pub fn scaled(self, factor: f32) -> Self {
        match self.int() {
            _ if factor.fract() == 0.0 && factor > 0.0 => self * factor as i64,
            // Engines multiply in single or in double precision.
            Some(size) => match (size as f32 * factor, size as f64 * f64::from(factor)) {
                (single, double) if single as i64 == double as i64 => (double as i64).into(),
                _ => Self::unknown(),
            },
            None => Self::derived(Function::Scaled, self, i64::from(factor.to_bits()).into()),
        }
    }

    /// A formula in named dimensions keeps a name. Anything else is unknown.
    pub fn to_dim(&self) -> Dim {
        match self.terms.is_empty() {
            true => self.size().map_or(Dim::Unknown, Dim::Fixed),
            false => self
                .formula()
                .map_or(Dim::Unknown, |text| Dim::Named(text.into())),
        }
    }

    fn formula(&self) -> Option<String> {
        let mut text = String::new();
        for (symbols, coefficient) in self.all_terms() {
            let mut factors: Vec<String> =
                symbols.iter().map(Symbol::formula).collect::<Option<_>>()?;
            if coefficient.unsigned_abs() != 1 || factors.is_empty() {
                factors.insert(0, coefficient.unsigned_abs().to_string());
            }
            let sign = if coefficient < 0 { '-' } else { '+' };
            let _ = write!(text, "{sign}{}", factors.join("*"));
        }
        Some(match text.strip_prefix('+').unwrap_or(&text) {
            "" => "0".into(),
            text => text.into(),
        })
    }

    pub fn checked_add(&self, other: &Self) -> Option<Self> {
        Self::sum(self.all_terms().chain(other.all_terms()).map(Some))
    }

    pub fn checked_sub(&self, other: &Self) -> Option<Self> {
        self.checked_add(&other.checked_mul(&(-1).into())?)
    }

    pub fn checked_mul(&self, other: &Self) -> Option<Self> {
        // Multiplying out takes as long for a product that proves too long to keep.
        if self.terms.len() * other.terms.len() > MAX_WEIGHT {
            return None;
        }
        Self::sum(self.all_terms().flat_map(|(left, a)| {
            other.all_terms().map(move |(mut symbols, b)| {
                symbols.extend(left.iter().cloned());
                symbols.sort();
                Some((symbols, a.checked_mul(b)?))
            })
        }))
    }

    /// About the memory of a copy, or of its formula.
    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.weight() * (size_of::<Term>() + 2 * size_of::<Symbol>())
    }

    fn derived(function: Function, a: Self, b: Self) -> Self {
        match a.weight() + b.weight() < MAX_WEIGHT {
            true => Symbol::Derived(function, Arc::new([a, b])).into(),
            false => Self::unknown(),
        }
    }

    /// The arguments, if this is one call of `function` and nothing more.
    fn arguments(&self, function: Function) -> Option<&[Self; 2]> {
        match (&self.terms[..], self.constant) {
            ([(symbols, 1)], 0) => match &symbols[..] {
                [Symbol::Derived(called, args)] if *called == function => Some(args),
                _ => None,
            },
            _ => None,
        }
    }

    fn symbols(&self) -> impl Iterator<Item = &Symbol> {
        self.terms.iter().flat_map(|term| &term.0)
    }

    fn weight(&self) -> usize {
        let weight = |symbol: &Symbol| match symbol {
            Symbol::Derived(_, args) => 1 + args[0].weight() + args[1].weight(),
            Symbol::Named(name) => 1 + name.len() / 64,
            _ => 1,
        };
        self.symbols().map(weight).sum()
    }

    /// The terms, and the constant as an empty product.
    fn all_terms(&self) -> impl Iterator<Item = Term> {
        let constant = (self.constant != 0).then_some((Vec::new(), self.constant));
        self.terms.iter().cloned().chain(constant)
    }

    /// `None` if a term is, or if the sum overflows or is too long.
    fn sum(terms: impl Iterator<Item = Option<Term>>) -> Option<Self> {
        let mut sum = Self::default();
        for term in terms {
            let (symbols, coefficient) = term?;
            let slot = match sum.terms.binary_search_by(|term| term.0.cmp(&symbols)) {
                _ if symbols.is_empty() => &mut sum.constant,
                Ok(position) => &mut sum.terms[position].1,
                Err(position) => {
                    sum.terms.insert(position, (symbols, 0));
                    &mut sum.terms[position].1
                }
            };
            *slot = slot.checked_add(coefficient)?;
        }
        sum.terms.retain(|term| term.1 != 0);
        (sum.weight() <= MAX_WEIGHT).then_some(sum)
    }
}

impl From<i64> for Expr {
    fn from(constant: i64) -> Self {
        let terms = Vec::new();
        Self { constant, terms }
    }
}

impl From<Symbol> for Expr {
    fn from(symbol: Symbol) -> Self {
        let terms = vec![(vec![symbol], 1)];
        Self { constant: 0, terms }
    }
}

/// Arithmetic on sizes, where overflow gives an unknown size.
macro_rules! operator {
    ($trait:ident, $method:ident, $checked:ident) => {
        impl<T: Into<Expr>> $trait<T> for Expr {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.$checked(&other.into()).unwrap_or_else(Self::unknown)
            }
        }
    };
}

operator!(Add, add, checked_add);
operator!(Sub, sub, checked_sub);
operator!(Mul, mul, checked_mul);
