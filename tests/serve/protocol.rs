//! Right answers to right requests, in the forms that `tritonclient` does not send.

use coreloom::DType;
use coreloom_graph::GraphBuilder;
use serde_json::json;
use xtask_client::grpc::{description, field, integer};

use super::*;

/// Serves a model for each type, which is named after it and gives `x` back as `y`.
pub fn echoes() -> Server {
    let (folder, mut models) = (Folder::new(), String::new());
    for dtype in DType::ALL {
        let mut graph = GraphBuilder::new(17);
        let x = graph.input("x", *dtype, vec!["length".into()]);
        let y = graph.op("Identity", &[x]);
        graph.output("y", y);
        graph.save(folder.path(&format!("{dtype}.onnx"))).unwrap();
        models += &format!(r#""{dtype}": (path: "{dtype}.onnx"),"#);
    }
    let mut server = Server::launch(folder, &format!("models: {{{models}}}"), &[]);
    server.expect("ready");
    server
}

#[test]
fn it_listens_on_loopback_and_describes_itself() {
    let server = Server::start(RELU, &[]);
    assert!(server.http.ip().is_loopback() && server.grpc.ip().is_loopback());
    let help = server.folder.coreloom(&["serve", "--help"]).text();
    assert_mentions(&help, &["127.0.0.1:8000", "127.0.0.1:8001"]);

    assert_eq!(json(server.get("/v2/health/live")), json!({"live": true}));
    assert_eq!(json(server.get("/v2"))["name"], "coreloom");
    let tensor = |name| json!([{"name": name, "datatype": "FP32", "shape": [-1, 3]}]);
    let expected = json!({
        "name": "relu", "versions": ["1"], "platform": "onnx_onnxv1",
        "inputs": tensor("x"), "outputs": tensor("y"),
    });
    assert_eq!(json(server.get("/v2/models/relu")), expected);
    assert_eq!(json(server.get("/v2/models/relu/versions/1")), expected);
    let ready = json(server.get("/v2/models/relu/versions/1/ready"));
    assert_eq!(ready, json!({"name": "relu", "ready": true}));
}

#[test]
fn json_as_people_write_it_gives_the_same_answer() {
    let server = Server::start(RELU, &[]);
    let expected = json!({
        "model_name": "relu", "model_version": "1", "id": "\"data\": [",
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [2, 3], "data": [0.0, 0.1, 2.0, 3.0, 0.0, 5.0]}],
    });
    let input = r#""name": "x", "shape": [2, 3], "datatype": "FP32""#;
    let id = r#""id": "\"data\": [""#;
    for body in [
        format!(r#"{{{id}, "inputs": [{{{input}, "data": [-1, 0.1, 2, 3, -4, 5]}}]}}"#),
        format!(r#"{{"inputs":[{{"data":[[-1,1e-1,2.0],[3,-4,5]],{input}}}],{id}}}"#),
        format!(
            "\u{feff}{{{id},\r\n\"inputs\": [{{{input}, \"data\" :\t[ [ -1 ,\r\n0.1,2,3,-4,5 ] ] ,
             \"parameters\": null}}], \"outputs\": null, \"parameters\": {{\"data\": 1}}}}\r\n"
        ),
    ] {
        assert_eq!(json(server.post("/v2/models/relu/infer", &body)), expected);
    }
    let empty = r#"{"inputs": [{"name": "x", "shape": [0, 3], "datatype": "FP32", "data": []}]}"#;
    let answer = json(server.post("/v2/models/relu/infer", empty));
    assert_eq!(answer["outputs"][0]["data"], json!([]));
}

#[test]
fn every_type_keeps_its_extremes_in_json() {
    let server = echoes();
    for (model, datatype, data) in [
        ("bool", "BOOL", "[true,false]"),
        ("uint8", "UINT8", "[0,255]"),
        ("uint16", "UINT16", "[0,65535]"),
        ("uint32", "UINT32", "[0,4294967295]"),
        ("uint64", "UINT64", "[0,18446744073709551615]"),
        ("int8", "INT8", "[-128,127]"),
        ("int16", "INT16", "[-32768,32767]"),
        ("int32", "INT32", "[-2147483648,2147483647]"),
        ("int64", "INT64", "[-9223372036854775808,9007199254740993]"),
        ("float16", "FP16", r#"[65504.0,"NaN"]"#),
        ("bfloat16", "BF16", r#"[-1.5,"Infinity"]"#),
        ("float32", "FP32", r#"[3.4028235e38,"-Infinity"]"#),
        ("float64", "FP64", "[0.1,-1e300]"),
    ] {
        let data: Value = serde_json::from_str(data).unwrap();
        let input = json!({"name": "x", "shape": [2], "datatype": datatype, "data": data});
        let body = json!({"inputs": [input]}).to_string();
        let answer = json(server.post(&format!("/v2/models/{model}/infer"), body));
        assert_eq!(answer["outputs"][0]["data"], data);
    }
}

#[test]
fn typed_grpc_contents_may_be_packed_or_not() {
    let server = echoes();
    let packed = field(6, [1.5f32, -2.0].map(f32::to_le_bytes).concat());
    let wide = [integer(3, i64::MIN), integer(3, 7)].concat();
    for (model, datatype, contents, bytes) in [
        ("float32", "FP32", packed.clone(), packed[2..].to_vec()),
        ("bool", "BOOL", field(1, [1, 0]), vec![1, 0]),
        ("uint16", "UINT16", field(4, [0x81, 2, 3]), vec![1, 1, 3, 0]),
        (
            "int8",
            "INT8",
            [-1, 5].map(|it| integer(2, it)).concat(),
            vec![255, 5],
        ),
        (
            "int64",
            "INT64",
            wide,
            [i64::MIN, 7].map(i64::to_le_bytes).concat(),
        ),
    ] {
        let tensor = |name: &str| [field(1, name), field(2, datatype), field(3, [2])].concat();
        let input = field(5, [tensor("x"), field(5, contents)].concat());
        let answer = server.call("ModelInfer", &[field(1, model), input].concat());
        let (version, output) = (field(2, "1"), field(5, tensor("y")));
        let expected = [field(1, model), version, output, field(6, bytes)];
        assert_eq!(answer.message(), expected.concat(), "{}", answer.error);
    }
}

#[test]
fn binary_and_json_inputs_mix_and_a_body_may_be_one_bare_tensor() {
    let models = r#"models: {"add": (path: "add.onnx"), "relu": (path: "relu.onnx")}"#;
    let server = Server::start(models, &[]);
    let post = |model: &str, json: &str| {
        let header = format!("{}: {}\r\n", http::JSON_LENGTH, json.len());
        let body = [json.as_bytes(), &row()[0].bytes].concat();
        let path = format!("/v2/models/{model}/infer");
        server.exchange(&http::request("POST", &path, &header, &body))
    };
    let mixed = json!({
        "inputs": [
            {"name": "b", "shape": [1, 3], "datatype": "FP32", "data": [10, 20, 30]},
            {"name": "a", "shape": [1, 3], "datatype": "FP32", "parameters": {"binary_data_size": 12}},
        ],
        "parameters": {"binary_data_output": true},
        "outputs": [{"name": "sum", "parameters": {"binary_data": false}}],
    });
    let answer = json(post("add", &mixed.to_string()));
    assert_eq!(answer["outputs"][0]["data"], json!([9.0, 20.5, 32.0]));
    assert_rectified(post("relu", ""));
    assert_error(post("add", ""), 400, &["a model of one input"]);
}

#[test]
fn large_tensors_pass_in_every_form() {
    let server = Server::start(RELU, &[]);
    let values: Vec<f32> = (0..600_000).map(|it| it as f32).collect();
    let input = [floats("x", &values)];
    let answer = server.exchange(&http::inference("relu", &input, &[]));
    assert!(answer.parts().unwrap().1 == input[0].bytes);

    let answer = server.call("ModelInfer", &grpc::inference("relu", &input, &[]));
    let output = field(5, description(&floats("y", &values)));
    let expected = [output, field(6, &input[0].bytes)].concat();
    assert!(answer.message().ends_with(&expected));

    let data = json!(values[..60_000]);
    let input = json!({"name": "x", "shape": [20_000, 3], "datatype": "FP32", "data": data});
    let body = json!({"inputs": [input]}).to_string();
    assert!(json(server.post("/v2/models/relu/infer", body))["outputs"][0]["data"] == data);
}

#[test]
fn a_models_name_stays_text() {
    let odd = "a \"b\" \\ 100% ?#é\n} 1";
    let names = [odd, "org/model", "x/ready", "y/versions/2", "ready"];
    let models = names.map(|name| format!(r#"{name:?}: (path: "relu.onnx"),"#));
    let server = Server::start(&format!("models: {{{}}}", models.concat()), &[]);
    for name in names {
        let escape = |byte: u8| match byte.is_ascii_alphanumeric() {
            true => char::from(byte).to_string(),
            false => format!("%{byte:02X}"),
        };
        let escaped = String::from_iter(name.bytes().map(escape));
        for path in [escaped.replace("%2F", "/"), escaped] {
            for end in ["", "/ready", "/versions/1/config"] {
                let answer = server.get(&format!("/v2/models/{path}{end}"));
                assert_eq!(json(answer)["name"], name);
            }
            let answer = server.exchange(&http::inference(&path, &row(), &[]));
            assert_eq!(json(answer)["model_name"], name);
        }
        let answer = server.call("ModelInfer", &grpc::inference(name, &row(), &[]));
        assert!(answer.message().starts_with(&field(1, name)));
    }
    let label = r#"model="a \"b\" \\ 100% ?#é\n} 1""#;
    for sample in [
        format!(r#"requests_total{{{label},outcome="answered"}}"#),
        format!(r#"request_duration_seconds_bucket{{{label},le="+Inf"}}"#),
    ] {
        assert_eq!(server.metric(&sample), 3.0);
    }
}
