//! Wrong requests get the protocol's error, with the cause, and the server goes on.

use xtask_client::grpc::{description, field, integer};

use super::protocol::echoes;
use super::*;

const INFER: &str = "/v2/models/relu/infer";

#[test]
fn a_wrong_tensor_gets_the_same_cause_from_both_protocols() {
    let server = Server::start(RELU, &[]);
    type Change = fn(&mut Input);
    let cases: [(Change, &str); 9] = [
        (|it| it.name = "z".into(), "unknown input `z`"),
        (|it| it.name = "é".repeat(50_000), "éé...éé"),
        (|it| it.datatype = "INT32".into(), "the wrong type"),
        (|it| it.datatype = "BYTES".into(), "\"BYTES\" is not one of"),
        (|it| it.shape = vec![3, 1], "the wrong size on axis 1"),
        (|it| it.shape = vec![-1, 3], "a negative size"),
        (|it| it.shape = vec![1; 33], "the limit is 32"),
        (|it| it.shape = vec![1 << 40; 2], "too large"),
        (
            |it| it.bytes.truncate(8),
            "has 3 elements (12 bytes), but 2",
        ),
    ];
    for (change, cause) in cases {
        let mut inputs = row();
        change(&mut inputs[0]);
        let answer = server.exchange(&http::inference("relu", &inputs, &[]));
        assert_error(answer, 400, &[cause]);
        let answer = server.call("ModelInfer", &grpc::inference("relu", &inputs, &[]));
        assert_status(answer, INVALID_ARGUMENT, &[cause]);
    }
    assert_eq!(server.metric(r#"errors_total{cause="invalid"}"#), 18.0);
    assert_rectified(server.exchange(&http::inference("relu", &row(), &[])));
}

#[test]
fn wrong_json_is_explained() {
    let server = Server::start(RELU, &[]);
    let with = |data: &str, more: &str| {
        let input = r#""name": "x", "shape": [2, 3], "datatype": "FP32""#;
        format!(r#"{{"inputs": [{{{input}{data}}}]{more}}}"#)
    };
    let data = |text: &str| with(&format!(r#", "data": {text}"#), "");
    let and = |more| with(r#", "data": [1, 2, 3, 4, 5, 6]"#, more);
    for (body, cause) in [
        (String::new(), "EOF while parsing"),
        (r#"{"instances": []}"#.into(), "missing field `inputs`"),
        (r#"{"inputs": []}"#.into(), "no tensor is given for \"x\""),
        (with("", ""), "either `data` or"),
        (data("[1, 2, 3]"), "has 6 elements"),
        (data("[1, 2, 3, 4, 5, 6, 7]"), "more were given"),
        (data("[[1, 2], [3, 4], [5, 6]]"), "a list of 2 elements"),
        (data("[1, 2, 3, 4, 5, null]"), "`null` is no FP32"),
        (data("[1, 2, 3, 4, 5, 1e39]"), "`1e39` is no FP32"),
        (data("[1, 2, 3, 4, 5 6]"), "`5 6` is no FP32"),
        (data("[1, 2, 3, 4, 5, 6,]"), "no list of numbers"),
        (data(&("[".repeat(99_999) + &"]".repeat(99_999))), "no list"),
        (and(r#", "outputs": [{"name": "z"}]"#), "unknown output"),
        (
            and(r#", "outputs": [{"name": "y"}, {"name": "y"}]"#),
            "twice",
        ),
        (and(r#", "parameters": {"priority": "high"}"#), "an integer"),
        (and(r#", "parameters": {"timeout": -1}"#), "an integer"),
        (
            and(r#", "parameters": {"sequence_id": 1}"#),
            "not supported",
        ),
        (
            with(r#", "parameters": {"binary_data_size": 24}"#, ""),
            "0 bytes are left",
        ),
    ] {
        assert_error(server.post(INFER, body), 400, &[cause]);
    }
    for (header, cause) in [
        (
            "inference-header-content-length: 9999",
            "more than the body",
        ),
        ("inference-header-content-length: -1", "is \"-1\""),
        (
            "inference-header-content-length: 14",
            "1 bytes after the JSON",
        ),
        ("content-encoding: gzip", "the body is not \"gzip\""),
        ("content-encoding: br", "not gzip or deflate"),
    ] {
        let request = http::request(
            "POST",
            INFER,
            &format!("{header}\r\n"),
            b"{\"inputs\": []} ",
        );
        assert_error(server.exchange(&request), 400, &[cause]);
    }
}

#[test]
fn no_element_is_wrapped_or_rounded_to_fit() {
    let server = echoes();
    for (model, datatype, word) in [
        ("uint8", "UINT8", "256"),
        ("uint64", "UINT64", "-1"),
        ("int8", "INT8", "-129"),
        ("int64", "INT64", "1.5"),
        ("int64", "INT64", "true"),
        ("bool", "BOOL", "2"),
        ("float16", "FP16", "70000"),
    ] {
        let input = format!(r#""name": "x", "shape": [1], "datatype": "{datatype}""#);
        let body = format!(r#"{{"inputs": [{{{input}, "data": [{word}]}}]}}"#);
        let answer = server.post(&format!("/v2/models/{model}/infer"), body);
        assert_error(answer, 400, &[&format!("`{word}` is no {datatype}")]);
    }
    for (model, datatype, contents, raw, cause) in [
        ("int8", "INT8", integer(2, 128), None, "`128` is no INT8"),
        ("int64", "INT64", integer(2, 1), None, "in int64_contents"),
        ("int64", "INT64", field(3, [1, 2]), None, "more were given"),
        ("bool", "BOOL", Vec::new(), Some([2]), "neither 0 nor 1"),
        ("bool", "BOOL", integer(1, 1), Some([1]), "it has both"),
    ] {
        let input = [
            field(1, "x"),
            field(2, datatype),
            integer(3, 1),
            field(5, contents),
        ];
        let raw = raw.map(|bytes| field(7, bytes)).unwrap_or_default();
        let message = [field(1, model), field(5, input.concat()), raw].concat();
        let answer = server.call("ModelInfer", &message);
        assert_status(answer, INVALID_ARGUMENT, &[cause]);
    }
}

#[test]
fn wrong_grpc_messages_are_explained() {
    let server = Server::start(RELU, &[]);
    let right = grpc::inference("relu", &row(), &[]);
    let second_input = field(5, description(&row()[0]));
    for (message, cause) in [
        (right[..right.len() - 1].to_vec(), "cut short"),
        (field(1, [0xff]), "UTF-8"),
        ([&right[..], &second_input].concat(), "2 inputs have 1"),
    ] {
        let answer = server.call("ModelInfer", &message);
        assert_status(answer, INVALID_ARGUMENT, &[cause]);
    }
    let client = Grpc::connect(server.grpc).unwrap();
    let answer = client.call("ModelInfer", vec![0, 0, 99, 0, 0, 1].into());
    assert_status(answer.unwrap(), INVALID_ARGUMENT, &["but 1 were sent"]);
    for (flag, cause) in [(1, "needs a grpc-encoding"), (2, "flag is 2")] {
        let answer = client.call("ModelInfer", vec![flag, 0, 0, 0, 0].into());
        assert_status(answer.unwrap(), INVALID_ARGUMENT, &[cause]);
    }
    for method in ["ModelStreamInfer", "SystemSharedMemoryRegister"] {
        assert_status(server.call(method, b""), UNIMPLEMENTED, &["not supported"]);
    }
}

#[test]
fn what_is_not_there_is_not_found() {
    let server = Server::start(RELU, &[]);
    let answer = server.exchange(&http::inference("rellu", &row(), &[]));
    assert_error(answer, 404, &["did you mean `relu`?"]);
    let answer = server.call("ModelInfer", &grpc::inference("rellu", &row(), &[]));
    assert_status(answer, NOT_FOUND, &["did you mean `relu`?"]);
    for (path, cause) in [
        ("/v2/models/relu/versions/2", "no version \"2\""),
        ("/v2/models/none/ready", "unknown model `none`"),
        ("/v1/models", "no endpoint /v1/models"),
    ] {
        assert_error(server.get(path), 404, &[cause]);
    }
    assert_error(server.get("/v2/repository/index"), 405, &["GET"]);
}

#[test]
fn a_server_that_cannot_start_says_why() {
    let server = Server::start(RELU, &[]);
    let (folder, taken) = (&server.folder, server.http.to_string());
    let serve = |config, http| folder.coreloom(&["serve", config, "--http", http, "--grpc", "0"]);
    let error = serve("host.ron", &taken).failure();
    assert_mentions(&error, &["cannot listen on", &taken]);
    assert_mentions(&serve("lost.onnx", "0").failure(), &["lost.onnx"]);
    assert_eq!(serve("host.ron", "99999").status, Some(2));
}
