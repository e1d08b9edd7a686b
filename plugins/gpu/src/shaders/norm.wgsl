// Gives each row a mean of 0 and a variance of 1, and then a scale and a shift. The variance has a
// pass of its own, since the mean of squares loses it beside a large mean.

fn whole_row(row: Row) {
    var mean = 0.0;
    if CENTRES {
        for (var entry = row.lane; entry < p.len; entry += LANES) {
            mean += element(row, entry);
        }
        mean = across_lanes(row, mean, false) / f32(p.len);
    }
    var squares = 0.0;
    for (var entry = row.lane; entry < p.len; entry += LANES) {
        let centred = element(row, entry) - mean;
        squares += centred * centred;
    }
    let factor = inverseSqrt(across_lanes(row, squares, false) / f32(p.len) + p.epsilon);

    let starts = vec3(result_at(row.number), scale_at(row.number), shift_at(row.number));
    for (var entry = row.lane; entry < p.len && row.is_real; entry += LANES) {
        let at = starts + entry * vec3(p.result_0, p.scale_0, p.shift_0);
        result[at.x] = (element(row, entry) - mean) * factor * scale[at.y] + shift[at.z];
    }
}
