//! What work costs on a machine: the figures that a file states, and those assumed for the rest.

use coreloom_abi::{CoreClass, Isa};
use serde::{Deserialize, Serialize};

use crate::{Tier, Topology};

/// A number that says how it is known.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Figure {
    Measured(f64),
    Assumed(f64),
}

impl Figure {
    pub fn value(self) -> f64 {
        let (Self::Measured(value) | Self::Assumed(value)) = self;
        value
    }

    pub fn is_measured(self) -> bool {
        matches!(self, Self::Measured(_))
    }
}

/// Declares a set of figures, and its twin in a file, where each may be left out.
macro_rules! figures {
    ($(#[$about:meta])* $all:ident, $stated:ident { $($(#[$doc:meta])* $name:ident,)* }) => {
        $(#[$about])*
        #[derive(Clone, Copy, Debug, PartialEq, Serialize)]
        #[non_exhaustive]
        pub struct $all {
            $($(#[$doc])* pub $name: Figure,)*
        }

        #[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub(crate) struct $stated {
            $($name: Option<Figure>,)*
        }

        impl $all {
            /// Each figure with its name in the file.
            pub fn named(&self) -> Vec<(&'static str, Figure)> {
                vec![$((stringify!($name), self.$name),)*]
            }

            fn stated(self) -> $stated {
                $stated { $($name: Some(self.$name),)* }
            }

            fn overridden_by(self, stated: $stated) -> Self {
                Self { $($name: stated.$name.unwrap_or(self.$name),)* }
            }
        }
    };
}

figures! {
    /// What one core of a tier can do.
    CoreCosts, StatedCoreCosts {
        /// Billions of f32 operations a second, in a matrix product that fits the caches.
        gflops,
        /// The work of a core with all its SMT siblings busy, relative to one of them alone.
        smt_gain,
        /// Its speed while every other core computes too, relative to its speed alone.
        all_busy,
        /// How fast it reads from the last-level cache.
        cache_gb_per_second,
        /// The part of that cache that it gets. A guest's neighbours take the rest.
        cache_share,
        /// How fast it reads from memory when no other core does.
        memory_gb_per_second,
    }
}

figures! {
    /// What the cores of a machine share.
    Costs, StatedCosts {
        /// How fast all the cores of a node together read from its memory.
        node_gb_per_second,
        /// From waking a sleeping thread until it runs.
        wake_us,
        /// Passing a cache line to another core behind the same last-level cache.
        near_hop_ns,
        /// Passing a cache line to a core behind another last-level cache.
        far_hop_ns,
    }
}

impl Topology {
    /// The figures of the whole machine: those stated, and typical ones for the rest.
    #[doc(hidden)]
    pub fn costs(&self) -> Costs {
        let cores_a_node = self.cores().len() as f64 / self.nodes.len().max(1) as f64;
        let typical = Costs {
            node_gb_per_second: Figure::Assumed((4.0 * cores_a_node).clamp(20.0, 200.0).round()),
            wake_us: Figure::Assumed(30.0),
            near_hop_ns: Figure::Assumed(40.0),
            far_hop_ns: Figure::Assumed(150.0),
        };
        typical.overridden_by(self.costs)
    }

    /// The figures of each tier: those stated, and for the rest what its clock and class suggest.
    #[doc(hidden)]
    pub fn core_costs(&self) -> Vec<CoreCosts> {
        let of = |tier: &Tier| self.typical_core(tier).overridden_by(tier.costs);
        self.tiers.iter().map(of).collect()
    }

    /// States the figures of the machine, and those of each tier in order.
    #[doc(hidden)]
    pub fn set_costs(&mut self, costs: Costs, core_costs: &[CoreCosts]) {
        self.costs = costs.stated();
        for (tier, costs) in self.tiers.iter_mut().zip(core_costs) {
            tier.costs = costs.stated();
        }
    }

    fn typical_core(&self, tier: &Tier) -> CoreCosts {
        // Two multiply-add pipes of the full width; small cores have half of that.
        let lanes = match self.isa {
            Isa::Avx512 => 16.0,
            Isa::Avx2 => 8.0,
            Isa::Neon => 4.0,
            _ => 2.0,
        };
        let small = tier.class != CoreClass::Performance;
        let flops_a_cycle = lanes * if small { 2.0 } else { 4.0 };
        // Under vector load cores stay below their highest clock, and kernels below the peak.
        let sustained = 0.7;
        let gflops = match tier.ghz {
            Some(ghz) => ghz * flops_a_cycle * sustained,
            None => 2.6 * tier.speed * lanes * 4.0 * sustained,
        };
        let assumed = |value: f64| Figure::Assumed(((value * 10.0).round() / 10.0).max(0.1));
        CoreCosts {
            gflops: assumed(gflops),
            smt_gain: Figure::Assumed(1.1),
            all_busy: Figure::Assumed(1.0),
            cache_gb_per_second: assumed(40.0 * tier.speed),
            cache_share: Figure::Assumed(1.0),
            memory_gb_per_second: assumed(15.0 * tier.speed),
        }
    }
}
