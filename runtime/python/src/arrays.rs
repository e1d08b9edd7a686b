//! Tensors to and from Python's buffer protocol, without a copy where that is safe.

use std::ffi::c_int;
use std::ops::Range;
use std::sync::Arc;

use coreloom::{DType, Outputs, Tensor};
use pyo3::buffer::PyBuffer;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

use crate::error::{invalid_input, raise};

/// An input's name, NumPy's name for its type, its shape, and its elements as bytes.
#[derive(FromPyObject)]
pub struct Input<'py>(String, String, Vec<usize>, Bound<'py, PyAny>);

impl Input<'_> {
    /// The tensor shares the array's memory, and keeps it alive.
    pub fn share(self) -> PyResult<(String, Tensor<'static>)> {
        let Self(name, dtype, shape, bytes) = self;
        let Some(&dtype) = DType::ALL.iter().find(|it| it.to_string() == dtype) else {
            return Err(invalid_input(format!(
                "the input {name:?} has the type {dtype}, but a tensor holds real numbers or \
                 bools; tokenize text first, and convert anything else with astype"
            )));
        };
        // A worker may drop the tensor. Releasing a buffer takes the GIL, but PyO3 puts off
        // dropping an object until some thread has it. So a view is what holds the buffer.
        let view = PyMemoryView::from(&bytes)?;
        let buffer = PyBuffer::<u8>::get(&view)?;
        if !buffer.is_c_contiguous() {
            return Err(invalid_input(format!("the bytes of {name:?} have gaps")));
        }
        let (data, len) = (buffer.buf_ptr().cast(), buffer.len_bytes());
        // SAFETY: the view keeps these bytes in place. The package tells its callers not to change
        // an input until they have the answer.
        let tensor =
            unsafe { Tensor::from_raw(dtype, shape, data, len, Some(Arc::new(view.unbind()))) };
        Ok((name, tensor.map_err(raise)?))
    }
}

/// The addresses of a tensor's elements.
pub fn extent(tensor: &Tensor<'_>) -> Range<usize> {
    let bytes = tensor.as_bytes().as_ptr_range();
    bytes.start.addr()..bytes.end.addr()
}

pub fn copy(tensor: &Tensor<'_>) -> Tensor<'static> {
    let copy = Tensor::from_bytes(tensor.dtype(), tensor.shape(), tensor.as_bytes());
    copy.expect("the bytes are of that type and shape")
}

/// An output, whose bytes nobody else reads. NumPy makes a writable array over them.
#[pyclass(frozen, module = "coreloom._native")]
pub struct Output {
    #[pyo3(get)]
    name: String,
    tensor: Tensor<'static>,
}

impl Output {
    /// Copies only a tensor that shares memory: with another request, an earlier output, or one of
    /// the inputs, whose extents are `taken`.
    pub fn all(outputs: Outputs, mut taken: Vec<Range<usize>>) -> Vec<Self> {
        let own = |(name, mut tensor): (String, Tensor<'static>)| {
            let at = extent(&tensor);
            let overlaps = |other: &Range<usize>| at.start < other.end && other.start < at.end;
            if !tensor.is_sole_owner() || taken.iter().any(overlaps) {
                tensor = copy(&tensor);
            }
            taken.push(extent(&tensor));
            Self { name, tensor }
        };
        outputs.into_iter().map(own).collect()
    }
}

#[pymethods]
impl Output {
    #[getter]
    fn dtype(&self) -> String {
        self.tensor.dtype().to_string()
    }

    #[getter]
    fn shape(&self) -> &[usize] {
        self.tensor.shape()
    }

    unsafe fn __getbuffer__(
        slf: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let bytes = slf.get().tensor.as_bytes();
        let (data, len) = (bytes.as_ptr().cast_mut().cast(), bytes.len() as isize);
        // SAFETY: Python gave us `view` to fill, and it gets a reference to the object that owns
        // the bytes. A device keeps no use of its outputs, and `all` saw that no one else has them.
        match unsafe { ffi::PyBuffer_FillInfo(view, slf.as_ptr(), data, len, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(slf.py())),
        }
    }
}
