// Copies each element from where its indices say. `offset` spells out the indexed axes.

// A negative index counts from the end.
fn checked(index: i32, size: i32) -> i32 {
    let resolved = select(index, index + size, index < 0);
    if u32(resolved) >= u32(size) {
        flag[0] = p.fault;
        return 0;
    }
    return resolved;
}

fn item(index: i32) {
    result[result_at(index)] = data[data_at(index) + offset(indices_at(index))];
}
