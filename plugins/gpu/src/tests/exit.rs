//! Exiting while another thread is in the driver, which takes a process of its own.

use std::process::Command;
use std::sync::mpsc;
use std::time::Duration;

use super::gpu;

const IS_CHILD: &str = "CORELOOM_TEST_EXIT";

#[test]
fn exiting_waits_for_a_thread_that_is_in_the_driver() {
    let Some(gpu) = gpu() else { return };
    if std::env::var_os(IS_CHILD).is_none() {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args(["exiting_waits", "--nocapture"]);
        let output = child.env(IS_CHILD, "1").output().unwrap();
        let printed = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success(), "{output:?}");
        return assert!(printed.contains("still here"), "{printed}");
    }
    let (sender, has_entered) = mpsc::channel();
    std::thread::spawn(move || {
        gpu.guard(|| {
            sender.send(()).unwrap();
            // Further work is refused once exiting has begun.
            while gpu.guard(|| Ok(())).is_ok() {
                std::thread::sleep(Duration::from_millis(1));
            }
            println!("still here");
            Ok(())
        })
    });
    has_entered.recv().unwrap();
    std::process::exit(0);
}
