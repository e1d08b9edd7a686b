//! Waiting, awaiting and cancelling; full queues; deadlines; streams.

use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::Duration;

use coreloom::ErrorKind::{Cancelled, Late, QueueFull};
use coreloom::{Options, Priority};

use super::rig::{Rig, ask, ask_for, eventually, fate};

const HOUR: Duration = Duration::from_secs(3600);

#[test]
fn a_request_wakes_the_task_that_awaits_it() {
    struct Sends(mpsc::Sender<()>);
    impl Wake for Sends {
        fn wake(self: Arc<Self>) {
            self.0.send(()).unwrap();
        }
    }
    let rig = Rig::new(1);
    let mut request = rig.halt(&rig.model(""), ask(1));
    assert!(!request.wait_timeout(Duration::from_millis(1)));
    let (sender, woken) = mpsc::channel();
    let (waker, mut request) = (Waker::from(Arc::new(Sends(sender))), pin!(request));
    let mut poll = || request.as_mut().poll(&mut Context::from_waker(&waker));
    assert!(poll().is_pending());
    rig.release(1);
    woken.recv().unwrap();
    assert_eq!(poll().map(fate), Poll::Ready(Ok(1)));
}

#[test]
fn a_cancelled_request_never_starts_or_runs_no_further_block() {
    let rig = Rig::new(1);
    let model = rig.model("");
    let running = rig.halt(&model, ask_for(1, 50, 0));
    let [dropped, kept] = [2, 3].map(|tag| model.submit(ask(tag)).unwrap());
    drop(dropped);
    running.cancel();
    assert_eq!(fate(running.wait()), Err(Cancelled));
    rig.release(1);
    assert_eq!(fate(kept.wait()), Ok(3));
    assert_eq!(
        (rig.begun(), rig.desk.notes().blocks_of(1)),
        (vec![vec![1], vec![3]], 1)
    );
    let statistics = model.statistics().unwrap();
    assert_eq!((statistics.requests, statistics.cancelled), (1, 2));
}

#[test]
fn a_full_queue_refuses_the_newest_or_drops_the_oldest() {
    let cases = [
        ("Refuse", [Ok(2), Ok(3), Err(QueueFull)]),
        ("DropOldest", [Err(QueueFull), Ok(3), Ok(4)]),
    ];
    for (when_full, expected) in cases {
        let rig = Rig::new(1);
        let model = rig.model(&format!("queue: (max: 2, when_full: {when_full})"));
        let _running = rig.halt(&model, ask(1));
        let requests = [2, 3, 4].map(|tag| model.submit(ask(tag)));
        let statistics = model.statistics().unwrap();
        assert_eq!(
            (statistics.running, statistics.queued, statistics.refused),
            (1, 2, 1)
        );
        rig.release(1);
        assert_eq!(
            requests.map(|it| fate(it.and_then(|it| it.wait()))),
            expected
        );
    }
}

#[test]
fn a_full_queue_can_hold_the_submitter_up() {
    let rig = Rig::new(1);
    let model = rig.model("queue: (max: 1, when_full: Wait)");
    let _earlier = (rig.halt(&model, ask(1)), model.submit(ask(2)).unwrap());
    thread::scope(|scope| {
        let submitter = scope.spawn(|| model.submit(ask(3)));
        eventually(|| model.statistics().unwrap().queued == 2);
        thread::sleep(Duration::from_millis(20));
        assert!(!submitter.is_finished());
        rig.release(1);
        assert_eq!(fate(submitter.join().unwrap().unwrap().wait()), Ok(3));
    });
}

#[test]
fn a_full_queue_does_not_hold_up_a_submitter_that_awaits_its_request() {
    let rig = Rig::new(1);
    let model = rig.model("queue: (max: 1, when_full: Wait)");
    let _earlier = (rig.halt(&model, ask(1)), model.submit(ask(2)).unwrap());
    let request = model.submit_with(ask(3), &Options::new().awaited());
    assert_eq!(model.statistics().unwrap().queued, 2);
    rig.release(1);
    assert_eq!(fate(request.unwrap().wait()), Ok(3));
}

