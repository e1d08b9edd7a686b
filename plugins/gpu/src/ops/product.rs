//! The tiled matrix product that `MatMul`, `Gemm`, attention and convolution all run on.

use coreloom_abi::{DType, Result};
use coreloom_cpu::shared::View;

use super::epilogue::Epilogue;
use crate::plan::{Kernel, Limits, Planner};

/// The depth that a tile takes at a time, as in the shader.
const STEP: usize = 16;
/// A shallower part would spend more on its stores than on its sums.
const LEAST_PART_DEPTH: usize = 128;
/// Software drivers end a thread's loops after 65,535 turns in all.
const MOST_PART_DEPTH: usize = 1 << 17;

/// A workgroup's square of the result. It has `2 * side` threads, `across` to a row.
#[derive(Clone, Copy, PartialEq)]
struct Tile {
    side: usize,
    across: usize,
}

/// A thread has 8 x 8, 8 x 4 and 4 x 4 sums. The largest needs 16 KiB of workgroup memory, which
/// every Vulkan device has.
const LARGE: Tile = Tile {
    side: 128,
    across: 16,
};
const MEDIUM: Tile = Tile {
    side: 64,
    across: 16,
};
const SMALL: Tile = Tile {
    side: 32,
    across: 8,
};

impl Tile {
    /// Adds a thread's sums, with the functions that add to them and store them.
    fn declare(self, kernel: &mut Kernel) {
        let down = 2 * self.side / self.across;
        let (rows, quads) = (self.side / down, self.side / 4 / self.across);
        kernel.constant("SIDE", self.side);
        kernel.constant("ACROSS", self.across);
        kernel.constant("DOWN", down);
        let (mut accumulate, mut store) = (String::new(), String::new());
        for quad in 0..quads {
            let loads = (0..4).map(|k| format!("right_tile[at + {k} * QUADS + {quad} * ACROSS], "));
            accumulate += &format!("let right{quad} = mat4x4f({});\n", String::from_iter(loads));
        }
        for row in 0..rows {
            accumulate += &format!("let left{row} = left_tile[first + {row} * DOWN * 4];\n");
            for quad in 0..quads {
                let sums = format!("sums{row}_{quad}");
                kernel.code(&format!("var<private> {sums}: vec4f;"));
                for k in 0..4 {
                    accumulate +=
                        &format!("{sums} = fma(vec4(left{row}[{k}]), right{quad}[{k}], {sums});\n");
                }
                store += &format!(
                    "store(matrix, row + {row} * DOWN, column + {quad} * ACROSS * 4, {sums});\n"
                );
            }
        }
        kernel.code(&format!(
            "fn accumulate(first: i32, at: i32) {{\n{accumulate}}}"
        ));
        kernel.code(&format!(
            "fn store_sums(matrix: i32, row: i32, column: i32) {{\n{store}}}"
        ));
    }
}

#[derive(Clone, Copy)]
struct Sizes {
    batches: usize,
    rows: usize,
    depth: usize,
    columns: usize,
}

impl Sizes {
    fn tiles(self, tile: Tile) -> usize {
        self.batches * self.rows.div_ceil(tile.side) * self.columns.div_ceil(tile.side)
    }

    /// The largest tile that keeps the GPU busy and is not much padding, and the depth of a part.
    /// A result of few tiles, as at batch 1, is spread further by cutting the depth into parts.
    fn cut(self, limits: Limits) -> (Tile, usize) {
        let (busy, most_parts) = (
            limits.busy_workgroups,
            (self.depth / LEAST_PART_DEPTH).max(1),
        );
        let area = |tile: Tile| self.tiles(tile) * tile.side * tile.side;
        let suits =
            |tile, parts| 3 * area(tile) <= 4 * area(SMALL) && self.tiles(tile) * parts >= busy;
        let tile = match () {
            () if limits.large_tiles && suits(LARGE, 1) => LARGE,
            () if suits(MEDIUM, most_parts) => MEDIUM,
            () => SMALL,
        };
        let parts = busy.div_ceil(self.tiles(tile)).min(most_parts);
        let part_depth = self.depth.div_ceil(parts).next_multiple_of(STEP);
        (tile, part_depth.clamp(STEP, MOST_PART_DEPTH))
    }
}

/// A kernel whose left side is the rows of `view`.
pub fn of_matrix(view: &View) -> Kernel {
    let mut kernel = Kernel::default();
    kernel.read_quads("left", view, 1);
    kernel.code(include_str!("../shaders/matrix.wgsl"));
    kernel
}

/// Multiplies the left side that `kernel` declares by each matrix of `right`. The rows of `result`,
/// and of the left side, are shared out among those matrices in order.
pub fn multiply(
    planner: &mut Planner,
    mut kernel: Kernel,
    right: &View,
    epilogue: &Epilogue,
    result: &View,
) -> Result<()> {
    if result.is_empty() {
        return Ok(());
    }
    let (batch, &[depth, columns]) = right
        .shape
        .split_last_chunk()
        .expect("a matrix has two axes");
    let batches = batch.iter().product();
    let rows = result.len() / columns / batches;
    let sizes = Sizes {
        batches,
        rows,
        depth,
        columns,
    };
    let (tile, part_depth) = sizes.cut(planner.limits);
    let count = depth.div_ceil(part_depth).max(1);

    kernel.read_quads("right", right, 2);
    kernel.int("batches", batches);
    kernel.int("rows", rows);
    kernel.int("depth", depth);
    kernel.int("part_depth", part_depth);
    kernel.int("row_tiles", rows.div_ceil(tile.side));
    kernel.int("column_tiles", columns.div_ceil(tile.side));
    tile.declare(&mut kernel);
    kernel.code(include_str!("../shaders/product.wgsl"));
    if count == 1 {
        epilogue.declare(&mut kernel, result);
        return planner.dispatch(kernel, sizes.tiles(tile), 2 * tile.side);
    }
    let parts = planner.tensor(DType::F32, &[count, batches * rows, columns])?;
    Epilogue::NONE.declare(&mut kernel, &parts);
    planner.dispatch(kernel, count * sizes.tiles(tile), 2 * tile.side)?;

    let mut kernel = Kernel::default();
    kernel.read_quads("parts", &parts.permute(&[1, 0, 2]), 2);
    kernel.int("count", count);
    epilogue.declare(&mut kernel, result);
    kernel.code(include_str!("../shaders/parts.wgsl"));
    planner.for_each(kernel, batches * rows * columns.div_ceil(4))
}
