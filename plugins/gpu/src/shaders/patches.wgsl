// The left side of a product, when it is a convolution's input. A row is the patch under one
// output pixel, with channels innermost. That matrix is never made.

fn left_row(row: i32) -> Window { return window_of(row); }

// Up to `count` channels of the pixel in which entry `k` of a patch lies.
fn channels_from(window: Window, k: i32, count: i32) -> vec4f {
    let tap = k / p.channels;
    let y = window.top + tap / p.kernel_x * p.dilation_y;
    let x = window.left + tap % p.kernel_x * p.dilation_x;
    return pixel(window, y, x, k - tap * p.channels, select(0, count, is_inside(y, x)));
}

fn left_quad(window: Window, k: i32, count: i32) -> vec4f {
    if QUAD_IS_ONE_PIXEL {
        return channels_from(window, k, count);
    }
    return vec4f(
        channels_from(window, k, min(count, 1)).x,
        channels_from(window, k + 1, min(count - 1, 1)).x,
        channels_from(window, k + 2, min(count - 2, 1)).x,
        channels_from(window, k + 3, min(count - 3, 1)).x,
    );
}
