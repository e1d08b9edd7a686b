//! One model in a simulation: its queue, its part of each device, and its counts.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use coreloom_abi::{Error, Result};
use coreloom_host::Plan;
use coreloom_host::auto::execution_devices;
use coreloom_host::placement::Allotment;
use coreloom_host::plan::{self, ModelPlan, PartitionPlan};
use coreloom_host::queue::{self, Capacity, Entry, Line, Rules};
use coreloom_host::report::{ModelReport, Tally};
use coreloom_pool::policy::{Nanos, Policy, TenantId};

use crate::auto::Auto;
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
    capacity: Capacity,
    /// In order of first use.
    pub devices: Vec<Device<'a>>,
    /// One for each route of `Auto`, or else just one.
    pub ways: Vec<Way<'a>>,
    pub auto: Option<Auto>,
    /// What its engines take before it is ready.
    pub load_time: Nanos,
    /// The work of each partition, for each way and size of request or batch that there has been.
    pub variants: Vec<Vec<Work>>,
    /// By way, sample and number of rows.
    variant_numbers: BTreeMap<[usize; 3], usize>,
    /// By variant, partition, device and stream.
    pub routes: BTreeMap<[usize; 4], Rc<Route>>,
    pub counts: Counts,
}

/// One split of a model over devices.
pub(crate) struct Way<'a> {
    pub partitions: &'a [PartitionPlan],
    /// For each partition, its device and those of its replicas, as indices of `devices`.
    pub sites: Vec<Vec<usize>>,
    /// By partition and device, the runs on an engine since it was compiled.
    pub runs: BTreeMap<(usize, usize), u64>,
}

/// A model's part of one device.
pub(crate) struct Device<'a> {
    pub name: &'a str,
    pub plan: &'a plan::Device,
    pub is_open: bool,
    /// How many of its compiled copies have hung, and whether the present one has.
    pub stuck_copies: usize,
    pub has_hung: bool,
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
    /// Whether an engine has a run that will never end, and that nothing will give up on.
    pub is_hung: bool,
    pub last_answer: Option<Nanos>,
    pub queue_time: Nanos,
    pub compute_time: Nanos,
    pub engine_time: Nanos,
}

impl<'a> Model<'a> {
    pub fn new(
        plan: &'a Plan,
        name: &'a str,
        sender: Sender<'a>,
        policy: &mut Policy,
    ) -> Result<Self> {
        let (model, allotment) = (&plan.models[name], &plan.placement.models[name]);
        let mut devices = Vec::<Device>::new();
        let mut index_of = |plan: &'a plan::Device| {
            let known = devices.iter().position(|known| known.name == plan.name);
            known.unwrap_or_else(|| {
                devices.push(Device {
                    name: &plan.name,
                    plan,
                    is_open: false,
                    stuck_copies: 0,
                    has_hung: false,
                    tenant: policy.add_tenant(allotment.on(&plan.name).streams.clone()),
                    width: 1,
                    stream_count: 0,
                    streams: Vec::new(),
                });
                devices.len() - 1
            })
        };
        let mut sites_of =
            |part: &'a PartitionPlan| part.devices.iter().map(|it| index_of(it)).collect();
        let ways = model.splits().map(|partitions| Way {
            partitions,
            sites: partitions.iter().map(&mut sites_of).collect(),
            runs: BTreeMap::new(),
        });
        let mut model = Self {
            name,
            plan: model,
            sender,
            line: Line::new(Rules::default()),
            look_at: None,
            capacity: Capacity::default(),
            ways: ways.collect(),
            devices,
            auto: None,
            load_time: 0,
            variants: Vec::new(),
            variant_numbers: BTreeMap::new(),
            routes: BTreeMap::new(),
            counts: Counts::default(),
        };
        model.load(allotment)?;
        model.follow(allotment);
        Ok(model)
    }

    /// Only a compiled engine knows how many runs it takes at once; here, one for each stream.
    pub fn capacity_of(&self, way: usize, allotment: &Allotment) -> Capacity {
        let partitions = self.ways[way].partitions;
        Capacity::new(&self.plan.config, partitions, allotment, |_| usize::MAX)
    }

    /// Adapts its lanes and its splits to the CPUs that it now has.
    pub fn follow(&mut self, allotment: &Allotment) {
        for way in 0..self.ways.len() {
            let capacity = self.capacity_of(way, allotment);
            match &mut self.auto {
                Some(auto) => auto.dispatcher.resize(way, capacity),
                None => self.capacity = capacity,
            }
        }
        self.follow_capacity();
        for device in &mut self.devices {
            device.stream_count = queue::streams(&self.plan.config, allotment, device.plan);
            let len = device.streams.len().max(device.stream_count);
            device.streams.resize(len, StreamUse::default());
        }
        self.routes.clear();
    }

    /// Adapts its lanes to the ways that serve.
    pub fn follow_capacity(&mut self) {
        let of_auto = self.auto.as_ref().and_then(|it| it.dispatcher.capacity());
        self.capacity = of_auto.unwrap_or(self.capacity);
        (self.line).set_rules(Rules::new(&self.plan.config, self.capacity));
    }

    pub fn optimal_requests(&self) -> usize {
        match &self.auto {
            Some(auto) => auto.dispatcher.optimal_requests(&self.plan.config),
            None => queue::optimal_requests(&self.plan.config, self.capacity),
        }
    }

    /// The index in `variants` of `sample`, or of a batch of `rows` rows like it, on `way`.
    pub fn variant(
        &mut self,
        plan: &Plan,
        way: usize,
        sample: &Sample,
        rows: Option<usize>,
    ) -> Result<usize> {
        let key = [way, sample.number, rows.unwrap_or(0)];
        if let Some(&number) = self.variant_numbers.get(&key) {
            return Ok(number);
        }
        let mut shapes = sample.shapes.clone();
        if let Some(rows) = rows {
            shapes.iter_mut().for_each(|shape| shape[0] = rows);
        }
        self.variants.push(work::describe(
            plan,
            self.name,
            self.ways[way].partitions,
            &shapes,
        )?);
        self.variant_numbers.insert(key, self.variants.len() - 1);
        Ok(self.variants.len() - 1)
    }

    /// The least busy device and stream for `partition`. Among equals, a `lane` keeps to its own.
    pub fn least_busy(&self, way: usize, partition: usize, lane: usize) -> (usize, usize) {
        let streams = |&site: &usize| (0..self.devices[site].stream_count).map(move |s| (site, s));
        let all = self.ways[way].sites[partition].iter().flat_map(streams);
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
        }
        report.cpus_seen = workers.record.cpus_seen(index);
        report.load_ms = self.load_time as f64 / 1e6;
        report.execution_devices = self.execution_devices();
        report
    }

    fn execution_devices(&self) -> Vec<String> {
        let (ways, stands_in) = match &self.auto {
            Some(Auto { dispatcher, .. }) => {
                (dispatcher.serving().collect(), dispatcher.stands_in())
            }
            None => (vec![0], false),
        };
        let sites = ways
            .iter()
            .flat_map(|&way| self.ways[way].sites.iter().flatten());
        execution_devices(sites.map(|&site| self.devices[site].name), stands_in)
    }
}

impl Device<'_> {
    pub fn failure(&self, what: &str) -> Error {
        Error::new(format!("the device {:?}: {what}, as it is told", self.name))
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
        self.last_answer = Some(now);
    }
}
