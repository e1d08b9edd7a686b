//! The policy, driven by hand.

use coreloom_abi::Priority::{High, Low, Medium};
use coreloom_abi::{CpuId, Loop, Machine, Priority, Share};

use super::*;

mod holds;

fn stream(cpus: &[u32]) -> Stream {
    Stream::new(cpus.iter().copied().map(CpuId))
}

fn start(policy: &mut Policy, stream: Stream, priority: Priority, want: usize) -> JobId {
    let tenant = policy.add_tenant(vec![stream]);
    policy.start(tenant, Terms::new(priority, None, 0), want, None, 0)
}

fn crew(policy: &Policy, job: JobId) -> Vec<u32> {
    policy.crew(job).iter().map(|cpu| cpu.0).collect()
}

#[test]
fn a_higher_priority_takes_the_workers_it_can_use_and_gives_them_back() {
    let mut policy = Policy::new();
    let batch = policy.add_tenant(vec![stream(&[0, 1, 2])]);
    let low = policy.start(batch, Terms::new(Low, None, 0), 3, None, 0);
    let high = start(&mut policy, stream(&[0, 1, 2]), High, 1);
    assert_eq!(crew(&policy, high), [0]);
    assert_eq!(crew(&policy, low), [1, 2]);
    policy.arrive(CpuId(0));
    policy.widen(high, 8, 100);
    assert_eq!(crew(&policy, high), [0, 1, 2]);
    policy.finish(high, 350);
    assert_eq!(crew(&policy, low), [0, 1, 2]);
    let usage = policy.usage(batch, 1000);
    assert_eq!((usage.preemptions, usage.starved), (2, 250));
}

#[test]
fn the_earliest_deadline_goes_first_within_a_priority() {
    let mut policy = Policy::new();
    let terms = [
        (Medium, None),
        (Medium, Some(9)),
        (Low, Some(1)),
        (Medium, Some(5)),
    ];
    let jobs = terms.map(|(priority, deadline)| {
        let tenant = policy.add_tenant(vec![stream(&[0, 1])]);
        policy.start(tenant, Terms::new(priority, deadline, 0), 2, None, 0)
    });
    for next in [3, 1, 0, 2] {
        assert_eq!(crew(&policy, jobs[next]), [0, 1]);
        policy.finish(jobs[next], 0);
    }
}

#[test]
fn a_lender_takes_its_cores_back_whatever_the_priorities() {
    let mut policy = Policy::new();
    let mut borrowing = stream(&[0, 1]);
    borrowing.borrowed.insert(CpuId(1));
    let borrower = start(&mut policy, borrowing, High, 2);
    assert_eq!(crew(&policy, borrower), [0, 1]);
    let owner = start(&mut policy, stream(&[1]), Low, 1);
    assert_eq!(crew(&policy, borrower), [0]);
    assert_eq!(crew(&policy, owner), [1]);
}

#[test]
fn slots_and_widths_bound_the_workers() {
    let mut policy = Policy::new();
    policy.set_slots(Some(3), 0);
    let low = start(&mut policy, stream(&[0, 1, 2, 3]), Low, 4);
    assert_eq!(crew(&policy, low).len(), 3);
    let mut narrow = stream(&[4, 5, 6]);
    narrow.width = 2;
    let high = start(&mut policy, narrow, High, 3);
    assert_eq!(crew(&policy, high), [4, 5]);
    assert_eq!(crew(&policy, low).len(), 1);
}

