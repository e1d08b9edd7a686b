//! The two buffers through which one request's inputs and results pass.

use std::borrow::Cow;
use std::sync::mpsc;

use coreloom_abi::{Error, Result, Tensor};
use wgpu::{Buffer, BufferUsages, CommandEncoder, MapMode};

use super::cache::roomy;
use super::job::Job;
use crate::hardware::Context;
use crate::plan::bytes_of;
use crate::words::{self, WORD};

/// A buffer up to this size is kept however little of it a request needs.
const SMALL_BYTES: usize = 16 << 20;

/// Where an input comes from.
pub enum Source<'a> {
    Host(Cow<'a, [u8]>),
    Resident(&'a Buffer),
}

/// Between requests, `inputs` is mapped and `results` is not.
#[derive(Default)]
pub struct Staging {
    inputs: Option<Buffer>,
    results: Option<Buffer>,
}

impl Staging {
    /// Runs a job, and gives its plan's results. There is a source for each input of the plan.
    pub fn run(
        &mut self,
        context: &Context,
        job: &Job,
        sources: &[Source<'_>],
    ) -> Result<Vec<Tensor<'static>>> {
        let sent = sources.iter().map(|source| match source {
            Source::Host(words) => words.len(),
            Source::Resident(_) => 0,
        });
        let (for_sending, for_receiving) = (
            BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC,
            BufferUsages::MAP_READ | BufferUsages::COPY_DST,
        );
        let received = job.plan.results().map(bytes_of).sum();
        let inputs = fit(&mut self.inputs, context, sent.sum(), for_sending);
        let results = fit(&mut self.results, context, received, for_receiving);

        let mut encoder = context.device.create_command_encoder(&Default::default());
        send(&mut encoder, job, sources, inputs)?;
        job.record(&mut encoder);
        let mut end = 0;
        for view in job.plan.results().filter(|view| !view.is_empty()) {
            let (start, len) = (view.offset as u64 * WORD as u64, bytes_of(view) as u64);
            encoder.copy_buffer_to_buffer(&job.buffers[view.buffer.0], start, results, end, len);
            end += len;
        }
        let submission = context.submit(Some(encoder.finish()))?;

        // The callbacks run on whichever thread is waiting for the GPU when they are due.
        let (sender, mapped) = mpsc::channel();
        for (buffer, mode) in [(inputs, MapMode::Write), (results, MapMode::Read)] {
            let sender = sender.clone();
            buffer.map_async(mode, .., move |outcome| _ = sender.send(outcome));
        }
        drop(sender);
        context.wait(submission)?;
        mapped
            .iter()
            .try_for_each(|outcome| outcome.map_err(Error::new))?;
        receive(job, results)
    }
}

fn fit<'a>(
    kept: &'a mut Option<Buffer>,
    context: &Context,
    bytes: usize,
    usage: BufferUsages,
) -> &'a Buffer {
    let suitable = bytes..=SMALL_BYTES.max(4 * bytes);
    kept.take_if(|buffer| !suitable.contains(&(buffer.size() as usize)));
    kept.get_or_insert_with(|| context.buffer(roomy(bytes), usage))
}

fn send(
    encoder: &mut CommandEncoder,
    job: &Job,
    sources: &[Source<'_>],
    staging: &Buffer,
) -> Result<()> {
    let (mut mapped, mut end) = (staging.get_mapped_range_mut(..).map_err(Error::new)?, 0);
    for ((_, view), source) in job.plan.inputs.iter().zip(sources) {
        let (from, start) = match source {
            _ if view.is_empty() => continue,
            Source::Resident(buffer) => (*buffer, 0),
            Source::Host(words) => {
                mapped.slice(end..end + words.len()).copy_from_slice(words);
                end += words.len();
                (staging, end - words.len())
            }
        };
        let (to, len) = (&job.buffers[view.buffer.0], bytes_of(view) as u64);
        encoder.copy_buffer_to_buffer(from, start as u64, to, 0, len);
    }
    drop(mapped);
    staging.unmap();
    Ok(())
}

fn receive(job: &Job, staging: &Buffer) -> Result<Vec<Tensor<'static>>> {
    let (mapped, mut end) = (staging.get_mapped_range(..).map_err(Error::new)?, 0);
    let tensors = job.plan.results().map(|view| {
        end += bytes_of(view);
        words::decode(view.dtype, &view.shape, &mapped[end - bytes_of(view)..end])
    });
    let tensors = tensors.collect();
    drop(mapped);
    staging.unmap();
    tensors
}
