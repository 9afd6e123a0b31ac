/* A cursor that walks a span, one fragment at a time. A cursor sees one side of a copy, so its
 * fragments are contiguous on that side; stores.h cuts them to what is contiguous on both. */
#ifndef KVBUS_CURSOR_H
#define KVBUS_CURSOR_H

#include "loop.h"

enum {
    LINE_BYTES = 64,
    /* A short fragment is prefetched whole. Of a longer one only START_BYTES are, since the
     * hardware prefetcher follows on from there. */
    SHORT_FRAGMENT_BYTES = 8192,
    START_BYTES = 512,
};

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

typedef struct {
    const span_t *span;
    const route_t *route;
    int64_t parts, part_bytes; /* the fragments in one row, once adjacent heads are merged */
    bool rows_adjacent;
    int64_t rows_left, page, row, part; /* where the next fragment starts */
    char *at;                           /* what is left of the current fragment */
    int64_t left;
} cursor_t;

static inline void enter_route(cursor_t *c, const route_t *route, int64_t skipped_rows) {
    const span_t *span = c->span;
    bool heads_adjacent = route->heads == 1 || route->head_stride == route->item_bytes;
    c->route = route;
    c->parts = heads_adjacent ? 1 : route->heads;
    c->part_bytes = route->item_bytes * (heads_adjacent ? route->heads : 1);
    c->rows_adjacent = heads_adjacent && route->row_stride == c->part_bytes;
    c->rows_left = span->rows - skipped_rows;
    c->page = (span->first_row + skipped_rows) / span->page_rows;
    c->row = (span->first_row + skipped_rows) % span->page_rows;
    c->part = 0;
}

/* Advances to the next fragment. The caller must know that the span has one. */
static inline void next_fragment(cursor_t *c) {
    if (c->rows_left == 0) enter_route(c, c->route + 1, 0);
    const route_t *route = c->route;
    c->at = (char *)(route->address + c->span->pages[c->page] * route->page_stride +
                     c->row * route->row_stride + c->part * route->head_stride);
    int64_t rows = c->rows_adjacent ? least(c->rows_left, c->span->page_rows - c->row) : 1;
    c->left = rows * c->part_bytes;
    if (++c->part < c->parts) return;
    c->part = 0;
    c->rows_left -= rows;
    c->row += rows;
    if (c->row == c->span->page_rows) {
        c->row = 0;
        c->page++;
    }
}

/* The next fragment's address, had it lain `pages` list entries later. NULL near a route's end. */
static inline const char *pages_on(const cursor_t *c, int64_t pages) {
    if (c->rows_left <= (pages + 1) * c->span->page_rows) return NULL;
    const route_t *route = c->route;
    return (char *)(route->address + c->span->pages[c->page + pages] * route->page_stride +
                    c->row * route->row_stride + c->part * route->head_stride);
}

/* Advances a source cursor and prefetches two pages ahead, since the hardware can't predict
 * scattered pages. For a short fragment it returns that address, for the copy to prefetch the
 * rest. */
static inline const char *next_source(cursor_t *from) {
    next_fragment(from);
    const char *later = pages_on(from, 2);
    if (!later) return NULL;
    if (from->left <= SHORT_FRAGMENT_BYTES) {
        __builtin_prefetch(later);
        return later;
    }
    for (int64_t i = 0; i < START_BYTES; i += LINE_BYTES) __builtin_prefetch(later + i);
    return NULL;
}

static inline void consume(cursor_t *c, int64_t bytes) {
    c->at += bytes;
    c->left -= bytes;
}

/* A cursor at `offset`, which must lie inside the span. */
static inline cursor_t seek(const span_t *span, int64_t offset) {
    const route_t *route = span->routes;
    for (; offset >= span->rows * route->heads * route->item_bytes; route++)
        offset -= span->rows * route->heads * route->item_bytes;
    int64_t row_bytes = route->heads * route->item_bytes;
    cursor_t c = {.span = span};
    enter_route(&c, route, offset / row_bytes);
    c.part = offset % row_bytes / c.part_bytes;
    next_fragment(&c);
    consume(&c, offset % c.part_bytes);
    return c;
}

static inline void skip(cursor_t *c, int64_t bytes) {
    while (bytes > c->left) {
        bytes -= c->left;
        next_fragment(c);
    }
    consume(c, bytes);
}

/* A cursor over plain memory. It must not be asked for more than `bytes`. */
static inline cursor_t flat(char *memory, int64_t bytes) { return (cursor_t){.at = memory, .left = bytes}; }

#endif
