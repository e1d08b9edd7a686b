//! The C forms of text, errors, CPU sets and machines.

use super::{FromRaw, Keep, ToRaw, read_all, slice, variant};
use crate::{
    CacheId, CoreClass, CoreId, Cpu, CpuId, CpuSet, Error, ErrorKind, Isa, Machine, NodeId,
    PackageId, Priority, Result, raw,
};

impl raw::Text {
    /// Points at `text`.
    pub const fn new(text: &str) -> Self {
        Self {
            data: text.as_ptr().cast(),
            len: text.len(),
        }
    }

    /// # Safety
    /// The bytes last for `'a`.
    pub(crate) unsafe fn bytes<'a>(self) -> &'a [u8] {
        // SAFETY: the caller's promise.
        unsafe { slice(self.data.cast(), self.len) }
    }

    /// # Safety
    /// The bytes are valid now.
    pub(crate) unsafe fn read(self) -> String {
        // SAFETY: the caller's promise.
        String::from_utf8_lossy(unsafe { self.bytes() }).into_owned()
    }
}

impl ToRaw for Error {
    type Raw = raw::Error;

    fn to_raw(&self, _: &mut Keep) -> raw::Error {
        let span = self.span.clone().unwrap_or(0..0);
        raw::Error {
            size: size_of::<raw::Error>(),
            kind: self.kind as u32,
            message: raw::Text::new(&self.message),
            span_start: span.start,
            span_end: span.end,
        }
    }
}

impl FromRaw<raw::Error> for Error {
    unsafe fn from_raw(raw: &raw::Error) -> Result<Self> {
        use ErrorKind::{Cancelled, Failed, InvalidInput, OutOfMemory};
        let kinds = [Failed, InvalidInput, OutOfMemory, Cancelled];
        Ok(Self {
            kind: variant("kind", raw.kind, &kinds).unwrap_or(Failed),
            // SAFETY: the caller's promise.
            message: unsafe { raw.message.read() },
            span: (raw.span_end > 0).then_some(raw.span_start..raw.span_end),
        })
    }
}

impl ToRaw for CpuSet {
    type Raw = raw::CpuList;

    fn to_raw(&self, keep: &mut Keep) -> raw::CpuList {
        raw::CpuList {
            ids: keep.array(self.iter().map(|cpu| cpu.0).collect()),
            len: self.len(),
        }
    }
}

impl FromRaw<raw::CpuList> for CpuSet {
    unsafe fn from_raw(raw: &raw::CpuList) -> Result<Self> {
        // SAFETY: the caller's promise.
        let ids = unsafe { slice(raw.ids, raw.len) };
        match ids.iter().find(|&&id| id > CpuSet::MAX_ID) {
            Some(id) => Err(Error::new(format!("there is no CPU {id}"))),
            None => Ok(ids.iter().copied().map(CpuId).collect()),
        }
    }
}

impl ToRaw for Cpu {
    type Raw = raw::Cpu;

    fn to_raw(&self, _: &mut Keep) -> raw::Cpu {
        let cache = |id: Option<CacheId>| id.map_or(raw::NO_CACHE, |id| id.0);
        raw::Cpu {
            size: size_of::<raw::Cpu>(),
            id: self.id.0,
            core: self.core.0,
            package: self.package.0,
            node: self.node.0,
            l2: cache(self.l2),
            l3: cache(self.l3),
            tier: self.tier,
            core_class: self.class as u32,
            speed: self.speed,
            l1d_bytes: self.l1d_bytes,
            l2_bytes: self.l2_bytes,
            l3_bytes: self.l3_bytes,
            allowed: self.allowed,
            straggler: self.straggler,
        }
    }
}

impl FromRaw<raw::Cpu> for Cpu {
    unsafe fn from_raw(raw: &raw::Cpu) -> Result<Self> {
        use CoreClass::{Efficient, LowPower, Performance};
        let cache = |id: u32| (id != raw::NO_CACHE).then_some(CacheId(id));
        Ok(Self {
            id: CpuId(raw.id),
            core: CoreId(raw.core),
            package: PackageId(raw.package),
            node: NodeId(raw.node),
            l2: cache(raw.l2),
            l3: cache(raw.l3),
            tier: raw.tier,
            class: variant("class", raw.core_class, &[Performance, Efficient, LowPower])?,
            speed: raw.speed,
            allowed: raw.allowed,
            straggler: raw.straggler,
            l1d_bytes: raw.l1d_bytes,
            l2_bytes: raw.l2_bytes,
            l3_bytes: raw.l3_bytes,
        })
    }
}

impl ToRaw for Machine {
    type Raw = raw::Machine;

    fn to_raw(&self, keep: &mut Keep) -> raw::Machine {
        raw::Machine {
            size: size_of::<raw::Machine>(),
            cpus: keep.pointers(&self.cpus),
            cpu_count: self.cpus.len(),
            quota_cpus: self.quota_cpus.unwrap_or(0.0),
            isa: self.isa as u32,
        }
    }
}

impl FromRaw<raw::Machine> for Machine {
    unsafe fn from_raw(raw: &raw::Machine) -> Result<Self> {
        let isas = [Isa::Portable, Isa::Neon, Isa::Avx2, Isa::Avx512];
        Ok(Self {
            // SAFETY: the caller's promise.
            cpus: unsafe { read_all(raw.cpus, raw.cpu_count)? },
            // A later host may know instruction sets that this plugin does not.
            isa: variant("instruction set", raw.isa, &isas).unwrap_or_default(),
            quota_cpus: (raw.quota_cpus > 0.0).then_some(raw.quota_cpus),
        })
    }
}

pub(super) fn priority(code: u32) -> Result<Priority> {
    let all = [Priority::Low, Priority::Medium, Priority::High];
    variant("priority", code, &all)
}