#[test]
fn a_submitter_is_held_up_no_longer_than_its_own_request_waits() {
    let rig = Rig::new(1);
    let model = rig.model("queue: (max: 1, when_full: Wait, when_late: Fail)");
    let _earlier = (rig.keep_busy(&model, ask(1)), model.submit(ask(2)).unwrap());
    let cases = [
        (Options::new().priority(Priority::High), Ok(4)),
        (Options::new().deadline(Duration::from_millis(5)), Err(Late)),
    ];
    thread::scope(|scope| {
        // A failure drops it, and so frees the submitters.
        let rig = rig;
        let held = scope.spawn(|| model.submit(ask(3)));
        eventually(|| model.statistics().unwrap().queued == 2);
        for (options, expected) in &cases {
            let submitter =
                scope.spawn(|| fate(model.submit_with(ask(4), options).unwrap().wait()));
            eventually(|| submitter.is_finished());
            assert_eq!(submitter.join().unwrap(), *expected);
            assert!(!held.is_finished());
        }
        rig.release(1);
        assert_eq!(fate(held.join().unwrap().unwrap().wait()), Ok(3));
    });
}

#[test]
fn the_earliest_deadline_goes_first_within_a_priority() {
    let rig = Rig::new(1);
    let model = rig.model("deadline_ms: 7200000");
    let _running = rig.halt(&model, ask(0));
    let options = [
        Options::new().priority(Priority::Low).deadline(HOUR / 2),
        Options::new().deadline(3 * HOUR),
        Options::new(),
        Options::new().deadline(HOUR),
    ];
    let submit = |(tag, options)| model.submit_with(ask(tag), options).unwrap();
    let mut requests: Vec<_> = (1..).zip(&options).map(submit).collect();
    rig.release(0);
    assert!(
        requests
            .iter_mut()
            .all(|request| request.wait_timeout(HOUR))
    );
    assert_eq!(rig.begun().concat(), [0, 4, 3, 2, 1]);
}

#[test]
fn a_late_request_runs_or_fails_as_the_config_says_and_is_counted() {
    for (when_late, expected) in [("Run", Ok(2)), ("Fail", Err(Late))] {
        let rig = Rig::new(1);
        let model = rig.model(&format!("queue: (when_late: {when_late})"));
        let _running = rig.halt(&model, ask(1));
        let options = Options::new().deadline(Duration::from_millis(5));
        let mut late = model.submit_with(ask(2), &options).unwrap();
        let patience = if expected.is_ok() {
            Duration::from_millis(10)
        } else {
            HOUR
        };
        assert_eq!(late.wait_timeout(patience), expected.is_err());
        rig.release(1);
        assert_eq!(fate(late.wait()), expected);
        assert_eq!(model.statistics().unwrap().late, 1);
    }
}

#[test]
fn streams_run_side_by_side_on_one_copy_of_the_weights() {
    let rig = Rig::new(4);
    let host = rig.host(
        r#"models: {"many": (path: "a.onnx", hint: Throughput), "one": (path: "a.onnx"),
                    "capped": (path: "a.onnx", hint: Throughput, batch: (max: 8), requests: 20)}"#,
    );
    let optimal = |name| {
        host.model(name)
            .unwrap()
            .properties()
            .unwrap()
            .optimal_requests
    };
    assert_eq!(["many", "one", "capped"].map(optimal), [4, 1, 20]);
    assert_eq!(
        (rig.desk.notes().compiled, host.memory().weights),
        (1, 1000)
    );

    let model = host.model("many").unwrap();
    let _running = [1, 2, 3, 4].map(|tag| rig.halt(&model, ask(tag)));
    let mut workers: Vec<_> = rig
        .desk
        .notes()
        .blocks
        .iter()
        .map(|it| it.1.clone())
        .collect();
    workers.sort();
    assert_eq!(
        workers,
        ["coreloom-0", "coreloom-1", "coreloom-2", "coreloom-3"]
    );
    drop(rig);
}

#[test]
fn a_callback_gets_the_answer_and_may_submit_again() {
    let rig = Rig::new(1);
    let (model, (sender, answers)) = (rig.model(""), mpsc::channel());
    let again = model.clone();
    rig.halt(&model, ask(1)).on_answer(move |first| {
        let then = move |second| sender.send([first, second].map(fate)).unwrap();
        again.submit(ask(2)).unwrap().on_answer(then);
    });
    rig.release(1);
    assert_eq!(answers.recv().unwrap(), [Ok(1), Ok(2)]);
}
