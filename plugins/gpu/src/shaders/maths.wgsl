// Functions of floats that WGSL lacks, or defines for only some arguments.

fn bounded(x: f32, least: f32, most: f32) -> f32 {
    let raised = select(x, least, x < least);
    return select(raised, most, raised > most);
}

// Vulkan lets a quotient be 2.5 units off in the last place. A whole one is made exact, since a
// `Floor` or a `Cast` would turn that into an error of 1.
fn quotient(a: f32, b: f32) -> f32 {
    let rough = a / b;
    let whole = round(rough);
    return select(rough, whole, whole * b == a);
}

fn sigmoid(x: f32) -> f32 { return 1.0 / (1.0 + exp(-x)); }

fn softplus(x: f32) -> f32 { return max(x, 0.0) + log(1.0 + exp(-abs(x))); }

// Some drivers divide one overflowed exponential by another.
fn safe_tanh(x: f32) -> f32 { return tanh(bounded(x, -10.0, 10.0)); }

// Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7.
fn erf(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.3275911 * abs(x));
    let high = 1.421413741 + t * (-1.453152027 + t * 1.061405429);
    let series = t * (0.254829592 + t * (-0.284496736 + t * high));
    return sign(x) * (1.0 - series * exp(-x * x));
}

fn power(base: f32, exponent: f32) -> f32 {
    if exponent == 0.0 || base == 1.0 { return 1.0; }
    if is_nan(base) || is_nan(exponent) { return base + exponent; }
    if exponent == 2.0 { return base * base; }
    if base == 0.0 { return select(0.0, infinity(), exponent < 0.0); }
    let size = pow(abs(base), exponent);
    if base > 0.0 { return size; }
    if floor(exponent) != exponent { return from_bits(0x7fc00000u); }
    return select(-size, size, fract(0.5 * exponent) == 0.0);
}
