//! The plan as SVG, DOT and JSON.

use std::collections::BTreeSet;

use expect_test::expect_file;
use serde_json::json;

use super::{FLAT, example, plan};
use crate::support::{assert_mentions, repository};

/// `UPDATE_EXPECT=1 cargo test` draws it again.
#[test]
fn the_picture_in_the_readme_is_fresh() {
    let svg = example("any-machine.ron", "meteor-lake-h").to_svg();
    expect_file![repository().join("docs/plan.svg")].assert_eq(&svg);
}

/// What lies between each `before` and the next `after`.
fn between<'a>(text: &'a str, before: &str, after: char) -> Vec<&'a str> {
    let rests = text.split(before).skip(1);
    rests
        .map(|rest| rest.split(after).next().unwrap())
        .collect()
}

#[test]
fn a_picture_of_256_cpus_fits_a_page_and_gives_each_owner_a_colour() {
    let names: Vec<String> = (0..16).map(|number| format!("m{number}")).collect();
    let reserved = |name| (name, "place: Reserved(cores: 16)");
    let models: Vec<_> = names.iter().map(String::as_str).map(reserved).collect();
    let svg = plan(r#"tiers: [(cpus: "0-255")]"#, "", &models)
        .unwrap()
        .to_svg();

    let size = between(&svg, "viewBox=\"0 0 ", '"')[0].split(' ');
    let size: Vec<u32> = size.map(|side| side.parse().unwrap()).collect();
    assert!(size[0] <= 800 && size[1] <= 1200, "{size:?}");
    let numbers = between(&svg, "text-anchor=\"middle\">", '<').into_iter();
    let numbers: Vec<u32> = numbers.filter_map(|text| text.parse().ok()).collect();
    assert_eq!(numbers, Vec::from_iter(0..256));
    let mut fills = BTreeSet::from_iter(between(&svg, "height=\"24\" fill=\"", '"'));
    fills.remove("#fff");
    assert_eq!(fills.len(), 16);
}

#[test]
fn a_cache_that_spans_nodes_is_drawn_once() {
    let svg = example("any-machine.ron", "xeon-6230").to_svg();
    assert_eq!(
        (svg.matches(">L3 ").count(), svg.matches(">node ").count()),
        (2, 4)
    );
}

#[test]
fn names_stay_text() {
    let name = "<b>\"é\"&amp;\\N\u{1b}";
    let plan = plan(FLAT, "", &[(name, "")]).unwrap();
    assert_mentions(
        &plan.to_svg(),
        &[r#">&lt;b&gt;"é"&amp;amp;\N\u{1b}: 8 threads"#],
    );
    assert_mentions(&plan.to_dot(), &[r#"label="<b>\"é\"&amp;amp;\\N\\u{1b}";"#]);
    assert_eq!(plan.to_json()["models"][name]["threads"], 8);
    assert!(!plan.to_string().contains('\u{1b}'));
}

#[test]
fn the_json_has_the_keys_that_programs_rely_on() {
    let plan = example("two-masks.ron", "rk3588").to_json();
    let model = &plan["models"]["indexer"];
    assert_eq!(model["cpus"], json!([0, 1, 2, 3]));
    assert_eq!(
        (&model["threads"], &model["pinned"]),
        (&json!(4), &json!(true))
    );
    assert_eq!(model["streams"], json!([[0], [1], [2], [3]]));
    assert_mentions(model["reasons"][0].as_str().unwrap(), &["ExplicitMask"]);
    let partition = &model["partitions"][0];
    assert_eq!(
        (&partition["device"], &partition["logical_device"]),
        (&json!("cpu"), &json!(0))
    );
    assert_eq!(partition["ops"], json!({"Softmax": 1}));
    assert!(partition["memory_bytes"].is_u64());
}
