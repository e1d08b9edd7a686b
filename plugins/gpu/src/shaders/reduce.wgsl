// The sum or the greatest of a `term` of each element.

fn whole_row(row: Row) {
    var share = select(0.0, -infinity(), IS_MAX);
    for (var entry = row.lane; entry < p.len; entry += LANES) {
        share = merge(share, term(element(row, entry)), IS_MAX);
    }
    let total = across_lanes(row, share, IS_MAX);
    if row.is_real && row.lane == 0 {
        result[result_at(row.number)] = conclude(total);
    }
}
