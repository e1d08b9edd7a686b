// Pooling and depthwise convolution: a thread takes four channels of one output pixel.

fn item(index: i32) {
    let quads = (p.channels + 3) / 4;
    let position = index / quads;
    let channel = index % quads * 4;
    let window = window_of(position);
    var total = vec4f(p.initial);
    var taps = 0;
    for (var row = 0; row < p.kernel_y; row++) {
        let y = window.top + row * p.dilation_y;
        for (var column = 0; column < p.kernel_x; column++) {
            let x = window.left + column * p.dilation_x;
            if is_inside(y, x) {
                let values = pixel(window, y, x, channel, p.channels - channel);
                total = combine(total, values, row, column, channel);
            }
            taps += i32(counts(y, x));
        }
    }
    finish(position, channel, select(total, total / f32(taps), IS_MEAN));
}

// Whether a tap counts towards a mean.
fn counts(y: i32, x: i32) -> bool {
    return y >= p.from_y && y < p.to_y && x >= p.from_x && x < p.to_x;
}
