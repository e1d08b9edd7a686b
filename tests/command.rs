//! What every subcommand has in common: the exit status, and where text goes.

use crate::models;
use crate::support::{Folder, assert_mentions, finish};

#[test]
fn a_usage_error_has_status_2() {
    let finished = Folder::new().coreloom(&["no-such-subcommand"]);
    assert_eq!((finished.status, finished.stdout.as_str()), (Some(2), ""));
    assert_mentions(&finished.stderr, &["no-such-subcommand"]);
}

#[test]
fn a_failure_has_status_1_and_no_results() {
    let folder = Folder::new();
    folder.write("empty.ron", "Host()");
    for subcommand in ["run", "bench"] {
        for (config, cause) in [
            ("absent.ron", "cannot read absent.ron"),
            ("absent.onnx", "absent.onnx"),
            ("empty.ron", "no model"),
        ] {
            let finished = folder.coreloom(&[subcommand, config]);
            assert_eq!(finished.stdout, "");
            assert_mentions(&finished.failure(), &["error: ", cause]);
        }
    }
}

#[test]
fn bash_completes_subcommands_and_their_options() {
    let script = Folder::new().coreloom(&["completions", "bash"]).text();
    for (words, expected) in [("ben", "bench\n"), ("bench --sec", "--seconds\n")] {
        let ask = format!(
            "{script}
             COMP_WORDS=(coreloom {words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
             _coreloom coreloom ${{COMP_WORDS[-1]}} ${{COMP_WORDS[-2]}}; echo $COMPREPLY"
        );
        let mut bash = std::process::Command::new("bash");
        assert_eq!(finish(bash.args(["-c", &ask])).text(), expected);
    }
}

#[test]
fn logs_stay_out_of_the_results() {
    let folder = Folder::new();
    folder.write("adder.onnx", models::adder());
    let args = [
        "bench",
        "adder.onnx",
        "--seconds",
        "0.01",
        "--format",
        "json",
    ];
    let finished = finish(folder.command(&args).env("CORELOOM_LOG", "trace"));
    assert_ne!(finished.stderr, "");
    assert!(finished.json()["models"]["model"].is_object());
}

#[test]
fn a_reader_that_has_left_is_no_failure() {
    let folder = Folder::new();
    folder.write("adder.onnx", models::adder());
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let finished = finish(folder.command(&["run", "adder.onnx"]).stdout(writer));
    assert_eq!((finished.status, finished.stderr.as_str()), (Some(0), ""));
}
