//! The ways in which real ONNX files are written, each run on both default devices.

use coreloom::config::ModelConfig;
use coreloom::{Config, DType, Host, Tensor, f16};
use coreloom_graph::proto::tensor_proto::DataLocation;
use coreloom_graph::proto::{FunctionProto, GraphProto, ModelProto, StringStringEntryProto};
use coreloom_graph::{GraphBuilder, ValueId, dims};
use prost::Message;

use crate::devices::{INTERPRETER, answer, bytes, list, load, open, setup};
use crate::models;
use crate::support::{Folder, assert_mentions, finish};

/// The model on the default devices, and on the interpreter alone.
fn hosts(model: &[u8]) -> [Host; 2] {
    ["", INTERPRETER].map(|fields| load(model, "", fields).unwrap())
}

#[track_caller]
fn assert_answers(model: &[u8], inputs: &[(&str, Tensor)], expected: &[Tensor]) {
    for host in hosts(model) {
        let outputs = answer(&host, inputs).unwrap();
        let bytes = |all: &[Tensor]| {
            all.iter()
                .map(|it| it.as_bytes().to_vec())
                .collect::<Vec<_>>()
        };
        assert_eq!(bytes(&outputs), bytes(expected));
        assert_eq!(outputs, expected);
    }
}

/// `y = (x + [1, 2]) * [3, 4]`, as edited.
fn affine(edit: impl FnOnce(&mut ModelProto)) -> Vec<u8> {
    let mut graph = GraphBuilder::new(17);
    let x = graph.input("x", DType::F32, dims!["?"]);
    let [shift, scale] = [[1f32, 2.0], [3.0, 4.0]].map(|it| graph.tensor(list(&it)));
    let sum = graph.op("Add", &[x, shift]);
    let product = graph.op("Mul", &[sum, scale]);
    graph.output("y", product);
    edited(&graph, edit)
}

fn edited(graph: &GraphBuilder, edit: impl FnOnce(&mut ModelProto)) -> Vec<u8> {
    let mut model = ModelProto::decode(&bytes(graph)[..]).unwrap();
    edit(&mut model);
    model.encode_to_vec()
}

fn main_graph(model: &mut ModelProto) -> &mut GraphProto {
    model.graph.as_mut().unwrap()
}

#[track_caller]
fn assert_is_affine(host: &Host) {
    let outputs = answer(host, &[("x", list(&[10f32, 20.0]))]).unwrap();
    assert_eq!(outputs, [list(&[33f32, 88.0])]);
}

/// The affine model with both weights in the file `location`, unaligned, and that file.
fn with_external_data(location: &str) -> (Vec<u8>, Vec<u8>) {
    let mut data = vec![0; 3];
    let model = affine(|model| {
        for tensor in &mut main_graph(model).initializer {
            let entries = [
                ("location", location.into()),
                ("offset", data.len().to_string()),
            ];
            let entries = entries.map(|(key, value)| StringStringEntryProto {
                key: Some(key.into()),
                value: Some(value),
            });
            tensor.external_data = entries.into();
            tensor.set_data_location(DataLocation::External);
            data.extend(tensor.raw_data.take().unwrap());
        }
    });
    (model, data)
}

#[test]
fn external_data_is_found_beside_the_model_and_nowhere_else() {
    let folder = Folder::new();
    let (model, data) = with_external_data("weights.bin");
    folder.write("deep/model.onnx", model);
    let failure = |file| open(&folder, file).err().unwrap().to_string();
    assert_mentions(&failure("deep/model.onnx"), &["weights.bin", "missing"]);
    folder.write("deep/weights.bin", data);
    assert_is_affine(&open(&folder, "deep/model.onnx").unwrap());

    folder.write(
        "other/model.onnx",
        with_external_data("../deep/weights.bin").0,
    );
    assert_mentions(
        &failure("other/model.onnx"),
        &["outside the model's folder"],
    );
}

