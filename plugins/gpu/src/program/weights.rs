//! Laying a weight out for the kernel that reads it.

use coreloom_abi::{Error, Result};
use coreloom_cpu::shared::{BufferId, View};
use coreloom_graph::Constant;

use crate::words::{self, WORD};

/// Uploads a constant with its axes in `order`, and gives a view with the axes as they were.
pub fn store(
    constant: &Constant,
    order: &[usize],
    upload: impl FnOnce(&[u8]) -> Result<BufferId>,
) -> Result<View> {
    let unusable = || Error::new(format!("the GPU cannot hold {}", constant.ty));
    let dtype = constant.dtype().ok_or_else(unusable)?;
    let words = words::encode(dtype, &constant.bytes)?;
    let source = View::dense(BufferId(0), dtype, &constant.shape).permute(order);
    let buffer = match source.is_dense() {
        true => upload(&words)?,
        false => upload(&gather(&source, words.as_chunks().0))?,
    };
    Ok(View::dense(buffer, dtype, &source.shape).unpermute(order))
}

/// The elements of a view that is not empty, in row-major order.
fn gather(view: &View, words: &[[u8; WORD]]) -> Vec<u8> {
    let last = view.rank() - 1;
    let (len, step) = (view.shape[last], view.strides[last] as usize);
    let mut gathered = Vec::with_capacity(view.len());
    for start in (0..view.len()).step_by(len) {
        gathered.extend(
            words[view.offset_of(start)..]
                .iter()
                .step_by(step)
                .take(len),
        );
    }
    Vec::<[u8; WORD]>::into_flattened(gathered)
}
