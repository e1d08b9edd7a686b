//! Tensors on their way to and from rten, which has only float32, int32, int8 and uint8.

use coreloom_abi::{DType, Element, Error, Result, Tensor, f16};
use rten::{Value, ValueOrView};
use rten_tensor::prelude::*;

/// An int64 as rten holds it. `i32::MIN` is left out, so that negating cannot overflow.
pub fn narrow(wide: i64) -> Option<i32> {
    i32::try_from(wide).ok().filter(|&it| it != i32::MIN)
}

/// The reason to refuse an int64 that [`narrow`] turns down.
pub fn too_wide(wide: i64) -> String {
    format!("the int64 value {wide} does not fit in the 32 bits that the interpreter computes with")
}

/// Borrows the elements where rten has their type. `is_bound` lets an int64 saturate.
pub fn to_rten<'a>(tensor: &'a Tensor, is_bound: bool) -> Result<ValueOrView<'a>> {
    fn view<'a, T: Element>(tensor: &'a Tensor) -> Result<rten_tensor::TensorView<'a, T>> {
        let elements = tensor.as_slice::<T>()?;
        Ok(rten_tensor::TensorView::from_data(tensor.shape(), elements))
    }
    let fit = |&wide: &i64| match narrow(wide) {
        Some(narrow) => Ok(narrow),
        None if is_bound => Ok(wide.clamp(i32::MIN.into(), i32::MAX.into()) as i32),
        None => Err(Error::new(too_wide(wide))),
    };
    Ok(match tensor.dtype() {
        DType::F32 => view::<f32>(tensor)?.into(),
        DType::I32 => view::<i32>(tensor)?.into(),
        DType::I8 => view::<i8>(tensor)?.into(),
        DType::U8 => view::<u8>(tensor)?.into(),
        DType::F16 => view::<f16>(tensor)?.map(|half| half.to_f32()).into(),
        DType::Bool => view::<bool>(tensor)?.map(|&bit| i32::from(bit)).into(),
        DType::I64 => {
            let elements = tensor.as_slice::<i64>()?.iter().map(fit);
            let elements = elements.collect::<Result<Vec<_>>>()?;
            rten_tensor::Tensor::from_data(tensor.shape(), elements).into()
        }
        other => return Err(Error::new(format!("{other} is not supported"))),
    })
}

/// Takes over the elements where `dtype`, the type that the graph gives them, is rten's too.
pub fn from_rten(value: Value, dtype: Option<DType>) -> Result<Tensor<'static>> {
    fn take<T: Element>(tensor: rten_tensor::Tensor<T>) -> Result<Tensor<'static>> {
        Tensor::new(tensor.shape().to_vec(), tensor.into_data())
    }
    match (value, dtype) {
        (Value::FloatTensor(all), Some(DType::F32) | None) => take(all),
        (Value::FloatTensor(all), Some(DType::F16)) => take(all.map(|&x| f16::from_f32(x))),
        (Value::Int32Tensor(all), Some(DType::I32)) => take(all),
        (Value::Int32Tensor(all), Some(DType::I64)) => take(all.map(|&x| i64::from(x))),
        (Value::Int32Tensor(all), Some(DType::Bool)) => take(all.map(|&x| x != 0)),
        (Value::Int8Tensor(all), Some(DType::I8) | None) => take(all),
        (Value::UInt8Tensor(all), Some(DType::U8) | None) => take(all),
        (value, _) => Err(Error::new(format!(
            "rten made a {}, which is not the type that the model gives it",
            value.dtype()
        ))),
    }
}

/// The bytes that a folded constant takes.
pub fn bytes(value: &Value) -> u64 {
    let size = match value {
        Value::Int8Tensor(_) | Value::UInt8Tensor(_) => 1,
        _ => 4,
    };
    size * value.len() as u64
}
