//! The pool with real threads. Machines are made up, so most workers float over the real CPUs.

mod series;

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use coreloom_abi::{CpuId, CpuSet, Error, Loop, Machine, Priority, Result, Share, Tier};

use crate::policy::{Stream, Terms};
use crate::{Cost, Job, Layout, Limits, Outcome, Pool, Signal, Tenant, Worker, os};

fn real_cpus() -> CpuSet {
    os::this_threads_cpus().unwrap_or_else(|| CpuSet::from_iter([CpuId(0)]))
}

fn floating(slots: Option<usize>) -> Limits {
    let masks = (0..64).map(|id| (CpuId(id), real_cpus())).collect();
    Limits { slots, masks }
}

fn floating_pool(workers: u32) -> Pool {
    let pool = Pool::new(Machine::flat(workers));
    pool.rearrange(&floating(None), &[]).unwrap();
    pool
}

/// Blocks of up to three units that shrink to one. `guests` lets callers compute.
fn layout(cpus: impl IntoIterator<Item = u32>, guests: bool) -> Layout {
    let splitter = |_: &Loop, tiers: &[Tier]| {
        let mut share = Share::new(tiers[0].workers, 3);
        share.min_block = 1;
        Ok(vec![share])
    };
    let stream = Stream::new(cpus.into_iter().map(CpuId));
    let mut layout = Layout::new(vec![stream], Arc::new(splitter));
    layout.caller_cpus = if guests { real_cpus() } else { CpuSet::new() };
    layout
}

fn counters(count: usize) -> Vec<AtomicU32> {
    (0..count).map(|_| AtomicU32::new(0)).collect()
}

fn all_once(counters: &[AtomicU32]) -> bool {
    counters.iter().all(|count| count.load(Relaxed) == 1)
}

type Block = dyn Fn(Range<usize>, &Worker) -> Result<()> + Send + Sync;

/// Steps of given lengths. It fails if one is opened before the last has run exactly once.
struct Steps {
    lengths: Vec<usize>,
    runs: Vec<AtomicU32>,
    block: Box<Block>,
    answer: Box<dyn FnOnce(Outcome) + Send + Sync>,
}

fn steps(
    lengths: &[usize],
    block: impl Fn(Range<usize>, &Worker) -> Result<()> + Send + Sync + 'static,
) -> (Box<Steps>, mpsc::Receiver<Outcome>) {
    let (sender, outcome) = mpsc::channel();
    let job = Steps {
        lengths: lengths.iter().rev().copied().collect(),
        runs: Vec::new(),
        block: Box::new(block),
        answer: Box::new(move |outcome| _ = sender.send(outcome)),
    };
    (Box::new(job), outcome)
}

impl Job for Steps {
    fn next(&mut self) -> Result<Option<Loop>> {
        assert!(all_once(&self.runs));
        let units = self.lengths.pop();
        self.runs = counters(units.unwrap_or(0));
        Ok(units.map(|units| Loop::new(units, 0, 0)))
    }

    unsafe fn run(&self, units: Range<usize>, worker: &Worker) -> Result<()> {
        for count in &self.runs[units.clone()] {
            assert_eq!(count.fetch_add(1, Relaxed), 0);
        }
        (self.block)(units, worker)
    }

    fn finish(self: Box<Self>, outcome: Outcome) {
        (self.answer)(outcome);
    }
}

fn run(tenant: &Tenant, mut job: Box<Steps>, terms: Terms) {
    let signal = Signal::for_this_thread();
    let (answer, set) = (job.answer, signal.clone());
    job.answer = Box::new(move |outcome| {
        answer(outcome);
        set.set();
    });
    tenant.submit_and_help(job, terms, drop);
    tenant.pool().wait(&signal, None);
}

fn at(priority: Priority) -> Terms {
    Terms::new(priority, None, 0)
}

