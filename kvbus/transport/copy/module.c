/* The Python bindings of loop.c. They check the arguments, and release the GIL. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <pthread.h>
#include <sys/socket.h>

#include "loop.h"

enum {
    INSTANT_BYTES = 128 << 10, /* up to this the GIL is kept: passing it on would take longer */
    BRIEF_BYTES = 4 << 20,     /* up to this a copy counts among the `claimants` throughout */
    READ_BYTES = 16 << 10,
};

/* How many threads are waiting to have the GIL back, or are in a brief copy and soon will be. A
 * busy scheduler thread reads it to decide whether to go on yielding the GIL (gil_yield.py). */
static _Atomic int claimants;

#define WITHOUT_GIL(is_brief, statement)                  \
    do {                                                  \
        const bool brief = (is_brief);                    \
        claimants += brief;                               \
        PyThreadState *released = PyEval_SaveThread();    \
        statement;                                        \
        claimants += !brief;                              \
        PyEval_RestoreThread(released);                   \
        claimants--;                                      \
    } while (0)

/* Each converter borrows from its argument, a tuple of arrays that the caller holds. */

static bool borrow(PyObject *array, void **memory, int64_t *bytes) {
    Py_buffer view;
    if (PyObject_GetBuffer(array, &view, PyBUF_SIMPLE) < 0) return false;
    *memory = view.buf;
    *bytes = view.len;
    PyBuffer_Release(&view);
    return true;
}

static int refuse(const char *why) {
    PyErr_SetString(PyExc_ValueError, why);
    return 0;
}

typedef struct {
    span_t span;
    int64_t bytes;
} sized_span_t;

static int to_span(PyObject *tuple, void *out) {
    PyObject *table_array, *pages_array;
    long long page_rows, first_row, rows;
    void *table, *pages;
    int64_t table_bytes, pages_bytes, end_row, bytes = 0;
    if (!PyTuple_Check(tuple)) return refuse("a span must be a tuple");
    if (!PyArg_ParseTuple(tuple, "OOLLL", &table_array, &pages_array, &page_rows, &first_row,
                          &rows) ||
        !borrow(table_array, &table, &table_bytes) || !borrow(pages_array, &pages, &pages_bytes))
        return 0;
    if (page_rows < 1 || first_row < 0 || rows < 1 ||
        __builtin_add_overflow(first_row, rows, &end_row) ||
        (end_row - 1) / page_rows >= pages_bytes / (int64_t)sizeof(int64_t))
        return refuse("the span's rows lie outside its pages");

    span_t span = {table, pages, table_bytes / sizeof(route_t), page_rows, first_row, rows};
    for (const route_t *route = span.routes; route < span.routes + span.route_count; route++) {
        int64_t size;
        if (route->heads < 1 || route->item_bytes < 1 ||
            __builtin_mul_overflow(route->heads, route->item_bytes, &size) ||
            __builtin_mul_overflow(size, rows, &size) || __builtin_add_overflow(bytes, size, &bytes))
            return refuse("a route's size is out of range");
    }
    *(sized_span_t *)out = (sized_span_t){span, bytes};
    return 1;
}

static int to_rings(PyObject *tuple, void *out) {
    PyObject *memory_array, *table_array;
    long long slots, slot_bytes;
    void *memory, *table;
    int64_t memory_bytes, table_bytes;
    if (!PyTuple_Check(tuple)) return refuse("rings must be a tuple");
    if (!PyArg_ParseTuple(tuple, "OLLO", &memory_array, &slots, &slot_bytes, &table_array) ||
        !borrow(memory_array, &memory, &memory_bytes) || !borrow(table_array, &table, &table_bytes))
        return 0;
    rings_t rings = {table, memory, table_bytes / sizeof(ring_t), slots, slot_bytes};
    if (rings.count < 1 || slots < 1 || slot_bytes < 1 ||
        memory_bytes / slot_bytes / slots < rings.count)
        return refuse("the rings' slots lie outside their memory");
    for (const ring_t *ring = rings.each; ring < rings.each + rings.count; ring++)
        if (ring->used < 0 || ring->at < 0) return refuse("a ring's counter is negative");
    *(rings_t *)out = rings;
    return 1;
}

static bool covers(const sized_span_t *sized, long long start, long long stop) {
    return (0 <= start && start < stop && stop <= sized->bytes) ||
           refuse("the byte range lies outside the span");
}

static bool supported(int stores) {
    return (0 <= stores && stores <= widest_stores()) || refuse("this CPU lacks those stores");
}

static PyObject *offset_or_error(int64_t result) {
    if (result >= 0) return PyLong_FromLongLong(result);
    errno = (int)-result;
    return PyErr_SetFromErrno(PyExc_OSError);
}

static PyObject *py_copy(PyObject *Py_UNUSED(module), PyObject *args) {
    sized_span_t target, source;
    long long start, stop;
    int threads, stores;
    if (!PyArg_ParseTuple(args, "O&O&LLii", to_span, &target, to_span, &source, &start, &stop,
                          &threads, &stores) ||
        !covers(&target, start, stop) || !covers(&source, start, stop) || !supported(stores))
        return NULL;
    if (stop - start <= INSTANT_BYTES)
        copy_span(&target.span, &source.span, start, stop, threads, stores);
    else
        WITHOUT_GIL(stop - start <= BRIEF_BYTES,
                    copy_span(&target.span, &source.span, start, stop, threads, stores));
    Py_RETURN_NONE;
}

