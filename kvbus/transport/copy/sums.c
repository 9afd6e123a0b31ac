/* The two sums of checksums.py. All arithmetic is modulo 2^64. */
#include "cursor.h"

#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "words are read as they lie");

typedef uint64_t lanes_t __attribute__((vector_size(32)));

enum { STEP_BYTES = sizeof(lanes_t), STEP_WORDS = STEP_BYTES / 4, AHEAD_BYTES = 1024 };

static inline void add_byte(sums_t *sums, unsigned char byte, uint64_t place) {
    uint64_t share = (uint64_t)byte << (place % 4 * 8);
    sums->plain += share;
    sums->weighted += share * (place / 4);
}

/* A running sum of running sums weighs each step by its distance from the end, with no product. */
static inline void add_steps(sums_t *sums, const char *at, int64_t steps, uint64_t first_word) {
    lanes_t even = {0}, odd = {0}, running = {0}, pairs;
    for (int64_t step = 0; step < steps; step++, at += STEP_BYTES) {
        __builtin_prefetch(at + AHEAD_BYTES);
        memcpy(&pairs, at, STEP_BYTES);
        even += pairs & 0xFFFFFFFF;
        odd += pairs >> 32;
        running += even + odd;
    }
    for (int lane = 0; lane < STEP_WORDS / 2; lane++) {
        uint64_t both = even[lane] + odd[lane], past_end = first_word + STEP_WORDS * steps;
        sums->plain += both;
        sums->weighted += (past_end + 2 * lane) * both + odd[lane] - STEP_WORDS * running[lane];
    }
}

static inline __attribute__((always_inline)) sums_t sum(const span_t *span, const run_t *run,
                                                        int64_t at, int64_t stop) {
    sums_t sums = {0, 0};
    cursor_t from = seek(span, at);
    for (int64_t run_start = 0; at < stop;) {
        for (; at - run_start >= run->bytes; run++) run_start += run->bytes;
        if (from.left == 0) next_piece(&from);
        int64_t bytes = least(least(from.left, stop - at), run->bytes - (at - run_start));
        uint64_t place = (uint64_t)run->place + (at - run_start);
        if (place % 4 == 0 && bytes >= STEP_BYTES) {
            bytes -= bytes % STEP_BYTES;
            add_steps(&sums, from.at, bytes / STEP_BYTES, place / 4);
        } else {
            bytes = 1;
            add_byte(&sums, *from.at, place);
        }
        consume(&from, bytes);
        at += bytes;
    }
    return sums;
}

#if defined(__x86_64__) && !defined(KVBUS_PORTABLE)
__attribute__((target("avx2"), flatten)) static sums_t sum_avx2(const span_t *span,
                                                                const run_t *runs, int64_t start,
                                                                int64_t stop) {
    return sum(span, runs, start, stop);
}

sums_t sum_span(const span_t *span, const run_t *runs, int64_t start, int64_t stop) {
    if (__builtin_cpu_supports("avx2")) return sum_avx2(span, runs, start, stop);
    return sum(span, runs, start, stop);
}
#else
sums_t sum_span(const span_t *span, const run_t *runs, int64_t start, int64_t stop) {
    return sum(span, runs, start, stop);
}
#endif
