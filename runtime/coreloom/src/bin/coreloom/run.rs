//! `coreloom run`: one inference, from and to NumPy's files.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use coreloom::npy::{self, Arrays};
use coreloom::{Config, DType, Element, Host, Model, Outputs, Tensor, bf16, f16};
use coreloom_host::report::Table;

/// How many elements of each output are printed.
const SHOWN: usize = 6;

#[derive(clap::Args)]
pub struct Args {
    /// A RON file, or a bare .onnx path or hf:// name
    config: PathBuf,
    /// The model to run, if the config has several
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// Inputs, as numpy.savez or numpy.save wrote them [default: the model's first sample, or
    /// inputs generated from its shapes]
    #[arg(long, value_name = "FILE.npz | NAME=FILE.npy")]
    input: Vec<PathBuf>,
    /// Where to save the outputs, for numpy.load
    #[arg(long, value_name = "FILE.npz")]
    output: Option<PathBuf>,
}

pub fn run(args: Args, out: &mut dyn Write) -> Result<()> {
    // Mistakes in the arguments come before the downloads and the loading.
    let config = Config::from_file(&args.config)?;
    let name = choose(&config, args.model)?;
    let given = args.input.iter().map(|argument| Given::read(argument));
    let given = given.collect::<Result<Vec<_>>>()?;

    let host = Host::new(config)?;
    let model = host.model(&name)?;
    let outputs = model.run(&inputs(&model, given)?)?;
    if let Some(path) = args.output {
        npy::write_npz(path, outputs.iter())?;
    }
    let (summary, devices) = (summary(&outputs)?, outputs.devices().join(", "));
    let devices = devices.replace(char::is_control, " ");
    Ok(writeln!(out, "{summary}\ncomputed on {devices}")?)
}

fn choose(config: &Config, chosen: Option<String>) -> Result<String> {
    let names: Vec<_> = config.models.keys().collect();
    match (chosen, &names[..]) {
        (_, []) => bail!("the config has no model"),
        (Some(name), _) if names.contains(&&name) => Ok(name),
        (Some(name), _) => bail!("there is no model {name:?}; the config has {names:?}"),
        (None, [only]) => Ok(only.to_string()),
        (None, _) => bail!("choose one of the models {names:?} with --model"),
    }
}

/// What one `--input` holds.
enum Given {
    Named(Arrays),
    /// A bare `.npy` file, which will do for a model of one input.
    Nameless(Tensor<'static>),
}

impl Given {
    fn read(argument: &Path) -> Result<Self> {
        // A file's own name may hold a `=`.
        let text = argument.to_str().filter(|_| !argument.exists());
        if let Some((name, file)) = text.and_then(|text| text.split_once('=')) {
            return Ok(Self::Named(vec![(name.into(), npy::read_npy(file)?)]));
        }
        match argument.extension() {
            Some(end) if end.eq_ignore_ascii_case("npy") => {
                Ok(Self::Nameless(npy::read_npy(argument)?))
            }
            _ => Ok(Self::Named(npy::read_npz(argument)?)),
        }
    }
}

fn inputs(model: &Model, given: Vec<Given>) -> Result<Arrays> {
    if given.is_empty() {
        let samples = model.sample_inputs().context("no --input is given")?;
        return samples.into_iter().next().context("there is no sample");
    }
    let declared = model.properties()?.inputs;
    let names: Vec<_> = declared.iter().map(|input| &input.name).collect();
    let mut inputs = Arrays::new();
    for file in given {
        match file {
            Given::Named(arrays) => inputs.extend(arrays),
            Given::Nameless(tensor) => {
                ensure!(
                    names.len() == 1,
                    "the model's inputs are {names:?}, so write --input NAME=FILE.npy"
                );
                inputs.push((names[0].clone(), tensor));
            }
        }
    }
    Ok(inputs)
}

fn summary(outputs: &Outputs) -> Result<Table> {
    let mut table = Table::new(&["output", "type", "shape", "elements"]);
    for (name, tensor) in outputs.iter() {
        let shape = format!("{:?}", tensor.shape());
        table.row(&[&name, &tensor.dtype(), &shape, &first_elements(tensor)?]);
    }
    Ok(table)
}

fn first_elements(tensor: &Tensor) -> Result<String> {
    fn list<T: Element + std::fmt::Debug>(tensor: &Tensor) -> Result<Vec<String>> {
        let elements = tensor.as_slice::<T>()?.iter().take(SHOWN);
        Ok(elements.map(|element| format!("{element:?}")).collect())
    }
    let mut words = match tensor.dtype() {
        DType::F16 => list::<f16>(tensor),
        DType::BF16 => list::<bf16>(tensor),
        DType::F32 => list::<f32>(tensor),
        DType::F64 => list::<f64>(tensor),
        DType::I8 => list::<i8>(tensor),
        DType::I16 => list::<i16>(tensor),
        DType::I32 => list::<i32>(tensor),
        DType::I64 => list::<i64>(tensor),
        DType::U8 => list::<u8>(tensor),
        DType::U16 => list::<u16>(tensor),
        DType::U32 => list::<u32>(tensor),
        DType::U64 => list::<u64>(tensor),
        DType::Bool => list::<bool>(tensor),
        _ => Ok(Vec::new()),
    }?;
    if words.len() < tensor.len() {
        words.push("...".into());
    }
    Ok(words.join(" "))
}
