//! The application's own loops, beside models.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use coreloom::{Cost, ErrorKind, Pool};

use super::rig::{Rig, ask, ask_for, fate};

#[test]
fn each_kind_of_loop_covers_its_units() {
    let rig = Rig::new(3);
    let pool = rig.host(r#"pools: {"p": ()}"#).pool("p").unwrap();
    let seen = Mutex::new(Vec::new());
    let note = |units: std::ops::Range<usize>| seen.lock().unwrap().push((units.start, units.end));
    let sorted = || {
        let mut ranges = std::mem::take(&mut *seen.lock().unwrap());
        ranges.sort_unstable();
        ranges
    };
    pool.parallel_for(100, Cost::nanos(1.0), note).unwrap();
    assert_eq!(sorted(), [(0, 100)]);
    pool.parallel_for_blocks(10, 4, note).unwrap();
    assert_eq!(
        (sorted(), Pool::block_count(10, 4)),
        (vec![(0, 4), (4, 8), (8, 10)], 3)
    );
    pool.parallel_for_batches(10, 3, |_, units| note(units))
        .unwrap();
    assert_eq!(sorted(), [(0, 4), (4, 7), (7, 10)]);

    let mut numbers = [0; 5];
    pool.for_each_chunk(&mut numbers, 2, |index, chunk| chunk.fill(index))
        .unwrap();
    pool.for_each_part(&mut numbers, Cost::nanos(1e6), |start, part| {
        part[0] += 10 * start
    })
    .unwrap();
    assert_eq!(numbers, [0, 10, 21, 31, 42]);
}

#[test]
fn a_block_may_run_a_model_on_the_only_worker_and_may_panic() {
    let rig = Rig::new(1);
    let host = rig.host(
        r#"pools: {"p": (priority: High)},
           models: {"a": (path: "a.onnx", place: Pool("p"), queue: (max: 1, when_full: Wait))}"#,
    );
    let (pool, model) = (host.pool("p").unwrap(), host.model("a").unwrap());
    let block = |_| {
        let requests = [1, 2, 3].map(|tag| model.submit(ask(tag)).unwrap());
        assert_eq!(fate(model.run(ask_for(4, 5, 0))), Ok(4));
        assert_eq!(
            requests.map(|request| fate(request.wait())),
            [Ok(1), Ok(2), Ok(3)]
        );
    };
    let nested = |_| pool.parallel_for_blocks(2, 1, block).unwrap();
    pool.parallel_for_blocks(2, 1, nested).unwrap();

    let failing = || pool.parallel_for_blocks(4, 1, |_| panic!("in a block"));
    let payload = catch_unwind(AssertUnwindSafe(failing)).unwrap_err();
    assert_eq!(payload.downcast_ref(), Some(&"in a block"));
}

#[test]
fn a_pool_takes_workers_from_a_less_urgent_model_and_follows_reloads() {
    let rig = Rig::new(2);
    let on = |cpu| {
        format!(
            r#"pools: {{"p": (place: ExplicitMask(cpus: "{cpu}"))}},
               models: {{"a": (path: "a.onnx", priority: Low)}}"#
        )
    };
    let host = rig.host(&on(0));
    let _endless = rig.keep_busy(&host.model("a").unwrap(), ask_for(1, 20, 0));
    let pool = host.pool("p").unwrap();
    for cpu in [0, 1] {
        host.reload(rig.config(&on(cpu))).unwrap();
        let is_ours =
            |name: &str| !name.starts_with("coreloom") || name == format!("coreloom-{cpu}");
        let check = |_| assert!(is_ours(std::thread::current().name().unwrap()));
        pool.parallel_for_blocks(8, 1, check).unwrap();
    }
    host.reload(rig.config("")).unwrap();
    assert_eq!(
        pool.parallel_for_blocks(1, 1, drop).unwrap_err().kind(),
        ErrorKind::NotLoaded
    );
}
