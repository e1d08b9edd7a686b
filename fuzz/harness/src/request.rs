//! The body of an inference request gives tensors within the limit, or a short message.

use coreloom_abi::DType;
use coreloom_graph::{Value, dims};
use coreloom_server::wire::{Inference, Result, grpc, json};
use serde_json::Value as Json;

use crate::Target;

const LIMIT_BYTES: usize = 64;

/// What follows the first NUL is the binary tensors.
pub const JSON: Target = Target {
    check: check_json,
    seeds: || {
        let seeds = include_str!("../seeds/requests.txt").lines();
        seeds.map(|line| line.replace('|', "\0").into()).collect()
    },
};

pub const GRPC: Target = Target {
    check: |input| {
        let decoded = grpc::decode(input.to_vec().into(), LIMIT_BYTES);
        accepted(decoded.map(|(_, inference)| inference)).is_some()
    },
    seeds: grpc_seeds,
};

fn check_json(input: &[u8]) -> bool {
    let mut declared = Value::named("x");
    (declared.ty, declared.shape) = (DType::I16.into(), Some(dims!["n", 3]));
    let is_raw = json::decode_raw(input, &[declared]).is_ok();
    assert_eq!(is_raw, input.len().is_multiple_of(6));

    let mut parts = input.splitn(2, |&byte| byte == 0);
    let (text, binary) = (parts.next().unwrap_or_default(), parts.next());
    let body = [text, binary.unwrap_or_default()].concat();
    let decoded = json::decode(&body, binary.map(|_| text.len()), LIMIT_BYTES);
    let Some(inference) = accepted(decoded.map(|(inference, _)| inference)) else {
        return false;
    };
    let request: Json = serde_json::from_slice(text).unwrap_or_default();
    for (position, (_, tensor)) in inference.inputs.iter().enumerate() {
        let data = &request["inputs"][position]["data"];
        assert!(data.is_null() || count(data) == tensor.len(), "{tensor:?}");
    }
    true
}

fn count(data: &Json) -> usize {
    (data.as_array()).map_or(1, |items| items.iter().map(count).sum())
}

fn accepted(decoded: Result<Inference>) -> Option<Inference> {
    let inference = decoded.inspect_err(|fault| assert!(fault.message.len() < 2048));
    let inference = inference.ok()?;
    let sizes = inference.inputs.iter().map(|(_, it)| it.as_bytes().len());
    assert!(sizes.sum::<usize>() <= LIMIT_BYTES);
    Some(inference)
}

/// An input of two elements in each form of contents, and then raw with a parameter and an output.
fn grpc_seeds() -> Vec<Vec<u8>> {
    let field =
        |number: u8, content: &[u8]| [&[number << 3 | 2, content.len() as u8], content].concat();
    let input = |datatype: &str, contents: &[u8]| {
        let head = [
            field(1, b"x"),
            field(2, datatype.as_bytes()),
            field(3, &[2, 1]),
        ];
        field(5, &[&head.concat(), contents].concat())
    };
    let typed = [
        ("BOOL", field(1, &[0, 1])),
        ("INT8", field(2, &[1, 2])),
        ("INT64", vec![3 << 3, 1, 3 << 3, 0x80, 1]),
        ("UINT16", field(4, &[1, 2])),
        ("UINT64", field(5, &[1, 2])),
        ("FP32", field(6, &[0; 8])),
        ("FP64", field(7, &[0; 16])),
    ];
    let typed = typed.map(|(datatype, elements)| input(datatype, &field(5, &elements)));
    let priority = [field(1, b"priority"), field(2, &[2 << 3, 1])].concat();
    let raw = [
        field(1, b"model"),
        field(4, &priority),
        input("FP16", &[]),
        field(6, &field(1, b"y")),
        field(7, &[0; 4]),
    ];
    typed.into_iter().chain([raw.concat()]).collect()
}