#[test]
fn a_model_in_memory_gets_its_external_data_from_a_resolver() {
    let start = |model| Host::with_setup(Config::new().with_model("model", model), setup());
    assert_is_affine(&start(ModelConfig::from_bytes(affine(|_| {}))).unwrap());
    let (model, data) = with_external_data("weights.bin");
    let error = start(ModelConfig::from_bytes(model.clone())).unwrap_err();
    assert_mentions(&error.to_string(), &["weights.bin", "no resolver"]);
    let error = start(ModelConfig::from_bytes_with(model.clone(), |_| Ok([0; 4]))).unwrap_err();
    assert_mentions(&error.to_string(), &["weights.bin", "truncated"]);

    let (asked, names) = std::sync::mpsc::channel();
    let config = ModelConfig::from_bytes_with(model, move |name| {
        asked.send(name.to_owned()).unwrap();
        Ok(data.clone())
    });
    let host = start(config.clone()).unwrap();
    let weights = host.memory().weights;
    host.load("twin", config).unwrap();
    host.reload(host.plan().config.clone()).unwrap();
    assert_is_affine(&host);
    assert_eq!(host.memory().weights, weights);
    assert_eq!(Vec::from_iter(names.try_iter()), ["weights.bin"]);
    let other = ModelConfig::from_bytes(models::rectifier());
    host.load("model", other).unwrap();
    assert!(answer(&host, &[("x", list(&[10f32, 20.0]))]).is_err());
}

