//! The C forms of what a device says of itself.

use std::time::Duration;

use super::{FromRaw, Keep, ToRaw};
use crate::{Adapter, Datasheet, Fault, Result, raw};

impl ToRaw for Datasheet {
    type Raw = raw::Datasheet;

    fn to_raw(&self, _: &mut Keep) -> raw::Datasheet {
        let nanos = |time: Duration| time.as_nanos().try_into().unwrap_or(u64::MAX);
        let (fault, good_runs) = match self.fault {
            None => (raw::FAULT_NONE, 0),
            Some(Fault::Compile) => (raw::FAULT_COMPILE, 0),
            Some(Fault::Wrong) => (raw::FAULT_WRONG, 0),
            Some(Fault::Fail { after }) => (raw::FAULT_FAIL, after),
            Some(Fault::Hang { after }) => (raw::FAULT_HANG, after),
        };
        raw::Datasheet {
            size: size_of::<raw::Datasheet>(),
            least_streams: self.streams.as_ref().map_or(0, |it| *it.start()),
            most_streams: self.streams.as_ref().map_or(0, |it| *it.end()),
            best_batch: self.best_batch.unwrap_or(0),
            widens_halves: self.widens_halves,
            open_ns: nanos(self.open_time),
            compile_ns: nanos(self.compile_time),
            run_ns: nanos(self.run_time),
            good_runs,
            fault,
        }
    }
}

impl FromRaw<raw::Datasheet> for Datasheet {
    unsafe fn from_raw(raw: &raw::Datasheet) -> Result<Self> {
        let (most, after) = (raw.most_streams.min(raw::MAX_STREAMS), raw.good_runs);
        Ok(Self {
            streams: (most > 0).then(|| raw.least_streams.clamp(1, most)..=most),
            best_batch: (raw.best_batch > 0).then_some(raw.best_batch),
            widens_halves: raw.widens_halves,
            open_time: Duration::from_nanos(raw.open_ns),
            compile_time: Duration::from_nanos(raw.compile_ns),
            run_time: Duration::from_nanos(raw.run_ns),
            fault: match raw.fault {
                raw::FAULT_COMPILE => Some(Fault::Compile),
                raw::FAULT_WRONG => Some(Fault::Wrong),
                raw::FAULT_FAIL => Some(Fault::Fail { after }),
                raw::FAULT_HANG => Some(Fault::Hang { after }),
                _ => None,
            },
        })
    }
}

impl ToRaw for Adapter {
    type Raw = raw::Adapter;

    fn to_raw(&self, _: &mut Keep) -> raw::Adapter {
        raw::Adapter {
            size: size_of::<raw::Adapter>(),
            name: raw::Text::new(&self.name),
            is_software: self.is_software,
        }
    }
}

impl FromRaw<raw::Adapter> for Adapter {
    unsafe fn from_raw(raw: &raw::Adapter) -> Result<Self> {
        // SAFETY: the caller's promise.
        Ok(Self::new(unsafe { raw.name.read() }, raw.is_software))
    }
}
