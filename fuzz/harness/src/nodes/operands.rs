//! A node's operands: the last form's output where that fits, or else a new input or constant.

use coreloom_abi::{DType, Tensor, bf16, byte_len, f16};
use coreloom_graph::{Dim, GraphBuilder, ValueId};

use super::Model;
use super::terms::is_letter;

const MAX_BYTES: usize = 1 << 18;

/// A value that a later form may read.
pub struct Earlier {
    id: ValueId,
    dtype: DType,
    shape: Vec<i64>,
}

impl Earlier {
    pub fn inferred(graph: &GraphBuilder, id: ValueId, inputs: &[Tensor<'_>]) -> Option<Self> {
        let mut graph = graph.clone();
        graph.output("last", id);
        let shapes: Vec<_> = inputs.iter().map(|input| input.shape().to_vec()).collect();
        let graph = graph.build().ok()?.with_input_shapes(&shapes).ok()?;
        let value = &graph[graph.outputs[0]];
        let shape = value
            .fixed_shape()?
            .iter()
            .map(|&size| size as i64)
            .collect();
        let dtype = value.dtype()?;
        Some(Self { id, dtype, shape })
    }
}

impl Model<'_> {
    /// `None` to leave it out.
    pub(super) fn operand(&mut self, text: &'static str) -> Option<ValueId> {
        let (is_optional, text) = (text.starts_with('?'), text.trim_start_matches('?'));
        if text == "-" || self.terms.spoils() || is_optional && !self.terms.choices.one_in(2) {
            return None;
        }
        let (types, rest) = text.trim_start_matches('!').split_once('[').unwrap();
        let (dims, elements) = rest.split_once(']').unwrap();
        if let Some(earlier) = self.last.take().filter(|it| self.adopt(it, types, dims)) {
            return Some(earlier.id);
        }
        let (dtype, shape) = (self.dtype(types), self.shape(dims));
        let tensor = self.tensor(dtype, &shape, elements.trim())?;
        if text.starts_with('!') != self.terms.spoils() || self.terms.choices.one_in(3) {
            return Some(self.graph.tensor(tensor));
        }
        let is_open = self.terms.choices.one_in(2);
        let dim = |&size: &usize| if is_open { Dim::Unknown } else { size.into() };
        let dims = tensor.shape().iter().map(dim).collect();
        self.inputs.push(tensor);
        let name = format!("x{}", self.inputs.len());
        Some(self.graph.input(&name, dtype, dims))
    }

    /// Makes the form's letters stand for the sizes of `earlier`, if it could be this operand.
    fn adopt(&mut self, earlier: &Earlier, types: &str, dims: &'static str) -> bool {
        let dims: Vec<_> = dims.split_terminator(',').collect();
        let is_own = |name: &str| name == "T" || named(name) == earlier.dtype;
        if !types.split('/').any(is_own) || dims != ["*"] && dims.len() != earlier.shape.len() {
            return false;
        }
        let pairs = dims.into_iter().zip(earlier.shape.iter().copied());
        (self.terms.letters).extend(pairs.filter(|(dim, _)| is_letter(dim)));
        (self.terms.dtype, self.terms.shape) = (Some(earlier.dtype), Some(earlier.shape.clone()));
        true
    }

    fn dtype(&mut self, types: &'static str) -> DType {
        let any = self.terms.choices.among(DType::ALL);
        let usual = self.terms.choices.among(&[DType::F32, any]);
        match self.terms.alternative(types) {
            _ if self.terms.spoils() => any,
            "T" => *self.terms.dtype.get_or_insert(usual),
            name => named(name),
        }
    }

    fn shape(&mut self, dims: &'static str) -> Vec<i64> {
        let terms = &mut self.terms;
        let mut shape = match (dims, terms.shape.clone()) {
            ("*" | "%", None) => {
                let rank = terms.choices.among(&[2, 1, 3, 4, 0, 5]);
                (0..rank).map(|_| terms.size()).collect()
            }
            ("*", Some(shape)) => shape,
            ("%", Some(shape)) => {
                let tail = shape[terms.choices.below(shape.len() + 1)..].iter();
                tail.map(|&size| terms.choices.among(&[size, 1])).collect()
            }
            _ => terms.entries(dims).iter().map(|it| terms.int(it)).collect(),
        };
        // Without elements, the other sizes can be anything.
        if terms.spoils() && !shape.is_empty() {
            for size in [1 << terms.choices.below(63), 0] {
                let axis = terms.choices.below(shape.len());
                shape[axis] = size;
            }
        }
        terms.shape.get_or_insert(shape.clone());
        shape
    }

    /// Repeats `elements`, or without any, counts up and down.
    fn tensor(
        &mut self,
        dtype: DType,
        shape: &[i64],
        elements: &'static str,
    ) -> Option<Tensor<'static>> {
        let shape: Vec<usize> = shape.iter().map(|&size| size as usize).collect();
        let len = byte_len(dtype, &shape)
            .ok()
            .filter(|&len| len <= MAX_BYTES)?;
        let elements = match elements {
            "" if dtype.is_float() => "1.0 -2.0 0.5 0.0 3.0",
            "" => "1 -2 4 1 3",
            given => given,
        };
        let mut encode = |text| match dtype {
            DType::F16 => f16::from_f32(self.terms.float(text)).to_le_bytes().to_vec(),
            DType::BF16 => bf16::from_f32(self.terms.float(text))
                .to_le_bytes()
                .to_vec(),
            DType::F32 => self.terms.float(text).to_le_bytes().to_vec(),
            DType::F64 => f64::from(self.terms.float(text)).to_le_bytes().to_vec(),
            _ => self.terms.int(text).to_le_bytes()[..dtype.size()].to_vec(),
        };
        let pattern: Vec<u8> = elements.split(' ').flat_map(&mut encode).collect();
        let bytes: Vec<u8> = pattern.into_iter().cycle().take(len).collect();
        Tensor::from_bytes(dtype, shape, &bytes).ok()
    }
}

fn named(name: &str) -> DType {
    let is_named = |dtype: &&DType| format!("{dtype:?}").eq_ignore_ascii_case(name);
    *DType::ALL.iter().find(is_named).expect(name)
}
