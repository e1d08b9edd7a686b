//! A plan with its shaders compiled and its buffers bound.

use std::num::NonZeroU64;
use std::sync::Arc;

use coreloom_abi::Result;
use wgpu::{BindGroup, BindGroupEntry, Buffer, BufferUsages, CommandEncoder, ComputePipeline};

use crate::hardware::{Context, TENSOR};
use crate::plan::{Dispatch, Plan, Storage};

/// The most that Vulkan lets a device ask of a uniform's offset.
const UNIFORM_ALIGNMENT: usize = 256;

pub struct Job {
    pub plan: Arc<Plan>,
    /// One for each of the plan's.
    pub buffers: Vec<Buffer>,
    /// One for each dispatch.
    steps: Vec<(ComputePipeline, BindGroup)>,
}

impl Job {
    pub fn new(
        context: &Context,
        plan: Arc<Plan>,
        weights: &[Buffer],
        slots: &[Buffer],
    ) -> Result<Self> {
        let buffer = |(number, storage): (usize, &Storage)| match storage {
            Storage::Weight => Ok(weights[number].clone()),
            Storage::Known(bytes) => context.filled(bytes, TENSOR),
            Storage::Slot(slot) => Ok(slots[*slot].clone()),
        };
        let buffers = plan
            .buffers
            .iter()
            .enumerate()
            .map(buffer)
            .collect::<Result<Vec<_>>>()?;

        let (mut parameters, mut places) = (Vec::new(), Vec::new());
        for Dispatch { shader, .. } in &plan.dispatches {
            let start = parameters.len();
            parameters.extend(&shader.parameters);
            parameters.resize(parameters.len().next_multiple_of(UNIFORM_ALIGNMENT), 0);
            places.push(start as u64..parameters.len() as u64);
        }
        let parameters = context.filled(&parameters, BufferUsages::UNIFORM)?;

        let mut steps = Vec::new();
        for (Dispatch { shader, .. }, place) in plan.dispatches.iter().zip(places) {
            let uniform = wgpu::BindingResource::Buffer(wgpu::BufferBinding {
                buffer: &parameters,
                offset: place.start,
                size: NonZeroU64::new(place.end - place.start),
            });
            let tensors = shader
                .buffers
                .iter()
                .map(|id| buffers[id.0].as_entire_binding());
            let entries = ([uniform].into_iter().chain(tensors).zip(0..))
                .map(|(resource, binding)| BindGroupEntry { binding, resource });
            let pipeline = context.pipeline(&shader.source)?;
            let group = context
                .device
                .create_bind_group(&wgpu::BindGroupDescriptor {
                    label: None,
                    layout: &pipeline.get_bind_group_layout(0),
                    entries: &Vec::from_iter(entries),
                });
            steps.push((pipeline, group));
        }
        Ok(Self {
            plan,
            buffers,
            steps,
        })
    }

    pub fn record(&self, encoder: &mut CommandEncoder) {
        if let Some(faults) = &self.plan.faults {
            let flag = &self.buffers[faults.flag.buffer.0];
            encoder.clear_buffer(flag, 0, Some(crate::words::WORD as u64));
        }
        let mut pass = encoder.begin_compute_pass(&Default::default());
        for ((pipeline, group), dispatch) in self.steps.iter().zip(&self.plan.dispatches) {
            let [across, down] = dispatch.workgroups;
            pass.set_pipeline(pipeline);
            pass.set_bind_group(0, group, &[]);
            pass.dispatch_workgroups(across, down, 1);
        }
    }
}
