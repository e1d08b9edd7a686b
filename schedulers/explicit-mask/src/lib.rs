//! `ExplicitMask`: the CPUs that the user names.

#![forbid(unsafe_code)]

use std::path::Path;

use coreloom_abi::{
    CpuSet, Error, Grant, Hold, Holder, Machine, PlaceAnswer, PlaceRequest, Placer, Plugin, Result,
};
use serde::Deserialize;

coreloom_abi::export!(ExplicitMask: placer);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ExplicitMask {
    cpus: CpuSet,
    #[serde(default)]
    exclusive: bool,
    smt: Option<bool>,
}

impl Plugin for ExplicitMask {
    const NAME: &str = "ExplicitMask";
    const SUMMARY: &str = "the CPUs that you name";
    const OPTIONS: &str = "\
cpus: Linux CPU numbers, such as \"0-3,8\" (required)
exclusive: keep everybody else off them and their SMT siblings (false)
smt: whether to run on every SMT sibling of a core (by default, only under Throughput)";

    fn open(&mut self, _: &Path) -> Result<()> {
        match self.cpus.is_empty() {
            true => Err(Error::new("`cpus` names no CPU")),
            false => Ok(()),
        }
    }
}

impl Placer for ExplicitMask {
    const PRECEDENCE: i32 = 100;

    fn place(request: &PlaceRequest<'_, Self>) -> Result<PlaceAnswer> {
        let mut holders = request.holders.clone();
        let grants = request.demands.iter().map(|demand| {
            let grant = demand.options.grant(&request.machine, &holders)?;
            holders.push(Holder::new(&demand.name, grant.cpus.clone(), grant.hold));
            Ok(grant)
        });
        Ok(PlaceAnswer::new(grants))
    }
}

impl ExplicitMask {
    fn grant(&self, machine: &Machine, holders: &[Holder]) -> Result<Grant, String> {
        let (online, allowed) = (machine.select(|_| true), machine.allowed());
        if !self.cpus.is_subset(&online) {
            let absent = &self.cpus - &online;
            return Err(format!(
                "{absent} is offline or absent; the machine has CPUs {online}"
            ));
        }
        if !self.cpus.is_subset(&allowed) {
            let outside = &self.cpus - &allowed;
            return Err(format!(
                "{outside} is outside the allowed CPUs, which are {allowed}"
            ));
        }
        let cores = machine.with_siblings(&self.cpus);
        let excludes = |holder: &&Holder| self.exclusive || holder.hold == Hold::Exclusive;
        let mut rivals = holders.iter().filter(excludes);
        if let Some(rival) = rivals.find(|rival| !rival.cpus.is_disjoint(&cores)) {
            let overlap = &rival.cpus & &self.cpus;
            let (name, siblings) = (&rival.name, &rival.cpus & &cores);
            let clash = match overlap.is_empty() {
                true => format!("{name:?} has {siblings}, on the same cores by SMT"),
                false => format!("{name:?} has {overlap} too"),
            };
            return Err(format!("{clash}, and an exclusive mask shares with nobody"));
        }
        let (hold, reason) = match self.exclusive {
            true => (
                Hold::Exclusive,
                "the CPUs that it names, kept from everybody else",
            ),
            false => (
                Hold::Shared,
                "the CPUs that it names, which others may share",
            ),
        };
        let mut grant = Grant::new(self.cpus.clone(), hold, reason);
        (grant.exact, grant.smt) = (true, self.smt);
        Ok(grant)
    }
}
