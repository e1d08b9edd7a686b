//! Draws a machine as SVG: packages, nodes, caches, cores and CPUs, coloured by owner.

mod block;

use coreloom_abi::{Cpu, CpuId, CpuSet, Machine};
use coreloom_topology::Topology;

use crate::config::ByteSize;
use crate::placement::counted;
use block::{Block, Style};

const CORES_IN_A_ROW: u32 = 16;
/// Room for a row of cores inside all their frames.
const WIDTH: u32 = 800;
const MARGIN: u32 = 16;
const CELL: (u32, u32) = (36, 24);
/// More stripes than this in one cell would be too thin to tell apart.
const MAX_STRIPES: usize = 6;

/// Light enough for black numbers.
const COLOURS: [&str; 10] = [
    "#6db6ff", "#ffb45e", "#5fd0a5", "#f08fc0", "#e8dc5a", "#b59df5", "#f5897a", "#62d3e3",
    "#a9cf6b", "#c9a583",
];
const HOST_COLOUR: &str = "#a3adb8";
const UNOWNED_COLOUR: &str = "#eef0f2";
const PALE: &str = r#" fill-opacity="0.3""#;

/// A colour in the picture, with its line in the legend.
pub(crate) struct Owner {
    pub legend: String,
    /// Drawn solid.
    pub working: CpuSet,
    /// Drawn pale, where not `working`.
    pub cpus: CpuSet,
    pub is_host: bool,
}

/// The machine alone.
pub fn topology_svg(topology: &Topology) -> String {
    svg(&topology.name, &topology.machine(), &[])
}

pub(crate) fn svg(name: &str, machine: &Machine, owners: &[Owner]) -> String {
    let colour = |(number, owner): (usize, &Owner)| match COLOURS.get(number) {
        _ if owner.is_host => HOST_COLOUR.to_owned(),
        Some(&colour) => colour.to_owned(),
        // Steps of the golden angle keep neighbours far apart in hue.
        None => format!("hsl({},70%,{}%)", number * 137 % 360, 62 + number % 2 * 14),
    };
    let colours = owners.iter().enumerate().map(colour);
    let owners = owners.iter().zip(colours).collect();
    let picture = Picture { machine, owners };

    let width = WIDTH - 2 * MARGIN;
    let title = Block::text(&describe(name, machine), Style::Title, width);
    let packages = picture.draw(&machine.select(|_| true), &Level::nested(machine), width);
    let parts = [title, packages, Block::column(picture.legend(width), 4)];
    Block::column(parts, 12).into_document(MARGIN)
}

/// "Some laptop: 22 CPUs, 16 cores".
pub(crate) fn describe(name: &str, machine: &Machine) -> String {
    let cores = machine.one_per_core(&machine.select(|_| true));
    let (cpus, cores) = (
        counted(machine.cpus.len(), "CPU"),
        counted(cores.len(), "core"),
    );
    let quota = machine
        .quota_cpus
        .map(|cpus| format!(", a quota of {cpus}"));
    let size = format!("{cpus}, {cores}{}", quota.unwrap_or_default());
    match name {
        "" => size,
        name => format!("{name}: {size}"),
    }
}

/// The frames around a core.
#[derive(Clone, Copy)]
enum Level {
    Package,
    Node,
    L3,
    Tier,
    L2,
}

impl Level {
    /// Mostly a node holds caches, but sub-NUMA clustering cuts one cache into nodes.
    fn nested(machine: &Machine) -> [Self; 5] {
        let cached = machine.select(|cpu| cpu.l3.is_some());
        let pieces = machine.group_by(&cached, |cpu| (cpu.l3, cpu.node));
        match pieces.len() > machine.group_by(&cached, |cpu| cpu.l3).len() {
            true => [Self::Package, Self::L3, Self::Node, Self::Tier, Self::L2],
            false => [Self::Package, Self::Node, Self::L3, Self::Tier, Self::L2],
        }
    }

    fn id(self, cpu: &Cpu) -> Option<u32> {
        match self {
            Self::Package => Some(cpu.package.0),
            Self::Node => Some(cpu.node.0),
            Self::L3 => cpu.l3.map(|cache| cache.0),
            Self::Tier => Some(cpu.tier),
            Self::L2 => cpu.l2.map(|cache| cache.0),
        }
    }

