//! The set-ups that take part: ours, and the peers' as they come and as they can be tuned.

use std::path::Path;

use anyhow::{Result, ensure};

use crate::engines::{BATCH, Inputs, Library, MODEL, Peer, Setup};

/// The set-up that the others' latencies are measured against.
pub const BASELINE: &str = "coreloom-alone";
/// The set-up whose capacity sets the rate.
pub const PACEMAKER: &str = "ort-alone";

pub struct Entrant {
    pub setup: Setup,
    pub meaning: &'static str,
    pub has_batch: bool,
}

pub fn ours(minilm: &Path, resnet: &Path, cores: usize) -> Vec<Entrant> {
    let entrant = |name, meaning, fields: &str, batch: Option<&str>| {
        let mut models = vec![(MODEL, minilm, fields)];
        models.extend(batch.map(|fields| (BATCH, resnet, fields)));
        Entrant {
            setup: Setup::ours(name, &models),
            meaning,
            has_batch: batch.is_some(),
        }
    };
    let lent = format!("place: Reserved(cores: {cores}, lend: true)");
    vec![
        entrant(BASELINE, "MiniLM alone", "priority: High", None),
        entrant(
            "coreloom-priority",
            "High beside Low",
            "priority: High",
            Some("priority: Low"),
        ),
        entrant(
            "coreloom-lend",
            "every core reserved, and lent",
            &lent,
            Some(""),
        ),
        entrant("coreloom-default", "equal priorities", "", Some("")),
    ]
}

pub fn peers(minilm: &Path, resnet: &Path, image: &Inputs, cpus: &[usize]) -> Vec<Entrant> {
    use Library::{OnnxRuntime as Ort, OpenVino};
    let pair = [
        Peer::new(minilm, cpus),
        Peer::new(resnet, cpus).fixed(image),
    ];
    let both = |change: &dyn Fn(&mut Peer)| pair.iter().map(|peer| peer.with(change)).collect();
    let entrant = |name, meaning, library, peers: Vec<Peer>| {
        let models: Vec<_> = [MODEL, BATCH].into_iter().zip(peers).collect();
        Entrant {
            setup: Setup::peer(name, library, &models),
            meaning,
            has_batch: models.len() > 1,
        }
    };
    let mut tuned: Vec<_> = both(&|peer| peer.spin = false);
    tuned[1].idle = true;
    let calm = both(&|peer| (peer.pinned, peer.spin) = (false, false));
    let mut entrants = vec![
        entrant(
            "ort-tuned",
            "pinned, no spinning, ResNet-50 under SCHED_IDLE",
            Ort,
            tuned,
        ),
        entrant(PACEMAKER, "MiniLM alone, pinned", Ort, pair[..1].into()),
        entrant(
            "ort-default",
            "the defaults",
            Ort,
            both(&|peer| peer.pinned = false),
        ),
        entrant("ort-nospin", "no spinning", Ort, calm),
        entrant("ov-alone", "MiniLM alone", OpenVino, pair[..1].into()),
        entrant("ov-default", "the defaults", OpenVino, pair.to_vec()),
    ];
    if cpus.len() > 1 {
        let mut halves: Vec<_> = both(&|peer| peer.reserve = true);
        let (low, high) = cpus.split_at(cpus.len() / 2);
        (halves[0].cpus, halves[1].cpus) = (high.into(), low.into());
        entrants.push(entrant(
            "ort-split",
            "half the cores each, pinned",
            Ort,
            halves.clone(),
        ));
        entrants.push(entrant(
            "ov-reserve",
            "half the cores each, reserved",
            OpenVino,
            halves,
        ));
    }
    entrants
}

pub fn choose(entrants: &mut Vec<Entrant>, chosen: &[String]) -> Result<()> {
    let names: Vec<_> = entrants.iter().map(|it| it.setup.name.clone()).collect();
    for name in chosen {
        ensure!(
            names.contains(name),
            "{name} is none of {}",
            names.join(", ")
        );
    }
    entrants.retain(|it| chosen.is_empty() || chosen.contains(&it.setup.name));
    Ok(())
}
