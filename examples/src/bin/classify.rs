//! Prints what an ImageNet classifier, such as ResNet-50, sees in a picture.
//!
//! ```sh
//! cargo run --release -p coreloom-examples --features classify --bin classify -- resnet50.onnx cat.jpg
//! ```

#![forbid(unsafe_code)]

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use coreloom::{Host, Tensor, hub};
use image::imageops::FilterType;
use image::{DynamicImage, ImageDecoder, ImageReader};

/// The usual preparation: the middle seven eighths, at this size, with each colour standardised.
const SIDE: u32 = 224;
const MEAN: [f32; 3] = [0.485, 0.456, 0.406];
const DEVIATION: [f32; 3] = [0.229, 0.224, 0.225];

/// Prints the most probable classes of a picture: the probability, the number and the name.
#[derive(Parser)]
struct Args {
    /// An .onnx file, an hf:// name, or a RON config with one model
    model: PathBuf,
    /// A JPEG, PNG or WebP file
    image: PathBuf,
    /// The names of the classes: one a line, or a config.json with `id2label`
    #[arg(long, default_value = "hf://microsoft/resnet-50/config.json")]
    labels: String,
    /// How many classes to print
    #[arg(long, default_value_t = 5)]
    top: usize,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let pixels = read_picture(&args.image);
    let pixels = pixels.with_context(|| format!("cannot read {}", args.image.display()))?;

    let host = Host::from_file(&args.model)?;
    let models = host.models();
    ensure!(models.len() == 1, "the config must have one model");
    let inputs = models[0].properties()?.inputs;
    let input = inputs.first().context("the model has no input")?;
    let outputs = models[0].run([(&input.name, pixels)])?;
    let probabilities = softmax(outputs[0].as_slice()?);

    let labels = read_labels(&args.labels, probabilities.len()).unwrap_or_else(|error| {
        eprintln!("the classes go without names; give some with --labels: {error:#}");
        vec![String::new(); probabilities.len()]
    });
    let mut classes: Vec<_> = probabilities.into_iter().enumerate().collect();
    classes.sort_by(|a, b| b.1.total_cmp(&a.1));
    for (class, probability) in classes.into_iter().take(args.top) {
        println!("{:5.1}%  {class:4}  {}", 100.0 * probability, labels[class]);
    }
    Ok(())
}

fn read_picture(path: &Path) -> Result<Tensor<'static>> {
    let reader = ImageReader::open(path)?.with_guessed_format()?;
    let mut decoder = reader.into_decoder()?;
    // Cameras store a picture as the sensor lay, and note which way is up.
    let orientation = decoder.orientation()?;
    let mut picture = DynamicImage::from_decoder(decoder)?;
    picture.apply_orientation(orientation);

    let (width, height) = (picture.width(), picture.height());
    let side = width.min(height) - width.min(height) / 8;
    let middle = picture.crop_imm((width - side) / 2, (height - side) / 2, side, side);
    let middle = middle
        .resize_exact(SIDE, SIDE, FilterType::CatmullRom)
        .into_rgb8();
    let plane = |colour: usize| {
        let values = middle
            .pixels()
            .map(move |pixel| f32::from(pixel[colour]) / 255.0);
        values.map(move |value| (value - MEAN[colour]) / DEVIATION[colour])
    };
    let shape = [1, 3, SIDE as usize, SIDE as usize];
    Ok(Tensor::new(shape, (0..3).flat_map(plane).collect())?)
}

/// Some classifiers end in a softmax of their own, and their scores stay as they are.
fn softmax(scores: &[f32]) -> Vec<f32> {
    let total: f32 = scores.iter().sum();
    if scores.iter().all(|&score| score >= 0.0) && (total - 1.0).abs() < 1e-3 {
        return scores.to_vec();
    }
    let most = scores.iter().copied().fold(f32::MIN, f32::max);
    let weights = scores.iter().map(|score| (score - most).exp());
    let total: f32 = weights.clone().sum();
    weights.map(|weight| weight / total).collect()
}

fn read_labels(name: &str, classes: usize) -> Result<Vec<String>> {
    let path = match hub::is_hub_name(name) {
        true => hub::fetch_file(name)?,
        false => name.into(),
    };
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {name}"))?;
    let text = text.trim_start_matches('\u{feff}').trim_end();
    let labels: Vec<_> = if name.ends_with(".json") {
        let config: serde_json::Value = serde_json::from_str(text)?;
        let label = |class: usize| Some(config["id2label"][class.to_string()].as_str()?.into());
        (0..).map_while(label).collect()
    } else {
        text.lines().map(String::from).collect()
    };
    let count = labels.len();
    ensure!(
        count == classes,
        "{name} has {count}, and the model {classes}"
    );
    Ok(labels)
}
