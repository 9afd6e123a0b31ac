#define _GNU_SOURCE
#include "stores.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <time.h>

enum {
    TURN_MS = 20, /* bounds how long a revoked room waits for its writer to leave */
    BLOCK_BYTES = 512 << 10, /* what a copying thread claims at a time */
    MIN_STRANDED_BYTES = 256 << 10,
    MAX_IOVECS = 1024,
    SYSCALL_BYTES = 1 << 20,
    BOUNCE_BYTES = 256 << 10,
};

int widest_stores(void) { return widest_stores_here(); }

static int64_t now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000) + now.tv_nsec / 1000000;
}

/* ---- Threads ---- */

typedef void *work_t(void *job);

/* Keeps a new thread off the caller's CPU, where the kernel might otherwise queue it behind the
 * caller for the whole copy. */
static void keep_off_this_cpu(pthread_attr_t *attributes) {
    cpu_set_t others;
    int here = sched_getcpu();
    if (here >= 0 && sched_getaffinity(0, sizeof others, &others) == 0 && CPU_COUNT(&others) > 1) {
        CPU_CLR(here, &others);
        pthread_attr_setaffinity_np(attributes, sizeof others, &others);
    }
}

/* Runs `work` on up to `threads` threads, this one included. Each claims shares of the job until
 * none is left, so the job completes even if a thread can't start. */
static void share_out(work_t *work, void *job, int64_t threads, bool elsewhere) {
    pthread_t helpers[MAX_THREADS];
    pthread_attr_t attributes;
    int started = 0;
    if (threads > 1 && pthread_attr_init(&attributes) == 0) {
        if (elsewhere) keep_off_this_cpu(&attributes);
        while (started < least(threads, MAX_THREADS) - 1 &&
               pthread_create(&helpers[started], &attributes, work, job) == 0)
            started++;
        pthread_attr_destroy(&attributes);
    }
    work(job);
    while (started > 0) pthread_join(helpers[--started], NULL);
}

/* Yields the core, since a large copy may hold every one and delay threads that have just woken.
 * False means that another thread kept it over 1 ms, so yielding again would starve the copy. */
static bool yield_core(void) {
    int64_t before_ms = now_ms();
    sched_yield();
    return now_ms() - before_ms <= 1;
}

/* ---- Memory to memory ---- */

/* One side of a copy: a span, or with none, plain memory that stands for the copy's bytes. */
typedef struct {
    const span_t *span;
    char *memory;
} side_t;

static cursor_t enter(side_t side, int64_t start, int64_t skipped, int64_t bytes) {
    return side.span ? seek(side.span, start + skipped) : flat(side.memory + skipped, bytes);
}

static void copy_block(side_t to, side_t from, int64_t start, int64_t bytes, int stores) {
    strand_t strands[STRANDS];
    /* One strand is enough for a flat source: it has just been written, and is in the cache. */
    int count = from.span && bytes >= MIN_STRANDED_BYTES ? STRANDS : 1;
    for (int64_t i = 0, done = 0; i < count; i++) {
        int64_t share = (bytes - done) / (count - i);
        strands[i] = strand(enter(to, start, done, share), enter(from, start, done, share), share);
        done += share;
    }
    (count == 1 ? copy_strand : copy_strands)(strands, stores);
}

typedef struct {
    side_t target, source;
    _Atomic int64_t next;
    int64_t stop;
    int stores;
    bool large;
} copy_job_t;

static void *copy_blocks(void *argument) {
    copy_job_t *job = argument;
    bool yields = job->large;
    for (int64_t at; (at = atomic_fetch_add(&job->next, BLOCK_BYTES)) < job->stop;) {
        copy_block(job->target, job->source, at, least(BLOCK_BYTES, job->stop - at), job->stores);
        yields = yields && yield_core();
    }
    return NULL;
}

void copy_span(const span_t *target, const span_t *source, int64_t start, int64_t stop,
               int threads, int stores) {
    copy_job_t job = {{.span = target}, {.span = source}, start, stop, stores, threads > 1};
    share_out(copy_blocks, &job, threads, true);
}

/* ---- Sockets ---- */

/* Judge a non-blocking call's result: the bytes moved, 0 to try again, or -errno. */
static int64_t settle(ssize_t result, int fd, short event, int64_t deadline_ms) {
    if (result > 0) return result;
    if (result == 0) return -ECONNRESET;
    if (errno == EINTR) return 0;
    if (errno != EAGAIN) return -errno;
    int64_t patience_ms = deadline_ms - now_ms();
    if (patience_ms > 0) poll(&(struct pollfd){.fd = fd, .events = event}, 1, (int)patience_ms);
    return 0;
}

int64_t read_some(int fd, char *data, int64_t at_most) {
    int64_t result = 0;
    while (result == 0) result = settle(recv(fd, data, at_most, 0), fd, POLLIN, now_ms() + TURN_MS);
    return result;
}

static int fill_iovecs(struct iovec *iovecs, cursor_t c, int64_t bytes) {
    int count = 0;
    for (char *end = NULL; bytes > 0 && count < MAX_IOVECS;) {
        if (c.left == 0) next_fragment(&c);
        int64_t step = least(bytes, c.left);
        if (count > 0 && c.at == end)
            iovecs[count - 1].iov_len += step;
        else
            iovecs[count++] = (struct iovec){c.at, step};
        consume(&c, step);
        end = c.at;
        bytes -= step;
    }
    return count;
}

