// A thread for each item.

fn work(group: i32, thread: i32) {
    let index = group * THREADS + thread;
    if index < p.items {
        item(index);
    }
}