#[test]
fn every_unit_of_every_kind_of_loop_runs_once() {
    for (workers, guests) in [(1, false), (1, true), (2, true), (4, false), (37, true)] {
        let tenant = floating_pool(workers)
            .tenant(layout(0..workers, guests))
            .unwrap();
        for units in [0, 1, 2, 7, 64, 1001] {
            let runs = [(); 3].map(|()| counters(units));
            let mark = |kind: usize, units: Range<usize>| {
                runs[kind][units]
                    .iter()
                    .for_each(|n| _ = n.fetch_add(1, Relaxed));
            };
            (tenant.parallel_for(units, Cost::nanos(1e6), |block| mark(0, block))).unwrap();
            let blocks = AtomicUsize::new(0);
            let fixed = |block: Range<usize>| {
                assert!(block.start.is_multiple_of(5) && (block.len() == 5 || block.end == units));
                blocks.fetch_add(1, Relaxed);
                mark(1, block);
            };
            tenant.parallel_for_blocks(units, 5, fixed).unwrap();
            assert_eq!(blocks.into_inner(), Tenant::block_count(units, 5));
            let batch = |number, block: Range<usize>| {
                assert_eq!(block.len(), units / 3 + usize::from(number < units % 3));
                mark(2, block);
            };
            tenant.parallel_for_batches(units, 3, batch).unwrap();
            assert!(runs.iter().all(|runs| all_once(runs)), "{workers}, {units}");

            let mut items = vec![0; units];
            (tenant.for_each_chunk(&mut items, 4, |number, chunk| chunk.fill(number))).unwrap();
            let add_index = |start, part: &mut [usize]| {
                (start..).zip(part).for_each(|(index, item)| *item += index);
            };
            (tenant.for_each_part(&mut items, Cost::of(1.0, 8.0), add_index)).unwrap();
            assert!(
                (0..)
                    .zip(items)
                    .all(|(index, item)| item == index / 4 + index)
            );
        }
    }
}

#[test]
fn every_worker_takes_part_in_a_wide_step_even_after_resting() {
    let tenant = floating_pool(4).tenant(layout(0..4, false)).unwrap();
    let all = std::sync::Barrier::new(4);
    let blocks = AtomicUsize::new(0);
    // The step of one unit outlasts the others' spinning.
    let (job, outcome) = steps(&[4, 1, 4], move |_, _| {
        match blocks.fetch_add(1, SeqCst) {
            4 => thread::sleep(Duration::from_millis(20)),
            _ => _ = all.wait(),
        }
        Ok(())
    });
    tenant.submit(job, Terms::default());
    assert!(matches!(outcome.recv().unwrap(), Outcome::Done));
}

#[test]
fn loops_nest_within_and_across_tenants() {
    for (workers, guests) in [(1, false), (1, true), (2, true), (3, false)] {
        let pool = floating_pool(workers);
        let near = pool.tenant(layout(0..workers.div_ceil(2), guests)).unwrap();
        let far = pool.tenant(layout(workers / 2..workers, guests)).unwrap();
        let runs = counters(64);
        let each = |tenant: &Tenant, body: &(dyn Fn(usize) + Sync)| {
            (tenant.parallel_for_blocks(4, 1, |unit| body(unit.start))).unwrap();
        };
        let cross = |outer: &Tenant, inner: &Tenant, runs: &[AtomicU32]| {
            each(outer, &|a| {
                each(inner, &|b| {
                    each(outer, &|c| {
                        _ = runs[a * 16 + b * 4 + c].fetch_add(1, Relaxed)
                    });
                    let (job, outcome) = steps(&[5, 2], |_, _| Ok(()));
                    run(inner, job, Terms::default());
                    assert!(matches!(outcome.try_recv(), Ok(Outcome::Done)));
                });
            });
        };
        let others = counters(64);
        thread::scope(|scope| {
            scope.spawn(|| cross(&far, &near, &others));
            cross(&near, &far, &runs);
        });
        assert!(all_once(&runs) && all_once(&others));
    }
}

