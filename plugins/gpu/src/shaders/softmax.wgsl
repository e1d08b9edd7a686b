// Softmax, or its logarithm.

fn whole_row(row: Row) {
    var most = -infinity();
    for (var entry = row.lane; entry < p.len; entry += LANES) {
        most = greatest(most, element(row, entry));
    }
    most = across_lanes(row, most, true);
    var sum = 0.0;
    for (var entry = row.lane; entry < p.len; entry += LANES) {
        sum += exp(element(row, entry) - most);
    }
    sum = across_lanes(row, sum, false);

    // Then the whole row is NaN, as when every score is masked by minus infinity.
    let is_undefined = magnitude_bits(most) >= 0x7f800000u;
    let undefined = select(from_bits(0x7fc00000u), 0.0, NAN_IS_ZERO);
    let start = result_at(row.number);
    for (var entry = row.lane; entry < p.len && row.is_real; entry += LANES) {
        let shifted = element(row, entry) - most;
        let value = select(exp(shifted) / sum, shifted - log(sum), IS_LOG);
        result[start + entry * p.result_0] = select(value, undefined, is_undefined);
    }
}
