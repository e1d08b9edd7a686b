//! Random graphs under random rules keep every promise that the partitioner makes.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use fastrand::Rng;

use super::*;

const OPS: [&str; 5] = ["Add", "Mul", "Sub", "Min", "Max"];

fn random_graph(rng: &mut Rng) -> Graph {
    let mut model = GraphBuilder::new(17);
    let mut values = vec![model.input("x", DType::F32, dims![4])];
    for _ in 0..rng.usize(1..30) {
        if rng.u8(..3) == 0 {
            values.push(model.constant([4], vec![rng.f32(); 4]));
        }
        // Mostly recent values, so that graphs are deep as well as wide.
        let reach = values.len().saturating_sub(rng.usize(1..12));
        let inputs = [(); 2].map(|()| values[rng.usize(reach..values.len())]);
        values.push(model.op(OPS[rng.usize(..OPS.len())], &inputs));
    }
    for (number, &id) in values.iter().enumerate().skip(1) {
        if number + 1 == values.len() || rng.u8(..8) == 0 {
            model.output(&format!("y{number}"), id);
        }
    }
    let mut graph = model.build().unwrap();
    for id in graph.nodes.iter().flat_map(|node| node.writes()) {
        let untyped = rng.u8(..25) == 0;
        graph.values[id.0].ty = if untyped {
            Type::Unknown
        } else {
            DType::F32.into()
        };
    }
    graph
}

/// The last device takes everything, so that a split exists.
fn random_devices(rng: &mut Rng, graph: &Graph) -> Vec<Candidate> {
    let mut devices = Vec::new();
    for number in 0..rng.usize(1..4) {
        let mut device = device(&format!("d{number}"), graph, &[]);
        let some = |rng: &mut Rng, odds| {
            OPS.iter()
                .filter(|_| rng.u8(..odds) == 0)
                .map(|&op| op.into())
                .collect()
        };
        device.unsupported_ops = some(rng, 5);
        if rng.u8(..4) == 0 {
            device.supported_ops = some(rng, 2);
        }
        for verdict in device.verdicts.iter_mut().filter(|_| rng.u8(..10) == 0) {
            *verdict = Err("no".into());
        }
        device.memory_bytes = rng.bool().then(|| rng.u64(..150));
        device.link = (rng.u8(..3) == 0).then_some(Link {
            flops_per_second: 1e11,
            bytes_per_second: 1e12,
            latency_seconds: 0.0,
        });
        devices.push(device);
    }
    devices.push(device("last", graph, &[]));
    devices
}

/// Runs a graph with a hash for every operator, so that any miswiring shows.
fn evaluate(graph: &Graph, inputs: &[u64]) -> Vec<u64> {
    fn hash(what: impl Hash) -> u64 {
        let mut hasher = DefaultHasher::new();
        what.hash(&mut hasher);
        hasher.finish()
    }
    let constants = graph
        .values
        .iter()
        .map(|it| it.constant.as_ref().map(|it| hash(&it.bytes)));
    let mut values: Vec<Option<u64>> = constants.collect();
    for (id, &input) in graph.inputs.iter().zip(inputs) {
        values[id.0] = Some(input);
    }
    for node in &graph.nodes {
        let inputs: Vec<u64> = node.reads().map(|id| values[id.0].unwrap()).collect();
        values[node.outputs[0].unwrap().0] = Some(hash((&node.name, inputs)));
    }
    graph
        .outputs
        .iter()
        .map(|id| values[id.0].unwrap())
        .collect()
}

fn check_outputs(graph: &Graph, partitions: &[Partition]) {
    let mut values = HashMap::from([(graph.inputs[0], 7)]);
    for partition in partitions {
        assert!(
            partition
                .inputs
                .iter()
                .all(|&id| graph[id].dtype().is_some())
        );
        let inputs: Vec<u64> = partition.inputs.iter().map(|id| values[id]).collect();
        let shipped = Graph::from_model(partition.graph.to_model()).unwrap();
        values.extend(
            partition
                .outputs
                .iter()
                .copied()
                .zip(evaluate(&shipped, &inputs)),
        );
    }
    let outputs: Vec<u64> = graph.outputs.iter().map(|id| values[id]).collect();
    assert_eq!(outputs, evaluate(graph, &[7]));
}

fn check_placement(graph: &Graph, devices: &[Candidate], partitions: &[Partition]) {
    let mut placed: Vec<usize> = partitions.iter().flat_map(|it| it.nodes.clone()).collect();
    placed.sort_unstable();
    assert_eq!(placed, Vec::from_iter(0..graph.nodes.len()));
    for (index, device) in devices.iter().enumerate() {
        let is_here =
            |it: &&Partition| it.device == index || it.replicas.iter().any(|it| it.device == index);
        let here = || partitions.iter().filter(is_here).map(|it| &it.graph);
        assert!(
            here().map(Graph::weight_bytes).sum::<u64>() <= device.memory_bytes.unwrap_or(u64::MAX)
        );
        for node in here().flat_map(|part| &part.nodes) {
            let position = graph
                .nodes
                .iter()
                .position(|it| it.name == node.name)
                .unwrap();
            assert!(
                device.verdicts[position].is_ok() && !device.unsupported_ops.contains(&node.op)
            );
            assert!(device.supported_ops.is_empty() || device.supported_ops.contains(&node.op));
        }
    }
}

/// No cycle, and a path through a third partition between any two on one device.
fn check_order(partitions: &[Partition]) {
    let mut ancestors: Vec<Vec<usize>> = Vec::new();
    for (index, partition) in partitions.iter().enumerate() {
        assert_eq!(partition.cut.is_some(), index > 0);
        let parents = partition.depends_on.iter().map(|it| it.partition);
        assert!(parents.clone().all(|parent| parent < index));
        let distant: Vec<usize> = parents
            .clone()
            .flat_map(|it| ancestors[it].clone())
            .collect();
        for earlier in (0..index).filter(|&it| partitions[it].device == partition.device) {
            assert!(
                distant.contains(&earlier),
                "{earlier} and {index} could merge"
            );
        }
        let all: std::collections::BTreeSet<usize> = parents.chain(distant).collect();
        ancestors.push(all.into_iter().collect());
    }
}

#[test]
fn random_graphs_are_split_correctly() {
    let (mut cut, mut moved) = (0, 0);
    for seed in 0..1000 {
        println!("seed {seed}");
        let mut rng = Rng::with_seed(seed);
        let graph = random_graph(&mut rng);
        let devices = random_devices(&mut rng, &graph);
        let forced = rng.usize(..graph.nodes.len());
        let partitions = split(&graph, &devices, &[(&graph.nodes[forced].name, "last")]).unwrap();
        let home = partitions.iter().find(|it| it.nodes.contains(&forced));
        assert_eq!(home.unwrap().device, devices.len() - 1);
        check_placement(&graph, &devices, &partitions);
        check_order(&partitions);
        check_outputs(&graph, &partitions);
        cut += usize::from(partitions.len() > 3);
        moved += usize::from(partitions.iter().any(|it| !it.notes.is_empty()));
    }
    assert!(
        cut > 300 && moved > 200,
        "too few hard cases: {cut}, {moved}"
    );
}