int64_t send_span(int fd, const span_t *span, int64_t at, int64_t stop) {
    struct iovec iovecs[MAX_IOVECS];
    cursor_t from = seek(span, at);
    for (int64_t deadline_ms = now_ms() + TURN_MS; at < stop && now_ms() < deadline_ms;) {
        struct msghdr message = {.msg_iov = iovecs};
        message.msg_iovlen = fill_iovecs(iovecs, from, least(stop - at, SYSCALL_BYTES));
        ssize_t result = sendmsg(fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
        int64_t sent = settle(result, fd, POLLOUT, deadline_ms);
        if (sent < 0) return sent;
        skip(&from, sent);
        at += sent;
    }
    return at;
}

/* Receives into a small bounce buffer and scatters from there. That second copy, out of the cache,
 * costs less than having the kernel scatter into cold pages. */
int64_t receive_span(int fd, const span_t *span, int64_t at, int64_t stop, int stores) {
    char *bounce = malloc(least(stop - at, BOUNCE_BYTES));
    if (!bounce) return -ENOMEM;
    for (int64_t deadline_ms = now_ms() + TURN_MS; 0 <= at && at < stop && now_ms() < deadline_ms;) {
        ssize_t result = recv(fd, bounce, least(stop - at, BOUNCE_BYTES), MSG_DONTWAIT);
        int64_t received = settle(result, fd, POLLIN, deadline_ms);
        if (received > 0)
            copy_block((side_t){.span = span}, (side_t){.memory = bounce}, at, received, stores);
        at = received < 0 ? received : at + received;
    }
    free(bounce);
    return at;
}

/* ---- Rings. The socket calls order the memory accesses, so there are no shared counters. ---- */

typedef struct {
    const rings_t *rings;
    const span_t *span;
    int64_t stop;
    int stores;
    bool puts;
    _Atomic int64_t next_ring, failure;
} ring_job_t;

/* Each of these returns 1 if the ring's next slot is this end's to use, else 0, or -errno. */

static int64_t await_empty_slot(ring_t *ring, int64_t slots, int64_t deadline_ms) {
    if (ring->used - ring->returned < slots) return 1;
    char acks[64];
    ssize_t result = recv(ring->fd, acks, sizeof acks, MSG_DONTWAIT);
    int64_t returned = settle(result, ring->fd, POLLIN, deadline_ms);
    if (returned < 0) return returned;
    ring->returned += returned;
    return ring->used - ring->returned < slots; /* an earlier span may have had more slots out */
}

static int64_t await_full_slot(const ring_t *ring, int64_t deadline_ms) {
    char filled;
    return settle(recv(ring->fd, &filled, 1, MSG_DONTWAIT), ring->fd, POLLIN, deadline_ms);
}

static int64_t turn_ring(const ring_job_t *job, int64_t number) {
    const rings_t *rings = job->rings;
    ring_t *ring = &rings->each[number];
    for (int64_t deadline_ms = now_ms() + TURN_MS; ring->at < job->stop && now_ms() < deadline_ms;) {
        int64_t ready = job->puts ? await_empty_slot(ring, rings->slots, deadline_ms)
                                  : await_full_slot(ring, deadline_ms);
        if (ready < 0) return ready;
        if (ready == 0) continue;
        int64_t place = number * rings->slots + ring->used++ % rings->slots;
        int64_t bytes = least(job->stop - ring->at, rings->slot_bytes);
        side_t slot = {.memory = rings->memory + place * rings->slot_bytes};
        side_t pool = {.span = job->span};
        copy_block(job->puts ? slot : pool, job->puts ? pool : slot, ring->at, bytes, job->stores);
        ring->at += rings->count * rings->slot_bytes;
        /* With a byte unread for each slot at most, an honest peer's socket is never full. */
        if (send(ring->fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL) < 0) return -errno;
    }
    return 0;
}

static void *turn_rings(void *argument) {
    ring_job_t *job = argument;
    for (int64_t number; (number = atomic_fetch_add(&job->next_ring, 1)) < job->rings->count;) {
        int64_t failure = turn_ring(job, number);
        if (failure) job->failure = failure;
    }
    return NULL;
}

/* Runs a thread for each ring. They get no CPU affinity, so that a ring's writer and reader can
 * come to share a core and its cache. */
static int64_t run_rings(ring_job_t *job) {
    const rings_t *rings = job->rings;
    share_out(turn_rings, job, rings->count, false);
    int64_t reached = job->stop;
    for (int64_t i = 0; i < rings->count; i++) reached = least(reached, rings->each[i].at);
    return job->failure ? job->failure : reached;
}

int64_t ring_put(const rings_t *rings, const span_t *span, int64_t stop) {
    return run_rings(&(ring_job_t){.rings = rings, .span = span, .stop = stop, .puts = true});
}

int64_t ring_take(const rings_t *rings, const span_t *span, int64_t stop, int stores) {
    return run_rings(&(ring_job_t){.rings = rings, .span = span, .stop = stop, .stores = stores});
}
