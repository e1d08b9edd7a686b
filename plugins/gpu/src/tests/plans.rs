//! What needs no adapter: refusals, and what a plan holds.

use coreloom_abi::{DType, Device, ErrorKind, Result, Tensor};
use coreloom_cpu::shared::BufferId;

use super::kernels::{image_model, text_model, tokens};
use super::{Case, LIMITS};
use crate::Gpu;
use crate::plan::{Limits, Plan, Storage};
use crate::program::Program;

fn plan(case: &Case, inputs: &[Tensor<'_>], limits: Limits) -> Result<Plan> {
    let mut numbers = 0..;
    let upload = |_: &[u8]| Ok(BufferId(numbers.next().unwrap()));
    Program::new(case.graph.build()?, u64::MAX, upload)?.plan(inputs, limits)
}

fn sources(plan: &Plan) -> Vec<&str> {
    plan.dispatches
        .iter()
        .map(|it| &it.shader.source[..])
        .collect()
}

#[test]
fn fused_nodes_views_and_shape_arithmetic_take_no_dispatch() {
    // Four products, two poolings, a mean and the gate.
    let images = image_model();
    assert_eq!(
        plan(&images, &images.inputs, LIMITS)
            .unwrap()
            .dispatches
            .len(),
        8
    );
    // A gather, two for the mask, four projections, three for attention, and the norm.
    let text = text_model();
    assert_eq!(
        plan(&text, &text.inputs, LIMITS).unwrap().dispatches.len(),
        11
    );
}

#[test]
fn another_length_needs_no_new_shader() {
    let [short, long] = [37, 45].map(|len| plan(&text_model(), &tokens(3, len), LIMITS).unwrap());
    assert!(sources(&short) == sources(&long));
}

#[test]
fn tiles_and_parts_follow_the_size_of_the_product() {
    let cases = [
        ([250, 40, 252], 128, 1),
        ([120, 36, 124], 64, 1),
        ([61, 777, 63], 64, 2),
        ([3, 1000, 20], 32, 2),
    ];
    for ([rows, depth, columns], side, dispatches) in cases {
        let mut case = Case::new();
        let (x, weights) = (case.input(&[rows, depth]), case.weight(&[depth, columns]));
        let y = case.op("MatMul", &[x, weights]);
        case.output(y);
        let plan = plan(&case, &case.inputs, LIMITS).unwrap();
        assert!(
            sources(&plan)[0].contains(&format!("const SIDE = {side};")),
            "{rows} rows"
        );
        assert_eq!(plan.dispatches.len(), dispatches);
    }
}

#[test]
fn a_long_chain_takes_turns_in_two_slots() {
    let mut case = Case::new();
    let x = case.input(&[100]);
    let y = (0..20).fold(x, |x, _| case.op("Tanh", &[x]));
    case.output(y);
    let plan = plan(&case, &case.inputs, LIMITS).unwrap();
    assert_eq!(plan.slots, [400, 400]);
    assert!(plan.buffers.iter().all(|it| matches!(it, Storage::Slot(_))));
}

#[test]
fn a_tensor_past_the_adapters_limit_is_out_of_memory() {
    let (case, limits) = (
        image_model(),
        Limits {
            tensor_bytes: 10_000,
            ..LIMITS
        },
    );
    let error = plan(&case, &case.inputs, limits).err().unwrap();
    assert_eq!(error.kind, ErrorKind::OutOfMemory);
    assert!(
        error
            .message
            .contains("25600 bytes, and the GPU's limit is 10000"),
        "{error}"
    );
}

#[test]
fn what_could_be_wrong_is_refused_with_the_reason() {
    let mut case = Case::new();
    let (x, longs) = (
        case.input(&[6]),
        case.given(Tensor::new([2], vec![2i64, 3]).unwrap()),
    );
    let (huge, sizes) = (case.graph.scalar(1i64 << 40), case.op("Shape", &[x]));
    let computed = case.op("Max", &[longs, longs]);
    let outputs = [
        case.op("Mul", &[sizes, huge]),
        case.op("Reshape", &[x, longs]),
        case.op("Mul", &[longs, longs]),
        case.op("Less", &[longs, huge]),
        case.op("Reshape", &[x, computed]),
        case.graph
            .node("Cast", &[x])
            .attr("to", DType::F64 as i64)
            .output(),
    ];
    outputs.into_iter().for_each(|y| case.output(y));
    let refusals = Gpu::default()
        .query(case.graph.build().unwrap().to_model())
        .unwrap();
    let reasons = [
        "for int64",
        "does not fit",
        "only while the model runs",
        "is float64",
    ];
    assert_eq!(
        Vec::from_iter(refusals.iter().map(|it| it.node)),
        [4, 5, 6, 7]
    );
    for (refusal, reason) in refusals.iter().zip(reasons) {
        assert!(refusal.reason.contains(reason), "{refusal:?}");
    }
}
