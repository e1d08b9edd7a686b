//! A dense, row-major, read-only tensor that owns, shares or borrows its elements.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use crate::import::Resident;
use crate::{DType, Element, Error, Result};

/// The most dimensions that a tensor may have.
pub const MAX_RANK: usize = 32;

/// A tensor in host memory. Cloning shares the elements.
///
/// A `Tensor<'static>` keeps its elements alive; any other borrows them.
#[derive(Clone)]
pub struct Tensor<'a> {
    dtype: DType,
    shape: Vec<usize>,
    /// Non-null, aligned for `dtype`, and unchanged while the tensor lives.
    data: *const u8,
    byte_len: usize,
    owner: Option<Arc<dyn Send + Sync>>,
    /// A copy of just these elements on a device.
    pub(crate) resident: Option<Arc<Resident>>,
    borrow: PhantomData<&'a [u8]>,
}

// SAFETY: the elements are only read, and the owner is `Send + Sync`.
unsafe impl Send for Tensor<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for Tensor<'_> {}

/// The size in bytes of a tensor, or an error if the rank or the size is past the limit.
///
/// If it succeeds, no product of any of the dimensions overflows, even where one of them is 0.
pub fn byte_len(dtype: DType, shape: &[usize]) -> Result<usize> {
    if shape.len() > MAX_RANK {
        return Err(Error::invalid_input(format!(
            "a tensor has {} dimensions; the limit is {MAX_RANK}",
            shape.len()
        )));
    }
    // Zeros count as ones here, so that the strides of an empty tensor cannot overflow either.
    let span = shape
        .iter()
        .try_fold(dtype.size(), |bytes, &dim| bytes.checked_mul(dim.max(1)))
        .filter(|&bytes| isize::try_from(bytes).is_ok())
        .ok_or_else(|| {
            Error::invalid_input(format!("a {dtype} tensor of shape {shape:?} is too large"))
        })?;
    Ok(if shape.contains(&0) { 0 } else { span })
}

impl Tensor<'static> {
    /// A tensor that takes over `elements`.
    pub fn new<T: Element>(shape: impl Into<Vec<usize>>, elements: Vec<T>) -> Result<Self> {
        let (data, len) = (elements.as_ptr().cast(), size_of_val(&elements[..]));
        // SAFETY: moving a `Vec` leaves its elements in place, and nobody else can reach it.
        unsafe { Self::from_raw(T::DTYPE, shape.into(), data, len, Some(Arc::new(elements))) }
    }

    /// A tensor of rank 0.
    pub fn scalar<T: Element>(value: T) -> Self {
        Self::new([], vec![value]).expect("an empty shape holds one element")
    }

    /// A tensor with a copy of `bytes`, which are in the machine's order and need no alignment.
    pub fn from_bytes(dtype: DType, shape: impl Into<Vec<usize>>, bytes: &[u8]) -> Result<Self> {
        let mut words = vec![0u64; bytes.len().div_ceil(8)];
        let data = words.as_mut_ptr().cast::<u8>();
        // SAFETY: `words` holds at least `bytes.len()` bytes, and becomes the owner.
        unsafe {
            data.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            let owner = Arc::new(words);
            Self::from_raw(dtype, shape.into(), data, bytes.len(), Some(owner))
        }
    }

    /// A copy of `parts`, one after another along the first axis. They differ in nothing else.
    #[doc(hidden)]
    pub fn from_rows(parts: &[&Tensor<'_>]) -> Result<Self> {
        let form = |part: &&Tensor<'_>| Some((part.dtype, part.shape.get(1..)?.to_vec()));
        let first = parts.first().and_then(form);
        let all_alike = parts.iter().all(|part| form(part) == first);
        let Some((dtype, mut shape)) = first.filter(|_| all_alike) else {
            return Err(Error::invalid_input(format!("{parts:?} cannot be stacked")));
        };
        shape.insert(0, parts.iter().map(|part| part.shape[0]).sum());
        let len = byte_len(dtype, &shape)?;
        let mut words = vec![0u64; len.div_ceil(8)];
        let data = words.as_mut_ptr().cast::<u8>();
        // SAFETY: `words` holds at least `len` bytes, the sum of the parts', and becomes the owner.
        unsafe {
            parts.iter().fold(data, |end, part| {
                end.copy_from_nonoverlapping(part.data, part.byte_len);
                end.add(part.byte_len)
            });
            Self::from_raw(dtype, shape, data, len, Some(Arc::new(words)))
        }
    }
}

impl<'a> Tensor<'a> {
    /// A tensor that borrows `elements`.
    pub fn from_slice<T: Element>(shape: impl Into<Vec<usize>>, elements: &'a [T]) -> Result<Self> {
        let (data, len) = (elements.as_ptr().cast(), size_of_val(elements));
        // SAFETY: the borrow lasts for `'a`.
        unsafe { Self::from_raw(T::DTYPE, shape.into(), data, len, None) }
    }

    /// A tensor over memory that `owner`, or else the caller, keeps alive. Size and alignment
    /// are checked.
    ///
    /// # Safety
    /// `data` points to `len` initialised bytes that stay valid and unchanged until `owner` is
    /// dropped or, without one, for `'a`.
    pub unsafe fn from_raw(
        dtype: DType,
        shape: Vec<usize>,
        data: *const u8,
        len: usize,
        owner: Option<Arc<dyn Send + Sync>>,
    ) -> Result<Self> {
        let byte_len = byte_len(dtype, &shape)?;
        if byte_len != len {
            return Err(Error::invalid_input(format!(
                "a {dtype} tensor of shape {shape:?} has {} elements ({byte_len} bytes), \
                 but {} ({len} bytes) were given",
                byte_len / dtype.size(),
                len / dtype.size()
            )));
        }
        let data = match len {
            0 => std::ptr::dangling::<u64>().cast(),
            _ => data,
        };
        if data.is_null() || !data.addr().is_multiple_of(dtype.size()) {
            return Err(Error::invalid_input(format!(
                "the data of a {dtype} tensor is null or not aligned to {} bytes",
                dtype.size()
            )));
        }
        Ok(Self {
            dtype,
            shape,
            data,
            byte_len,
            owner,
            resident: None,
            borrow: PhantomData,
        })
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.byte_len / self.dtype.size()
    }

