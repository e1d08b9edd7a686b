//! The C forms of what placers and splitters are asked, and of their answers.

use std::time::Duration;

use super::common::priority;
use super::{FromRaw, Keep, ToRaw, read, read_all, slice, variant};
use crate::import::Instance;
use crate::{
    CpuId, CpuSet, Demand, Grant, Hint, Hold, Holder, Load, Loop, PlaceRequest, Result, Share,
    Tier, raw,
};

fn hold(code: u32) -> Result<Hold> {
    variant("hold", code, &[Hold::Shared, Hold::Exclusive, Hold::Lent])
}

fn nanos(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}

impl ToRaw for PlaceRequest<'_, Instance> {
    type Raw = raw::PlaceRequest;

    fn to_raw(&self, keep: &mut Keep) -> raw::PlaceRequest {
        let cpu_use = self.cpu_use.iter();
        let cpu_use = cpu_use.map(|&(cpu, busy)| raw::CpuUse { id: cpu.0, busy });
        raw::PlaceRequest {
            size: size_of::<raw::PlaceRequest>(),
            machine: keep.one(&self.machine),
            free: self.free.to_raw(keep),
            shareable: self.shareable.to_raw(keep),
            holders: keep.pointers(&self.holders),
            holder_count: self.holders.len(),
            demands: keep.pointers(&self.demands),
            demand_count: self.demands.len(),
            now_ns: nanos(self.now),
            cpu_use: keep.array(cpu_use.collect()),
            cpu_use_count: self.cpu_use.len(),
        }
    }
}

impl<P> FromRaw<raw::PlaceRequest> for PlaceRequest<'_, P> {
    unsafe fn from_raw(raw: &raw::PlaceRequest) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let cpu_use = slice(raw.cpu_use, raw.cpu_use_count).iter();
            Ok(Self {
                machine: read(raw.machine)?,
                free: CpuSet::from_raw(&raw.free)?,
                shareable: CpuSet::from_raw(&raw.shareable)?,
                holders: read_all(raw.holders, raw.holder_count)?,
                demands: read_all(raw.demands, raw.demand_count)?,
                now: Duration::from_nanos(raw.now_ns),
                cpu_use: cpu_use.map(|cpu| (CpuId(cpu.id), cpu.busy)).collect(),
            })
        }
    }
}

impl ToRaw for Holder {
    type Raw = raw::Holder;

    fn to_raw(&self, keep: &mut Keep) -> raw::Holder {
        raw::Holder {
            size: size_of::<raw::Holder>(),
            name: raw::Text::new(&self.name),
            cpus: self.cpus.to_raw(keep),
            hold: self.hold as u32,
        }
    }
}

impl FromRaw<raw::Holder> for Holder {
    unsafe fn from_raw(raw: &raw::Holder) -> Result<Self> {
        // SAFETY: the caller's promise.
        let (name, cpus) = unsafe { (raw.name.read(), CpuSet::from_raw(&raw.cpus)?) };
        Ok(Self::new(name, cpus, hold(raw.hold)?))
    }
}

impl ToRaw for Demand<'_, Instance> {
    type Raw = raw::Demand;

    fn to_raw(&self, keep: &mut Keep) -> raw::Demand {
        raw::Demand {
            size: size_of::<raw::Demand>(),
            name: raw::Text::new(&self.name),
            instance: self.options.handle(),
            usable: self.usable.to_raw(keep),
            previous: self.previous.to_raw(keep),
            priority: self.priority as u32,
            hint: self.hint as u32,
            streams: self.streams.unwrap_or(0),
            queued: self.load.queued,
            running: self.load.running,
            completed: self.load.completed,
            p50_ns: nanos(self.load.p50),
            p99_ns: nanos(self.load.p99),
        }
    }
}

impl<P> FromRaw<raw::Demand> for Demand<'_, P> {
    unsafe fn from_raw(raw: &raw::Demand) -> Result<Self> {
        // SAFETY: the caller's promise, by which `instance` is what this plugin's `open` made.
        unsafe {
            Ok(Self {
                name: raw.name.read(),
                options: &*raw.instance.cast(),
                usable: CpuSet::from_raw(&raw.usable)?,
                priority: priority(raw.priority)?,
                // A later host may know hints that this plugin does not.
                hint: variant("hint", raw.hint, &[Hint::Latency, Hint::Throughput])
                    .unwrap_or_default(),
                streams: (raw.streams > 0).then_some(raw.streams),
                previous: CpuSet::from_raw(&raw.previous)?,
                load: Load {
                    queued: raw.queued,
                    running: raw.running,
                    completed: raw.completed,
                    p50: Duration::from_nanos(raw.p50_ns),
                    p99: Duration::from_nanos(raw.p99_ns),
                },
            })
        }
    }
}

impl ToRaw for Result<Grant, String> {
    type Raw = raw::Grant;

    fn to_raw(&self, keep: &mut Keep) -> raw::Grant {
        let nothing = Grant::default();
        let (grant, reason) = match self {
            Ok(grant) => (grant, &grant.reason),
            Err(reason) => (&nothing, reason),
        };
        raw::Grant {
            size: size_of::<raw::Grant>(),
            cpus: grant.cpus.to_raw(keep),
            reason: raw::Text::new(reason),
            streams: keep.values(&grant.streams),
            stream_count: grant.streams.len(),
            hold: grant.hold as u32,
            smt: match grant.smt {
                None => raw::SMT_BY_HINT,
                Some(true) => raw::SMT_ON,
                Some(false) => raw::SMT_OFF,
            },
            width: grant.width.unwrap_or(0),
            exact: grant.exact,
            refused: self.is_err(),
        }
    }
}

impl FromRaw<raw::Grant> for Result<Grant, String> {
    unsafe fn from_raw(raw: &raw::Grant) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let reason = raw.reason.read();
            if raw.refused {
                return Ok(Err(reason));
            }
            let streams = slice(raw.streams, raw.stream_count).iter();
            Ok(Ok(Grant {
                cpus: CpuSet::from_raw(&raw.cpus)?,
                hold: hold(raw.hold)?,
                streams: streams
                    .map(|s| CpuSet::from_raw(s))
                    .collect::<Result<_>>()?,
                smt: variant("smt", raw.smt, &[None, Some(true), Some(false)])?,
                width: (raw.width > 0).then_some(raw.width),
                exact: raw.exact,
                reason,
            }))
        }
    }
}

/// Both directions for a struct of numbers whose fields are named alike.
macro_rules! plain {
    ($($name:ident { $($field:ident),* })*) => {$(
        impl ToRaw for $name {
            type Raw = raw::$name;

            fn to_raw(&self, _: &mut Keep) -> raw::$name {
                raw::$name { size: size_of::<raw::$name>(), $($field: self.$field),* }
            }
        }

        impl FromRaw<raw::$name> for $name {
            unsafe fn from_raw(raw: &raw::$name) -> Result<Self> {
                Ok(Self { $($field: raw.$field),* })
            }
        }
    )*};
}

plain! {
    Loop { units, flops, bytes }
    Tier { workers, flops_per_ns, bytes_per_ns }
    Share { workers, block, min_block, leave_last }
}
