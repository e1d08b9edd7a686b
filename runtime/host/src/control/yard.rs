//! Making one model's deployment from a plan.

use std::sync::Arc;

use super::Control;
use super::layouts::Layouts;
use crate::execution::{Blueprint, Compiler, Deployment, Fleet, Route};
use crate::plan::PartitionPlan;
use crate::serving::Station;
use crate::{Plan, Result};

pub struct Yard<'a> {
    pub control: &'a Control,
    pub compiler: &'a mut Compiler,
    pub plan: &'a Plan,
    pub layouts: &'a Layouts<'a>,
    pub station: &'a Arc<Station>,
}

impl Yard<'_> {
    /// Under `Auto`, the fleet of the deployment `before` serves on unless its routes change, so
    /// that another model's reload repeats no compiling or checking.
    pub fn deploy(&mut self, before: Option<&Deployment>) -> Result<Deployment> {
        let (name, plan) = (&self.station.name, self.plan);
        let model = &plan.models[name];
        let Some(auto) = &model.auto else {
            return self.blueprint(&model.partitions)?.build();
        };
        let mut routes = Vec::new();
        for route in &auto.routes {
            routes.push(Route {
                device: route.device.clone(),
                blueprint: self.blueprint(&route.partitions)?,
            });
        }
        let queue = Arc::<Station>::downgrade(self.station);
        let fleet = match before.and_then(|it| it.fleet.as_ref()) {
            Some(fleet) if fleet.is_like(&routes) => fleet.clone(),
            before => {
                let (before, timer) = (before.map(Arc::as_ref), &self.control.timer);
                Fleet::load(name, (auto, routes), before, timer, queue)?
            }
        };
        Ok(Deployment::of_fleet(fleet, auto.clone()))
    }

    fn blueprint(&mut self, partitions: &Arc<[PartitionPlan]>) -> Result<Blueprint> {
        let (plan, layouts, station) = (self.plan, self.layouts, self.station);
        let (name, mut orders) = (&station.name, Vec::new());
        for (index, part) in partitions.iter().enumerate() {
            let on_each = part.devices.iter().map(|device| {
                let layout = || layouts.of_model(name, &device.name);
                station.tenancy.enrol(&device.name, layout)?;
                let class = layouts.engine_class(name, &device.name);
                (self.compiler).order(plan, name, (partitions, index), device, class)
            });
            orders.push(on_each.collect::<Result<_>>()?);
        }
        let mut model = plan.models[name].clone();
        model.partitions = partitions.clone();
        Ok(Blueprint {
            model,
            allotment: plan.placement.models[name].clone(),
            orders,
            tenants: station.tenancy.tenants(),
            ledger: self.control.ledger.clone(),
            meter: station.meter.clone(),
        })
    }
}
