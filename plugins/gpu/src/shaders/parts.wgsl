// Adds up a product whose depth was cut into parts.

fn item(index: i32) {
    let quads = (p.columns + 3) / 4;
    let row = index / quads;
    let column = index % quads * 4;
    var sums = vec4f();
    for (var part = 0; part < p.count; part++) {
        let at = parts_at(row) + part * p.parts_0 + column * p.parts_1;
        sums += parts_get(at, p.columns - column);
    }
    finish(row, column, sums);
}
