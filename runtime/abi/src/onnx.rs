//! An ONNX model on its way to a device.

use bytes::Bytes;

/// A serialised ONNX model with its large weights beside it, by pointer.
///
/// An initializer that is in `weights` keeps its name, type and dimensions in `proto`, and is
/// marked there as external data whose `location` is its key. Functions are already inlined, and
/// `value_info` holds what is known of every value's type and shape.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct OnnxModel {
    /// A `ModelProto`.
    pub proto: Bytes,
    /// Each weight's key and its bytes, laid out as `raw_data`. They are often mapped from the
    /// user's file and need not be aligned. Dropping one gives its pages back, so a device copies
    /// or packs each and drops it before turning to the next.
    pub weights: Vec<(String, Bytes)>,
}

impl OnnxModel {
    /// How the key of a weight from one of the user's external data files starts. Users are told
    /// to leave those files alone while the model is loaded, so a device may keep the weight mapped.
    pub const EXTERNAL: &str = "external-";

    pub fn new(proto: Bytes, weights: Vec<(String, Bytes)>) -> Self {
        Self { proto, weights }
    }
}
