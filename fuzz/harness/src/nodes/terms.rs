//! The numbers, words and lists of `forms.txt`, now and then replaced by awkward ones.

use std::collections::HashMap;

use coreloom_abi::DType;
use coreloom_graph::Attribute;

use crate::choices::Choices;

/// On both sides of the kernels' vectors and tiles, with the small ones likeliest.
const SIZES: &[i64] = &[
    2, 1, 3, 4, 2, 1, 3, 4, 2, 1, 3, 5, 6, 7, 8, 9, 15, 16, 17, 33, 64, 0,
];
#[rustfmt::skip]
const AWKWARD_INTS: &[i64] = &[
    0, 1, 2, 3, 4, -1, -2, -5, 31, 33, 1000, 1 << 16, 1 << 30, (1 << 31) - 1, 1 << 32, 1 << 40,
    -1 << 40, 1 << 62, i64::MAX, i64::MAX - 1, i64::MIN,
];
const AWKWARD_FLOATS: &[f32] = &[0.0, -1.0, 0.3, 1e-30, 1e9, 1e30, f32::INFINITY, f32::NAN];

pub struct Terms<'a> {
    pub choices: Choices<'a>,
    /// What the letters, `T` and `*` stand for in the current form.
    pub letters: HashMap<&'static str, i64>,
    pub dtype: Option<DType>,
    pub shape: Option<Vec<i64>>,
}

pub fn is_letter(term: &str) -> bool {
    matches!(term.as_bytes(), [b'A'..=b'Z'])
}

fn number(text: &str) -> f64 {
    text.parse().expect(text)
}

impl<'a> Terms<'a> {
    pub fn new(choices: Choices<'a>) -> Self {
        Self {
            choices,
            letters: HashMap::new(),
            dtype: None,
            shape: None,
        }
    }

    pub fn forget(&mut self) {
        *self = Self::new(Choices(self.choices.0));
    }

    /// Whether to depart from the form here.
    pub fn spoils(&mut self) -> bool {
        self.choices.one_in(64)
    }

    pub fn alternative(&mut self, text: &'static str) -> &'static str {
        self.choices.among(&Vec::from_iter(text.split('/')))
    }

    pub fn size(&mut self) -> i64 {
        self.choices.among(SIZES)
    }

    pub fn int(&mut self, text: &'static str) -> i64 {
        if self.spoils() {
            return self.choices.among(AWKWARD_INTS);
        }
        let factors = self.alternative(text).split('*');
        factors.fold(1, |product, it| product.saturating_mul(self.factor(it)))
    }

    fn factor(&mut self, text: &'static str) -> i64 {
        if is_letter(text) {
            let size = self.size();
            return *self.letters.entry(text).or_insert(size);
        }
        if text == "axis" {
            let rank = self.shape.as_ref().map_or(1, Vec::len).max(1);
            return self.choices.below(2 * rank) as i64 - rank as i64;
        }
        let (least, most) = text.split_once("..").unwrap_or((text, text));
        let [least, most] = [least, most].map(|it| number(it) as i64);
        least + self.choices.below((most - least + 1) as usize) as i64
    }

    pub fn float(&mut self, text: &'static str) -> f32 {
        match self.spoils() {
            true => self.choices.among(AWKWARD_FLOATS),
            false => {
                let text = self.alternative(text);
                (text.parse()).unwrap_or_else(|_| self.int(text) as f32)
            }
        }
    }

    /// The entries of a list, of which one may be dropped or repeated.
    pub fn entries(&mut self, text: &'static str) -> Vec<&'static str> {
        let mut entries: Vec<_> = text.split_terminator(',').collect();
        if self.spoils() {
            let last = entries.pop().unwrap_or("1");
            entries.extend(vec![last; self.choices.among(&[0, 2, 3, 30])]);
        }
        entries
    }

    /// `None` to leave it out.
    pub fn attribute(&mut self, text: &'static str) -> Option<Attribute> {
        let (is_optional, text) = (text.starts_with('?'), text.trim_start_matches('?'));
        if self.spoils() || is_optional && !self.choices.one_in(2) {
            return None;
        }
        if let Some(words) = text.strip_prefix('\'') {
            return Some(self.alternative(words).into());
        }
        let is_float = text.replace("..", "").contains('.');
        Some(match (text.contains(','), is_float) {
            (false, false) => self.int(text).into(),
            (false, true) => self.float(text).into(),
            (true, false) => {
                Vec::from_iter(self.entries(text).iter().map(|it| self.int(it))).into()
            }
            (true, true) => {
                Vec::from_iter(self.entries(text).iter().map(|it| self.float(it))).into()
            }
        })
    }
}
