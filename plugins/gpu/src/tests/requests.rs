//! Many requests to one model, and the ways in which one can fail.

use std::sync::Arc;

use coreloom_abi::{ErrorKind, Session, Tensor};

use super::kernels::{image_model, text_model, tokens};
use super::{Case, assert_close, gpu, open, random, run};
use crate::Gpu;
use crate::hardware::TENSOR;

#[test]
fn requests_of_many_shapes_at_once_get_their_own_answers() {
    let Some(gpu) = gpu() else { return };
    let case = text_model();
    let model = case.load(&gpu).unwrap();
    std::thread::scope(|scope| {
        for first in 1..=4 {
            let (case, model) = (&case, &model);
            scope.spawn(move || {
                for len in (first..40).step_by(4).chain([first]) {
                    let inputs = tokens(3, 2 * len + 1);
                    assert_close(&run(model, &inputs).unwrap(), &case.on_cpu(&inputs));
                }
            });
        }
    });
}

#[test]
fn working_memory_shrinks_when_a_large_plan_is_forgotten() {
    let Some(gpu) = gpu() else { return };
    let mut case = Case::new();
    let x = case.input(&[1]);
    let y = case.op("Relu", &[x]);
    case.output(y);
    let model = case.load(&gpu).unwrap();
    let after = |len| {
        run(&model, &[random(&[len], 0)])
            .map(|_| model.working_bytes())
            .unwrap()
    };
    assert!(after(100_000) >= 800_000);
    assert!(after(2) >= 800_000);
    assert!((3..70).map(after).min() < Some(1000));
}

#[test]
fn a_shape_that_is_an_input_is_read_for_each_request() {
    let Some(gpu) = gpu() else { return };
    let mut case = Case::new();
    let sizes = |sizes: [i64; 2]| Tensor::new([2], sizes.into()).unwrap();
    let (x, shape) = (case.input(&[12]), case.given(sizes([3, 4])));
    let reshaped = case.op("Reshape", &[x, shape]);
    let y = case.op("Softmax", &[reshaped]);
    case.output(y);
    let model = case.load(&gpu).unwrap();
    for shape in [[3, 4], [2, 6], [3, 4]] {
        let inputs = [case.inputs[0].clone(), sizes(shape)];
        assert_close(&run(&model, &inputs).unwrap(), &case.on_cpu(&inputs));
    }
    let error = run(&model, &[case.inputs[0].clone(), sizes([5, 5])]).unwrap_err();
    assert_eq!(error.kind, ErrorKind::InvalidInput, "{error}");
}

#[test]
fn a_bad_token_fails_its_request_alone() {
    let Some(gpu) = gpu() else { return };
    let (case, good) = (text_model(), tokens(1, 3));
    let model = case.load(&gpu).unwrap();
    for (token, cause) in [
        (50, "out of range"),
        (-51, "out of range"),
        (1i64 << 32, "32 bits"),
    ] {
        let bad = [
            Tensor::new([1, 3], vec![1, token, 2]).unwrap(),
            good[1].clone(),
        ];
        let error = run(&model, &bad).unwrap_err();
        assert!(error.message.contains(cause), "{error}");
        assert_close(&run(&model, &good).unwrap(), &case.on_cpu(&good));
    }
}

#[test]
fn an_uploaded_input_is_used_only_on_its_own_adapter() {
    let (Some(gpu), Some(other)) = (gpu(), open()) else {
        return;
    };
    let case = image_model();
    let [here, there] = [gpu, Arc::new(other)].map(|context| case.load(&context).unwrap());
    // They differ, so that the answer shows which was read.
    let uploaded = random(case.inputs[0].shape(), 99);
    for (uploader, read) in [(&here, &uploaded), (&there, &case.inputs[0])] {
        let upload = uploader.upload(&uploaded).unwrap().unwrap();
        let outputs = here.run(&case.inputs, |_| upload.downcast_ref()).unwrap();
        assert_close(&outputs, &case.on_cpu(std::slice::from_ref(read)));
    }
}

#[test]
fn what_wgpu_refuses_is_an_error_that_leaves_the_device_usable() {
    let Some(gpu) = gpu() else { return };
    let error = gpu.guard(|| Ok(gpu.buffer(1 << 60, TENSOR))).unwrap_err();
    assert!(error.message.starts_with("the GPU refused"), "{error}");
    assert!(gpu.pipeline("not a shader").is_err());
    image_model().check(&gpu);
}

#[test]
fn a_weight_past_the_adapters_limit_fails_the_load() {
    let Some(mut context) = open() else { return };
    context.limits.tensor_bytes = 1024;
    let error = image_model().load(&Arc::new(context)).err().unwrap();
    assert!(
        error
            .message
            .contains("2304 bytes, and the GPU's limit is 1024"),
        "{error}"
    );
}

#[test]
fn a_lost_device_fails_its_requests_and_is_opened_again() {
    let Some(_) = gpu() else { return };
    let (device, mut case) = (Gpu::default(), Case::new());
    let x = case.input(&[4]);
    let y = case.op("Relu", &[x]);
    case.output(y);
    let context = device.context().unwrap();
    let model = case.load(&context).unwrap();
    run(&model, &case.inputs).unwrap();
    context.device.destroy();
    for _ in 0..2 {
        let error = run(&model, &case.inputs).unwrap_err();
        assert_eq!(error.kind, ErrorKind::Failed);
        assert!(error.message.starts_with("the GPU was lost"), "{error}");
    }
    case.check(&device.context().unwrap());
}
