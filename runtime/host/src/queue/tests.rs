use super::*;
use Priority::{High, Low, Medium};

type Names = Line<&'static str>;

fn line(lanes: usize, max: usize, when_full: WhenFull, when_late: WhenLate) -> Names {
    let queue = Queue {
        max: max.try_into().unwrap(),
        when_full,
        when_late,
    };
    let batch = None;
    Line::new(Rules {
        queue,
        batch,
        lanes,
        requests: None,
    })
}

fn plain(lanes: usize) -> Names {
    line(lanes, 100, WhenFull::Refuse, WhenLate::Run)
}

fn batching(max: usize, wait: Nanos) -> Names {
    let mut line = plain(1);
    let batch = Batch::new(max.try_into().unwrap(), Duration::from_nanos(wait));
    line.rules.batch = Some(batch);
    line
}

fn entry(item: &str, priority: Priority, submitted: Nanos, deadline: Option<Nanos>) -> Entry<&str> {
    Entry {
        priority,
        submitted,
        deadline,
        rows: None,
        item,
    }
}

fn rows(item: &str, submitted: Nanos, count: usize, kind: u64) -> Entry<&str> {
    Entry {
        rows: Some(Rows { count, kind }),
        ..entry(item, Medium, submitted, None)
    }
}

/// What happens at `now` if everything that starts ends at once.
fn play(line: &mut Names, now: Nanos) -> String {
    let step = || match line.next(now)? {
        Action::Start(seat, entries) => {
            line.finished(seat);
            Some(entries.iter().map(|entry| entry.item).collect())
        }
        Action::Expire(entry) => Some(format!("late:{}", entry.item)),
    };
    std::iter::from_fn(step).collect::<Vec<String>>().join(" ")
}

#[test]
fn priority_goes_first_then_the_deadline_then_the_order_of_arrival() {
    let mut line = plain(1);
    line.push(entry("low", Low, 0, Some(1)));
    line.push(entry("first", Medium, 1, None));
    line.push(entry("second", Medium, 1, None));
    line.push(entry("soon", Medium, 2, Some(90)));
    line.push(entry("sooner", Medium, 3, Some(80)));
    line.push(entry("high", High, 4, None));
    assert_eq!(play(&mut line, 5), "high sooner soon first second low");
}

#[test]
fn a_more_urgent_request_does_not_wait_for_a_lane() {
    let mut line = plain(2);
    let mut lane_of = |priority| {
        line.push(entry("", priority, 0, None));
        match line.next(0) {
            Some(Action::Start(seat, _)) => Some(seat.lane),
            _ => None,
        }
    };
    let lanes = [Medium, Low, Low, High, High, High].map(&mut lane_of);
    assert_eq!(lanes, [Some(0), Some(1), None, Some(1), Some(0), None]);
}

#[test]
fn a_full_queue_does_as_it_is_told_and_keeps_the_more_urgent() {
    let cases = [
        (WhenFull::Refuse, Medium, "a b"),
        (WhenFull::Refuse, High, "new a"),
        (WhenFull::DropOldest, Medium, "b new"),
        (WhenFull::DropOldest, Low, "a b"),
        (WhenFull::Wait, Low, "a b new"),
    ];
    for (when_full, priority, expected) in cases {
        let mut line = line(1, 2, when_full, WhenLate::Run);
        line.push(entry("a", Medium, 0, None));
        line.push(entry("b", Medium, 1, None));
        line.push(entry("new", priority, 2, None));
        assert_eq!(line.excess(), usize::from(when_full == WhenFull::Wait));
        assert_eq!(play(&mut line, 3), expected);
    }
}

#[test]
fn late_requests_fail_even_while_every_lane_is_taken() {
    let mut line = line(1, 9, WhenFull::Refuse, WhenLate::Fail);
    line.push(entry("running", High, 0, Some(1)));
    assert!(matches!(line.next(0), Some(Action::Start(..))));
    line.push(entry("a", Low, 0, Some(10)));
    line.push(entry("b", High, 0, Some(20)));
    line.push(entry("c", High, 0, None));
    assert_eq!((play(&mut line, 9), line.wake_at()), ("".into(), Some(10)));
    assert_eq!(play(&mut line, 20), "late:a late:b");
    assert_eq!((line.len(), line.wake_at()), (1, None));
}

#[test]
fn batches_take_equal_shapes_up_to_the_limit_in_rows() {
    let mut line = batching(4, 0);
    let requests = [
        ("a", 1, 0),
        ("x", 1, 1),
        ("b", 2, 0),
        ("c", 2, 0),
        ("y", 1, 1),
    ];
    for (name, count, kind) in requests.into_iter().chain([("d", 1, 0), ("big", 9, 0)]) {
        line.push(rows(name, 0, count, kind));
    }
    line.push(entry("alone", Medium, 0, None));
    line.push(entry("too", Medium, 0, None));
    assert_eq!(play(&mut line, 0), "ab xy cd big alone too");
}

#[test]
fn a_batch_waits_no_longer_than_allowed_and_holds_up_no_full_one() {
    let mut line = batching(2, 100);
    line.push(rows("lone", 10, 1, 0));
    line.push(rows("x", 20, 1, 1));
    assert_eq!(
        (play(&mut line, 20), line.wake_at()),
        ("".into(), Some(110))
    );
    line.push(rows("y", 30, 1, 1));
    assert_eq!(play(&mut line, 30), "xy");
    assert_eq!(play(&mut line, 110), "lone");

    let mut hurried = rows("hurried", 200, 1, 0);
    hurried.deadline = Some(240);
    line.push(hurried);
    assert_eq!(
        (play(&mut line, 200), line.wake_at()),
        ("".into(), Some(220))
    );
}

#[test]
fn a_batch_waits_for_no_more_requests_than_the_application_sends() {
    for (lanes, kinds, expected) in [
        (1, [0, 0, 0, 0], ["", "", "", "abcd"]),
        (2, [0, 0, 0, 0], ["", "ab", "", "cd"]),
        (1, [0, 1, 0, 1], ["", "", "", "ac"]),
    ] {
        let mut line = batching(8, 100);
        line.set_rules(Rules {
            lanes,
            requests: NonZeroUsize::new(4),
            ..line.rules
        });
        let started = ["a", "b", "c", "d"]
            .into_iter()
            .zip(kinds)
            .map(|(name, kind)| {
                line.push(rows(name, 0, 1, kind));
                play(&mut line, 0)
            });
        assert_eq!(started.collect::<Vec<_>>(), expected);
    }
}
