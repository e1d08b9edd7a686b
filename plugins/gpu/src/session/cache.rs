//! The plans for recent shapes, and the working memory that they share.

use std::collections::VecDeque;
use std::sync::Arc;

use coreloom_abi::Result;
use wgpu::Buffer;

use super::Loaded;
use super::job::Job;
use crate::hardware::{BUFFER_UNIT, Context, TENSOR};
use crate::plan::Plan;
use crate::program::Key;

/// The most that the plans take together. The newest is kept whatever its size.
const MOST_BYTES: usize = 64 << 20;
const MOST_PLANS: usize = 64;

#[derive(Default)]
pub struct Cache {
    /// The most recently used first.
    entries: VecDeque<Entry>,
    /// Each is as large as any of the plans needs it.
    slots: Vec<Buffer>,
}

struct Entry {
    key: Key,
    plan: Arc<Plan>,
    bytes: usize,
    /// Made again when the slots are.
    job: Option<Arc<Job>>,
}

impl Cache {
    /// The plan for `key`, which becomes the most recent.
    pub fn plan(&mut self, key: &Key) -> Option<Arc<Plan>> {
        let position = self.entries.iter().position(|entry| entry.key == *key)?;
        let entry = self.entries.remove(position)?;
        self.entries.push_front(entry);
        Some(self.entries[0].plan.clone())
    }

    /// The job for `key`. It is made from `plan`, unless another request has left one meanwhile.
    pub fn job(&mut self, model: &Loaded, key: Key, plan: Arc<Plan>) -> Result<Arc<Job>> {
        let context = &model.context;
        if self.plan(&key).is_none() {
            self.add(key, plan);
        }
        if let Some(job) = &self.entries[0].job {
            return Ok(job.clone());
        }
        let made = context.guard(|| {
            self.fit_slots(context);
            Job::new(
                context,
                self.entries[0].plan.clone(),
                &model.weights,
                &self.slots,
            )
        });
        // Some slots may then be invalid, and a plan that is too large must not size the next.
        let job = Arc::new(made.inspect_err(|_| *self = Self::default())?);
        Ok(self.entries[0].job.insert(job).clone())
    }

    fn add(&mut self, key: Key, plan: Arc<Plan>) {
        let bytes = plan.size_bytes() + key.iter().map(|(_, bytes)| bytes.len()).sum::<usize>();
        self.entries.push_front(Entry {
            key,
            plan,
            bytes,
            job: None,
        });
        let mut total = 0;
        let within = self.entries.iter().take(MOST_PLANS).take_while(|entry| {
            total += entry.bytes;
            total <= MOST_BYTES
        });
        let keep = within.count().max(1);
        self.entries.truncate(keep);
    }

    /// A request that is under way keeps the slots that its job has.
    fn fit_slots(&mut self, context: &Context) {
        let mut sizes = Vec::new();
        for Entry { plan, .. } in &self.entries {
            sizes.resize(sizes.len().max(plan.slots.len()), 0);
            for (size, &bytes) in sizes.iter_mut().zip(&plan.slots) {
                *size = roomy(bytes).min(context.limits.tensor_bytes).max(*size);
            }
        }
        if !self
            .slots
            .iter()
            .map(|slot| slot.size() as usize)
            .eq(sizes.iter().copied())
        {
            self.entries.iter_mut().for_each(|entry| entry.job = None);
            self.slots.clear();
            self.slots
                .extend(sizes.iter().map(|&bytes| context.buffer(bytes, TENSOR)));
        }
    }

    #[cfg(test)]
    pub fn working_bytes(&self) -> u64 {
        self.slots.iter().map(Buffer::size).sum()
    }
}

/// Up to a quarter more than `bytes`, so that slightly larger inputs need no new buffers.
pub fn roomy(bytes: usize) -> usize {
    bytes
        .max(1)
        .next_multiple_of((bytes.next_power_of_two() / 8).max(BUFFER_UNIT))
}
