//! What every subcommand has in common: the exit status, and where text goes.

use crate::support::{Folder, assert_mentions};

#[test]
fn a_usage_error_has_status_2() {
    let finished = Folder::new().coreloom(&["no-such-subcommand"]);
    assert_eq!((finished.status, finished.stdout.as_str()), (Some(2), ""));
    assert_mentions(&finished.stderr, &["no-such-subcommand"]);
}
