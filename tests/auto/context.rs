//! Tensors that a caller puts on a device.

use std::time::Duration;

use coreloom::{ErrorKind, Model, Tensor};

use super::{AN_HOUR, GPU_THEN_CPU, PATIENCE, Rig, ask, device};

fn uploaded(model: &Model, id: i64) -> [(&'static str, Tensor<'static>); 1] {
    let (context, ids) = (model.context(PATIENCE).unwrap(), [id]);
    let borrowed = Tensor::from_slice([1], &ids).unwrap();
    [("ids", context.upload(borrowed).unwrap())]
}

#[test]
fn an_uploaded_tensor_is_not_uploaded_again() {
    let (rig, gpu) = (Rig::new(), device("gpu", "upload_ms: 3600000"));
    let unchecked = format!("{GPU_THEN_CPU}, auto: (check: false)");
    for fields in [r#"run_on: Only("gpu")"#, &unchecked] {
        let (_, model) = rig.start(&gpu, fields);
        assert_eq!(model.context(PATIENCE).unwrap().device(), "gpu");
        let inputs = uploaded(&model, 3);
        assert!(inputs[0].1.is_on_device() && !inputs[0].1.rows(0..1).is_on_device());
        for _ in 0..2 {
            let mut request = model.submit(inputs.clone()).unwrap();
            assert!(request.wait_timeout(PATIENCE));
            let outputs = request.wait().unwrap();
            assert_eq!(outputs.devices(), ["gpu"]);
            assert_eq!(outputs, rig.right_answer(3));
        }
        let mut plain = model.submit(ask(3)).unwrap();
        assert!(!plain.wait_timeout(Duration::from_millis(50)));
    }
}

#[test]
fn an_uploaded_tensor_runs_on_any_device_and_outlives_its_host() {
    let rig = Rig::new();
    let (host, model) = rig.start(&device("gpu", "fault: Fail(after: 2)"), GPU_THEN_CPU);
    let inputs = uploaded(&model, 5);
    for expected in ["gpu", "cpu"] {
        let outputs = model.run(inputs.clone()).unwrap();
        assert_eq!(outputs.devices(), [expected]);
        assert_eq!(outputs, rig.right_answer(5));
    }
    drop((host, model));
    let (_, other) = rig.start("", r#"run_on: Only("interpreter")"#);
    assert_eq!(other.run(inputs).unwrap(), other.run(ask(5)).unwrap());
}

#[test]
fn a_context_is_that_of_the_real_device_or_of_none() {
    let (_, slow) = Rig::new().start(&device("gpu", AN_HOUR), GPU_THEN_CPU);
    let error = slow.context(Duration::from_millis(20)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Late);
    let (_, absent) = Rig::new().start(&device("gpu", "fault: Absent"), GPU_THEN_CPU);
    assert_eq!(absent.context(PATIENCE).unwrap().device(), "cpu");
    assert!(!uploaded(&absent, 1)[0].1.is_on_device());
}
