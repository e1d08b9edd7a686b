//! The start of an `.npy` file: a signature, a version, and a Python dictionary as text.

use std::io::Read;

use coreloom_abi::{DType, Error, Result, Tensor};

const SIGNATURE: &[u8] = b"\x93NUMPY";
/// The marks of this machine's byte order, and of the other.
const ORDERS: [char; 2] = if cfg!(target_endian = "little") {
    ['<', '>']
} else {
    ['>', '<']
};

pub struct Header {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub is_swapped: bool,
    pub is_column_major: bool,
}

impl Header {
    pub fn read(source: &mut impl Read) -> Result<Self> {
        let mut take = |count: u32| {
            let mut bytes = Vec::new();
            let read = source.by_ref().take(count.into()).read_to_end(&mut bytes);
            read.map(|_| bytes).map_err(Error::invalid_input)
        };
        let start = take(8)?;
        let length = match start.strip_prefix(SIGNATURE) {
            Some([1, _]) => take(2)?,
            Some([2 | 3, _]) => take(4)?,
            _ if start.starts_with(b"PK") => {
                return Err(Error::invalid_input("it is an .npz file, not an .npy"));
            }
            _ => {
                return Err(Error::invalid_input(
                    "it is no .npy file, as numpy.save writes",
                ));
            }
        };
        let length = length
            .iter()
            .rfold(0, |sum, &byte| sum << 8 | u32::from(byte));
        Self::parse(&String::from_utf8_lossy(&take(
            length.min(u16::MAX.into()),
        )?))
    }

    fn parse(text: &str) -> Result<Self> {
        let text = text.replace([' ', '\'', '"'], "");
        let damaged = || Error::invalid_input("its header is damaged");
        let between = |start: &str, ends: &[char]| {
            let (_, rest) = text.split_once(start).ok_or_else(damaged)?;
            Ok::<_, Error>(rest.split_once(ends).ok_or_else(damaged)?.0)
        };
        let descr = between("descr:", &[',', '}'])?;
        if descr == "|O" {
            return Err(Error::invalid_input(
                "it holds pickled objects; save a dict of arrays with numpy.savez(file, **arrays), \
                 and convert an array with astype",
            ));
        }
        let wanted = Some(descr.trim_start_matches(['<', '>', '|', '=']).to_owned());
        let Some(&dtype) = DType::ALL.iter().find(|&&dtype| code(dtype) == wanted) else {
            return Err(Error::invalid_input(format!(
                "its type {descr} is not a plain number or bool; convert it with astype"
            )));
        };
        let dims = between("shape:(", &[')'])?.split_terminator(',');
        // Python 2 wrote `3L`.
        let shape: Result<_, _> = dims.map(|dim| dim.trim_end_matches('L').parse()).collect();
        Ok(Self {
            dtype,
            shape: shape.map_err(|_| damaged())?,
            is_swapped: descr.starts_with(ORDERS[1]),
            is_column_major: between("fortran_order:", &[',', '}'])? == "True",
        })
    }
}

/// Everything that comes before the elements of `tensor`.
pub fn encode(tensor: &Tensor) -> Result<Vec<u8>> {
    let lacks = || Error::new(format!("NumPy has no type {}", tensor.dtype()));
    let (order, code) = (ORDERS[0], code(tensor.dtype()).ok_or_else(lacks)?);
    let dims: String = tensor.shape().iter().map(|dim| format!("{dim},")).collect();
    let text = format!("{{'descr': '{order}{code}', 'fortran_order': False, 'shape': ({dims})}}");
    // Ten bytes come before the text and a newline after it; the elements start at a multiple of 64.
    let width = (text.len() + 11).next_multiple_of(64) - 11;
    let text = format!("{text:width$}\n");
    let length = (text.len() as u16).to_le_bytes();
    Ok([SIGNATURE, &[1, 0], &length, text.as_bytes()].concat())
}

/// NumPy's letter for the kind of number, and its size.
fn code(dtype: DType) -> Option<String> {
    let kind = match dtype {
        DType::Bool => 'b',
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => 'i',
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => 'u',
        DType::F16 | DType::F32 | DType::F64 => 'f',
        _ => return None,
    };
    Some(format!("{kind}{}", dtype.size()))
}
