//! Random configs for the same few models, on devices of which some go wrong.

use fastrand::Rng;

use crate::problems::{Kind, Problems};

/// Each model's name, what it computes, and the fields that make it what it is.
pub const MODELS: [(&str, Kind, &str); 8] = [
    ("text", Kind::Text, ""),
    (
        "text-auto",
        Kind::Text,
        r#"run_on: Auto(["flaky", "cpu"]),"#,
    ),
    ("images", Kind::Images, ""),
    ("sums", Kind::Sums, ""),
    ("sums-batched", Kind::Sums, "batch: (max: 8, wait_ms: 0.2),"),
    (
        "sums-split",
        Kind::Sums,
        r#"run_on: Partition(["partial", "interpreter"]),"#,
    ),
    (
        "sums-auto",
        Kind::Sums,
        r#"run_on: Auto(["flaky", "sound", "cpu"]),"#,
    ),
    (
        "sums-everywhere",
        Kind::Sums,
        r#"run_on: Auto(["flaky", "sound", "cpu"]),"#,
    ),
];

/// The last is stuck, by `stuck_ms`. A run that never ends is left out: it must keep its memory.
const FAULTS: [&str; 6] = [
    "",
    "fault: Absent",
    "fault: Compile",
    "fault: Wrong(by: 1000)",
    "fault: Fail(after: 5)",
    "run_ms: 1000",
];

pub fn random(problems: &Problems, random: &mut Rng) -> String {
    let mut models = String::new();
    for (name, kind, own) in MODELS {
        let hint = match name {
            "sums-everywhere" => "CumulativeThroughput",
            _ => pick(random, &["Latency", "Throughput"]),
        };
        let auto = match own.contains("Auto") {
            true => "auto: (stuck_ms: 200, try_again_ms: 100),",
            false => "",
        };
        let places = [
            "Shared",
            "Shared(cores: 1)",
            "[Reserved(cores: 1, lend: true), Shared]",
        ];
        let fields = format!(
            "path: {:?}, {own} {auto} hint: {hint}, place: {}, split: {}, priority: {},
             queue: (max: 4, when_full: {}, when_late: {})",
            problems.path(kind),
            pick(random, &places),
            pick(random, &["Adaptive", "Adaptive", "FixedBlock(size: 4)"]),
            pick(random, &["High", "Medium", "Low"]),
            pick(random, &["Refuse", "Wait", "DropOldest"]),
            pick(random, &["Run", "Fail"]),
        );
        if random.u8(..8) > 0 {
            models += &format!("{name:?}: ({fields}),\n");
        }
    }
    let (compile_ms, fault) = (random.u8(..), pick(random, &FAULTS));
    format!(
        r#"Host(
            devices: {{
                "flaky": (driver: Simulated(compile_ms: {compile_ms}, {fault})),
                "sound": (driver: Simulated(concurrency: 2)),
                "partial": (driver: Cpu(), unsupported_ops: ["Relu"]),
            }},
            models: {{{models}}},
        )"#
    )
}

fn pick<'a>(random: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[random.usize(..choices.len())]
}
