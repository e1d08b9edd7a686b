//! `Shared`: every CPU that nobody holds exclusively.

#![forbid(unsafe_code)]

use std::num::NonZeroU32;

use coreloom_abi::{
    CoreClass, CpuSet, Demand, Grant, Hold, PlaceAnswer, PlaceRequest, Placer, Plugin, Result,
};
use serde::Deserialize;

coreloom_abi::export!(Shared: placer);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Shared {
    class: Option<CoreClass>,
    cores: Option<NonZeroU32>,
    smt: Option<bool>,
}

impl Plugin for Shared {
    const NAME: &str = "Shared";
    const SUMMARY: &str = "every CPU that nobody holds exclusively, shared by priority";
    const OPTIONS: &str = "\
class: only cores of this class (Performance, Efficient or LowPower)
cores: the most cores to use at once, whichever they are
smt: whether to run on every SMT sibling of a core (by default, only under Throughput)";
}

impl Placer for Shared {
    const PRECEDENCE: i32 = 1000;

    fn place(request: &PlaceRequest<'_, Self>) -> Result<PlaceAnswer> {
        let grants = request.demands.iter().map(|demand| grant(request, demand));
        Ok(PlaceAnswer::new(grants))
    }
}

fn grant(request: &PlaceRequest<'_, Shared>, demand: &Demand<'_, Shared>) -> Result<Grant, String> {
    let (machine, options) = (&request.machine, demand.options);
    let of_class = machine.select(|cpu| options.class.is_none_or(|class| cpu.class == class));
    let class = options.class.map(|class| format!("{class:?} "));
    let class = class.unwrap_or_default();
    let usable = &demand.usable & &of_class;
    let open = &usable & &request.shareable;
    if usable.is_empty() {
        return Err(format!("it may use no {class}CPU"));
    }
    if open.is_empty() {
        return Err(format!(
            "every {class}CPU that it may use is held exclusively"
        ));
    }

    let mut reason = format!("every {class}CPU that nobody holds exclusively");
    let slow = &open & &machine.select(|cpu| cpu.straggler);
    let cpus = match &open - &slow {
        fast if fast.is_empty() => open,
        fast if slow.is_empty() => fast,
        fast => {
            reason += &format!(", but for {slow}, whose cores are so slow that others would wait");
            fast
        }
    };

    let mut grant = Grant::new(cpus, Hold::Shared, reason);
    // `cores: 4` means four threads, unless siblings are asked for.
    grant.smt = options.smt.or(options.cores.and(Some(false)));
    grant.width = options.cores.map(|cores| {
        let siblings = machine.group_by(&grant.cpus, |cpu| cpu.core);
        let siblings = siblings.values().map(CpuSet::len).max().unwrap_or(1);
        let per_core = options.smt.filter(|&on| on).map_or(1, |_| siblings as u32);
        cores.get().saturating_mul(per_core)
    });
    Ok(grant)
}