#[test]
fn a_panic_reaches_the_caller_and_the_pool_goes_on() {
    for guests in [false, true] {
        let tenant = floating_pool(3).tenant(layout(0..3, guests)).unwrap();
        let fail = |units: Range<usize>| {
            if units.start == 50 {
                std::panic::resume_unwind(Box::new(50));
            }
        };
        let attempt = std::panic::AssertUnwindSafe(|| tenant.parallel_for_blocks(100, 1, fail));
        let payload = std::panic::catch_unwind(attempt).unwrap_err();
        assert_eq!(payload.downcast_ref(), Some(&50));
        tenant.parallel_for_blocks(10, 1, fail).unwrap();
    }
}

#[test]
fn an_error_of_a_block_or_of_the_splitter_ends_the_job() {
    let pool = floating_pool(2);
    let mut broken = layout(0..2, false);
    broken.splitter = Arc::new(|_, _| Ok(vec![Share::new(1, 0)]));
    for (layout, cause) in [(layout(0..2, false), "no good"), (broken, "empty blocks")] {
        let (job, outcome) = steps(&[9, 9], |_, _| Err(Error::new("no good")));
        pool.tenant(layout).unwrap().submit(job, Terms::default());
        let outcome = outcome.recv().unwrap();
        assert!(matches!(&outcome, Outcome::Failed(e) if e.message.contains(cause)));
    }
}

/// Starts a job of many blocks, and returns while its first block waits for the sender.
fn gated(
    tenant: &Tenant,
    terms: Terms,
    block: impl Fn() + Send + Sync + 'static,
) -> (crate::Ticket, mpsc::Sender<()>, mpsc::Receiver<Outcome>) {
    let ((entered, has_entered), (open, gate)) = (mpsc::channel(), mpsc::channel());
    let gate = Mutex::new(gate);
    let (job, outcome) = steps(&[30], move |_, _| {
        _ = entered.send(());
        _ = gate.lock().unwrap().recv();
        block();
        Ok(())
    });
    let ticket = tenant.submit(job, terms);
    has_entered.recv().unwrap();
    (ticket, open, outcome)
}

#[test]
fn a_worker_leaves_for_a_higher_priority_at_the_next_block() {
    let pool = floating_pool(1);
    let [batch, urgent] = [(); 2].map(|()| pool.tenant(layout([0], false)).unwrap());
    let order = Arc::new(Mutex::new(String::new()));
    let note = |letter| {
        let order = order.clone();
        move || order.lock().unwrap().push(letter)
    };
    let (_, gate, low) = gated(&batch, at(Priority::Low), note('l'));
    let high_block = note('H');
    let (job, _) = steps(&[6, 3], move |_, _| {
        high_block();
        Ok(())
    });
    urgent.submit(job, at(Priority::High));
    drop(gate);
    low.recv().unwrap();
    assert_eq!(*order.lock().unwrap(), "lHHHlllllllll");
    assert_eq!(
        (batch.usage().preemptions, urgent.usage().preemptions),
        (1, 0)
    );
}

#[test]
fn a_worker_leaves_a_stretch_of_short_blocks_after_any_of_them() {
    let pool = floating_pool(1);
    let mut low = layout([0], false);
    low.priority = Priority::Low;
    let [batch, urgent] = [low, layout([0], false)].map(|it| pool.tenant(it).unwrap());
    for interrupted in 500..520 {
        let order = Arc::new(Mutex::new(Vec::new()));
        let block = |units: Range<usize>| {
            order.lock().unwrap().push(Some(units.start));
            if units.start == interrupted {
                let order = order.clone();
                let (job, _) = steps(&[1], move |_, _| {
                    order.lock().unwrap().push(None);
                    Ok(())
                });
                urgent.submit(job, at(Priority::High));
            }
        };
        batch.parallel_for_blocks(1000, 1, block).unwrap();
        let mut expected = Vec::from_iter((0..1000).map(Some));
        expected.insert(interrupted + 1, None);
        assert_eq!(*order.lock().unwrap(), expected);
    }
}

