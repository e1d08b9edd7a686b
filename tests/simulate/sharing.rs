//! Priorities, lending, queues, deadlines, batching and live rebalancing, against a virtual clock.

use std::time::Duration;

use coreloom::CpuSet;
use coreloom_abi::{Grant, Hold, PlaceAnswer, PlaceRequest, Placer, Plugin, Result};
use coreloom_host::report::ModelReport;
use serde::Deserialize;

use super::{FOUR, SMALL, assert_near, simulate};

const OFTEN: &str = "traffic: Periodic(every_ms: 4.1)";

/// The reports of a model with `fields` that needs a quarter of the machine, and of one with
/// `others` that would use all of it.
fn contest(fields: &str, others: &str) -> [ModelReport; 2] {
    let models = [("a", &*format!("{OFTEN}, {fields}")), ("b", others)];
    let report = simulate(FOUR, SMALL, &models).report;
    ["a", "b"].map(|name| report.models[name].clone())
}

fn alone(fields: &str) -> ModelReport {
    simulate(FOUR, SMALL, &[("m", fields)]).report.models["m"].clone()
}

#[test]
fn high_priority_waits_for_one_block_and_the_rest_is_not_wasted() {
    let [high, low] = contest("priority: High", "priority: Low");
    assert!(high.max_ms < Some(1.25), "{high:?}");
    assert_eq!(high.preemptions, 0);
    assert!(
        low.preemptions >= 200 && low.starved_seconds > 0.2,
        "{low:?}"
    );
    assert_near(high.cpu_seconds + low.cpu_seconds, 4.0);

    let [equal, _] = contest("priority: Low", "priority: High");
    assert!(equal.p50_ms > Some(400.0), "{equal:?}");
}

#[test]
fn equal_priorities_share_by_cpu_time_and_not_by_requests() {
    let report = simulate(
        FOUR,
        SMALL,
        &[("a", ""), ("b", r#"shapes: {"input_ids": [10, 1]}"#)],
    )
    .report;
    assert_near(report.models["a"].per_second, 500.0);
    assert_near(report.models["b"].per_second, 50.0);
}

#[test]
fn reserved_cores_are_used_by_others_only_if_lent() {
    let [owner, other] = contest("place: Reserved(cores: 2)", "priority: High");
    assert!(owner.cpus_seen.is_disjoint(&other.cpus_seen));
    assert_near(owner.p50_ms, 2.03);
    assert_near(other.per_second, 500.0);

    let [lender, borrower] = contest("place: Reserved(cores: 2, lend: true)", "priority: High");
    assert_eq!(borrower.cpus_seen.len(), 4);
    assert!(lender.max_ms < Some(2.25), "{lender:?}");
    assert!(borrower.per_second > 700.0, "{borrower:?}");
}

#[test]
fn a_full_queue_refuses_drops_or_holds_up_the_sender() {
    // Twice what the machine can serve.
    let overloaded = |when_full| {
        alone(&format!(
            "traffic: Periodic(every_ms: 0.5), queue: (max: 10, when_full: {when_full})"
        ))
    };
    let [refuse, drop, wait] = ["Refuse", "DropOldest", "Wait"].map(overloaded);
    for report in [&refuse, &drop] {
        assert_eq!(report.requests + report.refused, 2000);
        assert_near(report.refused as f64, 1000.0);
    }
    assert_near(refuse.p50_ms, 10.8);
    assert_near(drop.p50_ms, 5.8);
    assert_eq!((wait.requests, wait.refused), (2000, 0));
    assert_near(wait.max_ms, 1000.0);
}

#[test]
fn an_endless_backlog_is_reported_as_unanswered() {
    let report = alone(r#"traffic: Periodic(every_ms: 1), shapes: {"input_ids": [100, 1]}"#);
    assert_eq!(report.requests + report.unanswered, 1000);
    assert_near(report.requests as f64, 60.0);
}

#[test]
fn late_requests_are_counted_and_fail_if_the_config_says_so() {
    let overloaded = |when_late| {
        alone(&format!(
            "traffic: Periodic(every_ms: 0.5), deadline_ms: 20, queue: (when_late: {when_late})"
        ))
    };
    let [run, fail] = ["Run", "Fail"].map(overloaded);
    assert_eq!((run.requests, run.failed), (2000, 0));
    assert_near(run.late as f64, 1962.0);
    assert_eq!(fail.requests + fail.failed, 2000);
    assert!(
        fail.failed > 900 && fail.late >= fail.failed && fail.max_ms < Some(21.1),
        "{fail:?}"
    );
}

#[test]
fn the_earliest_deadline_goes_first_within_a_priority() {
    let [sooner, _] = contest(
        "deadline_ms: 2",
        r#"deadline_ms: 1000, shapes: {"input_ids": [10, 1]}"#,
    );
    assert!(sooner.late == 0 && sooner.max_ms < Some(1.25), "{sooner:?}");
}

#[test]
fn a_batch_reads_the_weights_once_and_waits_no_longer_than_it_may() {
    let heavy = "steps: 4, units: 1000, mflop: 1, mb: 10";
    let per_second = |fields| simulate(FOUR, heavy, &[("m", fields)]).report.models["m"].per_second;
    assert_near(
        per_second("batch: (max: 8, wait_ms: 1)") / per_second(""),
        8.0,
    );

    assert_near(
        alone("traffic: Periodic(every_ms: 50), batch: (max: 8, wait_ms: 7)").max_ms,
        8.03,
    );
    // The first of four waits for three more, and then for 4 ms of work.
    assert_near(
        alone("traffic: Periodic(every_ms: 2), batch: (max: 4, wait_ms: 50)").max_ms,
        10.03,
    );
}

/// Gives a model CPU 0, and `busy` once its requests have had to queue.
#[derive(Deserialize)]
pub struct Follow {
    busy: CpuSet,
}

impl Plugin for Follow {
    const NAME: &str = "Follow";
    const SUMMARY: &str = "widens a model whose requests wait";
}

impl Placer for Follow {
    fn place(request: &PlaceRequest<'_, Self>) -> Result<PlaceAnswer> {
        let is_hot = request.cpu_use.iter().any(|&(_, busy)| busy > 0.9);
        let grants = request.demands.iter().map(|demand| {
            let load = demand.load;
            let is_behind = is_hot && load.queued > 0 && load.p99 > Duration::from_millis(8);
            let cpus = match is_behind || demand.previous.len() > 1 {
                true => demand.options.busy.clone(),
                false => "0".parse().unwrap(),
            };
            Ok(Grant::new(cpus, Hold::Shared, "by its load"))
        });
        Ok(PlaceAnswer::new(grants).again_after(Duration::from_millis(100)))
    }
}

#[test]
fn a_placer_sees_the_load_and_its_moves_take_effect_unless_illegal() {
    let follow = |cpus: &str| {
        simulate(
            FOUR,
            SMALL,
            &[(
                "m",
                &format!("traffic: Periodic(every_ms: 2), place: Follow(busy: {cpus:?})"),
            )],
        )
    };
    let moved = follow("1-3");
    assert_eq!((moved.moves, moved.warnings.len()), (1, 0));
    assert_near(moved.report.models["m"].p50_ms, 1.34);
    assert_near(moved.report.cpu_use[&coreloom::CpuId(0)], 0.1);

    let illegal = follow("1-9");
    assert_eq!(
        (illegal.moves, illegal.report.models["m"].cpus_seen.len()),
        (0, 1)
    );
    crate::support::assert_mentions(&illegal.warnings[0], &["at 100ms", "Follow", "4-9"]);
}
