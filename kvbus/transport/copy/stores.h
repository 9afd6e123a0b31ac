/* Copies between two cursors. Non-temporal stores skip the read of each target line. */
#ifndef KVBUS_STORES_H
#define KVBUS_STORES_H

#include "cursor.h"

#include <string.h>

enum {
    MIN_STREAMED_BYTES = 256,
    FLAT_AHEAD_BYTES = 1024,
    PAGE_BYTES = 4096,
    JUST_PAST_BYTES = 256,
    STRANDS = 4, /* a core reads several places at once faster than one */
};

/* ---- Lines ---- */

/* Whole cache lines to copy. Unless `later` is NULL, as many are prefetched from there
 * meanwhile. */
typedef struct {
    char *to;
    const char *from, *later;
    int64_t bytes;
} lines_t;

static inline lines_t lines_after(lines_t l, int64_t done) {
    return (lines_t){l.to + done, l.from + done, l.later ? l.later + done : NULL, l.bytes - done};
}

/* Whether to copy backward, to avoid 4K aliasing: a load waits for a recent store at the same
 * offset of another page, which halves a forward copy's speed if the target's offset is just past
 * the source's. That is common: NumPy's and torch's arrays start 16 and 64 bytes into a page, and a
 * ring at 0. */
static inline bool goes_backward(lines_t l) {
    return ((uintptr_t)l.to - (uintptr_t)l.from - 1) % PAGE_BYTES < JUST_PAST_BYTES;
}

typedef void line_mover_t(char *to, const char *from);

/* Moves the first `bytes` of each, a line of each in turn. `count` is 1 or STRANDS. */
__attribute__((always_inline)) static inline void move_lines(line_mover_t *move, const lines_t *each,
                                                             int count, int64_t bytes) {
    if (count == 1) {
        lines_t l = *each;
        for (int64_t done = 0; done < bytes; done += LINE_BYTES) {
            int64_t line = goes_backward(l) ? bytes - LINE_BYTES - done : done;
            if (l.later) __builtin_prefetch(l.later + done);
            move(l.to + line, l.from + line);
        }
        return;
    }
    for (int64_t done = 0; done < bytes; done += LINE_BYTES) {
        for (const lines_t *l = each; l < each + STRANDS; l++) {
            if (l->later) __builtin_prefetch(l->later + done);
            move(l->to + done, l->from + done);
        }
    }
}

static inline void copy_line(char *to, const char *from) { memcpy(to, from, LINE_BYTES); }

static void copy_lines(const lines_t *each, int count, int64_t bytes) {
    if (count == 1 && !each->later)
        memcpy(each->to, each->from, bytes);
    else
        move_lines(copy_line, each, count, bytes);
}

#if defined(__x86_64__) && !defined(KVBUS_PORTABLE)
#include <immintrin.h>

static inline void stream_line_sse2(char *to, const char *from) {
    for (int i = 0; i < LINE_BYTES; i += 16)
        _mm_stream_si128((__m128i *)(to + i), _mm_loadu_si128((const __m128i *)(from + i)));
}

__attribute__((target("avx2"))) static inline void stream_line_avx2(char *to, const char *from) {
    __m256i low = _mm256_loadu_si256((const __m256i *)from);
    __m256i high = _mm256_loadu_si256((const __m256i *)(from + 32));
    _mm256_stream_si256((__m256i *)to, low);
    _mm256_stream_si256((__m256i *)(to + 32), high);
}

static void stream_sse2(const lines_t *each, int count, int64_t bytes) {
    move_lines(stream_line_sse2, each, count, bytes);
}

__attribute__((target("avx2"))) static void stream_avx2(const lines_t *each, int count,
                                                        int64_t bytes) {
    move_lines(stream_line_avx2, each, count, bytes);
}

static inline int widest_stores_here(void) { return __builtin_cpu_supports("avx2") ? 2 : 1; }

static inline void store_lines(const lines_t *each, int count, int64_t bytes, int stores) {
    (stores == 0 ? copy_lines : stores == 1 ? stream_sse2 : stream_avx2)(each, count, bytes);
}

/* Non-temporal stores are unordered until this. */
static inline void publish_stores(void) { _mm_sfence(); }
#else
static inline int widest_stores_here(void) { return 0; }

static inline void store_lines(const lines_t *each, int count, int64_t bytes, int stores) {
    (void)stores;
    copy_lines(each, count, bytes);
}

static inline void publish_stores(void) {}
#endif

/* ---- Fragments ---- */

/* A strand is one sequential share of a copy, with `bytes` to go. A core interleaves several. */
typedef struct {
    cursor_t to, from;
    const char *later;
    int64_t bytes;
} strand_t;

static inline strand_t strand(cursor_t to, cursor_t from, int64_t bytes) {
    return (strand_t){to, from, from.span ? NULL : from.at + FLAT_AHEAD_BYTES, bytes};
}

/* Advances a target cursor. If the fragment four pages ahead is unaligned, it prefetches both its
 * ends, since a partly written cache line must be read first. */
static inline void next_target(cursor_t *to) {
    next_fragment(to);
    const char *later = pages_on(to, 4);
    if (later && (uintptr_t)later % LINE_BYTES) {
        __builtin_prefetch(later, 1);
        __builtin_prefetch(later + to->left - 1, 1);
    }
}

/* Consumes the bytes that are contiguous on both sides. It copies their unaligned ends, and returns
 * the whole lines between for the caller to store. */
__attribute__((always_inline)) static inline lines_t next_lines(strand_t *s) {
    if (s->bytes == 0) return (lines_t){0};
    if (s->to.left == 0) next_target(&s->to);
    if (s->from.left == 0) s->later = next_source(&s->from);
    int64_t step = least(s->bytes, least(s->to.left, s->from.left));
    lines_t l = {s->to.at, s->from.at, s->later, step};
    consume(&s->to, step);
    consume(&s->from, step);
    if (s->later) s->later += step;
    s->bytes -= step;

    int64_t head = step < MIN_STREAMED_BYTES ? step : (int64_t)(-(uintptr_t)l.to % LINE_BYTES);
    int64_t tail = (step - head) % LINE_BYTES;
    if (head) memcpy(l.to, l.from, head);
    l.bytes -= tail;
    if (tail) memcpy(l.to + l.bytes, l.from + l.bytes, tail);
    return lines_after(l, head);
}

static inline void copy_strand(strand_t *s, int stores) {
    while (s->bytes > 0) {
        lines_t l = next_lines(s);
        if (l.bytes) store_lines(&l, 1, l.bytes, stores);
    }
    if (stores) publish_stores();
}

/* Copies STRANDS strands in step, which is faster for a source that is not in the cache. */
static inline void copy_strands(strand_t strands[STRANDS], int stores) {
    for (int64_t left = 1; left > 0;) {
        lines_t each[STRANDS];
        int64_t abreast = INT64_MAX;
        left = 0;
        for (int i = 0; i < STRANDS; i++) {
            each[i] = next_lines(&strands[i]);
            abreast = least(abreast, goes_backward(each[i]) ? 0 : each[i].bytes);
            left += strands[i].bytes;
        }
        if (abreast) store_lines(each, STRANDS, abreast, stores);
        for (int i = 0; i < STRANDS; i++) {
            if (each[i].bytes == abreast) continue;
            lines_t rest = lines_after(each[i], abreast);
            store_lines(&rest, 1, rest.bytes, stores);
        }
    }
    if (stores) publish_stores();
}

#endif
