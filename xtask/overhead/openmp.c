/* OpenMP's side of `cargo xtask compare loops`. It calls the same body as the others. */
#include <omp.h>
#include <stddef.h>

typedef void (*Body)(const void *context, size_t start, size_t end);

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

/* One range for each thread, of whole cache lines. */
void ranges(size_t units, size_t block, Body body, const void *context) {
    (void)block;
#pragma omp parallel
    {
        size_t threads = omp_get_num_threads(), thread = omp_get_thread_num();
        size_t each = ((units + threads - 1) / threads + 15) / 16 * 16;
        body(context, least(thread * each, units), least((thread + 1) * each, units));
    }
}

void blocks_static(size_t units, size_t block, Body body, const void *context) {
#pragma omp parallel for schedule(static) if (units > block)
    for (size_t start = 0; start < units; start += block)
        body(context, start, least(start + block, units));
}

void blocks_dynamic(size_t units, size_t block, Body body, const void *context) {
#pragma omp parallel for schedule(dynamic) if (units > block)
    for (size_t start = 0; start < units; start += block)
        body(context, start, least(start + block, units));
}
