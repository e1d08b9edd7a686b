// Where the window of an output pixel lies on `images`, whose last axes are y, x and channel.

struct Window { image: i32, top: i32, left: i32 }

fn window_of(position: i32) -> Window {
    let line = position / p.output_x;
    return Window(
        images_at(line / p.output_y),
        line % p.output_y * p.stride_y - p.pad_y,
        position % p.output_x * p.stride_x - p.pad_x,
    );
}

fn is_inside(y: i32, x: i32) -> bool { return u32(y) < u32(p.input_y) && u32(x) < u32(p.input_x); }

fn pixel(window: Window, y: i32, x: i32, channel: i32, count: i32) -> vec4f {
    return images_get(window.image + y * p.images_0 + x * p.images_1 + channel * p.images_2, count);
}
