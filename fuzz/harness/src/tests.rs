//! Each target on its seeds, and on seeded damage to them.

use std::panic::catch_unwind;

use fastrand::Rng;

use crate::{Target, config, cpu_list, nodes, onnx, request, sysfs, topology};

/// Between the spaces, what parsers of text trip on.
const PIECES: &str = "( ) [ ] { } , : \" ' \\ /* */ // \n \r \0 é 漢 \u{feff} \u{1b} < & Some( r#\" #![ \
                      None Pool - 0 1 9 63 -1 1e999 65535 99999999999999999999";

fn damage_text(input: &mut Vec<u8>, rng: &mut Rng) {
    let start = rng.usize(..=input.len());
    let end = input.len().min(start + rng.usize(..3));
    let piece = rng.choice(Vec::from_iter(PIECES.split(' '))).unwrap();
    input.splice(start..end, piece.bytes());
}

/// In place, so that the lengths in a binary format mostly stay right.
fn damage_bytes(input: &mut Vec<u8>, rng: &mut Rng) {
    let position = rng.usize(..input.len());
    let byte = [rng.u8(..), rng.u8(..8), input[position] ^ 1][rng.usize(..3)];
    input.splice(position..=position, [byte]);
}

fn add_choices(input: &mut Vec<u8>, rng: &mut Rng) {
    input.extend(std::iter::repeat_with(|| rng.u8(..)).take(300));
}

/// Damage must leave some inputs acceptable and others not, or it reaches little.
fn try_damaged(target: &Target, rounds: usize, damage: fn(&mut Vec<u8>, &mut Rng)) {
    let (seeds, mut rng, mut accepted) = ((target.seeds)(), Rng::with_seed(1), 0);
    for seed in seeds.iter().cycle().take(rounds) {
        let mut input = seed.clone();
        (0..rng.u8(1..3)).for_each(|_| damage(&mut input, &mut rng));
        let verdict = catch_unwind(|| (target.check)(&input));
        accepted += usize::from(verdict.unwrap_or_else(|_| panic!("{}", input.escape_ascii())));
    }
    let some = rounds / 50..rounds - rounds / 50;
    assert!(some.contains(&accepted), "{accepted} of {rounds}");
}

#[test]
fn seeds_are_accepted() {
    for target in [
        config::TARGET,
        cpu_list::TARGET,
        topology::TARGET,
        onnx::TARGET,
        nodes::TARGET,
        request::JSON,
        request::GRPC,
    ] {
        for seed in (target.seeds)() {
            assert!((target.check)(&seed), "{}", seed.escape_ascii());
        }
    }
}

#[test]
fn damaged_configs() {
    try_damaged(&config::TARGET, 1500, damage_text);
}

#[test]
fn damaged_cpu_lists() {
    try_damaged(&cpu_list::TARGET, 1000, damage_text);
}

#[test]
fn damaged_topologies() {
    try_damaged(&topology::TARGET, 600, damage_text);
}

#[test]
fn damaged_sysfs() {
    try_damaged(&sysfs::TARGET, 400, damage_text);
}

#[test]
fn damaged_models() {
    try_damaged(&onnx::TARGET, 5000, damage_bytes);
}

#[test]
fn damaged_requests() {
    try_damaged(&request::JSON, 5000, damage_text);
    try_damaged(&request::GRPC, 5000, damage_bytes);
}

#[test]
fn random_nodes() {
    try_damaged(&nodes::TARGET, 3000, add_choices);
}
