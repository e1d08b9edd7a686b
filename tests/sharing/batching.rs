//! Merging waiting requests.

use std::sync::mpsc;
use std::time::Duration;

use coreloom::config::{Batch, ModelConfig};
use coreloom::{Config, DType, ErrorKind, Host, Tensor};
use coreloom_graph::{GraphBuilder, dims};

use super::rig::{Rig, ask, fate};
use crate::models::{classifier, noise};
use crate::support::{Folder, assert_mentions};

#[test]
fn equal_shapes_merge_up_to_the_limit_and_a_bad_request_fails_alone() {
    let rig = Rig::new(1);
    let model = rig.model("batch: (max: 3)");
    let _running = rig.halt(&model, ask(0));
    let wide = [("x", Tensor::new([1, 4], vec![9i64, 1, 0, 0]).unwrap())];
    let inputs = [ask(1), wide, ask(2), ask(3), ask(4), ask(-5), ask(6)];
    let requests = inputs.map(|inputs| model.submit(inputs).unwrap());
    rig.release(0);
    let bad = Err(ErrorKind::InvalidInput);
    let expected = [Ok(1), Ok(9), Ok(2), Ok(3), Ok(4), bad, Ok(6)];
    assert_eq!(requests.map(|request| fate(request.wait())), expected);
    assert_eq!(
        rig.begun()[1..],
        [&[1, 2, 3][..], &[9], &[4, -5, 6], &[4], &[-5], &[6]]
    );
}

#[test]
fn a_lone_request_waits_for_company_and_then_runs() {
    let rig = Rig::new(1);
    let timing = rig
        .model("batch: (max: 8, wait_ms: 20)")
        .run(ask(1))
        .unwrap()
        .timing();
    assert!(timing.started - timing.submitted >= Duration::from_millis(20));
}

#[test]
fn cancelling_one_request_of_a_batch_leaves_the_other() {
    let rig = Rig::new(1);
    let model = rig.model("batch: (max: 2, wait_ms: 3600000)");
    rig.desk.change(|notes| notes.halted.insert(1));
    let [first, second] = [1, 2].map(|tag| model.submit(ask(tag)).unwrap());
    rig.wait_for_workers(1, 1);
    drop(first);
    rig.release(1);
    assert_eq!(
        (fate(second.wait()), rig.begun()),
        (Ok(2), vec![vec![1, 2]])
    );
}

#[test]
fn a_request_that_waits_for_company_is_answered_when_its_model_or_its_host_goes() {
    for (unloads, expected) in [(true, Ok(1)), (false, Err(ErrorKind::Cancelled))] {
        let (rig, (sender, answer)) = (Rig::new(1), mpsc::channel());
        let host =
            rig.host(r#"models: {"a": (path: "a.onnx", batch: (max: 8, wait_ms: 3600000))}"#);
        let request = host.model("a").unwrap().submit(ask(1)).unwrap();
        request.on_answer(move |answer| sender.send(fate(answer)).unwrap());
        match unloads {
            true => host.unload("a").unwrap(),
            false => drop(host),
        }
        assert_eq!(answer.recv(), Ok(expected));
    }
}

#[test]
fn the_advised_load_is_accepted_and_does_not_wait_for_more() {
    for (fields, advised) in [("queue: (max: 2)", 3), ("requests: 4", 4)] {
        let rig = Rig::new(1);
        let model = rig.model(&format!("batch: (max: 8, wait_ms: 3600000), {fields}"));
        assert_eq!(model.properties().unwrap().optimal_requests, advised);
        rig.desk.change(|notes| notes.halted.insert(0));
        let submit = |tag| model.submit(ask(tag as i64)).unwrap();
        let _requests: Vec<_> = (0..advised).map(submit).collect();
        rig.wait_for_workers(0, 1);
        rig.release(0);
    }
}

fn batched(folder: &Folder, model: Vec<u8>, max: usize) -> coreloom::Result<Host> {
    let mut config = ModelConfig::new(folder.write("model.onnx", model));
    config.batch = Some(Batch::new(
        max.try_into().unwrap(),
        Duration::from_secs(3600),
    ));
    Host::new(Config::new().with_model("model", config))
}

#[test]
fn a_real_model_answers_in_a_batch_as_it_does_alone() {
    let folder = Folder::new();
    let model = batched(&folder, classifier(), 4)
        .unwrap()
        .model("model")
        .unwrap();
    let alone = Host::from_file(folder.path("model.onnx"))
        .unwrap()
        .model("model")
        .unwrap();
    let images = [(1, 1), (2, 2), (3, 1)].map(|(seed, rows)| noise(seed, &[rows, 3, 32, 32], 1.0));
    let requests = images
        .each_ref()
        .map(|image| model.submit([("image", image)]).unwrap());
    for (request, image) in requests.into_iter().zip(&images) {
        let (got, expected) = (
            request.wait().unwrap(),
            alone.run([("image", image)]).unwrap(),
        );
        assert_eq!(got[0].shape(), expected[0].shape());
        let [got, expected] = [&got, &expected].map(|it| it[0].as_slice::<f32>().unwrap());
        assert!(got.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4));
    }
}

#[test]
fn a_graph_that_mixes_rows_is_refused_with_the_reason() {
    let mut graph = GraphBuilder::new(17);
    let x = graph.input("x", DType::F32, dims!["rows", 8]);
    let [y, _, _] = graph
        .node("DynamicQuantizeLinear", &[x])
        .name("squash")
        .outputs();
    graph.output("y", y);
    let folder = Folder::new();
    let loading = batched(&folder, graph.build().unwrap().to_bytes(), 4).unwrap_err();
    folder.write(
        "host.ron",
        r#"Host(models: {"a": (path: "model.onnx", batch: (max: 4))})"#,
    );
    for error in [
        loading.to_string(),
        folder.coreloom(&["plan", "host.ron"]).failure(),
    ] {
        assert_mentions(
            &error,
            &["cannot be batched", "squash", "DynamicQuantizeLinear"],
        );
    }
}