#[test]
fn stretches_that_are_often_interrupted_run_every_block_once() {
    let pool = floating_pool(4);
    let [batch, urgent] = [true, false].map(|guests| pool.tenant(layout(0..4, guests)).unwrap());
    for _ in 0..20 {
        let runs = counters(5000);
        let block = |units: Range<usize>| {
            runs[units.start].fetch_add(1, Relaxed);
            if units.start.is_multiple_of(97) {
                urgent.submit(steps(&[9], |_, _| Ok(())).0, at(Priority::High));
            }
        };
        batch.parallel_for_blocks(runs.len(), 1, block).unwrap();
        assert!(all_once(&runs));
    }
}

#[test]
fn a_cancelled_job_runs_no_further_block() {
    let tenant = floating_pool(1).tenant(layout([0], false)).unwrap();
    let blocks = Arc::new(AtomicUsize::new(0));
    let count = blocks.clone();
    let (ticket, gate, outcome) = gated(&tenant, Terms::default(), move || {
        count.fetch_add(1, SeqCst);
    });
    ticket.cancel();
    drop(gate);
    assert!(matches!(outcome.recv().unwrap(), Outcome::Cancelled));
    assert_eq!(blocks.load(SeqCst), 1);
}

#[test]
fn a_hold_keeps_lower_priorities_off_but_not_their_cancellation() {
    let pool = floating_pool(2);
    let [engine, batch] = [(); 2].map(|()| pool.tenant(layout(0..2, true)).unwrap());
    let hold = engine.hold(at(Priority::High), drop);
    let is_held = Arc::new(AtomicBool::new(true));
    let [(kept, kept_outcome), (dropped, dropped_outcome)] = [(); 2].map(|()| {
        let is_held = is_held.clone();
        steps(&[8], move |_, _| {
            assert!(!is_held.load(SeqCst));
            Ok(())
        })
    });
    batch.submit(kept, at(Priority::Low));
    batch.submit(dropped, at(Priority::Low)).cancel();
    assert!(matches!(
        dropped_outcome.recv().unwrap(),
        Outcome::Cancelled
    ));
    is_held.store(false, SeqCst);
    drop(hold);
    assert!(matches!(kept_outcome.recv().unwrap(), Outcome::Done));
    assert!(batch.usage().starved > 0);
}

#[test]
fn scratch_is_aligned_and_an_impossible_size_is_an_error() {
    let worker = Worker::new(CpuId(0), 0);
    for bytes in [0, 1, 100_000] {
        let shape = |scratch: &mut [u8]| Ok((scratch.as_ptr().addr() % 64, scratch.len()));
        assert_eq!(worker.with_scratch(bytes, shape), Ok((0, bytes)));
    }
    assert!(worker.with_scratch(usize::MAX, |_| Ok(())).is_err());
}

