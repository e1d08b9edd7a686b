//! The `data` of a JSON request, which is read here and not by serde: its type may be stated after
//! it, it can be most of a large body, and Python's clients write `NaN` and `Infinity` in it.

use coreloom_abi::{DType, MAX_RANK, bf16, f16};

use crate::fault::{Result, invalid};
use crate::wire::{Claim, check_description};

/// An input's fields are in an object, in a list, in the request.
const DEPTH_OF_INPUTS: usize = 3;

/// The request with a serial number in the place of each input's `data`, and those texts.
pub fn cut_out(text: &[u8]) -> Result<(Vec<u8>, Vec<&[u8]>)> {
    let (mut description, mut data) = (Vec::new(), Vec::new());
    let (mut rest, mut depth) = (text, 0usize);
    while let Some(&first) = rest.first() {
        let token = take(&mut rest, if first == b'"' { string_length } else { |_| 1 });
        check_description(description.len() + token.len())?;
        description.extend_from_slice(token);
        match token {
            b"[" | b"{" => depth += 1,
            b"]" | b"}" => depth = depth.saturating_sub(1),
            b"\"data\"" if depth == DEPTH_OF_INPUTS && skip(&mut rest, b':') => {
                let value = take(&mut rest, value_length).trim_ascii();
                if value == b"null" {
                    description.extend(b":null");
                } else {
                    description.extend(format!(":{}", data.len()).bytes());
                    data.push(value);
                }
            }
            _ => {}
        }
    }
    Ok((description, data))
}

fn take<'a>(text: &mut &'a [u8], length: fn(&[u8]) -> usize) -> &'a [u8] {
    let taken;
    (taken, *text) = text.split_at(length(text));
    taken
}

/// Passes `mark` if it is next, blanks aside.
fn skip(text: &mut &[u8], mark: u8) -> bool {
    let rest = text.trim_ascii_start().strip_prefix(&[mark]);
    rest.inspect(|rest| *text = rest).is_some()
}

/// With both quotes.
fn string_length(text: &[u8]) -> usize {
    let mut at = 1;
    while let Some(&byte) = text.get(at) {
        match byte {
            b'"' => return at + 1,
            b'\\' => at += 2,
            _ => at += 1,
        }
    }
    text.len()
}

fn value_length(text: &[u8]) -> usize {
    let (mut at, mut depth) = (0, 0usize);
    while let Some(&byte) = text.get(at) {
        match byte {
            b',' | b']' | b'}' if depth == 0 => break,
            b']' | b'}' if depth == 1 => return at + 1,
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth -= 1,
            b'"' => at += string_length(&text[at..]) - 1,
            _ => {}
        }
        at += 1;
    }
    at
}

/// The bytes of the elements in `text`, which is flat, or nested as the shape is.
pub fn elements(text: &[u8], claim: &Claim) -> Result<Vec<u8>> {
    let mut reader = Reader {
        rest: text,
        claim,
        bytes: Vec::new(),
    };
    reader.value(0)?;
    match reader.rest.trim_ascii() {
        [] => Ok(reader.bytes),
        _ => Err(reader.unexpected()),
    }
}

struct Reader<'a> {
    rest: &'a [u8],
    claim: &'a Claim,
    bytes: Vec<u8>,
}

impl Reader<'_> {
    fn value(&mut self, depth: usize) -> Result<()> {
        if depth > MAX_RANK || !skip(&mut self.rest, b'[') {
            return self.element();
        }
        let start = self.bytes.len();
        if !skip(&mut self.rest, b']') {
            self.value(depth + 1)?;
            while skip(&mut self.rest, b',') {
                self.value(depth + 1)?;
            }
            if !skip(&mut self.rest, b']') {
                return Err(self.unexpected());
            }
        }
        match depth {
            0 => Ok(()),
            _ => self.check_list((self.bytes.len() - start) / self.claim.dtype.size()),
        }
    }

    /// An inner list holds the last so many axes, whole. Two lists of three are no `[3, 2]`.
    fn check_list(&self, count: usize) -> Result<()> {
        let shape = &self.claim.shape;
        let mut size = 1;
        let mut sizes = shape.iter().rev().map(|dim| {
            size *= dim;
            size
        });
        if sizes.any(|size| size == count) {
            return Ok(());
        }
        Err(invalid(format_args!(
            "its data has a list of {count} elements, which does not fit the shape {shape:?}"
        )))
    }

    fn element(&mut self) -> Result<()> {
        let length = |text: &[u8]| {
            let end = text.iter().position(|byte| b",[]".contains(byte));
            end.unwrap_or(text.len())
        };
        let word = take(&mut self.rest, length).trim_ascii();
        let word = str::from_utf8(word).ok().filter(|word| !word.is_empty());
        let word = word.ok_or_else(|| self.unexpected())?;
        let (claim, bytes) = (self.claim, &mut self.bytes);
        if bytes.len() == claim.bytes {
            return Err(claim.too_many());
        }
        let misfit = || claim.misfit(&&word[..word.floor_char_boundary(40)]);
        match claim.dtype.is_float() {
            true => push_float(word, claim.dtype, bytes).ok_or_else(misfit),
            false => claim.push(integer(word, claim.dtype).ok_or_else(misfit)?, bytes),
        }
    }

    fn unexpected(&self) -> crate::fault::Fault {
        let next = String::from_utf8_lossy(&self.rest[..self.rest.len().min(20)]);
        invalid(format!("its data is no list of numbers, at `{next}`"))
    }
}

fn integer(word: &str, dtype: DType) -> Option<i128> {
    match word {
        "false" | "true" => (dtype == DType::Bool).then_some((word == "true").into()),
        // As in `1.0`, from a language whose numbers are all floats.
        _ => match word.split_once('.') {
            Some((whole, zeros)) if zeros.bytes().all(|digit| digit == b'0') => whole.parse().ok(),
            _ => word.parse().ok(),
        },
    }
}

/// Fails for a number that is too large for the type.
fn push_float(word: &str, dtype: DType, bytes: &mut Vec<u8>) -> Option<()> {
    let (word, is_special) = match word {
        "NaN" | "Infinity" | "-Infinity" => (word, true),
        "\"NaN\"" | "\"Infinity\"" | "\"-Infinity\"" => (word.trim_matches('"'), true),
        _ => (word, false),
    };
    let mut push = |is_finite: bool, element: &[u8]| {
        (is_finite || is_special).then(|| bytes.extend_from_slice(element))
    };
    if dtype == DType::F32 {
        let value: f32 = word.parse().ok()?;
        return push(value.is_finite(), &value.to_le_bytes());
    }
    let wide: f64 = word.parse().ok()?;
    match dtype {
        DType::F16 => {
            let value = f16::from_f64(wide);
            push(value.is_finite(), &value.to_le_bytes())
        }
        DType::BF16 => {
            let value = bf16::from_f64(wide);
            push(value.is_finite(), &value.to_le_bytes())
        }
        _ => push(wide.is_finite(), &wide.to_le_bytes()),
    }
}
