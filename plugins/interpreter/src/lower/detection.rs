//! `NonMaxSuppression`. rten's lets boxes of other classes and images suppress each other, and
//! does not go by score.

use coreloom_abi::{Result, Tensor};

use super::control::Loop;
use super::emit::Val;
use super::formulas::first_extreme;
use super::site::Site;

pub fn non_max_suppression<'e>(site: &mut Site<'e>) -> Result<Val<'e>> {
    let (emitter, scores) = (site.emitter(), site.input(1)?);
    let scalar = |position| Some(site.optional(position)?.scalar());
    let [near, far] = corners(site)?;
    let classes = scores.size(1);
    let each_class = Loop {
        trips: Some(scores.size(0) * classes),
        condition: None,
        states: vec![emitter.constant(Tensor::new([0, 3], Vec::<i64>::new())?)],
        empty_stacks: Vec::new(),
    };
    let selected = each_class.emit(emitter, |inputs| {
        let (image, class) = (inputs[0] / classes, inputs[0].zip("Mod", classes));
        let [near, far, scores] = [near, far, scores].map(|it| it.gather(0, image));
        let scores = scores.gather(0, class);
        let least = scalar(4).unwrap_or_else(|| emitter.val(f32::NEG_INFINITY));
        let candidates = scores.zip("Greater", least).positions();
        let each_pick = Loop {
            trips: Some(scalar(2).unwrap_or_else(|| emitter.val(0))),
            condition: Some(candidates.map("Size").zip("Greater", 0)),
            states: vec![inputs[2], candidates],
            empty_stacks: Vec::new(),
        };
        let picked = each_pick.emit(emitter, |inputs| {
            let (selected, left) = (inputs[2], inputs[3]);
            let best = left.gather(0, first_extreme("ArgMax", scores.gather(0, left), 0, false));
            let [one, others] = [best, left].map(|at| [near, far].map(|it| it.gather(0, at)));
            let most = scalar(3).unwrap_or_else(|| emitter.val(0.0));
            let goes = overlap(one, others).zip("Greater", most);
            let stays = goes.zip("Or", left.zip("Equal", best)).map("Not");
            let left = left.gather(0, stays.positions());
            let [image, rest @ ..] = [image, class, best].map(|it| it.zip("Reshape", [1, 1]));
            let selected = selected.concat(0, &[image.concat(1, &rest)]);
            Ok(vec![left.map("Size").zip("Greater", 0), selected, left])
        })?;
        Ok(vec![inputs[1], picked[0]])
    })?;
    Ok(selected[0])
}

/// The smallest and the largest coordinates of each box.
fn corners<'e>(site: &Site<'e>) -> Result<[Val<'e>; 2]> {
    let [a, b] = site.input(0)?.split(2);
    Ok(match site.node.flag_or("center_point_box", false)? {
        true => [a - b * 0.5, a + b * 0.5],
        false => [a.zip("Min", b), a.zip("Max", b)],
    })
}

/// The intersection of one box with each of the others, over their union.
fn overlap<'e>([near, far]: [Val<'e>; 2], others: [Val<'e>; 2]) -> Val<'e> {
    let area = |sides: Val<'e>| sides.gather(-1, 0) * sides.gather(-1, 1);
    let sides = others[1].zip("Min", far) - others[0].zip("Max", near);
    let shared = area(sides.map("Relu"));
    shared.divide(area(far - near) + area(others[1] - others[0]) - shared)
}
