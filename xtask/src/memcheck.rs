//! `cargo xtask memcheck`: the tests of the pool and of the ABI, under valgrind.

use anyhow::Result;

use crate::process;

/// Cargo's arguments for each run. The commands that a test starts are checked too.
const RUNS: [&[&str]; 2] = [
    &[
        "--package",
        "coreloom-pool",
        "--package",
        "coreloom-abi",
        "--lib",
        "--",
        "--skip",
        "policy::",
    ],
    &[
        "--test",
        "end_to_end",
        "--",
        "frozen::a_c_plugin",
        "plugins::both_ways",
        "sharing::stress",
    ],
];

/// Valgrind runs one thread at a time, so spinning threads need it to be fair.
const RUNNER: &str = r#"target.'cfg(unix)'.runner = [
    "valgrind", "--quiet", "--error-exitcode=99", "--fair-sched=yes",
    "--leak-check=full", "--show-leak-kinds=definite", "--errors-for-leak-kinds=definite",
    "--trace-children=yes", "--trace-children-skip=*/cc",
]"#;

pub fn run() -> Result<()> {
    RUNS.iter().try_for_each(|args| {
        process::run(
            process::cargo()
                .args(["test", "--config", RUNNER])
                .args(*args),
        )
    })
}