    pub fn is_empty(&self) -> bool {
        self.byte_len == 0
    }

    pub fn as_bytes(&self) -> &[u8] {
        // SAFETY: the invariant of `data`.
        unsafe { std::slice::from_raw_parts(self.data, self.byte_len) }
    }

    /// The elements, if they are of type `T`.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        if T::DTYPE != self.dtype {
            let message = format!("the tensor holds {}, not {}", self.dtype, T::DTYPE);
            return Err(Error::invalid_input(message));
        }
        if T::DTYPE == DType::Bool && self.as_bytes().iter().any(|&byte| byte > 1) {
            let message = "a bool tensor holds a byte that is neither 0 nor 1";
            return Err(Error::invalid_input(message));
        }
        // SAFETY: `data` is aligned for `T`, and any bits are a valid `T` but for `bool`.
        Ok(unsafe { std::slice::from_raw_parts(self.data.cast(), self.len()) })
    }

    /// The same elements under another shape.
    pub fn reshape(self, shape: impl Into<Vec<usize>>) -> Result<Self> {
        let Self { data, byte_len, .. } = self;
        // SAFETY: the memory, its owner and its lifetime are those of `self`.
        unsafe { Self::from_raw(self.dtype, shape.into(), data, byte_len, self.owner) }
    }

    /// Some entries of the first axis, without a copy.
    ///
    /// # Panics
    /// If the tensor is a scalar or `rows` reaches past its end.
    #[doc(hidden)]
    pub fn rows(&self, rows: std::ops::Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.shape[0]);
        let row = self.byte_len / self.shape[0].max(1);
        let mut part = self.clone();
        part.resident = None;
        part.shape[0] = rows.len();
        part.data = self.data.wrapping_add(rows.start * row);
        part.byte_len = rows.len() * row;
        part
    }

    /// A tensor that keeps its elements alive. Copies only if they are borrowed.
    pub fn into_owned(self) -> Tensor<'static> {
        if self.owner.is_some() {
            // SAFETY: the owner keeps the elements alive.
            return unsafe { self.assume_static() };
        }
        Tensor::from_bytes(self.dtype, self.shape(), self.as_bytes())
            .expect("the shape was checked when the tensor was made")
    }

    /// Forgets the borrow, so that other threads can work on the caller's memory.
    ///
    /// # Safety
    /// Neither the result nor a clone of it is read after `'a` ends.
    #[doc(hidden)]
    pub unsafe fn assume_static(self) -> Tensor<'static> {
        // SAFETY: the types differ in a lifetime only.
        unsafe { std::mem::transmute::<Tensor<'a>, Tensor<'static>>(self) }
    }

    /// Whether a device holds a copy of it, which requests there take without an upload. Clones
    /// share the copy; `reshape` leaves it behind.
    pub fn is_on_device(&self) -> bool {
        self.resident.is_some()
    }

    /// Whether it keeps its own elements alive, and no clone or part of it does too.
    #[doc(hidden)]
    pub fn is_sole_owner(&mut self) -> bool {
        self.owner.as_mut().and_then(Arc::get_mut).is_some()
    }

    pub(crate) fn owner(&self) -> Option<Arc<dyn Send + Sync>> {
        self.owner.clone()
    }
}

/// Equal types, shapes and bits.
impl PartialEq<Tensor<'_>> for Tensor<'_> {
    fn eq(&self, other: &Tensor<'_>) -> bool {
        self.dtype == other.dtype
            && self.shape == other.shape
            && self.as_bytes() == other.as_bytes()
    }
}

impl fmt::Debug for Tensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_and_types_are_checked() {
        let short = Tensor::new([2, 3], vec![0f32; 5]).unwrap_err();
        assert!(short.message.contains("6 elements"), "{short}");
        assert!(Tensor::scalar(1i64).as_slice::<f32>().is_err());
        let odd = Tensor::from_bytes(DType::Bool, [1], &[2]).unwrap();
        assert!(odd.as_slice::<bool>().is_err());
    }

    #[test]
    fn a_zero_does_not_excuse_dimensions_whose_product_overflows() {
        let half = 1 << (usize::BITS / 2);
        for shape in [[0, half, half], [half, 0, half], [half, half, 0]] {
            assert!(byte_len(DType::U8, &shape).is_err(), "{shape:?}");
            assert!(Tensor::new(shape, Vec::<u8>::new()).is_err(), "{shape:?}");
        }
        assert_eq!(byte_len(DType::U8, &[half, 0, half / 4]), Ok(0));
        assert!(byte_len(DType::F32, &[half, 0, half / 4]).is_err());
    }

    #[test]
    fn only_borrowed_elements_are_copied() {
        let elements = [1i32, 2, 3, 4];
        let owned = Tensor::from_slice([2, 2], &elements).unwrap().into_owned();
        let start = owned.as_slice::<i32>().unwrap().as_ptr();
        assert_ne!(start, elements.as_ptr());
        let second = owned.rows(1..2).into_owned();
        drop(owned);
        assert_eq!(second.as_slice::<i32>().unwrap(), [3, 4]);
        assert_eq!(second.as_bytes().as_ptr(), start.wrapping_add(2).cast());
    }
}
