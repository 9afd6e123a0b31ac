/* The copy loop: walks page lists and strides, and moves the bytes. No Python here. */
#ifndef KVBUS_LOOP_H
#define KVBUS_LOOP_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* One row of a span's table. */
typedef struct {
    int64_t address, page_stride, row_stride, head_stride, heads, item_bytes;
} route_t;

/* Scattered memory, read as one string of bytes: by route, then row, then head. */
typedef struct {
    const route_t *routes;
    const int64_t *pages;
    int64_t route_count, page_rows, first_row, rows;
} span_t;

/* One end of a ring of slots in shared memory. A byte on its socket hands a slot over, and a byte
 * back returns it. `at` is the next offset of the span that passes through this ring. */
typedef struct {
    int64_t fd, used, returned, at;
} ring_t;

/* Rings that take a span's slots in turn, each on a thread of its own. */
typedef struct {
    ring_t *each;
    char *memory;
    int64_t count, slots, slot_bytes; /* `slots` in each ring */
} rings_t;

enum { MAX_THREADS = 16 };

/* How to store: 0 is plain stores, and each higher number a wider non-temporal store. */
int widest_stores(void);

void copy_span(const span_t *target, const span_t *source, int64_t start, int64_t stop,
               int threads, int stores);

/* The next `bytes` of a span have their places from `place` on. See checksums.py. */
typedef struct {
    int64_t bytes, place;
} placement_t;

typedef struct {
    uint64_t plain, weighted;
} sums_t;

/* The placements cover at least `stop` bytes. */
sums_t sum_span(const span_t *span, const placement_t *placements, int64_t start, int64_t stop);

/* Waits for at least one byte, however long. Returns how many came, or -errno. */
int64_t read_some(int fd, char *data, int64_t at_most);

/* Each of these moves bytes [start, stop) of the span until they are done or its turn is over.
 * It returns how far it got, or -errno. */
int64_t send_span(int fd, const span_t *span, int64_t start, int64_t stop);
int64_t receive_span(int fd, const span_t *span, int64_t start, int64_t stop, int stores);

/* Likewise, but each ring goes on from where it is. They return how far the slowest got. */
int64_t ring_put(const rings_t *rings, const span_t *span, int64_t stop);
int64_t ring_take(const rings_t *rings, const span_t *span, int64_t stop, int stores);

#endif