    /// The frame of the group that `cpu` is in, or none where that would say nothing.
    fn frame(self, machine: &Machine, cpu: &Cpu) -> Option<(String, Style)> {
        let varies = machine
            .cpus
            .iter()
            .any(|other| self.id(other) != self.id(cpu));
        let cache = |name: &str, bytes| match bytes {
            0 => name.to_owned(),
            bytes => format!("{name} {}", ByteSize(bytes)),
        };
        match self {
            Self::Package => Some((format!("package {}", cpu.package), Style::Package)),
            Self::Node => varies.then(|| (format!("node {}", cpu.node), Style::Node)),
            Self::L3 if cpu.l3.is_some() => Some((cache("L3", cpu.l3_bytes), Style::Cache)),
            Self::L3 => varies.then(|| ("no L3".to_owned(), Style::Node)),
            Self::Tier => varies.then(|| {
                (
                    format!("{:?}, speed {:.2}", cpu.class, cpu.speed),
                    Style::Plain,
                )
            }),
            Self::L2 => {
                let mut others = machine.cpus.iter().filter(|other| other.core != cpu.core);
                let is_shared = cpu.l2.is_some() && others.any(|other| other.l2 == cpu.l2);
                is_shared.then(|| (cache("L2", cpu.l2_bytes), Style::Cluster))
            }
        }
    }
}

struct Picture<'a> {
    machine: &'a Machine,
    owners: Vec<(&'a Owner, String)>,
}

impl Picture<'_> {
    fn draw(&self, cpus: &CpuSet, levels: &[Level], width: u32) -> Block {
        let Some((level, inner)) = levels.split_first() else {
            let cores = self.machine.group_by(cpus, |cpu| cpu.core);
            let width = width.min(CORES_IN_A_ROW * (CELL.0 + block::GAP));
            let cores = cores.values().map(|core| self.core(core));
            return Block::flow(cores, width, block::GAP);
        };
        // Groups that have an id come first: the cores without an L3 are the slow ones.
        let groups = self
            .machine
            .group_by(cpus, |cpu| (level.id(cpu).is_none(), level.id(cpu)));
        let group = |cpus: &CpuSet| {
            let first = cpus.first().and_then(|id| self.machine.cpu(id));
            match first.and_then(|cpu| level.frame(self.machine, cpu)) {
                Some((label, style)) => {
                    let inside = self.draw(cpus, inner, width - 2 * style.padding());
                    inside.framed(&label, style)
                }
                None => self.draw(cpus, inner, width),
            }
        };
        Block::flow(groups.values().map(group), width, block::GAP)
    }

    /// Its CPUs, one above another.
    fn core(&self, cpus: &CpuSet) -> Block {
        Block::column(cpus.iter().map(|id| self.cpu(id)), 0).outlined()
    }

    fn cpu(&self, id: CpuId) -> Block {
        let is_allowed = self.machine.cpu(id).is_some_and(|cpu| cpu.allowed);
        let owners = self
            .owners
            .iter()
            .filter(|(owner, _)| owner.cpus.contains(id));
        let paint = |(owner, colour): &(&Owner, String)| fill(colour, owner.working.contains(id));
        let mut stripes: Vec<String> = owners.take(MAX_STRIPES).map(paint).collect();
        if stripes.is_empty() {
            stripes.push(fill(if is_allowed { UNOWNED_COLOUR } else { "#fff" }, true));
        }
        let style = if is_allowed {
            Style::Number
        } else {
            Style::Barred
        };
        Block::cell(CELL, &stripes, &id.to_string(), style)
    }

    fn legend(&self, width: u32) -> Vec<Block> {
        let owners = self.owners.iter();
        let mut lines: Vec<_> = owners
            .clone()
            .map(|(o, c)| (fill(c, true), &*o.legend))
            .collect();
        if let Some((_, colour)) = owners
            .clone()
            .find(|(owner, _)| owner.cpus != owner.working)
        {
            lines.push((
                fill(colour, false),
                "pale: given to it, but it runs no thread there",
            ));
        }
        let is_unowned = |id| !owners.clone().any(|(owner, _)| owner.cpus.contains(id));
        if !lines.is_empty() && self.machine.allowed().iter().any(is_unowned) {
            lines.push((fill(UNOWNED_COLOUR, true), "unused"));
        }
        if self.machine.cpus.iter().any(|cpu| !cpu.allowed) {
            lines.push((fill("#fff", true), "struck out: not allowed"));
        }
        let line = |(fill, text): (String, &str)| {
            let swatch = Block::cell((22, 16), &[fill], "", Style::Number).outlined();
            Block::flow(
                [swatch, Block::text(text, Style::Legend, width - 30)],
                width,
                8,
            )
        };
        lines.into_iter().map(line).collect()
    }
}

fn fill(colour: &str, solid: bool) -> String {
    format!(r#"fill="{colour}"{}"#, if solid { "" } else { PALE })
}
