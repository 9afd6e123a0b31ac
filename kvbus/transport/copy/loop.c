#define _GNU_SOURCE
#include "cursor.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <time.h>

enum {
    TURN_MS = 20, /* bounds how long a revoked room waits for its writer to leave */
    MAX_THREADS = 16,
    BLOCK_BYTES = 512 << 10, /* what a copying thread claims at a time */
    MAX_IOVECS = 1024,
    SYSCALL_BYTES = 1 << 20,
    LANDING_BYTES = 256 << 10,
    LINE_BYTES = 64,
    MIN_STREAMED_BYTES = 256,
};

/* ---- Stores. Non-temporal ones skip the read of each target line, and spare the cache. ---- */

#if defined(__x86_64__) && !defined(KVBUS_PORTABLE)
#include <immintrin.h>

static void stream_sse2(char *to, const char *from, int64_t bytes) {
    for (int64_t i = 0; i < bytes; i += 16)
        _mm_stream_si128((__m128i *)(to + i), _mm_loadu_si128((const __m128i *)(from + i)));
}

__attribute__((target("avx2"))) static void stream_avx2(char *to, const char *from, int64_t bytes) {
    for (int64_t i = 0; i < bytes; i += 64) {
        __m256i low = _mm256_loadu_si256((const __m256i *)(from + i));
        __m256i high = _mm256_loadu_si256((const __m256i *)(from + i + 32));
        _mm256_stream_si256((__m256i *)(to + i), low);
        _mm256_stream_si256((__m256i *)(to + i + 32), high);
    }
}

int widest_stores(void) { return __builtin_cpu_supports("avx2") ? 2 : 1; }

static inline void store(char *to, const char *from, int64_t bytes, int stores) {
    if (stores == 0 || bytes < MIN_STREAMED_BYTES) {
        memcpy(to, from, bytes);
        return;
    }
    int64_t head = -(uintptr_t)to % LINE_BYTES;
    int64_t tail = (bytes - head) % LINE_BYTES;
    if (head) memcpy(to, from, head);
    (stores == 1 ? stream_sse2 : stream_avx2)(to + head, from + head, bytes - head - tail);
    if (tail) memcpy(to + bytes - tail, from + bytes - tail, tail);
}

/* Non-temporal stores are unordered until this. */
static void publish_stores(void) { _mm_sfence(); }
#else
int widest_stores(void) { return 0; }

static inline void store(char *to, const char *from, int64_t bytes, int stores) {
    (void)stores;
    memcpy(to, from, bytes);
}

static void publish_stores(void) {}
#endif

/* ---- Memory to memory ---- */

static void copy_pieces(cursor_t *to, cursor_t *from, int64_t bytes, int stores) {
    while (bytes > 0) {
        if (to->left == 0) next_piece(to);
        if (from->left == 0) {
            next_piece(from);
            look_ahead(from);
        }
        int64_t step = least(bytes, least(to->left, from->left));
        store(to->at, from->at, step, stores);
        consume(to, step);
        consume(from, step);
        bytes -= step;
    }
    if (stores) publish_stores();
}

typedef struct {
    const span_t *target, *source;
    _Atomic int64_t next;
    int64_t stop;
    int stores;
} job_t;

/* Threads claim blocks as they go, so one that starts late delays nobody. */
static void *copy_blocks(void *argument) {
    job_t *job = argument;
    for (int64_t at; (at = atomic_fetch_add(&job->next, BLOCK_BYTES)) < job->stop;) {
        cursor_t to = seek(job->target, at), from = seek(job->source, at);
        copy_pieces(&to, &from, least(BLOCK_BYTES, job->stop - at), job->stores);
    }
    return NULL;
}

/* Left to itself, the kernel may queue a new thread behind its creator for the whole copy. */
static bool start_on_another_cpu(pthread_t *thread, job_t *job) {
    pthread_attr_t attributes;
    cpu_set_t others;
    int here = sched_getcpu();
    if (pthread_attr_init(&attributes) != 0) return false;
    if (here >= 0 && sched_getaffinity(0, sizeof others, &others) == 0 && CPU_COUNT(&others) > 1) {
        CPU_CLR(here, &others);
        pthread_attr_setaffinity_np(&attributes, sizeof others, &others);
    }
    bool started = pthread_create(thread, &attributes, copy_blocks, job) == 0;
    pthread_attr_destroy(&attributes);
    return started;
}

