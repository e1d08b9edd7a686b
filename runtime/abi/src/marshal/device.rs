//! The C forms of models, tensors and steps. Making one of a model or a tensor hands over a
//! reference to its bytes, which the reader releases.

use std::ffi::c_void;
use std::sync::Arc;

use bytes::Bytes;

use super::common::priority;
use super::{FromRaw, Keep, ToRaw, read, slice};
use crate::{CpuSet, DType, Error, Loop, OnnxModel, Refusal, Result, Setting, Step, Tensor, raw};

/// A buffer over `bytes`, which `owner` keeps alive. Without one they are borrowed.
fn buffer<T: Send>(bytes: &[u8], owner: Option<T>) -> raw::Buffer {
    unsafe extern "C" fn release<T>(owner: *mut c_void) {
        // SAFETY: `owner` is the box made below, and is released once.
        drop(unsafe { Box::from_raw(owner.cast::<T>()) });
    }
    raw::Buffer {
        data: bytes.as_ptr(),
        len: bytes.len(),
        release: owner.is_some().then_some(release::<T>),
        owner: owner.map_or(std::ptr::null_mut(), |o| Box::into_raw(Box::new(o)).cast()),
    }
}

/// A buffer from the other side, released on drop.
struct Received(raw::Buffer);

// SAFETY: the bytes are read-only, and the ABI lets any thread release them.
unsafe impl Send for Received {}
// SAFETY: as for `Send`.
unsafe impl Sync for Received {}

impl AsRef<[u8]> for Received {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the bytes are valid until released.
        unsafe { slice(self.0.data, self.0.len) }
    }
}

impl Drop for Received {
    fn drop(&mut self) {
        if let Some(release) = self.0.release {
            // SAFETY: this is the one release.
            unsafe { release(self.0.owner) }
        }
    }
}

impl Received {
    fn into_bytes(self) -> Bytes {
        match self.0.release {
            Some(_) => Bytes::from_owner(self),
            None => Bytes::copy_from_slice(self.as_ref()),
        }
    }
}

impl ToRaw for OnnxModel {
    type Raw = raw::Model;

    fn to_raw(&self, keep: &mut Keep) -> raw::Model {
        let weights = self.weights.iter().map(|(key, bytes)| raw::Weight {
            key: raw::Text::new(key),
            data: buffer(bytes, Some(bytes.clone())),
        });
        raw::Model {
            size: size_of::<raw::Model>(),
            proto: buffer(&self.proto, Some(self.proto.clone())),
            weights: keep.array(weights.collect()),
            weight_count: self.weights.len(),
        }
    }
}

impl OnnxModel {
    /// Like `to_raw`, but keeps no reference, so that each weight is freed as the device drops it.
    pub(crate) fn into_raw(self, keep: &mut Keep) -> raw::Model {
        let raw = self.to_raw(keep);
        keep.array(self.weights.into_iter().map(|(key, _)| key).collect());
        raw
    }
}

impl FromRaw<raw::Model> for OnnxModel {
    unsafe fn from_raw(raw: &raw::Model) -> Result<Self> {
        // SAFETY: the caller's promise.
        let weights = unsafe {
            let weights = slice(raw.weights, raw.weight_count).iter();
            weights.map(|weight| (weight.key.read(), Received(weight.data).into_bytes()))
        };
        Ok(Self {
            proto: Received(raw.proto).into_bytes(),
            weights: weights.collect(),
        })
    }
}

impl raw::Shape {
    pub(crate) fn new(dims: &[usize]) -> Self {
        Self {
            dims: dims.as_ptr(),
            rank: dims.len(),
        }
    }

    /// # Safety
    /// The dimensions are valid now.
    pub(crate) unsafe fn read(self) -> Vec<usize> {
        // SAFETY: the caller's promise.
        unsafe { slice(self.dims, self.rank) }.to_vec()
    }
}

impl ToRaw for Tensor<'_> {
    type Raw = raw::Tensor;

    fn to_raw(&self, _: &mut Keep) -> raw::Tensor {
        raw::Tensor {
            size: size_of::<raw::Tensor>(),
            dtype: self.dtype() as i32,
            domain: raw::DOMAIN_HOST,
            shape: raw::Shape::new(self.shape()),
            data: buffer(self.as_bytes(), self.owner()),
            upload: std::ptr::null_mut(),
        }
    }
}

