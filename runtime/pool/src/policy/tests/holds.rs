//! Engines' holds, with a quota and without.

use super::*;

fn two_slots() -> Policy {
    let mut policy = Policy::new();
    policy.set_slots(Some(2), 0);
    policy
}

fn holding(priority: Priority) -> Terms {
    let mut terms = Terms::new(priority, None, 0);
    terms.kind = JobKind::Hold;
    terms
}

fn hold(policy: &mut Policy, stream: Stream, priority: Priority) -> JobId {
    let tenant = policy.add_tenant(vec![stream]);
    policy.start(tenant, holding(priority), usize::MAX, None, 0)
}

#[test]
fn without_a_quota_a_hold_never_waits_and_yields_to_equals() {
    let mut policy = two_slots();
    let holds = [(); 2].map(|()| hold(&mut policy, stream(&[0, 1]), Medium));
    assert_eq!(holds.map(|job| policy.is_waiting(job)), [false, true]);
    policy.set_slots(None, 0);
    let equal = start(&mut policy, stream(&[0, 1]), Medium, 2);
    let late = hold(&mut policy, stream(&[0, 1]), Medium);
    assert!(!policy.is_waiting(holds[1]) && !policy.is_waiting(late));
    assert_eq!(crew(&policy, equal), [0, 1]);
}

#[test]
fn a_started_hold_loses_its_slots_only_to_a_higher_priority() {
    let mut policy = two_slots();
    let engine = hold(&mut policy, stream(&[0, 1]), Medium);
    let tenant = policy.add_tenant(vec![stream(&[0, 1])]);
    policy.start(tenant, Terms::new(Medium, Some(1), 0), 2, None, 0);
    let other = hold(&mut policy, stream(&[0, 1]), Medium);
    policy.tick(1000 * QUANTUM);
    assert_eq!(crew(&policy, engine), [0, 1]);
    let high = start(&mut policy, stream(&[0, 1]), High, 2);
    assert_eq!(crew(&policy, high), [0, 1]);
    policy.finish(high, 1001 * QUANTUM);
    assert_eq!(crew(&policy, engine), [0, 1]);
    assert!(policy.is_waiting(other));
}

#[test]
fn a_wide_hold_leaves_a_free_slot_to_blocks_but_not_to_later_holds() {
    let mut policy = two_slots();
    let first = hold(&mut policy, stream(&[0]), Medium);
    let wide = hold(&mut policy, stream(&[0, 1]), Medium);
    let later = hold(&mut policy, stream(&[1]), Medium);
    assert_eq!(policy.assignment(CpuId(1)), None);
    let blocks = start(&mut policy, stream(&[0, 1]), Low, 2);
    assert_eq!(crew(&policy, blocks), [1]);
    policy.finish(first, 0);
    assert!(!policy.is_waiting(wide) && policy.is_waiting(later));
    policy.finish(wide, 0);
    assert!(!policy.is_waiting(later));
}

#[test]
fn a_lenders_hold_does_not_queue_behind_a_borrowers() {
    let mut policy = two_slots();
    let mut borrowing = stream(&[0, 1]);
    borrowing.borrowed.insert(CpuId(1));
    hold(&mut policy, stream(&[0]), High);
    let borrower = hold(&mut policy, borrowing, High);
    let lender = hold(&mut policy, stream(&[1]), Low);
    assert!(policy.is_waiting(borrower) && !policy.is_waiting(lender));
}

#[test]
fn an_engine_and_an_endless_equal_share_the_slots_by_time() {
    const RUN: Nanos = 5 * QUANTUM;
    let mut policy = two_slots();
    let [steps, engine] = [(); 2].map(|()| policy.add_tenant(vec![stream(&[0, 1])]));
    let endless = policy.start(steps, Terms::default(), 2, None, 0);
    let mut run = policy.start(engine, holding(Medium), usize::MAX, None, 0);
    let mut engine_time = 0;
    for now in (1..2000).map(|step| step * QUANTUM) {
        let workers = policy.crew(endless).len() as Nanos;
        policy.charge(endless, workers * QUANTUM, now);
        assert_eq!(workers, if policy.is_waiting(run) { 2 } else { 0 });
        if !policy.is_waiting(run) {
            engine_time += 2 * QUANTUM;
            if engine_time % (2 * RUN) == 0 {
                policy.finish(run, now);
                run = policy.start(engine, holding(Medium), usize::MAX, None, now);
            }
        }
        policy.tick(now);
    }
    let ratio = engine_time as f64 / policy.usage(steps, 0).cpu as f64;
    assert!((0.8..1.25).contains(&ratio), "{ratio}");
}

#[test]
fn a_hold_leaves_the_gap_between_two_jobs_to_a_tenant_that_has_had_less_time() {
    const RUN: Nanos = 50 * QUANTUM;
    let mut policy = two_slots();
    let [steps, engine] = [(); 2].map(|()| policy.add_tenant(vec![stream(&[0, 1])]));
    let run = policy.start(engine, holding(Medium), usize::MAX, None, 0);
    let first = policy.start(steps, Terms::default(), 2, None, 0);
    policy.finish(run, RUN);
    let run = policy.start(engine, holding(Medium), usize::MAX, None, RUN);
    policy.finish(first, RUN + 1000);
    let second = policy.start(steps, Terms::default(), 2, None, RUN + 2000);
    assert_eq!(crew(&policy, second), [0, 1]);
    policy.finish(second, RUN + 3000);
    assert!(policy.is_waiting(run) && policy.is_contended());
    policy.tick(RUN + QUANTUM);
    assert!(!policy.is_waiting(run));
}

#[test]
fn random_holds_keep_within_the_slots_and_all_get_their_turn() {
    for seed in 0..200 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut policy, slots) = (Policy::new(), rng.usize(1..5));
        policy.set_slots(Some(slots), 0);
        // Each job, with the threads that it needs if it is a hold.
        let mut jobs: Vec<(JobId, Option<usize>)> = Vec::new();
        for step in 0..100 {
            let now = step * QUANTUM;
            policy.tick(now);
            if step < 50 {
                let count = rng.usize(1..=slots);
                let tenant = policy.add_tenant(vec![stream(&rng.choose_multiple(0..4, count))]);
                let threads = rng.bool().then_some(count);
                let terms = threads.map_or(Terms::default(), |_| holding(Medium));
                jobs.push((policy.start(tenant, terms, count, None, now), threads));
            }
            let running = |&(job, threads): &(JobId, Option<usize>)| match threads {
                Some(threads) if !policy.is_waiting(job) => threads,
                _ => policy.crew(job).len(),
            };
            let total: usize = jobs.iter().map(running).sum();
            assert!(total <= slots, "seed {seed}");
            let first = jobs.iter().position(|job| running(job) > 0);
            if let Some(at) = first.filter(|_| step >= 50 || rng.bool()) {
                policy.finish(jobs.remove(at).0, now);
            }
        }
        assert_eq!(jobs, [], "seed {seed}");
    }
}
