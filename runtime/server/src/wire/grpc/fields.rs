//! Walking over a protobuf message's fields, which unlike parsing it allocates nothing.

use crate::fault::{Fault, Result, invalid};

pub enum Field<'a> {
    Varint(u64),
    /// Four or eight bytes.
    Fixed(&'a [u8]),
    Bytes(&'a [u8]),
}

/// Takes the next field, with its number.
pub fn next_field<'a>(message: &mut &'a [u8]) -> Result<Option<(u64, Field<'a>)>> {
    if message.is_empty() {
        return Ok(None);
    }
    let key = varint(message)?;
    let field = match key & 7 {
        0 => Field::Varint(varint(message)?),
        1 => Field::Fixed(take(message, 8)?),
        2 => {
            let len = varint(message)?;
            Field::Bytes(take(message, len)?)
        }
        5 => Field::Fixed(take(message, 4)?),
        _ => return Err(malformed()),
    };
    Ok(Some((key >> 3, field)))
}

pub fn varint(bytes: &mut &[u8]) -> Result<u64> {
    prost::encoding::decode_varint(bytes).map_err(|_| malformed())
}

fn take<'a>(bytes: &mut &'a [u8], len: u64) -> Result<&'a [u8]> {
    let taken = usize::try_from(len)
        .ok()
        .and_then(|len| bytes.split_off(..len));
    taken.ok_or_else(malformed)
}

pub fn malformed() -> Fault {
    invalid("the message is not valid protobuf, or is cut short")
}
