//! The configs that are measured and predicted.

use std::collections::BTreeSet;

use anyhow::Result;

use crate::{assets, engines};

/// The model whose latency counts.
pub const WATCHED: &str = "watched";

pub struct Case {
    pub name: String,
    /// The text between the braces of a config's `models`.
    pub models: String,
    pub seconds: u32,
}

/// An entry of `models`, for a row such as `resnet50` or `minilm:128`.
fn model(name: &str, row: &str, fields: &str) -> Result<String> {
    let (file, shapes) = match row.split_once(':') {
        Some((file, tokens)) => (file, format!(r#""input_ids": [1, {tokens}]"#)),
        None => (row, String::new()),
    };
    let path = assets::model(file)?;
    Ok(format!(
        "{name:?}: (path: {path:?}, shapes: {{{shapes}}}, {fields}),"
    ))
}

pub fn latency() -> Result<Vec<Case>> {
    let mut cases = Vec::new();
    for cores in BTreeSet::from([1, engines::cores()?.len()]) {
        for row in crate::compare::solo::LATENCY_ROWS {
            cases.push(Case {
                name: format!("{row}, cores: {cores}"),
                models: model(WATCHED, row, &format!("place: Shared(cores: {cores})"))?,
                seconds: 1,
            });
        }
    }
    Ok(cases)
}

/// MiniLM under one traffic, alone and beside a ResNet-50 that runs flat out.
pub fn ranking() -> Result<Vec<Case>> {
    let alone = [
        "",
        "place: Shared(cores: 1)",
        "split: FixedBlock(size: 4096)",
    ];
    let beside = [
        "",
        "priority: High",
        "place: [Reserved(cores: 1), Shared]",
        "split: FixedBlock(size: 4096)",
    ];
    let case = |company: &str, other: &str, fields: &str| {
        let traffic = format!("traffic: Periodic(every_ms: 150), {fields}");
        Ok(Case {
            name: format!("{company} ({fields})"),
            models: model(WATCHED, "minilm:128", &traffic)? + other,
            seconds: 2,
        })
    };
    let other = model("other", "resnet50", "")?;
    let alone = alone.iter().map(|fields| case("alone", "", fields));
    let beside = beside.iter().map(|fields| case("beside", &other, fields));
    alone.chain(beside).collect()
}

pub fn speed() -> Result<Vec<Case>> {
    let case = |name: &str, text: &str, images: &str| {
        Ok::<_, anyhow::Error>(Case {
            name: name.to_owned(),
            models: model(WATCHED, "minilm:128", text)? + &model("other", "resnet50", images)?,
            seconds: 60,
        })
    };
    let (often, urgent) = ("traffic: Poisson(per_second: 20)", "priority: High");
    Ok(vec![
        case("MiniLM and ResNet-50 at 20 requests a second", often, often)?,
        case(
            "MiniLM beside ResNet-50 flat out",
            &format!("{often}, {urgent}"),
            "",
        )?,
    ])
}
