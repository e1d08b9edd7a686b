// The left side of a product, when it is a matrix.

fn left_row(row: i32) -> i32 { return left_at(row); }

fn left_quad(row: i32, k: i32, count: i32) -> vec4f { return left_get(row + k * p.left_0, count); }
