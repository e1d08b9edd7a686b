//! Putting tensors on the device that a model runs on.

use coreloom_abi::Tensor;

use super::Model;
use crate::Result;

/// The device that a model ran on when [`Model::context`] was called. Cloning is cheap.
#[derive(Clone, Debug)]
pub struct Context {
    pub(super) model: Model,
    pub(super) device: String,
}

impl Context {
    /// Its name in the config.
    pub fn device(&self) -> &str {
        &self.device
    }

    /// `tensor` with a copy on the device, which any number of requests there take without an
    /// upload. It keeps its elements in the host's memory too, so every other device can run it.
    ///
    /// There is no copy if the device works in the host's memory or the model has left it, which
    /// [`Tensor::is_on_device`] tells.
    pub fn upload(&self, tensor: Tensor<'_>) -> Result<Tensor<'static>> {
        let (deployment, _) = self.model.station()?.current()?;
        let uploaded = deployment.upload(&self.device, tensor.into_owned());
        uploaded.map_err(|error| error.of_model(self.model.name()))
    }
}
