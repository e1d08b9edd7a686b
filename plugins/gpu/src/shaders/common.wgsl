// The entry of every kernel. The grid has two axes only because an adapter limits each.

@group(0) @binding(0) var<uniform> p: Parameters;

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let group = i32(id.y * grid.x + id.x);
    if group < p.groups {
        work(group, i32(thread));
    }
}

// WGSL has no constants that are not finite, and lets a compiler assume that `x == x`.
fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }
fn infinity() -> f32 { return from_bits(0x7f800000u); }
fn magnitude_bits(x: f32) -> u32 { return bitcast<u32>(x) & 0x7fffffffu; }
fn is_nan(x: f32) -> bool { return magnitude_bits(x) > 0x7f800000u; }

// Unlike `max`, it keeps a NaN.
fn greatest(a: f32, b: f32) -> f32 { return select(b, a, a > b || is_nan(a)); }
