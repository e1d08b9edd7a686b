//! An engine whose driver has hung, so that its other entries do not return either.

use std::time::Duration;

use coreloom::ErrorKind::Cancelled;
use coreloom_abi::{Grant, Hold, PlaceAnswer, PlaceRequest, Placer, Plugin, entry};

use super::mocks::Wedge;
use super::rig::{Rig, ask, fate};

const ON_ENGINE: &str = r#"run_on: Only("engine")"#;

fn wedge(rig: &Rig, entry: Wedge) {
    rig.desk.change(|notes| notes.wedged = Some(entry));
}

/// The mock gives up after a minute, so a call that is still in it was not waited for.
#[track_caller]
fn assert_stuck(rig: &Rig) {
    assert!(rig.desk.wait_until(|notes| notes.wedged_calls > 0));
}

#[test]
fn a_cancel_that_never_returns_holds_up_neither_its_caller_nor_the_hosts_end() {
    let rig = Rig::new(1);
    let request = rig.halt(&rig.model(ON_ENGINE), ask(2));
    wedge(&rig, Wedge::Cancel);
    request.cancel();
    assert_eq!(fate(request.wait()), Err(Cancelled));
    assert_stuck(&rig);
}

#[test]
fn a_release_that_never_returns_is_left_behind() {
    let rig = Rig::new(1);
    let model = rig.model(ON_ENGINE);
    wedge(&rig, Wedge::Release);
    drop(model);
    assert_stuck(&rig);
}

#[test]
fn a_move_whose_compiling_never_returns_is_left_behind() {
    #[derive(serde::Deserialize)]
    struct Restless {}
    impl Plugin for Restless {
        const NAME: &str = "Restless";
        const SUMMARY: &str = "moves its model to the other CPU at every call";
    }
    impl Placer for Restless {
        fn place(request: &PlaceRequest<'_, Self>) -> coreloom_abi::Result<PlaceAnswer> {
            let others = &request.shareable - &request.demands[0].previous;
            let grant = Grant::new(others.iter().take(1).collect(), Hold::Shared, "");
            Ok(PlaceAnswer::new([Ok(grant)]).again_after(Duration::from_millis(1)))
        }
    }
    let rig = Rig::new(2).with(entry!(Restless: placer));
    let model = rig.model(&format!("{ON_ENGINE}, place: Restless"));
    wedge(&rig, Wedge::Compile);
    assert_stuck(&rig);
    drop(model);
    assert_stuck(&rig);
}
