//! One model in a simulation: its queue, its part of each device, and its counts.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use coreloom_abi::Result;
use coreloom_host::Plan;
use coreloom_host::placement::Allotment;
use coreloom_host::plan::ModelPlan;
use coreloom_host::queue::{self, Entry, Line, Rules};
use coreloom_host::report::{ModelReport, Tally};
use coreloom_pool::policy::{Nanos, Policy, TenantId};

use crate::traffic::{Sample, Sender};
use crate::work::{self, Work};
use crate::workers::{Route, Workers};

pub(crate) type Request<'a> = Entry<&'a Sample>;

pub(crate) struct Model<'a> {
    pub name: &'a str,
    pub plan: &'a ModelPlan,
    pub sender: Sender<'a>,
    pub line: Line<&'a Sample>,
    /// When the clock is set to look at the line.
    pub look_at: Option<Nanos>,
    pub lanes: usize,
    /// In order of first use.
    pub devices: Vec<Device<'a>>,
    /// For each partition, its device and those of its replicas, as indices of `devices`.
    pub sites: Vec<Vec<usize>>,
    /// The work of each partition, for each size of request or batch that there has been.
    pub variants: Vec<Vec<Work>>,
    /// By sample and number of rows.
    variant_numbers: BTreeMap<(usize, usize), usize>,
    /// By variant, partition, device and stream.
    pub routes: BTreeMap<[usize; 4], Rc<Route>>,
    pub counts: Counts,
}

/// A model's part of one device.
pub(crate) struct Device<'a> {
    pub name: &'a str,
    pub tenant: TenantId,
    /// The most workers that its last job had use for.
    pub width: usize,
    /// How many of `streams` it has now. It keeps the others for what still runs on them.
    pub stream_count: usize,
    pub streams: Vec<StreamUse>,
}

#[derive(Clone, Default)]
pub(crate) struct StreamUse {
    pub legs: usize,
    /// When an engine will have done all that it was given here.
    pub free_at: Nanos,
}

#[derive(Default)]
pub(crate) struct Counts {
    pub tally: Tally,
    /// The latencies since the placers were last told, if any of them wants to know.
    pub recent: Option<Tally>,
    pub running: u64,
    pub last_answer: Option<Nanos>,
    pub queue_time: Nanos,
    pub compute_time: Nanos,
    pub engine_time: Nanos,
}

impl<'a> Model<'a> {
    pub fn new(plan: &'a Plan, name: &'a str, sender: Sender<'a>, policy: &mut Policy) -> Self {
        let (model, allotment) = (&plan.models[name], &plan.placement.models[name]);
        let mut devices = Vec::<Device>::new();
        let mut index_of = |name: &'a str| {
            devices
                .iter()
                .position(|known| known.name == name)
                .unwrap_or_else(|| {
                    devices.push(Device {
                        name,
                        tenant: policy.add_tenant(allotment.on(name).streams.clone()),
                        width: 1,
                        stream_count: 0,
                        streams: Vec::new(),
                    });
                    devices.len() - 1
                })
        };
        let sites = (model.partitions.iter())
            .map(|part| {
                part.devices
                    .iter()
                    .map(|device| index_of(&device.name))
                    .collect()
            })
            .collect();
        let mut model = Self {
            name,
            plan: model,
            sender,
            line: Line::new(Rules::default()),
            look_at: None,
            lanes: 0,
            devices,
            sites,
            variants: Vec::new(),
            variant_numbers: BTreeMap::new(),
            routes: BTreeMap::new(),
            counts: Counts::default(),
        };
        model.follow(allotment);
        model
    }

    /// Adapts its lanes and its splits to the CPUs that it now has.
    pub fn follow(&mut self, allotment: &Allotment) {
        // Only a compiled engine knows how many runs it takes at once; here, one for each stream.
        self.lanes = queue::lanes(self.plan, allotment, |_| usize::MAX);
        self.line
            .set_rules(Rules::new(&self.plan.config, self.lanes));
        for device in &mut self.devices {
            device.stream_count = allotment.on(device.name).streams.len();
            let len = device.streams.len().max(device.stream_count);
            device.streams.resize(len, StreamUse::default());
        }
        self.routes.clear();
    }

    /// The index in `variants` of `sample`, or of a batch of `rows` rows like it.
    pub fn variant(&mut self, plan: &Plan, sample: &Sample, rows: Option<usize>) -> Result<usize> {
        let key = (sample.number, rows.unwrap_or(0));
        if let Some(&number) = self.variant_numbers.get(&key) {
            return Ok(number);
        }
        let mut shapes = sample.shapes.clone();
        if let Some(rows) = rows {
            shapes.iter_mut().for_each(|shape| shape[0] = rows);
        }
        self.variants
            .push(work::describe(plan, self.name, &shapes)?);
        self.variant_numbers.insert(key, self.variants.len() - 1);
        Ok(self.variants.len() - 1)
    }

    /// The least busy device and stream for `partition`. Among equals, a `lane` keeps to its own.
    pub fn least_busy(&self, partition: usize, lane: usize) -> (usize, usize) {
        let streams = |&site: &usize| (0..self.devices[site].stream_count).map(move |s| (site, s));
        let all = self.sites[partition].iter().flat_map(streams);
        let count = all.clone().count();
        let tour = all.cycle().skip(lane % count).take(count);
        let least = tour.min_by_key(|&(site, stream)| self.devices[site].streams[stream].legs);
        least.expect("a partition has a device, and a device a stream")
    }

    /// The requests that wait or run.
    pub fn open_requests(&self) -> u64 {
        self.line.len() as u64 + self.counts.running
    }

    /// Its figures at `now`, as model number `index`, when requests were sent until `end`.
    pub fn report(&self, index: usize, workers: &Workers, end: Nanos, now: Nanos) -> ModelReport {
        let counts = &self.counts;
        let elapsed = counts.last_answer.unwrap_or(end).max(end);
        let mut report = counts.tally.report(Duration::from_nanos(elapsed));
        let requests = report.requests;
        let mean_ms = |total: Nanos| (requests > 0).then(|| total as f64 / 1e6 / requests as f64);
        report.queue_ms = mean_ms(counts.queue_time);
        report.compute_ms = mean_ms(counts.compute_time);
        report.unanswered = self.open_requests();
        report.cpu_seconds = counts.engine_time as f64 / 1e9;
        for device in &self.devices {
            let usage = workers.policy.usage(device.tenant, now);
            report.cpu_seconds += usage.cpu as f64 / 1e9;
            report.starved_seconds += usage.starved as f64 / 1e9;
            report.preemptions += usage.preemptions;
            report.execution_devices.push(device.name.to_owned());
        }
        report.cpus_seen = workers.record.cpus_seen(index);
        report
    }
}

impl Counts {
    /// Counts the answer, at `now`, to a request that began to run at `started`.
    pub fn answered(&mut self, request: &Request, started: Nanos, now: Nanos) {
        for tally in std::iter::once(&mut self.tally).chain(&mut self.recent) {
            tally.answered(Duration::from_nanos(now - request.submitted));
        }
        self.tally.late += u64::from(request.deadline.is_some_and(|at| at < now));
        self.queue_time = self.queue_time.saturating_add(started - request.submitted);
        self.compute_time = self.compute_time.saturating_add(now - started);
        self.running -= 1;
        self.last_answer = Some(now);
    }
}
