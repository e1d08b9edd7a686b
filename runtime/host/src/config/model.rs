//! The fields of one model.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use coreloom_abi::Priority;
use serde::{Deserialize, Serialize};

use super::memory::InMemory;
use super::{Place, PluginChoice, choice, values};
use crate::report::milliseconds;

/// One model. Only `path` is required.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(rename = "Model", deny_unknown_fields)]
#[non_exhaustive]
pub struct ModelConfig {
    /// An ONNX file, or an `hf://` name.
    pub path: PathBuf,
    #[serde(skip)]
    pub(super) in_memory: Option<InMemory>,
    /// Weights that a request may replace, by giving an input of that name.
    #[serde(default)]
    pub overridable: Vec<String>,
    /// Alternatives, best first. Empty means the default placer.
    #[serde(default, deserialize_with = "choice::one_or_many")]
    pub place: Vec<Place>,
    /// `None` means the default splitter.
    pub split: Option<PluginChoice>,
    /// `None` means a partition over the default devices.
    pub run_on: Option<RunOn>,
    /// Only with [`RunOn::Auto`]. `None` means the defaults.
    pub auto: Option<AutoOptions>,
    /// Nodes that must run on a given device, by node name.
    #[serde(default, deserialize_with = "values::named")]
    pub assign: BTreeMap<String, String>,
    #[serde(default)]
    pub hint: Hint,
    /// How many requests run side by side, in place of what follows from `hint`.
    pub streams: Option<NonZeroUsize>,
    /// The most requests that the application keeps in flight, which caps the streams.
    pub requests: Option<NonZeroUsize>,
    #[serde(default)]
    pub priority: Priority,
    /// A request is late once this long has passed since its submission.
    #[serde(default, rename = "deadline_ms")]
    #[serde(deserialize_with = "values::optional_positive_ms")]
    pub deadline: Option<Duration>,
    #[serde(default)]
    pub queue: Queue,
    pub batch: Option<Batch>,
    /// Input shapes for warming up, planning, benchmarking and simulating.
    #[serde(default, deserialize_with = "values::named")]
    pub shapes: BTreeMap<String, Vec<usize>>,
    /// `.npz` files of real inputs, used in place of those generated from `shapes`.
    #[serde(default)]
    pub samples: Vec<PathBuf>,
    #[serde(default)]
    pub traffic: Traffic,
}

impl ModelConfig {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self {
            path: path.into(),
            ..Self::default()
        }
    }

    /// `path`, if it is an `hf://` name.
    pub(crate) fn hub_name(&self) -> Option<&str> {
        self.path.to_str().filter(|path| path.starts_with("hf://"))
    }

    /// Holds numbers that were set in code to the limits that a file's are read under.
    pub(super) fn check_numbers(&self) -> Result<(), String> {
        let time = |time, least| values::time_from(milliseconds(time), least).err();
        let positive = |it| time(it, values::LEAST_MS);
        let auto = self.auto.unwrap_or_default();
        let traffic = match self.traffic {
            Traffic::Saturate => None,
            Traffic::Poisson { per_second } => values::rate_from(per_second).err(),
            Traffic::Periodic { every } => positive(every),
        };
        let faults = [
            ("deadline", self.deadline.and_then(positive)),
            ("batch.wait", self.batch.and_then(|it| time(it.wait, 0.0))),
            ("auto.stuck", positive(auto.stuck)),
            ("auto.try_again", positive(auto.try_again)),
            (
                "auto.tolerance",
                values::tolerance_from(auto.tolerance).err(),
            ),
            ("traffic", traffic),
        ];
        let named = |(field, fault): (_, Option<_>)| Some(format!("`{field}`: {}", fault?));
        faults.into_iter().find_map(named).map_or(Ok(()), Err)
    }
}

/// Which devices a model runs on.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub enum RunOn {
    /// Each node goes to the first of these devices that takes it.
    Partition(Vec<String>),
    /// The whole model runs on this device, or fails to load.
    Only(String),
    /// The first of these that can run the model, and the next if that fails. With none named,
    /// the devices are ranked.
    Auto(Vec<String>),
}

impl RunOn {
    /// The devices named, in order of preference.
    pub fn devices(&self) -> &[String] {
        match self {
            Self::Partition(devices) | Self::Auto(devices) => devices,
            Self::Only(device) => std::slice::from_ref(device),
        }
    }
}

/// How a model moves between the candidates of [`RunOn::Auto`].
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct AutoOptions {
    /// Whether a candidate on the host's workers answers while a better one compiles.
    pub start_on_cpu: bool,
    /// Whether a device must agree with the one that serves before it takes over.
    pub check: bool,
    /// How far an element may be off, as a share of the largest in its output.
    #[serde(deserialize_with = "values::tolerance")]
    pub tolerance: f64,
    /// Whether a request that fails on one device is run again on the next.
    pub retry: bool,
    /// A device that has not answered a request in this long is stuck.
    #[serde(rename = "stuck_ms", deserialize_with = "values::positive_ms")]
    pub stuck: Duration,
    /// For how long a device is first set aside.
    #[serde(rename = "try_again_ms", deserialize_with = "values::positive_ms")]
    pub try_again: Duration,
}

impl Default for AutoOptions {
    fn default() -> Self {
        Self {
            start_on_cpu: true,
            check: true,
            tolerance: 1e-3,
            retry: true,
            stuck: Duration::from_secs(30),
            try_again: Duration::from_secs(10),
        }
    }
}

/// What a model's streams and devices are arranged for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Hint {
    #[default]
    Latency,
    Throughput,
    /// Throughput, on all the candidates of [`RunOn::Auto`] at once.
    CumulativeThroughput,
}

/// What a placer is told.
impl From<Hint> for coreloom_abi::Hint {
    fn from(hint: Hint) -> Self {
        match hint {
            Hint::Latency => Self::Latency,
            Hint::Throughput | Hint::CumulativeThroughput => Self::Throughput,
        }
    }
}

/// What happens to requests that cannot start at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Queue {
    /// How many requests may wait.
    pub max: NonZeroUsize,
    pub when_full: WhenFull,
    pub when_late: WhenLate,
}

impl Default for Queue {
    fn default() -> Self {
        Self {
            max: const { NonZeroUsize::new(1024).unwrap() },
            when_full: WhenFull::default(),
            when_late: WhenLate::default(),
        }
    }
}

/// What a full queue does with one more request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub enum WhenFull {
    #[default]
    Refuse,
    Wait,
    DropOldest,
}

/// What happens to a request that is past its deadline.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub enum WhenLate {
    #[default]
    Run,
    Fail,
}

/// How waiting requests are merged along axis 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Batch {
    /// The most rows in one merged request.
    pub max: NonZeroUsize,
    /// How long a request may wait for others to join it.
    #[serde(default, rename = "wait_ms", deserialize_with = "values::ms")]
    pub wait: Duration,
}

impl Batch {
    pub fn new(max: NonZeroUsize, wait: Duration) -> Self {
        Self { max, wait }
    }
}

/// How requests arrive in `bench` and `simulate`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub enum Traffic {
    /// As many as the model can take.
    #[default]
    Saturate,
    Poisson {
        #[serde(deserialize_with = "values::rate")]
        per_second: f64,
    },
    Periodic {
        #[serde(rename = "every_ms", deserialize_with = "values::positive_ms")]
        every: Duration,
    },
}
