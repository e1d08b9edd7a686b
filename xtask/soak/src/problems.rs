//! Requests of many shapes, each with the answer that it must get.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use coreloom::{DType, Host, Outputs, Tensor};
use coreloom_graph::{GraphBuilder, dims};
use fastrand::Rng;

/// Of the largest magnitude in the answer. Devices and batches may sum in different orders.
const TOLERANCE: f32 = 1e-4;
/// Only every so many elements of an answer are kept.
const STRIDE: usize = 61;
const WIDTH: usize = 64;

#[derive(Clone, Copy)]
pub enum Kind {
    Text,
    Images,
    /// A small model that takes microseconds, and so brings out races.
    Sums,
}

#[derive(Clone)]
pub struct Problem {
    pub inputs: Vec<(&'static str, Tensor<'static>)>,
    shape: Vec<usize>,
    expected: Vec<f32>,
}

pub struct Problems {
    /// By [`Kind`].
    paths: [PathBuf; 3],
    texts: Vec<Problem>,
    images: Vec<Problem>,
}

impl Problems {
    /// The real models' answers come from a host that does nothing else.
    pub fn new(text: &Path, images: &Path, folder: &Path) -> Result<Self> {
        let mut random = Rng::with_seed(0);
        let (reader, viewer) = (Host::from_file(text)?, Host::from_file(images)?);
        let texts = (0..200).map(|_| solve(&reader, random_text(&mut random)?));
        let texts = texts.collect::<Result<_>>()?;
        let pictures = (0..8).map(|_| solve(&viewer, random_images(&mut random)?));
        Ok(Self {
            paths: [text.into(), images.into(), save_sums(folder)?],
            texts,
            images: pictures.collect::<Result<_>>()?,
        })
    }

    pub fn path(&self, kind: Kind) -> &Path {
        &self.paths[kind as usize]
    }

    pub fn draw(&self, kind: Kind, random: &mut Rng) -> Result<Problem> {
        let solved = match kind {
            Kind::Text => &self.texts,
            Kind::Images => &self.images,
            Kind::Sums => return random_sums(random),
        };
        Ok(solved[random.usize(..solved.len())].clone())
    }
}

impl Problem {
    pub fn check(&self, outputs: &Outputs) -> Result<()> {
        let (answer, devices) = (&outputs[0], outputs.devices());
        ensure!(
            answer.shape() == self.shape,
            "a wrong shape from {devices:?}"
        );
        let largest = self.expected.iter().fold(0f32, |most, x| most.max(x.abs()));
        for (got, expected) in sample(answer)?.into_iter().zip(&self.expected) {
            let is_close = (got - expected).abs() <= TOLERANCE * largest;
            ensure!(is_close, "{got} for {expected}, from {devices:?}");
        }
        Ok(())
    }
}

type Inputs = Vec<(&'static str, Tensor<'static>)>;

fn sample(answer: &Tensor<'_>) -> Result<Vec<f32>> {
    Ok(answer.as_slice()?.iter().step_by(STRIDE).copied().collect())
}

fn solve(host: &Host, inputs: Inputs) -> Result<Problem> {
    let outputs = host.model("model")?.run(&inputs)?;
    Ok(Problem {
        shape: outputs[0].shape().into(),
        expected: sample(&outputs[0])?,
        inputs,
    })
}

fn random_text(random: &mut Rng) -> Result<Inputs> {
    let shape = [random.usize(1..=3), random.usize(1..=64)];
    let count = shape[0] * shape[1];
    let ids = Vec::from_iter((0..count).map(|_| random.i64(1000..30_000)));
    Ok(vec![
        ("input_ids", Tensor::new(shape, ids)?),
        ("attention_mask", Tensor::new(shape, vec![1i64; count])?),
        ("token_type_ids", Tensor::new(shape, vec![0i64; count])?),
    ])
}

fn random_images(random: &mut Rng) -> Result<Inputs> {
    let shape = [random.usize(1..=2), 3, 224, 224];
    let pixels = Vec::from_iter((0..shape.iter().product()).map(|_| random.f32()));
    Ok(vec![("image", Tensor::new(shape, pixels)?)])
}

/// `y` is twice the running sum of each row of `x`.
fn save_sums(folder: &Path) -> Result<PathBuf> {
    let mut graph = GraphBuilder::new(17);
    let x = graph.input("x", DType::F32, dims!["batch", "rows", WIDTH]);
    let triangle = (0..WIDTH * WIDTH).map(|at| f32::from(at / WIDTH <= at % WIDTH));
    let triangle = graph.constant([WIDTH, WIDTH], triangle.collect());
    let sums = graph.op("MatMul", &[x, triangle]);
    let positive = graph.op("Relu", &[sums]);
    let y = graph.op("Add", &[sums, positive]);
    graph.output("y", y);
    let path = folder.join("sums.onnx");
    graph.save(&path)?;
    Ok(path)
}

/// Thousands of shapes, and a few common ones so that requests can be merged.
fn random_sums(random: &mut Rng) -> Result<Problem> {
    let most_rows = if random.bool() { 3 } else { 1000 };
    let shape = vec![random.usize(1..=4), random.usize(1..=most_rows), WIDTH];
    let x = Vec::from_iter((0..shape.iter().product()).map(|_| f32::from(random.u8(..16))));
    let twice_the_sum = |at: usize| 2.0 * x[at - at % WIDTH..=at].iter().sum::<f32>();
    Ok(Problem {
        expected: (0..x.len()).step_by(STRIDE).map(twice_the_sum).collect(),
        inputs: vec![("x", Tensor::new(shape.clone(), x)?)],
        shape,
    })
}