static PyObject *py_send(PyObject *Py_UNUSED(module), PyObject *args) {
    sized_span_t sized;
    long long start, stop;
    int fd;
    int64_t result;
    if (!PyArg_ParseTuple(args, "iO&LL", &fd, to_span, &sized, &start, &stop) ||
        !covers(&sized, start, stop))
        return NULL;
    WITHOUT_GIL(false, result = send_span(fd, &sized.span, start, stop));
    return offset_or_error(result);
}

static PyObject *py_receive(PyObject *Py_UNUSED(module), PyObject *args) {
    sized_span_t sized;
    long long start, stop;
    int fd, stores;
    int64_t result;
    if (!PyArg_ParseTuple(args, "iO&LLi", &fd, to_span, &sized, &start, &stop, &stores) ||
        !covers(&sized, start, stop) || !supported(stores))
        return NULL;
    WITHOUT_GIL(false, result = receive_span(fd, &sized.span, start, stop, stores));
    return offset_or_error(result);
}

static PyObject *py_ring_put(PyObject *Py_UNUSED(module), PyObject *args) {
    rings_t rings;
    sized_span_t sized;
    long long stop;
    int64_t result;
    if (!PyArg_ParseTuple(args, "O&O&L", to_rings, &rings, to_span, &sized, &stop) ||
        !covers(&sized, 0, stop))
        return NULL;
    WITHOUT_GIL(false, result = ring_put(&rings, &sized.span, stop));
    return offset_or_error(result);
}

static PyObject *py_ring_take(PyObject *Py_UNUSED(module), PyObject *args) {
    rings_t rings;
    sized_span_t sized;
    long long stop;
    int stores;
    int64_t result;
    if (!PyArg_ParseTuple(args, "O&O&Li", to_rings, &rings, to_span, &sized, &stop, &stores) ||
        !covers(&sized, 0, stop) || !supported(stores))
        return NULL;
    WITHOUT_GIL(false, result = ring_take(&rings, &sized.span, stop, stores));
    return offset_or_error(result);
}

static PyObject *py_checksum(PyObject *Py_UNUSED(module), PyObject *args) {
    sized_span_t sized;
    PyObject *places;
    long long start, stop;
    void *memory;
    int64_t bytes;
    if (!PyArg_ParseTuple(args, "O&OLL", to_span, &sized, &places, &start, &stop) ||
        !covers(&sized, start, stop) || !borrow(places, &memory, &bytes))
        return NULL;
    const placement_t *placements = memory;
    int64_t unplaced = stop;
    for (size_t i = 0; i < bytes / sizeof(placement_t) && unplaced > 0 && placements[i].bytes > 0;
         i++)
        unplaced -= placements[i].bytes;
    if (unplaced > 0) return PyErr_Format(PyExc_ValueError, "some bytes have no place");
    sums_t sums;
    WITHOUT_GIL(false, sums = sum_span(&sized.span, placements, start, stop));
    return Py_BuildValue("KK", (unsigned long long)sums.plain, (unsigned long long)sums.weighted);
}

/* Like socket.recv, but counted in `claimants` once data has come. It ignores the socket's timeout,
 * returns at most READ_BYTES, and raises at the end of the stream. */
static PyObject *py_read(PyObject *Py_UNUSED(module), PyObject *args) {
    int fd;
    Py_ssize_t at_most;
    char data[READ_BYTES];
    int64_t result;
    if (!PyArg_ParseTuple(args, "in", &fd, &at_most)) return NULL;
    if (at_most < 1) return PyErr_Format(PyExc_ValueError, "there is nothing to read");
    WITHOUT_GIL(false, result = read_some(fd, data, at_most < READ_BYTES ? at_most : READ_BYTES));
    return result < 0 ? offset_or_error(result) : PyBytes_FromStringAndSize(data, result);
}

static PyObject *py_claimants(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyLong_FromLong(claimants);
}

/* Sends one wake-up byte. Unlike socket.send it keeps the GIL, so the caller does not have to win
 * that back from the thread that it wakes. */
static PyObject *py_nudge(PyObject *Py_UNUSED(module), PyObject *sock) {
    int fd = PyObject_AsFileDescriptor(sock);
    if (fd < 0) return NULL;
    send(fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    Py_RETURN_NONE;
}

static PyObject *py_widest_stores(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyLong_FromLong(widest_stores());
}

static PyMethodDef methods[] = {
    {"copy", py_copy, METH_VARARGS, NULL},
    {"send", py_send, METH_VARARGS, NULL},
    {"receive", py_receive, METH_VARARGS, NULL},
    {"ring_put", py_ring_put, METH_VARARGS, NULL},
    {"ring_take", py_ring_take, METH_VARARGS, NULL},
    {"checksum", py_checksum, METH_VARARGS, NULL},
    {"read", py_read, METH_VARARGS, NULL},
    {"claimants", py_claimants, METH_NOARGS, NULL},
    {"nudge", py_nudge, METH_O, NULL},
    {"widest_stores", py_widest_stores, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

static void forget_claimants(void) { claimants = 0; }

PyMODINIT_FUNC PyInit__native(void) {
    pthread_atfork(NULL, NULL, forget_claimants);
    return PyModuleDef_Init(&definition);
}
