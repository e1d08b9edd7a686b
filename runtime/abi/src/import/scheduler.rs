//! Asking placers and splitters.

use std::sync::Arc;
use std::time::Duration;

use super::{Instance, Library, collect, one_each, required};
use crate::marshal::Keep;
use crate::{Error, Loop, PlaceAnswer, PlaceRequest, Result, Share, Tier};

impl Library {
    /// Where a placer comes in the order of asking.
    pub fn precedence(&self) -> Option<i32> {
        self.0.placer.map(|table| table.precedence)
    }

    /// Asks a placer. Every demand's options were opened by this library or a clone of it.
    pub fn place(&self, request: &PlaceRequest<'_, Instance>) -> Result<PlaceAnswer> {
        let place = required(self.0.placer.and_then(|table| table.place), "place")?;
        let mut demands = request.demands.iter();
        if let Some(stray) = demands.find(|d| !Arc::ptr_eq(&d.options.library().0, &self.0)) {
            let message = format!("the options of {:?} are another plugin's", stray.name);
            return Err(Error::new(message));
        }
        let (mut keep, mut wait_ns) = (Keep::default(), 0);
        let raw = keep.one(request);
        // SAFETY: the arguments are as the ABI describes them.
        let grants = unsafe { collect(|grants, errors| place(raw, grants, &mut wait_ns, errors))? };
        Ok(PlaceAnswer {
            grants: one_each(grants, request.demands.len(), "models")?,
            again_after: (wait_ns > 0).then(|| Duration::from_nanos(wait_ns)),
        })
    }
}

impl Instance {
    /// Asks a splitter for each tier's share of a loop.
    pub fn split(&self, work: &Loop, tiers: &[Tier]) -> Result<Vec<Share>> {
        let split = required(self.tables().splitter.and_then(|t| t.split), "split")?;
        let mut keep = Keep::default();
        let (work, list) = (keep.one(work), keep.pointers(tiers));
        // SAFETY: the arguments are as the ABI describes them.
        let shares = unsafe {
            collect(|shares, errors| split(self.handle(), work, list, tiers.len(), shares, errors))?
        };
        one_each(shares, tiers.len(), "tiers")
    }
}