#[test]
fn a_weight_can_be_replaced_only_if_the_config_makes_it_overridable() {
    let model = affine(|model| {
        let graph = main_graph(model);
        graph.initializer[0].name = Some("shift".into());
        graph.node[0].input[1] = "shift".into();
        graph.input.push(graph.input[0].clone());
        graph.input[1].name = Some("shift".into());
    });
    let inputs = [("x", list(&[10f32, 20.0])), ("shift", list(&[0f32, 0.0]))];
    for device in ["", INTERPRETER] {
        let fields = format!(r#"overridable: ["shift"], shapes: {{"x": [2]}}, {device}"#);
        let host = load(&model, "", &fields).unwrap();
        assert_eq!(answer(&host, &inputs).unwrap(), [list(&[30f32, 80.0])]);
        assert_is_affine(&host);
        let mut properties = host.model("model").unwrap().properties().unwrap();
        assert_eq!(properties.inputs.len(), 1);
        // The file is the same, and the graph is not.
        let folder = Folder::new();
        properties.config.path = folder.write("again.onnx", &model);
        host.load("twin", properties.config.clone()).unwrap();
        properties.config.overridable.clear();
        host.load("model", properties.config).unwrap();
        assert_mentions(&answer(&host, &inputs).unwrap_err().to_string(), &["shift"]);
        assert!(host.model("twin").unwrap().run(&inputs).is_ok());
    }
    for (names, why) in [
        (r#""shif""#, r#"did you mean "shift""#),
        (r#""x""#, "no weight"),
    ] {
        let error = load(&model, "", &format!("overridable: [{names}]")).unwrap_err();
        assert_mentions(&error.to_string(), &["cannot be overridable", why]);
    }
}

#[test]
fn subnormal_weights_are_taken_as_zero_and_counted() {
    let mut graph = GraphBuilder::new(17);
    let x = graph.input("x", DType::F32, dims![1, 1, 1, 3]);
    let filter = graph.constant([2, 1, 1, 1], vec![1.0, -1e-40f32]);
    let matrix = graph.constant([3, 1], vec![1e-40f32, 0.0, 1e-44]);
    let features = graph.op("Conv", &[x, filter]);
    let y = graph.op("MatMul", &[features, matrix]);
    graph.output("y", y);
    let (folder, model) = (Folder::new(), bytes(&graph));
    let huge = [("x", Tensor::new([1, 1, 1, 3], vec![1e30f32; 3]).unwrap())];
    let outputs = answer(&load(&model, "", "").unwrap(), &huge).unwrap();
    assert_eq!(outputs[0].as_slice::<f32>().unwrap(), [0.0, 0.0]);
    folder.write("model.onnx", model);
    let mut command = folder.command(&["run", "model.onnx"]);
    let logged = finish(command.env("CORELOOM_LOG", "info")).stderr;
    assert_mentions(&logged, &["subnormal weights taken as zero: 3"]);
}

#[cfg(unix)]
#[test]
fn the_hub_caches_links_are_followed() {
    let folder = Folder::new();
    let (model, data) = with_external_data("model.onnx_data");
    let snapshot = "models--a--b/snapshots/0123/onnx";
    std::fs::create_dir_all(folder.path(snapshot)).unwrap();
    for (name, blob, contents) in [("model.onnx", "11", model), ("model.onnx_data", "22", data)] {
        folder.write(&format!("models--a--b/blobs/{blob}"), contents);
        let link = folder.path(snapshot).join(name);
        std::os::unix::fs::symlink(format!("../../../blobs/{blob}"), link).unwrap();
    }
    assert_is_affine(&open(&folder, &format!("{snapshot}/model.onnx")).unwrap());
}

#[test]
fn other_files_are_named_for_what_they_are() {
    let (folder, whole) = (Folder::new(), models::classifier());
    let cases: [(&[u8], &str); 3] = [
        (&whole[..whole.len() / 2], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\x40\0\0\0\0\0\0\0{\"w\":{\"dtype\":", "safetensors"),
    ];
    for (contents, name) in cases {
        folder.write("model.onnx", contents);
        let error = folder.coreloom(&["run", "model.onnx"]).failure();
        assert_mentions(&error, &["model.onnx", name]);
    }
}

#[test]
fn other_spellings_of_a_model_give_the_same_plan_and_answers() {
    let spellings: [fn(&mut ModelProto); 3] = [
        // A weight that is also an input.
        |model| {
            let graph = main_graph(model);
            graph.input.push(graph.input[0].clone());
            graph.input[1].name = graph.initializer[0].name.clone();
        },
        // A stated type and shape that no longer hold.
        |model| {
            let mut stale = GraphBuilder::new(17);
            stale.input("_3", DType::I64, dims![7, 7]);
            let mut stale = ModelProto::decode(&bytes(&stale)[..]).unwrap();
            assert_eq!(main_graph(model).value_info[0].name(), "_3");
            main_graph(model).value_info = main_graph(&mut stale).input.clone();
        },
        // A node that is a call of the model's own function.
        |model| {
            let call = &mut main_graph(model).node[0];
            let function = FunctionProto {
                name: Some("Shift".into()),
                input: call.input.clone(),
                output: call.output.clone(),
                node: vec![call.clone()],
                ..FunctionProto::default()
            };
            call.op_type = function.name.clone();
            model.functions.push(function);
        },
    ];
    let partitions = |host: &Host| host.plan().to_json()["models"]["model"]["partitions"].take();
    let plain = hosts(&affine(|_| {}));
    for edit in spellings {
        for (host, plain) in hosts(&affine(edit)).iter().zip(&plain) {
            assert_eq!(partitions(host), partitions(plain));
            assert_is_affine(host);
        }
    }
}

#[test]
fn float16_works_in_weights_inputs_and_outputs() {
    let halves = |all: [f32; 2]| list(&all.map(f16::from_f32));
    for ends in [DType::F16, DType::F32] {
        let mut graph = GraphBuilder::new(17);
        let (x, weights) = (
            graph.input("x", ends, dims![2]),
            graph.tensor(halves([0.5, -3.0])),
        );
        let x = graph
            .node("Cast", &[x])
            .attr("to", DType::F16 as i64)
            .output();
        let y = graph.op("Mul", &[x, weights]);
        let y = graph.node("Cast", &[y]).attr("to", ends as i64).output();
        graph.output("y", y);
        let in_int32_data = edited(&graph, |model| {
            let tensor = &mut main_graph(model).initializer[0];
            (tensor.raw_data, tensor.int32_data) = (None, vec![0x3800, 0xc200]);
        });
        // 2049 is halfway between two float16s.
        let [x, y] = [[2049.0, 1.5], [1024.0, -4.5]].map(|all| match ends {
            DType::F16 => halves(all),
            _ => list(&all),
        });
        for model in [bytes(&graph), in_int32_data] {
            assert_answers(&model, &[("x", x.clone())], std::slice::from_ref(&y));
        }
    }
}

#[test]
fn the_plan_says_where_float16_is_computed_in_float32() {
    let said = ["float16 is computed in float32"];
    let cases: [(_, _, &[&str]); 3] = [
        (DType::F16, "cpu", &said),
        (DType::F16, "interpreter", &said),
        (DType::F32, "cpu", &[]),
    ];
    for (dtype, device, notes) in cases {
        let mut graph = GraphBuilder::new(17);
        let x = graph.input("x", dtype, dims![2]);
        let y = graph.op("Mul", &[x, x]);
        graph.output("y", y);
        let text = format!(r#"(models: {{"m": (path: "m.onnx", run_on: Only({device:?}))}})"#);
        let folder = Folder::new();
        folder.write("m.onnx", bytes(&graph));
        let host = Host::from_file(folder.write("host.ron", text)).unwrap();
        let plan = host.plan().to_json();
        let partition = &plan["models"]["m"]["partitions"][0];
        assert_eq!(partition["notes"], serde_json::json!(notes), "{device}");
    }
}

#[test]
fn subnormal_float16_weights_are_kept() {
    let mut graph = GraphBuilder::new(17);
    let x = graph.input("x", DType::F16, dims![1, 1]);
    let weight = graph.constant([1, 1], vec![f16::MIN_POSITIVE_SUBNORMAL]);
    let y = graph.op("MatMul", &[x, weight]);
    graph.output("y", y);
    let only = |value: f32| Tensor::new([1, 1], vec![f16::from_f32(value)]).unwrap();
    let inputs = [("x", only(2f32.powi(14)))];
    assert_answers(&bytes(&graph), &inputs, &[only(2f32.powi(-10))]);
}

#[test]
fn each_channel_is_quantised_by_its_own_scale() {
    let mut graph = GraphBuilder::new(21);
    let x = graph.input("x", DType::F32, dims![1, 3, 1]);
    let scales = graph.tensor(list(&[1f32, 0.5, 0.25]));
    let zeros = graph.tensor(list(&[0u8, 10, 20]));
    let integers = graph.op("QuantizeLinear", &[x, scales, zeros]);
    let y = graph.op("DequantizeLinear", &[integers, scales, zeros]);
    graph.output("y", y);
    let column = |all: [f32; 3]| Tensor::new([1, 3, 1], all.to_vec()).unwrap();
    let inputs = [("x", column([1.7; 3]))];
    assert_answers(&bytes(&graph), &inputs, &[column([2.0, 1.5, 1.75])]);

    let blocked = graph.node("DequantizeLinear", &[integers, scales]);
    let blocked = blocked.attr("block_size", 2).output();
    graph.output("z", blocked);
    let error = load(&bytes(&graph), "", INTERPRETER).err().unwrap();
    assert_mentions(&error.to_string(), &["block_size", "remedy"]);
}

#[test]
fn branches_read_outer_values_and_may_differ_in_shape() {
    let mut graph = GraphBuilder::new(17);
    let x = graph.input("x", DType::F32, dims![2]);
    let flag = graph.input("flag", DType::Bool, dims![]);
    let (outer, tail) = (graph.op("Neg", &[x]), graph.tensor(list(&[9f32])));
    let mut longer = graph.body("longer");
    let parts = [outer, tail].map(|id| longer.capture(&graph, id));
    let joined = longer.node("Concat", &parts).attr("axis", 0).output();
    longer.output("joined", joined);
    let mut same = graph.body("same");
    let captured = same.capture(&graph, outer);
    let copy = same.op("Identity", &[captured]);
    same.output("copy", copy);
    let choice = graph.node("If", &[flag]).attr("then_branch", longer);
    let y = choice.attr("else_branch", same).output();
    graph.output("y", y);
    for (flag, y) in [(true, &[-1f32, -2.0, 9.0][..]), (false, &[-1.0, -2.0])] {
        let inputs = [("x", list(&[1f32, 2.0])), ("flag", Tensor::scalar(flag))];
        assert_answers(&bytes(&graph), &inputs, &[list(y)]);
    }
}

#[test]
fn a_loop_may_make_no_trips() {
    let mut graph = GraphBuilder::new(17);
    let x = graph.input("x", DType::F32, dims![1]);
    let trips = graph.input("trips", DType::I64, dims![]);
    let mut body = graph.body("body");
    body.input("trip", DType::I64, dims![]);
    let go = body.input("go", DType::Bool, dims![]);
    let state = body.input("state", DType::F32, dims![1]);
    let step = body.capture(&graph, x);
    let (sum, copy) = (body.op("Add", &[state, step]), body.op("Neg", &[state]));
    for (name, id) in [("go", go), ("sum", sum), ("copy", copy)] {
        body.output(name, id);
    }
    let node = graph.node("Loop", &[trips]).input(None).input(x);
    let [last, all]: [ValueId; 2] = node.attr("body", body).outputs();
    graph.output("last", last);
    graph.output("all", all);
    for (trips, last, all) in [(0, 2f32, vec![]), (3, 8.0, vec![-2f32, -4.0, -6.0])] {
        let inputs = [
            ("x", list(&[2f32])),
            ("trips", Tensor::scalar(trips as i64)),
        ];
        let expected = [list(&[last]), Tensor::new([trips, 1], all).unwrap()];
        assert_answers(&bytes(&graph), &inputs, &expected);
    }
}

#[test]
fn the_interpreter_leaves_endless_or_huge_work_on_constants_out_of_the_load() {
    let endless = |graph: &mut GraphBuilder| {
        let trips = graph.tensor(Tensor::scalar(i64::from(i32::MAX)));
        let start = graph.tensor(list(&[1f32]));
        let mut body = graph.body("body");
        body.input("trip", DType::I64, dims![]);
        let go = body.input("go", DType::Bool, dims![]);
        let state = body.input("state", DType::F32, dims![1]);
        let next = body.op("Neg", &[state]);
        body.output("go", go);
        body.output("next", next);
        let node = graph.node("Loop", &[trips]).input(None).input(start);
        let [last] = node.attr("body", body).outputs();
        last
    };
    let huge = |graph: &mut GraphBuilder| {
        let shape = graph.tensor(list(&[1i64 << 20, 1 << 20]));
        let zeros = graph.op("ConstantOfShape", &[shape]);
        graph.op("ReduceSum", &[zeros])
    };
    for work in [endless, huge] {
        let mut graph = GraphBuilder::new(17);
        let x = graph.input("x", DType::F32, dims!["?"]);
        let constant = work(&mut graph);
        let y = graph.op("Add", &[x, constant]);
        graph.output("y", y);
        load(&bytes(&graph), "", INTERPRETER).unwrap();
    }
}

#[test]
fn an_output_may_be_left_out() {
    let mut graph = GraphBuilder::new(17);
    let x = graph.input("x", DType::F32, dims![2, 1, 1]);
    let weights = graph.constant([1, 4, 1], vec![0.5f32; 4]);
    let node = graph.node("LSTM", &[x, weights, weights]);
    let [_, hidden] = node.attr("hidden_size", 1).outputs();
    graph.output("hidden", hidden);
    let omitted = edited(&graph, |model| {
        main_graph(model).value_info.clear();
        main_graph(model).node[0].output[0].clear();
    });
    let inputs = [("x", Tensor::new([2, 1, 1], vec![1f32, 2.0]).unwrap())];
    let expected = Tensor::new([1, 1, 1], vec![0.50085f32]).unwrap();
    for host in hosts(&omitted) {
        crate::devices::assert_close(&answer(&host, &inputs).unwrap()[0], &expected);
    }
}
