//! The operators that ONNX defines: their names, their versions and their output types.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use coreloom_abi::options::nearest;
use coreloom_abi::{Error, Result};

use crate::Node;

/// One line of `operators.txt`.
pub(crate) struct Schema {
    domain: &'static str,
    /// The opsets in which the operator changed, in rising order.
    versions: Vec<i64>,
    pub outputs: Vec<OutputType>,
}

#[derive(Clone, Copy)]
pub(crate) enum OutputType {
    LikeInput(usize),
    Fixed(i32),
    /// It follows from attributes or from a body.
    Varies,
}

static SCHEMAS: LazyLock<BTreeMap<&str, Schema>> = LazyLock::new(|| {
    let lines = include_str!("operators.txt").lines();
    let parse = |line| parse(line).expect("the table is generated");
    lines
        .filter(|line| !line.starts_with('#'))
        .map(parse)
        .collect()
});

fn parse(line: &'static str) -> Option<(&'static str, Schema)> {
    let mut fields = line.split(' ');
    let name = fields.next()?;
    let (domain, op) = name.rsplit_once('.').unwrap_or(("", name));
    let versions = fields.next()?.split(',').map(|opset| opset.parse().ok());
    let outputs = fields
        .next()?
        .split(',')
        .map(|rule| match rule.split_once('=') {
            Some(("input", position)) => position.parse().ok().map(OutputType::LikeInput),
            Some(("type", code)) => code.parse().ok().map(OutputType::Fixed),
            _ => Some(OutputType::Varies),
        });
    let schema = Schema {
        domain,
        versions: versions.collect::<Option<_>>()?,
        outputs: outputs.collect::<Option<_>>()?,
    };
    Some((op, schema))
}

pub(crate) fn schema(node: &Node) -> Option<&'static Schema> {
    let schema = SCHEMAS.get(node.op.as_str());
    schema.filter(|schema| schema.domain == node.domain)
}

/// The opset that last changed `op`, as of `opset`.
pub(crate) fn version(domain: &str, op: &str, opset: i64) -> Option<i64> {
    let schema = SCHEMAS.get(op).filter(|schema| schema.domain == domain)?;
    schema
        .versions
        .iter()
        .copied()
        .rfind(|&since| since <= opset)
}

/// Checks a name in a device's rules: one of ONNX's operators, or `domain.Operator`.
pub fn check_operator_name(name: &str) -> Result<()> {
    let bare = name.strip_prefix("ai.onnx.").map_or(name, |rest| {
        rest.rsplit_once('.').map_or(rest, |(_, op)| op)
    });
    if SCHEMAS.contains_key(bare) || bare.contains('.') {
        return Ok(());
    }
    Err(Error::new(match nearest(bare, SCHEMAS.keys().copied()) {
        Some(near) => format!("unknown operator `{name}`; did you mean `{near}`?"),
        None => format!(
            "unknown operator `{name}`; one that is not ONNX's needs its domain, as in \
             `com.microsoft.{name}`"
        ),
    }))
}

impl Node {
    /// The version of the operator: the opset that last changed it, as of the model's. `None` if
    /// ONNX does not define the operator, or did not yet.
    pub fn version(&self) -> Option<i64> {
        version(&self.domain, &self.op, self.opset)
    }

    /// Whether a name in a device's rules means this node's operator.
    pub(crate) fn answers_to(&self, name: &str) -> bool {
        match name.rsplit_once('.') {
            Some(("ai.onnx", op)) => self.is(op),
            Some((domain, op)) => self.domain == domain && self.op == op,
            None => self.op == name,
        }
    }

    /// Whether equal inputs are known to give equal outputs.
    pub(crate) fn is_deterministic(&self) -> bool {
        let random = ["Random", "Bernoulli", "Multinomial", "Dropout"];
        self.version().is_some()
            && self.subgraphs().next().is_none()
            && !random.iter().any(|start| self.op.starts_with(start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_misspelt_operator_is_an_error_with_a_suggestion() {
        for good in ["Conv", "ZipMap", "ai.onnx.ml.ZipMap", "com.microsoft.Gelu"] {
            check_operator_name(good).unwrap();
        }
        let cases = [
            ("conv", "`Conv`"),
            ("GlobalAvgPool", "`Global"),
            ("AveragPool", "`AveragePool`"),
            ("ai.onnx.Rleu", "`Relu`"),
            ("SkipLayerNorm", "needs its domain"),
        ];
        for (typo, hint) in cases {
            let error = check_operator_name(typo).unwrap_err();
            assert!(error.message.contains(hint), "{error}");
        }
    }

    #[test]
    fn a_version_is_the_last_change() {
        assert_eq!(version("", "Softmax", 12), Some(11));
        assert_eq!(version("", "Softmax", 13), Some(13));
        assert_eq!(version("", "Gelu", 19), None);
        assert_eq!(version("com.microsoft", "Attention", 23), None);
    }
}
