//! Whether two devices gave the same outputs, near enough.

use coreloom_abi::{DType, Element, Tensor, bf16, f16};

/// Fails, saying how, if an element of `got` is further from that of `expected` than `tolerance`
/// times the largest finite magnitude in `expected`.
pub fn compare(expected: &Tensor, got: &Tensor, tolerance: f64) -> Result<(), String> {
    if (expected.dtype(), expected.shape()) != (got.dtype(), got.shape()) {
        let describe = |it: &Tensor| format!("{}{:?}", it.dtype(), it.shape());
        return Err(format!("is {}, not {}", describe(got), describe(expected)));
    }
    let (Some(wanted), Some(given)) = (floats(expected), floats(got)) else {
        return match expected.as_bytes() == got.as_bytes() {
            true => Ok(()),
            false => Err("has other values".to_owned()),
        };
    };
    let sizes = wanted.iter().map(|x| x.abs()).filter(|x| x.is_finite());
    let allowed = tolerance * sizes.fold(0.0, f64::max);
    let is_near = |a: f64, b: f64| a == b || (a.is_nan() && b.is_nan()) || (a - b).abs() <= allowed;
    match wanted.iter().zip(&given).find(|&(&a, &b)| !is_near(a, b)) {
        None => Ok(()),
        Some((a, b)) => Err(format!(
            "has {b:.4e} for {a:.4e}, where `tolerance` allows a difference of {allowed:.1e}"
        )),
    }
}

/// `None` for integers and bools, which are indices or decisions and have no near miss.
fn floats(tensor: &Tensor) -> Option<Vec<f64>> {
    fn widen<T: Element + Into<f64>>(tensor: &Tensor) -> Option<Vec<f64>> {
        let elements = tensor.as_slice::<T>().ok()?;
        Some(elements.iter().map(|&x| x.into()).collect())
    }
    match tensor.dtype() {
        DType::F16 => widen::<f16>(tensor),
        DType::BF16 => widen::<bf16>(tensor),
        DType::F32 => widen::<f32>(tensor),
        DType::F64 => widen::<f64>(tensor),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn agree<T: Element>(expected: &[T], got: &[T]) -> bool {
        let tensor = |elements: &[T]| Tensor::new([elements.len()], elements.to_vec()).unwrap();
        compare(&tensor(expected), &tensor(got), 0.01).is_ok()
    }

    #[test]
    fn floats_may_differ_by_a_share_of_the_largest() {
        assert!(agree(&[100.0f32, 0.0], &[100.0, 0.9]));
        assert!(!agree(&[100.0f32, 0.0], &[100.0, 1.1]));
        assert!(!agree(&[1.0f32], &[1.0, 1.0]));
    }

    #[test]
    fn what_is_not_finite_must_match_and_excuses_nothing() {
        let (nan, infinity) = (f32::NAN, f32::INFINITY);
        assert!(agree(&[nan, infinity, 1.0], &[nan, infinity, 1.0]));
        assert!(!agree(&[1.0], &[nan]));
        assert!(!agree(&[nan], &[1.0]));
        assert!(!agree(&[infinity, 1.0], &[infinity, 2.0]));
    }

    #[test]
    fn integers_must_be_equal() {
        assert!(agree(&[1000i64], &[1000]));
        assert!(!agree(&[1000i64], &[1001]));
    }
}