void copy_span(const span_t *target, const span_t *source, int64_t start, int64_t stop,
               int threads, int stores) {
    job_t job = {target, source, start, stop, stores};
    pthread_t helpers[MAX_THREADS];
    int started = 0;
    while (started < least(threads, MAX_THREADS) - 1 && start_on_another_cpu(&helpers[started], &job))
        started++;
    copy_blocks(&job);
    while (started > 0) pthread_join(helpers[--started], NULL);
}

/* ---- Sockets ---- */

static int64_t now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000) + now.tv_nsec / 1000000;
}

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

static int fill_iovecs(struct iovec *iovecs, cursor_t c, int64_t bytes) {
    int count = 0;
    for (char *end = NULL; bytes > 0 && count < MAX_IOVECS;) {
        if (c.left == 0) next_piece(&c);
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

/* A second copy, out of the cache, costs less than the kernel's scattering into cold pages. */
int64_t receive_span(int fd, const span_t *span, int64_t at, int64_t stop, int stores) {
    char *landing = malloc(least(stop - at, LANDING_BYTES));
    if (!landing) return -ENOMEM;
    cursor_t to = seek(span, at);
    for (int64_t deadline_ms = now_ms() + TURN_MS; 0 <= at && at < stop && now_ms() < deadline_ms;) {
        ssize_t result = recv(fd, landing, least(stop - at, LANDING_BYTES), MSG_DONTWAIT);
        int64_t received = settle(result, fd, POLLIN, deadline_ms);
        cursor_t from = flat(landing, received);
        copy_pieces(&to, &from, received, stores);
        at = received < 0 ? received : at + received;
    }
    free(landing);
    return at;
}

/* ---- The ring. The socket calls order the memory accesses, so there are no shared counters. ---- */

static cursor_t next_slot(const ring_t *ring) {
    return flat(ring->memory + (*ring->used)++ % ring->slots * ring->slot_bytes, ring->slot_bytes);
}

/* With at most `slots` bytes unread, an honest peer's socket is never full. */
static int ring_bell(int fd) { return send(fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL) < 0 ? -errno : 0; }

int64_t ring_put(int fd, const ring_t *ring, const span_t *span, int64_t at, int64_t stop) {
    cursor_t from = seek(span, at);
    for (int64_t deadline_ms = now_ms() + TURN_MS; at < stop && now_ms() < deadline_ms;) {
        if (*ring->used - *ring->returned >= ring->slots) {
            char bells[64];
            ssize_t result = recv(fd, bells, least(sizeof bells, ring->slots), MSG_DONTWAIT);
            int64_t returned = settle(result, fd, POLLIN, deadline_ms);
            if (returned < 0) return returned;
            *ring->returned += returned;
            continue;
        }
        cursor_t to = next_slot(ring);
        int64_t bytes = least(stop - at, ring->slot_bytes);
        copy_pieces(&to, &from, bytes, 0);
        int failure = ring_bell(fd);
        if (failure) return failure;
        at += bytes;
    }
    return at;
}

int64_t ring_take(int fd, const ring_t *ring, const span_t *span, int64_t at, int64_t stop,
                  int stores) {
    cursor_t to = seek(span, at);
    for (int64_t deadline_ms = now_ms() + TURN_MS; at < stop && now_ms() < deadline_ms;) {
        char bell;
        int64_t filled = settle(recv(fd, &bell, 1, MSG_DONTWAIT), fd, POLLIN, deadline_ms);
        if (filled < 0) return filled;
        if (filled == 0) continue;
        cursor_t from = next_slot(ring);
        int64_t bytes = least(stop - at, ring->slot_bytes);
        copy_pieces(&to, &from, bytes, stores);
        int failure = ring_bell(fd);
        if (failure) return failure;
        at += bytes;
    }
    return at;
}
