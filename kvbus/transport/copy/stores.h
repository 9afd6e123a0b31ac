/* Copies between two cursors. Non-temporal stores skip the read of each target line. */
#ifndef KVBUS_STORES_H
#define KVBUS_STORES_H

#include "cursor.h"

#include <string.h>

enum { MIN_STREAMED_BYTES = 256, FLAT_AHEAD_BYTES = 1024 };

/* Each of these copies whole lines, and asks for as many at `later`, unless that is NULL. */

static inline void copy_lines(char *to, const char *from, int64_t bytes, const char *later) {
    if (!later) {
        memcpy(to, from, bytes);
        return;
    }
    for (int64_t i = 0; i < bytes; i += LINE_BYTES) {
        __builtin_prefetch(later + i);
        memcpy(to + i, from + i, LINE_BYTES);
    }
}

#if defined(__x86_64__) && !defined(KVBUS_PORTABLE)
#include <immintrin.h>

enum { PAGE_BYTES = 4096, JUST_PAST_BYTES = 256 };

/* The line to copy after `done` bytes. A load waits for a recent store at the same offset of another
 * page, which halves a forward copy's speed if the target's offset is just past the source's. That
 * is common: NumPy's and torch's arrays start 16 and 64 bytes into a page, and a ring at 0. */
static inline int64_t next_line(const char *to, const char *from, int64_t bytes, int64_t done) {
    bool backward = ((uintptr_t)to - (uintptr_t)from - 1) % PAGE_BYTES < JUST_PAST_BYTES;
    return backward ? bytes - LINE_BYTES - done : done;
}

static void stream_sse2(char *to, const char *from, int64_t bytes, const char *later) {
    for (int64_t done = 0; done < bytes; done += LINE_BYTES) {
        if (later) __builtin_prefetch(later + done);
        int64_t line = next_line(to, from, bytes, done);
        for (int64_t i = line; i < line + LINE_BYTES; i += 16)
            _mm_stream_si128((__m128i *)(to + i), _mm_loadu_si128((const __m128i *)(from + i)));
    }
}

__attribute__((target("avx2"))) static void stream_avx2(char *to, const char *from, int64_t bytes,
                                                        const char *later) {
    for (int64_t done = 0; done < bytes; done += LINE_BYTES) {
        if (later) __builtin_prefetch(later + done);
        int64_t line = next_line(to, from, bytes, done);
        __m256i low = _mm256_loadu_si256((const __m256i *)(from + line));
        __m256i high = _mm256_loadu_si256((const __m256i *)(from + line + 32));
        _mm256_stream_si256((__m256i *)(to + line), low);
        _mm256_stream_si256((__m256i *)(to + line + 32), high);
    }
}

static inline int widest_stores_here(void) { return __builtin_cpu_supports("avx2") ? 2 : 1; }

static inline void store_lines(char *to, const char *from, int64_t bytes, const char *later,
                               int stores) {
    (stores == 0 ? copy_lines : stores == 1 ? stream_sse2 : stream_avx2)(to, from, bytes, later);
}

/* Non-temporal stores are unordered until this. */
static inline void publish_stores(void) { _mm_sfence(); }
#else
static inline int widest_stores_here(void) { return 0; }

static inline void store_lines(char *to, const char *from, int64_t bytes, const char *later,
                               int stores) {
    (void)stores;
    copy_lines(to, from, bytes, later);
}

static inline void publish_stores(void) {}
#endif

static inline void store(char *to, const char *from, int64_t bytes, const char *later, int stores) {
    if (bytes < MIN_STREAMED_BYTES) {
        memcpy(to, from, bytes);
        return;
    }
    int64_t head = -(uintptr_t)to % LINE_BYTES;
    int64_t tail = (bytes - head) % LINE_BYTES;
    if (head) memcpy(to, from, head);
    store_lines(to + head, from + head, bytes - head - tail, later ? later + head : NULL, stores);
    if (tail) memcpy(to + bytes - tail, from + bytes - tail, tail);
}

/* A piece's ragged ends are read before they are written, and its page must be looked up. */
static inline void next_target(cursor_t *to) {
    next_piece(to);
    const char *later = pages_on(to, 4);
    if (later && (uintptr_t)later % LINE_BYTES) {
        __builtin_prefetch(later, 1);
        __builtin_prefetch(later + to->left - 1, 1);
    }
}

static inline void copy_pieces(cursor_t *to, cursor_t *from, int64_t bytes, int stores) {
    for (const char *later = from->span ? NULL : from->at + FLAT_AHEAD_BYTES; bytes > 0;) {
        if (to->left == 0) next_target(to);
        if (from->left == 0) later = next_source(from);
        int64_t step = least(bytes, least(to->left, from->left));
        store(to->at, from->at, step, later, stores);
        consume(to, step);
        consume(from, step);
        if (later) later += step;
        bytes -= step;
    }
    if (stores) publish_stores();
}

#endif
