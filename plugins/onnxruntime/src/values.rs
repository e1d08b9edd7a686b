//! Tensors on their way to and from ONNX Runtime. Only an input that comes back is copied.

use std::ptr;
use std::sync::Arc;

use coreloom_abi::{DType, Error, Result, Tensor, byte_len};
use ort_sys::{ONNXTensorElementDataType, OrtMemoryInfo, OrtValue};

use crate::api::{Owned, Runtime, call, create};

/// A value over the tensor's own memory.
///
/// # Safety
/// The value is dropped before the tensor is, and is only read.
pub unsafe fn lend(
    runtime: Runtime,
    memory: &Owned<OrtMemoryInfo>,
    tensor: &Tensor,
) -> Result<Owned<OrtValue>> {
    let shape: Vec<i64> = tensor.shape().iter().map(|&size| size as i64).collect();
    let (dims, rank) = (shape.as_ptr(), shape.len());
    let bytes = tensor.as_bytes();
    let (data, len) = (bytes.as_ptr().cast_mut().cast(), bytes.len());
    // SAFETY: both enums have ONNX's numbers, and theirs has all of ours. The rest is the
    // caller's promise.
    unsafe {
        let dtype = std::mem::transmute::<i32, ONNXTensorElementDataType>(tensor.dtype() as i32);
        create!(
            runtime,
            CreateTensorWithDataAsOrtValue(memory.get(), data, len, dims, rank, dtype),
            ReleaseValue
        )
    }
}

/// A tensor that owns an output of a run.
pub fn adopt(runtime: Runtime, value: Owned<OrtValue>) -> Result<Tensor<'static>> {
    // The type is read as a number, since a newer library has types that the enum lacks.
    let (mut code, mut rank, mut data) = (0i32, 0, ptr::null_mut());
    // SAFETY: the value is alive, and each pointer has room for what is written to it. An output
    // is in host memory, and stays unchanged until its value is released.
    unsafe {
        let info = create!(
            runtime,
            GetTensorTypeAndShape(value.get()),
            ReleaseTensorTypeAndShapeInfo
        )?;
        call!(
            runtime,
            GetTensorElementType(info.get(), (&raw mut code).cast())
        )?;
        call!(runtime, GetDimensionsCount(info.get(), &mut rank))?;
        let mut dims = vec![0; rank];
        call!(runtime, GetDimensions(info.get(), dims.as_mut_ptr(), rank))?;
        call!(runtime, GetTensorMutableData(value.get(), &mut data))?;

        let unknown = || Error::new(format!("an output has the unsupported element type {code}"));
        let dtype = DType::from_onnx(code).ok_or_else(unknown)?;
        let shape: Vec<usize> = dims.into_iter().map(|size| size as usize).collect();
        let len = byte_len(dtype, &shape)?;
        Tensor::from_raw(dtype, shape, data.cast(), len, Some(Arc::new(value)))
    }
}

/// `output`, or a copy of it if it lies in an input's memory, which is lent only for the run. ONNX
/// Runtime hands back the very value of an input that is also an output.
pub fn apart_from(inputs: &[Tensor], output: Tensor<'static>) -> Result<Tensor<'static>> {
    let start = output.as_bytes().as_ptr();
    let holds = |input: &Tensor| input.as_bytes().as_ptr_range().contains(&start);
    match inputs.iter().any(holds) {
        true => Tensor::from_bytes(output.dtype(), output.shape(), output.as_bytes()),
        false => Ok(output),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_output_in_an_inputs_memory_is_copied() {
        let [input, other] = [(); 2].map(|()| Tensor::new([2], vec![1f32, 2.0]).unwrap());
        for (output, is_copied) in [(input.clone(), true), (other, false)] {
            let kept = apart_from(std::slice::from_ref(&input), output.clone()).unwrap();
            assert_eq!(kept.as_bytes(), output.as_bytes());
            let has_moved = kept.as_bytes().as_ptr() != output.as_bytes().as_ptr();
            assert_eq!(has_moved, is_copied);
        }
    }
}