impl FromRaw<raw::Tensor> for Tensor<'_> {
    unsafe fn from_raw(raw: &raw::Tensor) -> Result<Self> {
        let raw::Buffer { data, len, .. } = raw.data;
        let owner = raw.data.release.map(|_| Arc::new(Received(raw.data)) as _);
        let dtype = DType::from_onnx(raw.dtype)
            .ok_or_else(|| Error::new(format!("tensors cannot have ONNX type {}", raw.dtype)))?;
        if ![raw::DOMAIN_HOST, raw::DOMAIN_UPLOADED].contains(&raw.domain) {
            return Err(Error::new("a tensor is not in host memory"));
        }
        // SAFETY: the caller's promise.
        unsafe { Tensor::from_raw(dtype, raw.shape.read(), data, len, owner) }
    }
}

impl ToRaw for Setting {
    type Raw = raw::Setting;

    fn to_raw(&self, keep: &mut Keep) -> raw::Setting {
        raw::Setting {
            size: size_of::<raw::Setting>(),
            machine: keep.one(&self.machine),
            memory_bytes: self.memory_bytes.unwrap_or(u64::MAX),
            cpus: self.cpus.to_raw(keep),
            threads: self.threads,
            priority: self.priority as u32,
        }
    }
}

impl FromRaw<raw::Setting> for Setting {
    unsafe fn from_raw(raw: &raw::Setting) -> Result<Self> {
        // SAFETY: the caller's promise.
        let (machine, cpus) = unsafe { (read(raw.machine)?, CpuSet::from_raw(&raw.cpus)?) };
        Ok(Self {
            machine,
            memory_bytes: (raw.memory_bytes != u64::MAX).then_some(raw.memory_bytes),
            cpus,
            threads: raw.threads,
            priority: priority(raw.priority)?,
        })
    }
}

impl ToRaw for Refusal {
    type Raw = raw::Refusal;

    fn to_raw(&self, _: &mut Keep) -> raw::Refusal {
        raw::Refusal {
            size: size_of::<raw::Refusal>(),
            node: self.node,
            reason: raw::Text::new(&self.reason),
        }
    }
}

impl FromRaw<raw::Refusal> for Refusal {
    unsafe fn from_raw(raw: &raw::Refusal) -> Result<Self> {
        // SAFETY: the caller's promise.
        Ok(Self::new(raw.node, unsafe { raw.reason.read() }))
    }
}

impl ToRaw for Step<'_> {
    type Raw = raw::Step;

    fn to_raw(&self, _: &mut Keep) -> raw::Step {
        raw::Step {
            size: size_of::<raw::Step>(),
            label: raw::Text::new(self.label),
            units: self.work.units,
            flops: self.work.flops,
            bytes: self.work.bytes,
            scratch_bytes: self.scratch_bytes,
        }
    }
}

impl FromRaw<raw::Step> for Step<'_> {
    unsafe fn from_raw(raw: &raw::Step) -> Result<Self> {
        // SAFETY: the caller's promise.
        let label = str::from_utf8(unsafe { raw.label.bytes() }).map_err(Error::new)?;
        if raw.units == 0 {
            return Err(Error::new(format!("the step {label:?} has no units")));
        }
        let work = Loop::new(raw.units, raw.flops, raw.bytes);
        Ok(Self::new(label, work, raw.scratch_bytes))
    }
}

/// A step of a description, whose label is valid only while it is put.
impl FromRaw<raw::Step> for (String, Loop) {
    unsafe fn from_raw(raw: &raw::Step) -> Result<Self> {
        // SAFETY: the caller's promise.
        let step = unsafe { Step::from_raw(raw)? };
        Ok((step.label.to_owned(), step.work))
    }
}

impl ToRaw for raw::Compiled {
    type Raw = Self;

    fn to_raw(&self, _: &mut Keep) -> Self {
        *self
    }
}

impl FromRaw<raw::Compiled> for raw::Compiled {
    unsafe fn from_raw(raw: &Self) -> Result<Self> {
        Ok(*raw)
    }
}
