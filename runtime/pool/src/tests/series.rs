//! One caller's loops, one after another.

use super::*;
use crate::caller::{self, Launch};
use crate::policy::Split;

#[test]
fn loops_back_to_back_keep_their_own_bodies_widths_and_panics_beside_a_rival() {
    let pool = floating_pool(3);
    let [tenant, rival] = [0..3, 1..2].map(|cpus| pool.tenant(layout(cpus, true)).unwrap());
    let is_done = AtomicBool::new(false);
    let interrupt = || {
        while !is_done.load(Relaxed) {
            let on_its_own_worker = |_, worker: &Worker| {
                assert_eq!(worker.cpu(), CpuId(1));
                Ok(())
            };
            let (job, outcome) = steps(&[4], on_its_own_worker);
            rival.submit(job, at(Priority::Low));
            assert!(matches!(outcome.recv().unwrap(), Outcome::Done));
            thread::sleep(Duration::from_micros(300));
        }
    };
    let repeat = || {
        for round in 0..20_000 {
            let runs = counters([2, 2, 2, 9, 9, 9, 3][round % 7]);
            let count = |units: Range<usize>| _ = runs[units.start].fetch_add(1, Relaxed);
            tenant.parallel_for_blocks(runs.len(), 1, count).unwrap();
            assert!(all_once(&runs));
            if round % 1000 == 0 {
                let body = |_| std::panic::resume_unwind(Box::new(round));
                let fail = || tenant.parallel_for_blocks(runs.len(), 1, body);
                let payload = std::panic::catch_unwind(std::panic::AssertUnwindSafe(fail));
                assert_eq!(payload.unwrap_err().downcast_ref(), Some(&round));
            }
        }
    };
    thread::scope(|scope| {
        scope.spawn(interrupt);
        let repeated = scope.spawn(repeat).join();
        is_done.store(true, Relaxed);
        repeated.unwrap();
    });
}

#[test]
fn a_resumed_loop_gets_workers_though_it_lost_them_all_before_opening_its_step() {
    let pool = floating_pool(2);
    let tenant = pool.tenant(layout(0..2, true)).unwrap();
    let split = Split::fixed(2, 1);
    let (guest, signal, runs) = loop {
        let (signal, runs) = (Signal::for_this_thread(), Arc::new(AtomicUsize::new(0)));
        let launch = Launch {
            tenant: &tenant,
            job: Box::new(Counting(runs.clone(), signal.clone())),
            terms: Terms::default(),
            first: Some(split),
        };
        let paused = caller::wait(pool.shared(), Some(launch), &signal, None);
        // SAFETY: the pool is alive.
        if let Some(guest) = paused.filter(|guest| unsafe { guest.resume(&split) }) {
            break (guest, signal, runs);
        }
    };
    // The guest is evicted, and whoever is then given to its job finds no step and rests.
    drop(tenant.hold(at(Priority::High), drop));
    let is_idle = |cpu| pool.shared().lock().policy.assignment(CpuId(cpu)).is_none();
    while !(is_idle(0) && is_idle(1)) {
        thread::yield_now();
    }
    // SAFETY: it has resumed.
    unsafe { guest.lead_again(pool.shared(), &split, &signal) };
    assert_eq!(runs.load(Relaxed), 4);
}

/// A loop that counts its units.
struct Counting(Arc<AtomicUsize>, Signal);

impl Job for Counting {
    fn next(&mut self) -> Result<Option<Loop>> {
        Ok(None)
    }

    unsafe fn run(&self, units: Range<usize>, _: &Worker) -> Result<()> {
        self.0.fetch_add(units.len(), Relaxed);
        Ok(())
    }

    fn finish(self: Box<Self>, _: Outcome) {
        self.1.set();
    }
}

#[test]
fn the_job_of_a_callers_last_loop_lets_its_tenant_go() {
    let pool = floating_pool(2);
    for _ in 0..50 {
        let layout = layout(0..2, true);
        let splitter = Arc::downgrade(&layout.splitter);
        let tenant = pool.tenant(layout).unwrap();
        (0..20).for_each(|_| tenant.parallel_for_blocks(2, 1, drop).unwrap());
        drop(tenant);
        while splitter.strong_count() > 0 {
            thread::yield_now();
        }
    }
}

#[test]
fn a_repeated_trivial_loop_leaves_its_caller_when_the_tenant_moves() {
    let pool = floating_pool(1);
    let whole = |guests| {
        let mut layout = layout(0..1, guests);
        layout.splitter = Arc::new(|work: &Loop, _: &[Tier]| Ok(vec![Share::new(1, work.units)]));
        layout
    };
    let (tenant, caller) = (pool.tenant(whole(true)).unwrap(), thread::current().id());
    for guests in [true, false] {
        (pool.rearrange(&floating(None), &[(tenant.clone(), whole(guests))])).unwrap();
        for _ in 0..3 {
            tenant.forget_cpus_seen();
            let check = |_| assert_eq!(thread::current().id() == caller, guests);
            (0..3).for_each(|_| tenant.parallel_for(8, Cost::nanos(1.0), check).unwrap());
            assert_eq!(tenant.cpus_seen().is_empty(), os::current_cpu().is_none());
        }
    }
}
