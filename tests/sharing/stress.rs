//! Everything at once, on more workers than there are CPUs.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use coreloom::ErrorKind::{Cancelled, InvalidInput, Late, NotLoaded, OutOfMemory, QueueFull};
use coreloom::{Cost, ErrorKind, Host, Options, Priority};

use super::rig::{Rig, ask_for, eventually, fate};

const MODELS: [&str; 4] = ["plain", "batched", "split", "passing"];

fn fields(random: &mut fastrand::Rng, last: usize) -> String {
    let place = |random: &mut fastrand::Rng| match random.u8(..5) {
        0 => "[Reserved(cores: 1), Shared]".to_owned(),
        1 => "[Reserved(cores: 2, lend: true), Shared]".to_owned(),
        2 => format!(
            r#"ExplicitMask(cpus: "{}-{last}")"#,
            random.usize(last / 2..last)
        ),
        3 => r#"Pool("p")"#.to_owned(),
        _ => "Shared".to_owned(),
    };
    let own = [
        r#"path: "a.onnx", split: FixedBlock(size: 3)"#,
        r#"path: "a.onnx", batch: (max: 3, wait_ms: 0.2)"#,
        r#"path: "diamond.onnx", run_on: Partition(["cpu", "engine"]), assign: {"left": "engine"}"#,
        r#"path: "b.onnx""#,
    ];
    let count = random.usize(3..=4);
    let mut pick = |words: &[&str]| words[random.usize(..words.len())].to_owned();
    let terms = own.map(|own| {
        let (priority, hint) = (pick(&["Low", "Medium", "High"]), pick(&["Latency", "Throughput"]));
        let (full, late) = (pick(&["Refuse", "Wait", "DropOldest"]), pick(&["Run", "Fail"]));
        format!("{own}, priority: {priority}, hint: {hint}, queue: (max: 3, when_full: {full}, when_late: {late})")
    });
    let models = MODELS.iter().zip(terms).take(count);
    let models =
        models.map(|(name, terms)| format!("{name:?}: ({terms}, place: {}),", place(random)));
    format!(
        r#"memory: "9000 B", pools: {{"p": ()}}, models: {{{}}}"#,
        models.collect::<String>()
    )
}

/// The mock fails a request with `Failed` if a unit has not run exactly once.
fn check(tag: i64, fate: Result<i64, ErrorKind>) {
    match fate {
        Ok(answer) => assert_eq!(answer, tag),
        Err(InvalidInput) => assert!(tag < 0),
        Err(kind) => assert!([Cancelled, Late, NotLoaded, OutOfMemory, QueueFull].contains(&kind)),
    }
}

/// Counts in `sent` the requests for each model.
fn call(host: &Host, seed: u64, sent: &[AtomicU64]) {
    let mut random = fastrand::Rng::with_seed(seed);
    let (mut awaited, (sender, answers)) = (Vec::new(), mpsc::channel());
    for number in 0..300 {
        let index = random.usize(..MODELS.len());
        let Ok(model) = host.model(MODELS[index]) else {
            continue;
        };
        let tag = if random.u8(..20) == 0 {
            -1
        } else {
            seed as i64 * 1000 + number
        };
        let inputs = ask_for(tag, random.i64(1..30), random.i64(0..1500));
        let options = match random.u8(..4) {
            0 => Options::new().priority(Priority::High),
            1 => Options::new().deadline(Duration::from_micros(random.u64(..3000))),
            _ => Options::new(),
        };
        sent[index].fetch_add(1, Relaxed);
        let action = random.u8(..6);
        if action == 0 {
            let run = |_| check(tag, fate(model.run_with(&inputs, &options)));
            match random.bool() {
                true => run(0..1),
                false => host
                    .pool("p")
                    .unwrap()
                    .parallel_for(1, Cost::nanos(1e6), run)
                    .unwrap(),
            }
            continue;
        }
        let sender = sender.clone();
        match (model.submit_with(inputs, &options), action) {
            (Err(error), _) => check(tag, Err(error.kind())),
            (Ok(mut request), 1) => _ = request.wait_timeout(Duration::from_micros(100)),
            (Ok(request), 2) => request.on_answer(move |it| sender.send((tag, fate(it))).unwrap()),
            (Ok(request), _) => awaited.push((tag, request)),
        }
        if awaited.len() > 3 {
            let (tag, request) = awaited.remove(0);
            check(tag, fate(request.wait()));
        }
    }
    drop((sender, awaited));
    answers.into_iter().for_each(|(tag, fate)| check(tag, fate));
}

#[test]
fn every_unit_runs_once_and_every_request_gets_one_answer() {
    let workers = (2 * thread::available_parallelism().unwrap().get()).max(12);
    let (rig, mut random) = (Rig::new(workers), fastrand::Rng::with_seed(1));
    let host = rig.host(&fields(&mut random, workers - 1));
    let (sent, is_over) = (MODELS.map(|_| AtomicU64::new(0)), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                let refusal = host
                    .reload(rig.config(&fields(&mut random, workers - 1)))
                    .err();
                assert!(refusal.is_none_or(|error| error.kind() == OutOfMemory));
            }
        });
        let (host, sent) = (&host, &sent);
        let callers = [1, 2, 3, 4, 5, 6].map(|seed| scope.spawn(move || call(host, seed, sent)));
        let ended = callers.map(|caller| caller.join().is_ok());
        is_over.store(true, Relaxed);
        assert_eq!(ended, [true; 6]);
    });
    for (name, sent) in MODELS.iter().zip(&sent).take(3) {
        let got = host.model(name).unwrap().statistics().unwrap();
        let answers = got.requests + got.failed + got.refused + got.cancelled;
        assert_eq!(
            (answers, got.queued, got.running),
            (sent.load(Relaxed), 0, 0)
        );
        assert!(got.requests > 0 && got.cancelled > 0, "{got:?}");
    }
    eventually(|| host.memory().working == 0);
    drop(host);
    assert!(
        rig.desk
            .wait_until(|notes| notes.released == notes.compiled)
    );
}