#[cfg(target_os = "linux")]
#[test]
fn blocks_run_only_on_the_tenants_cpu_and_the_caller_is_left_alone() {
    let cpus = real_cpus();
    let pool = Pool::new(Machine::new(
        cpus.iter().map(coreloom_abi::Cpu::new).collect(),
    ));
    for cpu in cpus.iter().take(4) {
        let only = CpuSet::from_iter([cpu]);
        let mut layout = layout([cpu.0], false);
        layout.caller_cpus = only.clone();
        let tenant = pool.tenant(layout).unwrap();
        let check = |_| assert_eq!(os::this_threads_cpus().unwrap(), only);
        tenant.parallel_for_blocks(50, 1, check).unwrap();
        assert_eq!(tenant.cpus_seen(), only);
        assert_eq!(real_cpus(), cpus);

        let pinned_caller = || {
            os::confine_this_thread(&only).unwrap();
            let caller = thread::current().id();
            let check = |_| assert_eq!(thread::current().id(), caller);
            tenant.parallel_for(1, Cost::nanos(1.0), check).unwrap();
        };
        thread::scope(|scope| _ = scope.spawn(pinned_caller));
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_refused_pin_is_an_error_only_if_the_user_named_the_cpu() {
    let absent = 9000;
    let cpus = real_cpus();
    let all = cpus.iter().chain([CpuId(absent)]);
    let pool = Pool::new(Machine::new(all.map(coreloom_abi::Cpu::new).collect()));
    let tenant = pool.tenant(layout([absent], false)).unwrap();
    tenant.parallel_for_blocks(4, 1, |_| ()).unwrap();
    assert!(tenant.cpus_seen().is_subset(&cpus));
    let mut named = layout([absent], false);
    named.must_pin = true;
    let error = pool.tenant(named).err().unwrap();
    assert!(error.message.contains("pinned to CPU 9000"), "{error}");
}

#[test]
fn a_start_that_fails_halfway_is_an_error_and_leaves_no_worker() {
    let (unpinnable, unknown) = (9000, 9001);
    let cpus = real_cpus().iter().take(3).collect::<Vec<_>>();
    let machine = cpus.iter().copied().chain([CpuId(unpinnable)]);
    let machine = Machine::new(machine.map(coreloom_abi::Cpu::new).collect());
    for (started, bad) in (0..=cpus.len()).flat_map(|it| [(it, unpinnable), (it, unknown)]) {
        let pool = Pool::new(machine.clone());
        let mut wanted = layout([bad], false);
        wanted.streams[0]
            .cpus
            .splice(..0, cpus[..started].iter().copied());
        wanted.must_pin = true;
        let error = pool.tenant(wanted).err().unwrap();
        assert!(error.message.contains(&format!("CPU {bad}")), "{error}");
        assert!(pool.threads() >= started);
        let shared = pool.watch_shared();
        drop(pool);
        assert!(shared.upgrade().is_none(), "a worker still runs");
    }
}

#[test]
fn under_stress_every_unit_runs_once_and_every_job_ends_once() {
    const WORKERS: u32 = 20;
    let pool = floating_pool(WORKERS);
    let draw = |rng: &mut fastrand::Rng| {
        let count = rng.usize(1..=WORKERS as usize);
        let mut layout = layout(rng.choose_multiple(0..WORKERS, count), rng.bool());
        let stream = &mut layout.streams[0];
        stream.borrowed = stream.cpus.iter().copied().filter(|_| rng.bool()).collect();
        stream.width = rng.usize(1..=count);
        layout
    };
    let mut rng = fastrand::Rng::with_seed(0);
    let tenants = [(); 4].map(|()| pool.tenant(draw(&mut rng)).unwrap());
    let client = |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut outcomes = Vec::new();
        for _ in 0..150 {
            let tenant = &tenants[rng.usize(..4)];
            let priority = [Priority::Low, Priority::Medium, Priority::High][rng.usize(..3)];
            let terms = Terms::new(priority, rng.bool().then(|| rng.u64(..1000)), 0);
            let lengths: Vec<usize> = (0..rng.usize(..6)).map(|_| rng.usize(..60)).collect();
            let (job, outcome) = steps(&lengths, |_, _| Ok(()));
            let action = rng.u8(..8);
            match action {
                0 => tenant.submit(job, terms).cancel(),
                1..4 => _ = tenant.submit(job, terms),
                _ => run(tenant, job, terms),
            }
            outcomes.push((outcome, action == 0));
            if rng.u8(..10) == 0 {
                let limits = floating(rng.bool().then(|| rng.usize(1..8)));
                (pool.rearrange(&limits, &[(tenant.clone(), draw(&mut rng))])).unwrap();
            }
        }
        for (outcome, was_cancelled) in outcomes {
            match outcome.iter().collect::<Vec<_>>()[..] {
                [Outcome::Done] => {}
                [Outcome::Cancelled] if was_cancelled => {}
                ref other => panic!("seed {seed}: {other:?}"),
            }
        }
    };
    thread::scope(|scope| (1..=4).for_each(|seed| _ = scope.spawn(move || client(seed))));
}
