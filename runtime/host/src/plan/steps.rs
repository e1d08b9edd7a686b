//! What a request would do on each partition, as its device describes it without compiling.

use coreloom_abi::{Description, Error, Result};
use coreloom_graph::ValueId;

use super::models::blame;
use super::{PartitionPlan, Plan};

impl Plan {
    /// The steps of each partition of `model`, for inputs of `shapes` in the graph's order. A
    /// partition on an engine has none. `model` must be one of the plan's.
    #[doc(hidden)]
    pub fn describe(&self, model: &str, shapes: &[Vec<usize>]) -> Result<Vec<Option<Description>>> {
        self.describe_split(model, &self.models[model].partitions, shapes)
    }

    /// The same for the `partitions` of any of the model's routes.
    #[doc(hidden)]
    pub fn describe_split(
        &self,
        model: &str,
        partitions: &[PartitionPlan],
        shapes: &[Vec<usize>],
    ) -> Result<Vec<Option<Description>>> {
        let graph = self.models[model].graph.with_input_shapes(shapes)?;
        let shape = |&id: &ValueId| {
            graph[id].fixed_shape().ok_or_else(|| {
                let name = &graph[id].name;
                Error::new(format!(
                    "the shape of {name:?} is known only once the model runs"
                ))
            })
        };
        let describe = |part: &PartitionPlan| {
            let device = part.device();
            if device.is_engine() {
                return Ok(None);
            }
            let shapes = part.inputs.iter().map(shape).collect::<Result<Vec<_>>>()?;
            let setting = self.setting(model, device);
            let described = device
                .instance
                .describe(part.graph.to_model(), &setting, &shapes);
            described.map(Some).map_err(blame(device))
        };
        partitions.iter().map(describe).collect()
    }
}
