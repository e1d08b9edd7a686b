//! Ranks sentences by how near their meaning is to a query's, with a sentence-embedding model.
//!
//! ```sh
//! cargo run --release -p coreloom-examples --features rank --bin rank -- \
//!     "How do I bake bread?" "Shares fell." "Knead the dough and let it rise."
//! ```

#![forbid(unsafe_code)]

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use coreloom::{Host, Model, Request, Tensor, hub};
use rten_text::Tokenizer;

/// The positions that a BERT model has.
const MAX_TOKENS: usize = 512;

/// Prints the sentences, nearest to the query first, each with its cosine similarity.
#[derive(Parser)]
struct Args {
    query: String,
    #[arg(required = true)]
    sentences: Vec<String>,
    /// An .onnx file, an hf:// name, or a RON config with one model
    #[arg(long, default_value = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx")]
    model: PathBuf,
    /// The model's tokenizer.json: a file or an hf:// name
    #[arg(long, default_value = "hf://Xenova/all-MiniLM-L6-v2/tokenizer.json")]
    tokenizer: String,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let file = match hub::is_hub_name(&args.tokenizer) {
        true => hub::fetch_file(&args.tokenizer)?,
        false => args.tokenizer.into(),
    };
    let tokenizer = Tokenizer::from_file(&file);
    let tokenizer = tokenizer.with_context(|| format!("cannot read {}", file.display()))?;
    let host = Host::from_file(&args.model)?;
    let models = host.models();
    ensure!(models.len() == 1, "the config must have one model");

    // Each text is a request of its own length, so nothing is padded. `submit` returns at once,
    // and the host computes while the next text is tokenised.
    let start = |text: &String| submit(&models[0], &tokenizer, text);
    let query = embedding(start(&args.query)?)?;
    let mut ranked = Vec::new();
    for sentences in args.sentences.chunks(64) {
        let requests = sentences.iter().map(start).collect::<Result<Vec<_>>>()?;
        for (sentence, request) in sentences.iter().zip(requests) {
            ranked.push((dot(&query, &embedding(request)?), sentence));
        }
    }
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    for (similarity, sentence) in ranked {
        println!("{similarity:6.3}  {sentence}");
    }
    Ok(())
}

fn submit(model: &Model, tokenizer: &Tokenizer, text: &str) -> Result<Request> {
    let ids = tokenizer.encode(text, None)?.into_token_ids();
    let length = ids.len();
    ensure!(
        length <= MAX_TOKENS,
        "the text that starts \"{text:.30}\" has {length} tokens; the limit is {MAX_TOKENS}"
    );
    let mut inputs = Vec::new();
    for input in model.properties()?.inputs {
        let elements = match input.name.as_str() {
            "input_ids" => ids.iter().map(|&id| i64::from(id)).collect(),
            "attention_mask" => vec![1; length],
            "token_type_ids" => vec![0; length],
            other => bail!("the model has the input {other:?}, which BERT has not"),
        };
        inputs.push((input.name, Tensor::new([1, length], elements)?));
    }
    Ok(model.submit(inputs)?)
}

/// The mean of the tokens' states, scaled to a length of one.
fn embedding(request: Request) -> Result<Vec<f32>> {
    let outputs = request.wait()?;
    let states = &outputs[0];
    let width = *states.shape().last().context("the output is a scalar")?;
    let mut sum = vec![0.0; width];
    for (index, value) in states.as_slice::<f32>()?.iter().enumerate() {
        sum[index % width] += value;
    }
    let length = dot(&sum, &sum).sqrt();
    Ok(sum.into_iter().map(|value| value / length).collect())
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
