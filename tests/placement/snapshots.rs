//! Whole plans, for every built-in machine. `UPDATE_EXPECT=1 cargo test` rewrites the files.

use coreloom::{Plan, Topology};
use expect_test::expect_file;

use super::{example, plan};
use crate::support::repository;

/// The plan's text without the partitions, which say nothing of the machine.
fn placement_text(plan: &Plan) -> String {
    let text = plan.to_string();
    let is_partition = |line: &str| line.starts_with("  partition") || line.contains("Softmax×");
    let lines = text.split_inclusive('\n');
    lines.filter(|line| !is_partition(line)).collect()
}

#[test]
fn every_machine_has_the_plans_on_file() {
    let defaults = [("latency", ""), ("throughput", "hint: Throughput")];
    for name in Topology::built_in_names() {
        let plans = [
            plan(name, "", &defaults).unwrap(),
            example("any-machine.ron", name),
        ];
        let text = plans
            .each_ref()
            .map(placement_text)
            .join("\n==========\n\n");
        let file = repository().join(format!("tests/placement/plans/{name}.txt"));
        expect_file![file].assert_eq(&text);
    }
}
