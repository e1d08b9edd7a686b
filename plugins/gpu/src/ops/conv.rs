//! `Conv`: a matrix product of patches and weights for each group, or a depthwise kernel.

use coreloom_abi::{Error, Result};
use coreloom_cpu::shared::{BIAS, RESIDUAL, SCALE, Slide, View, WEIGHTS, Window};
use coreloom_graph::{Graph, Node};

use super::epilogue::{Epilogue, per_channel};
use super::formula::reshape;
use super::window::{MOST_TAPS, Placed, Pooling, pixels};
use super::{Operator, not_for, product, single};
use crate::plan::{Kernel, Planner};

pub fn conv(graph: &Graph, node: &Node) -> Result<Operator> {
    let rank = node.reads().take(2).find_map(|id| graph[id].rank());
    if !matches!(rank, Some(3 | 4)) {
        return Err(not_for("other than one or two dimensions"));
    }
    let (window, epilogue) = (Window::new(node)?, Epilogue::of(node)?);
    let groups = usize::try_from(node.int_or("group", 1)?).unwrap_or(0);
    single(move |planner, inputs| {
        let (input, weights) = (inputs.at(0)?, inputs.at(WEIGHTS)?);
        let placed = place(&window, input, weights, groups)?;
        let mut by_channel = |position| {
            let list = inputs.get(position);
            list.map(|it| per_channel(planner, it, &placed.shape))
                .transpose()
        };
        let mut epilogue = epilogue.clone();
        epilogue.scale = by_channel(SCALE)?;
        epilogue.addends.extend(by_channel(BIAS)?);
        epilogue.addends.extend(inputs.get(RESIDUAL).cloned());

        // By y, x, input channel and output channel, which is how constant ones are stored.
        let weights = pixels(weights).move_axis(0, 3);
        let taps = weights.shape[0] * weights.shape[1];
        epilogue.around(planner, &placed.shape, |planner, epilogue| {
            if weights.shape[2..] == [1, groups] && taps <= MOST_TAPS {
                let pooling = Pooling::Weighted(&weights.index(2, 0));
                return placed.slide(planner, input, pooling, &epilogue);
            }
            as_product(planner, &placed, [input, &weights], groups, &epilogue)
        })
    })
}

fn place(window: &Window, input: &View, weights: &View, groups: usize) -> Result<Placed> {
    match (&input.shape[..], &weights.shape[..]) {
        (&[_, channels, ..], &[filters, depth, ref kernel @ ..])
            if depth.checked_mul(groups) == Some(channels)
                && filters.checked_rem(groups) == Some(0) =>
        {
            Placed::new(window, input, kernel, filters)
        }
        (input, weights) => Err(Error::invalid_input(format!(
            "weights of {weights:?} in {groups} groups do not suit an input of {input:?}"
        ))),
    }
}

fn as_product(
    planner: &mut Planner,
    placed: &Placed,
    [input, weights]: [&View; 2],
    groups: usize,
    epilogue: &Epilogue,
) -> Result<View> {
    let depth = weights.shape[..3].iter().product();
    let right = reshape(planner, weights, &[depth, weights.shape[3]])?;
    let result = placed.result(planner)?;
    let arrange = |view: &View| by_group(&pixels(view), groups);
    product::multiply(
        planner,
        patches(placed, &arrange(input)),
        &by_group(&right, groups),
        &epilogue.map(|view| Ok(arrange(view)))?,
        &arrange(&result),
    )?;
    Ok(result)
}

/// With a new first axis that counts equal parts of the last.
fn by_group(view: &View, groups: usize) -> View {
    let (mut split, last) = (view.insert_axis(0), view.rank());
    split.shape[last] /= groups;
    split.shape[0] = groups;
    split.strides[0] = split.strides[last] * split.shape[last] as isize;
    split
}

/// The left side of the product, from images by group, image, y, x and channel.
fn patches(placed: &Placed, images: &View) -> Kernel {
    let is_pointwise =
        |slide: &Slide| (slide.kernel, slide.stride, slide.output) == (1, 1, slide.input);
    if placed.slides.iter().all(is_pointwise) {
        return product::of_matrix(images);
    }
    let mut kernel = placed.kernel(images);
    kernel.constant("QUAD_IS_ONE_PIXEL", images.shape[4].is_multiple_of(4));
    kernel.code(include_str!("../shaders/patches.wgsl"));
    kernel
}