#[test]
fn equal_priorities_share_by_cpu_time_and_not_by_jobs() {
    const STEP: Nanos = 100_000;
    for workers in [1, 2, 5] {
        let mut policy = Policy::new();
        let cpus: Vec<u32> = (0..workers).collect();
        let tenants = [(); 2].map(|()| policy.add_tenant(vec![stream(&cpus)]));
        // One tenant keeps three long jobs going, and the other one short job.
        let lanes = [(0, 400), (0, 400), (0, 400), (1, 3)];
        let mut running = [None::<(JobId, usize)>; 4];
        for now in (0..40_000).map(|step| step * STEP) {
            for ((tenant, length), lane) in lanes.into_iter().zip(&mut running) {
                lane.get_or_insert_with(|| {
                    let job = policy.start(tenants[tenant], Terms::default(), 9, None, now);
                    (job, length)
                });
            }
            let crews = running.map(|lane| policy.crew(lane.unwrap().0).to_vec());
            for (lane, crew) in running.iter_mut().zip(crews) {
                let (job, left) = lane.unwrap();
                crew.iter().for_each(|&cpu| _ = policy.arrive(cpu));
                policy.charge(job, crew.len() as Nanos * STEP, now);
                *lane = (left > crew.len()).then(|| (job, left - crew.len()));
                if lane.is_none() {
                    policy.finish(job, now);
                }
            }
            if now % QUANTUM == 0 {
                policy.tick(now);
            }
        }
        let [a, b] = tenants.map(|tenant| policy.usage(tenant, 0).cpu as f64);
        assert!((0.9..1.1).contains(&(a / b)), "{workers}: {a} to {b}");
    }
}

#[test]
fn a_job_does_not_keep_waiting_for_a_worker_that_is_stuck_in_a_block() {
    let mut policy = Policy::new();
    start(&mut policy, stream(&[0, 1]), Low, 2);
    let high = start(&mut policy, stream(&[0, 1]), High, 1);
    assert_eq!(crew(&policy, high), [0]);
    assert!(policy.is_contended());
    policy.tick(QUANTUM);
    assert_eq!(crew(&policy, high), [1]);
}

#[test]
fn a_waiting_worker_takes_only_deeper_jobs() {
    let mut policy = Policy::new();
    let tenant = policy.add_tenant(vec![stream(&[0])]);
    let start_loop = |policy: &mut Policy, depth| {
        let terms = Terms {
            kind: JobKind::Loop { depth },
            ..Terms::default()
        };
        policy.start(tenant, terms, 1, None, 0)
    };
    let outer = start_loop(&mut policy, 1);
    policy.begin_wait(CpuId(0), 1, 0);
    assert_eq!(policy.assignment(CpuId(0)), None);
    let inner = start_loop(&mut policy, 2);
    assert_eq!(crew(&policy, inner), [0]);
    policy.finish(inner, 0);
    policy.end_wait(CpuId(0), 0, 0);
    assert_eq!(crew(&policy, outer), [0]);
}

#[test]
fn random_events_keep_every_limit_and_strand_no_job() {
    for seed in 0..200 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut policy = Policy::new();
        let slots = rng.bool().then(|| rng.usize(1..6));
        policy.set_slots(slots, 0);
        let draw = |rng: &mut fastrand::Rng| {
            let count = rng.usize(1..6);
            let mut stream = stream(&rng.choose_multiple(0..6, count));
            stream.width = rng.usize(1..6);
            stream.borrowed = stream.cpus.iter().copied().filter(|_| rng.bool()).collect();
            vec![stream]
        };
        let tenants = [(); 3].map(|()| policy.add_tenant(draw(&mut rng)));
        let mut jobs: Vec<(JobId, TenantId)> = Vec::new();
        for now in (0..200).map(|step| step * 100_000) {
            let (cpu, tenant) = (CpuId(rng.u32(0..6)), tenants[rng.usize(..3)]);
            match (rng.u8(..7), rng.choice(0..jobs.len())) {
                (0, Some(at)) => policy.widen(jobs[at].0, rng.usize(..8), now),
                (1 | 2, Some(at)) => policy.finish(jobs.swap_remove(at).0, now),
                (3, _) => policy.rest(cpu, now),
                (4, _) => _ = policy.arrive(cpu),
                (5, _) => policy.set_streams([(tenant, draw(&mut rng))], now),
                _ => {
                    let terms = Terms::new([Low, Medium, High][rng.usize(..3)], None, 0);
                    let job = policy.start(tenant, terms, rng.usize(..4), Some(cpu), now);
                    jobs.push((job, tenant));
                }
            }
            let busy: usize = jobs.iter().map(|&(job, _)| policy.crew(job).len()).sum();
            assert!(busy <= slots.unwrap_or(6), "seed {seed}");
            for &(job, tenant) in &jobs {
                let (crew, stream) = (policy.crew(job), policy.stream(tenant, 0));
                assert!(crew.len() <= stream.width, "seed {seed}");
                for (rank, &cpu) in crew.iter().enumerate() {
                    assert!(stream.cpus.contains(&cpu), "seed {seed}");
                    assert_eq!(policy.assignment(cpu), Some(Assignment { job, rank }));
                }
                let has_idle = stream.cpus.iter().any(|&c| policy.assignment(c).is_none());
                let is_short = crew.len() < policy.want(job).min(stream.width);
                assert!(
                    !(is_short && has_idle && Some(busy) != slots),
                    "seed {seed}"
                );
            }
        }
    }
}

