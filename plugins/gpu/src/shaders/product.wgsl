// A batch of matrix products, or one part of the depth of each.
//
// A workgroup computes a SIDE x SIDE tile. It walks the depth 16 at a time, through workgroup
// memory, and fetches the next step into registers while it multiplies this one. Threads stand
// ACROSS wide and DOWN high, and each keeps its sums in registers: `accumulate` and `store_sums`
// are written out for the tile's size, since not every driver unrolls loops.

const STEP = 16;
const QUADS = SIDE / 4;

// SIDE rows of 4 quads, and STEP rows of QUADS. Each thread fills two quads of each.
var<workgroup> left_tile: array<vec4f, 2 * THREADS>;
var<workgroup> right_tile: array<vec4f, 2 * THREADS>;

fn right_quad(start: i32, k: i32, end: i32, column: i32) -> vec4f {
    return right_get(start + k * p.right_0, select(0, p.columns - column, k < end));
}

fn store(matrix: i32, row: i32, column: i32, sums: vec4f) {
    if row < p.rows && column < p.columns {
        finish(matrix * p.rows + row, column, sums);
    }
}

fn work(group: i32, thread: i32) {
    let first_column = group % p.column_tiles * SIDE;
    let first_row = group / p.column_tiles % p.row_tiles * SIDE;
    let matrix = group / (p.column_tiles * p.row_tiles);
    let batch = matrix % p.batches;
    let start = matrix / p.batches * p.part_depth;
    let end = min(start + p.part_depth, p.depth);

    // A row past the last repeats it, and its sums are not stored.
    let row = first_row + thread / 4;
    let upper = left_row(batch * p.rows + min(row, p.rows - 1));
    let lower = left_row(batch * p.rows + min(row + SIDE / 2, p.rows - 1));
    let column = first_column + thread % QUADS * 4;
    let right_start = right_at(batch) + column * p.right_1;
    let x = thread % ACROSS;
    let y = thread / ACROSS;

    for (var k = start; k < end + STEP; k += STEP) {
        let left_k = k + thread % 4 * 4;
        let right_k = k + thread / QUADS;
        let left_upper = left_quad(upper, left_k, end - left_k);
        let left_lower = left_quad(lower, left_k, end - left_k);
        let right_upper = right_quad(right_start, right_k, end, column);
        let right_lower = right_quad(right_start, right_k + STEP / 2, end, column);
        if k > start {
            for (var quad = 0; quad < STEP / 4; quad++) {
                accumulate(y * 4 + quad, quad * 4 * QUADS + x);
            }
        }
        workgroupBarrier();
        left_tile[thread] = left_upper;
        left_tile[thread + THREADS] = left_lower;
        right_tile[thread] = right_upper;
        right_tile[thread + THREADS] = right_lower;
        workgroupBarrier();
    }
    store_sums(matrix, first_row + y, first_column + x * 4);
}
