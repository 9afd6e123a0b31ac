/* The two sums of checksums.py. All arithmetic is modulo 2^64. */
#include "cursor.h"

#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "words are read as they lie");

typedef uint64_t lanes_t __attribute__((vector_size(32)));

enum { LANE_WORDS = sizeof(lanes_t) / 4, LINE_WORDS = LINE_BYTES / 4 };

static inline void add_byte(sums_t *sums, unsigned char byte, uint64_t place) {
    uint64_t share = (uint64_t)byte << (place % 4 * 8);
    sums->plain += share;
    sums->weighted += share * (place / 4);
}

static inline void add_words(sums_t *sums, const char *at, int64_t count, uint64_t first_word) {
    for (int64_t i = 0; i < count; i++) {
        uint32_t word;
        memcpy(&word, at + 4 * i, 4);
        sums->plain += word;
        sums->weighted += word * (first_word + i);
    }
}

/* Vector sums of 32-bit words. Each 64-bit lane adds two words as one number into `pairs`, and the
 * odd word alone into `odd`. `words` recovers the sum of all words from the two. */
typedef struct {
    lanes_t pairs, odd;
} lane_sums_t;

static inline uint64_t words(const lane_sums_t *sums, int lane) {
    return sums->pairs[lane] - (sums->odd[lane] << 32) + sums->odd[lane];
}

/* A running sum of running sums weighs each line by its distance from the end, with no product. */
static inline void add_lines(sums_t *sums, const char *at, int64_t lines, uint64_t first_word,
                             const char *later) {
    lane_sums_t halves[2] = {0}, running = {0};
    for (int64_t i = 0; i < lines * LINE_BYTES; i += LINE_BYTES) {
        if (later) __builtin_prefetch(later + i);
        for (int half = 0; half < 2; half++) {
            lanes_t pairs;
            memcpy(&pairs, at + i + half * sizeof pairs, sizeof pairs);
            halves[half].pairs += pairs;
            halves[half].odd += pairs >> 32;
        }
        running.pairs += halves[0].pairs + halves[1].pairs;
        running.odd += halves[0].odd + halves[1].odd;
    }
    uint64_t past_end = first_word + LINE_WORDS * lines;
    for (int lane = 0; lane < LANE_WORDS / 2; lane++) {
        for (int half = 0; half < 2; half++) {
            uint64_t both = words(&halves[half], lane);
            sums->plain += both;
            sums->weighted += (past_end + half * LANE_WORDS + 2 * lane) * both + halves[half].odd[lane];
        }
        sums->weighted -= LINE_WORDS * words(&running, lane);
    }
}

static inline __attribute__((always_inline)) sums_t sum(const span_t *span,
                                                        const placement_t *placed,
                                                        int64_t at, int64_t stop) {
    sums_t sums = {0, 0};
    cursor_t from = seek(span, at);
    const char *later = NULL;
    for (int64_t placed_start = 0; at < stop;) {
        for (; at - placed_start >= placed->bytes; placed++) placed_start += placed->bytes;
        if (from.left == 0) later = next_source(&from);
        int64_t bytes = least(least(from.left, stop - at), placed->bytes - (at - placed_start));
        uint64_t place = (uint64_t)placed->place + (at - placed_start);
        if (place % 4 == 0 && bytes >= LINE_BYTES) {
            bytes -= bytes % LINE_BYTES;
            add_lines(&sums, from.at, bytes / LINE_BYTES, place / 4, later);
        } else if (place % 4 == 0 && bytes >= 4) {
            bytes -= bytes % 4;
            add_words(&sums, from.at, bytes / 4, place / 4);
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
                                                                const placement_t *placements,
                                                                int64_t start, int64_t stop) {
    return sum(span, placements, start, stop);
}

sums_t sum_span(const span_t *span, const placement_t *placements, int64_t start, int64_t stop) {
    if (__builtin_cpu_supports("avx2")) return sum_avx2(span, placements, start, stop);
    return sum(span, placements, start, stop);
}
#else
sums_t sum_span(const span_t *span, const placement_t *placements, int64_t start, int64_t stop) {
    return sum(span, placements, start, stop);
}
#endif
