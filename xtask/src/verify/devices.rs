//! ResNet-50 split across devices, and real models on the two engines.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::Verifier;
use super::agreement::{TOLERANCE, agree};
use super::sightings::Sightings;
use crate::engines::Shape;
use crate::{assets, process};

const MEMORY_BYTES: u64 = 64 << 20;

pub fn check(verifier: &Verifier) {
    verifier.check("devices: split by unsupported_ops", || {
        let cpu = r#""cpu": (driver: Cpu(), unsupported_ops: ["GlobalAveragePool"])"#;
        split(verifier, cpu, "", &["cpu", "interpreter", "cpu"], u64::MAX)
    });
    verifier.check("devices: split by memory", || {
        let device = |name| format!(r#""{name}": (driver: Cpu(), memory: "64 MiB"),"#);
        let (devices, fields) = (
            device("a") + &device("b"),
            r#"run_on: Partition(["a", "b"])"#,
        );
        split(verifier, &devices, fields, &["a", "b"], MEMORY_BYTES)
    });
    for device in ["interpreter", "onnxruntime"] {
        for name in ["minilm", "resnet18"] {
            let check = || alone(verifier, device, name);
            verifier.check(&format!("devices: {name} on {device}"), check);
        }
    }
    verifier.check("devices: a provider that is missing", || {
        providers(verifier)
    });
    if let [host, ref rest @ ..] = verifier.cores[..]
        && !rest.is_empty()
    {
        let check = || apart(verifier, host, rest);
        verifier.check("devices: onnxruntime apart from the host", check);
    }
}

fn config(verifier: &Verifier, model: &str, host: &str, fields: &str) -> Result<PathBuf> {
    let path = assets::model(model)?;
    verifier.config(&format!(
        r#"{host}, models: {{"model": (path: {path:?}, {fields})}}"#
    ))
}

/// The fields of a host that has the device `onnxruntime`.
fn with_onnxruntime(options: &str, fields: &str) -> Result<String> {
    process::release_plugin("coreloom-onnxruntime")?;
    let library = assets::onnxruntime_library()?;
    let driver = format!("OnnxRuntime(library: {library:?}, {options})");
    Ok(format!(
        r#"devices: {{"onnxruntime": (driver: {driver}, {fields})}}"#
    ))
}

fn split(
    verifier: &Verifier,
    devices: &str,
    fields: &str,
    expected: &[&str],
    limit: u64,
) -> Result<String> {
    let config = config(
        verifier,
        "resnet50",
        &format!("devices: {{{devices}}}"),
        fields,
    )?;
    let plan = verifier.ask("plan", &config, &[])?;
    let partitions = plan["models"]["model"]["partitions"].as_array();
    let partitions = partitions.context("the plan has no partitions")?;
    let column = |field| -> Value { partitions.iter().map(|it| it[field].clone()).collect() };
    let (placed, sizes) = (column("device"), column("memory_bytes"));
    ensure!(placed == json!(expected), "it is placed on {placed}");
    let fits = |it: &Value| it["memory_bytes"].as_u64().is_some_and(|it| it <= limit);
    ensure!(partitions.iter().all(fits), "its partitions take {sizes}");

    let (model, tensors) = (assets::model("resnet50")?, &verifier.engines.tensors);
    let inputs = tensors.inputs(&model, Shape::new(2, 0))?.file;
    let [parts, whole] = [&config, &model].map(|it| verifier.our_answer(it, &inputs));
    let error = tensors.distance(&parts?, &whole?)?;
    ensure!(error <= TOLERANCE, "it is {error:.2e} from the unsplit one");
    Ok(format!("{placed} of {sizes} bytes, error {error:.1e}"))
}

fn alone(verifier: &Verifier, device: &str, name: &str) -> Result<String> {
    let fields = format!("run_on: Only({device:?})");
    let config = config(verifier, name, &with_onnxruntime("", "")?, &fields)?;
    let model = assets::model(name)?;
    let inputs = verifier.engines.tensors.inputs(&model, Shape::new(2, 19))?;
    Ok(format!(
        "error {}",
        agree(verifier, &config, &model, &inputs.file)?
    ))
}

const ON_ONNXRUNTIME: &str = r#"run_on: Only("onnxruntime")"#;

/// The package from PyPI has no provider for a GPU.
fn providers(verifier: &Verifier) -> Result<String> {
    let run = |provider: &str| -> Result<_> {
        let host = with_onnxruntime(&format!("providers: [{provider:?}]"), "")?;
        let config = config(verifier, "minilm", &host, ON_ONNXRUNTIME)?;
        Ok(verifier.coreloom("run", &config).output()?)
    };
    ensure!(run("CPUExecutionProvider")?.status.success(), "CPU fails");
    let error = String::from_utf8(run("CUDA")?.stderr)?;
    ensure!(error.contains("unknown provider `CUDA`"), "it says {error}");
    Ok("an error names it".into())
}

/// With the host on one core and the engine on the others, the engine's threads do the work there.
fn apart(verifier: &Verifier, host: usize, others: &[usize]) -> Result<String> {
    let list: Vec<_> = others.iter().map(usize::to_string).collect();
    let device = with_onnxruntime("", &format!("cpus: {:?}", list.join(",")))?;
    let fields = format!(r#"host_cpus: "{host}", {device}"#);
    let config = config(verifier, "resnet18", &fields, ON_ONNXRUNTIME)?;
    let (sightings, _) = Sightings::of(verifier.coreloom("bench", &config).arg("--seconds=3"))?;
    let on_host = sightings.on(host);
    let on_others = Vec::from_iter(others.iter().map(|&cpu| sightings.on(cpu)));
    let seen = format!("{on_host} sightings on the host's CPU, {on_others:?} on the others");
    ensure!(on_others.iter().all(|&count| count > 3 * on_host), seen);
    Ok(seen)
}
