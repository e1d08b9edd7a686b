// Kernels in which LANES threads share a row of `input`, and a workgroup takes several rows.

const ROWS = THREADS / LANES;

// Threads that are neighbours read elements that are.
const LANE_STEP = select(ROWS, 1, ROW_IS_DENSE);

var<workgroup> shares: array<f32, THREADS>;

// `start` is where it lies in `input`. One that is not real only keeps the others' barriers.
struct Row { number: i32, start: i32, lane: i32, thread: i32, is_real: bool }

fn work(group: i32, thread: i32) {
    let wanted = group * ROWS + select(thread % ROWS, thread / LANES, ROW_IS_DENSE);
    let number = min(wanted, p.rows - 1);
    whole_row(Row(number, input_at(number), thread / LANE_STEP % LANES, thread, wanted < p.rows));
}

fn element(row: Row, entry: i32) -> f32 { return input[row.start + entry * p.input_0]; }

fn merge(a: f32, b: f32, is_max: bool) -> f32 { return select(a + b, greatest(a, b), is_max); }

// The sum or the greatest of what each lane of a row has. Every lane gets it.
fn across_lanes(row: Row, share: f32, is_max: bool) -> f32 {
    workgroupBarrier();
    shares[row.thread] = share;
    for (var reach = LANES / 2; reach > 0; reach /= 2) {
        workgroupBarrier();
        if row.lane < reach {
            let other = shares[row.thread + reach * LANE_STEP];
            shares[row.thread] = merge(shares[row.thread], other, is_max);
        }
    }
    workgroupBarrier();
    return shares[row.thread - row.lane * LANE_STEP];
}