fn split(machine: &Machine, units: usize, shares: &[Share]) -> coreloom_abi::Result<Split> {
    let team = Team::new(machine, &Stream::new(machine.allowed().iter()));
    team.split(&Loop::new(units, 0, 0), |_, _| Ok(shares.to_vec()))
}

fn shrinking(workers: usize, block: usize) -> Share {
    let mut share = Share::new(workers, block);
    share.min_block = 1;
    share
}

#[test]
fn a_worker_walks_its_own_shard_in_shrinking_blocks_and_then_helps() {
    let split = split(&Machine::flat(2), 32, &[shrinking(2, 6)]).unwrap();
    let mut claims = Claims::new(&split, 2, 0);
    let blocks: Vec<_> = std::iter::from_fn(|| claims.next(1, 0)).take(7).collect();
    assert_eq!(
        blocks,
        [16..22, 22..27, 27..29, 29..30, 30..31, 31..32, 0..6]
    );
}

#[test]
fn only_the_last_fixed_block_is_shorter() {
    let split = split(&Machine::flat(3), 100, &[Share::new(3, 16)]).unwrap();
    let mut claims = Claims::new(&split, 3, 0);
    let mut blocks: Vec<_> = (0..9).filter_map(|turn| claims.next(turn % 3, 0)).collect();
    blocks.sort_by_key(|block| block.start);
    let expected = (0..100).step_by(16).map(|at| at..(at + 16).min(100));
    assert_eq!(blocks, expected.collect::<Vec<_>>());
}

#[test]
fn a_slow_tier_leaves_the_end_to_a_faster_one_if_there_is_one() {
    let mut machine = Machine::flat(2);
    (machine.cpus[1].tier, machine.cpus[1].speed) = (1, 0.3);
    let mut slow = shrinking(1, 1);
    slow.leave_last = 10;
    let split = split(&machine, 20, &[shrinking(1, 1), slow]).unwrap();
    let claimed = |lead_tier| {
        let mut claims = Claims::new(&split, 2, lead_tier);
        std::iter::from_fn(|| claims.next(1, 1)).count()
    };
    assert_eq!((claimed(0), claimed(1)), (5, 20));
}

#[test]
fn answers_that_could_not_run_a_loop_are_refused() {
    let cases = [
        (vec![], "one share for each tier"),
        (vec![Share::new(0, 4)], "no workers"),
        (vec![Share::new(1, 0)], "empty blocks"),
    ];
    for (shares, cause) in cases {
        let error = split(&Machine::flat(2), 8, &shares).unwrap_err();
        assert!(error.message.contains(cause), "{error}");
    }
}

#[test]
fn the_longest_loop_is_covered_exactly() {
    let shares = [shrinking(usize::MAX, usize::MAX / 3)];
    let split = split(&Machine::flat(2), usize::MAX, &shares).unwrap();
    let mut claims = Claims::new(&split, 2, 0);
    let blocks = std::iter::from_fn(|| claims.next(0, 0));
    let end = blocks.fold(0, |end, block| {
        assert_eq!(block.start, end);
        block.end
    });
    assert_eq!(end, usize::MAX);
}
