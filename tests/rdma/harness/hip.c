// A stand-in for the HIP calls that MoRI's XGMI backend makes. It is no GPU: device memory is a
// memfd, and an IPC handle names that file.
//
// TEST_HIP_DEVICES lists the GPUs that the process sees, as digits: "01", or "1". Without it there
// is none. A copy runs late, after several queries of an event that follows it, so a caller that
// doesn't wait finds no bytes. What would fault a GPU aborts the process.
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
  OK = 0,
  INVALID_VALUE = 1,
  NO_DEVICE = 100,
  INVALID_DEVICE = 101,
  INVALID_CONTEXT = 201,
  NOT_READY = 600,
  LAUNCH_FAILURE = 719,
};
enum { MOST_BLOCKS = 256 };

typedef struct {
  char *base;
  size_t size;
  int fd;  // -1 for a mapping of another process's block
} Block;

typedef union {
  struct {
    int pid, fd;
    size_t size;
  };
  char bytes[64];
} Handle;

typedef struct Copy {
  char *to;
  const char *from;
  size_t size;
  struct Copy *next;
} Copy;

typedef struct {
  Copy *first, *last;
  long queued, done;
} Stream;

typedef struct {
  Stream *stream;
  long position;
  int queries;
} Event;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Block blocks[MOST_BLOCKS];
static __thread int current;
static int holding, failing, streams, exports;

static void unlock(int *unused) { pthread_mutex_unlock(&lock); }
#define LOCKED __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&lock)

static const char *visible(void) { return getenv("TEST_HIP_DEVICES") ?: ""; }

static int check_device(int device) {
  int count = strlen(visible());
  return !count ? NO_DEVICE : device < 0 || device >= count ? INVALID_DEVICE : OK;
}

static Block *block_at(const char *address, size_t size) {
  for (Block *block = blocks; block < blocks + MOST_BLOCKS; block++)
    if (block->base && address >= block->base && address + size <= block->base + block->size)
      return block;
  return NULL;
}

static void add_block(char *base, size_t size, int fd) {
  if (base == MAP_FAILED) abort();
  for (Block *block = blocks; block < blocks + MOST_BLOCKS; block++)
    if (!block->base) {
      *block = (Block){base, size, fd};
      return;
    }
  abort();
}

static void run_until(Stream *stream, long position) {
  for (; stream->done < position; stream->done++) {
    Copy *copy = stream->first;
    if (!block_at(copy->to, copy->size) || !block_at(copy->from, copy->size)) {
      fputs("hip.c: a copy touched memory that is not mapped\n", stderr);
      abort();
    }
    memcpy(copy->to, copy->from, copy->size);
    stream->first = copy->next;
    free(copy);
  }
}

// ---- For tests ----

// Makes device memory of the whole pages around some host memory, and keeps their bytes.
void testAdopt(char *address, size_t size) {
  LOCKED;
  char *base = address - (uintptr_t)address % 4096;
  size = (address + size - base + 4095) / 4096 * 4096;
  int fd = memfd_create("test-hip", MFD_CLOEXEC);
  if (write(fd, base, size) != (ssize_t)size) abort();
  add_block(mmap(base, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0), size, fd);
}

void testDisown(char *address) {
  LOCKED;
  Block *block = block_at(address, 1);
  close(block->fd);
  block->base = NULL;
}

void testHold(int on) { holding = on; }  // no copy runs
void testFail(int on) { failing = on; }  // each event reports an error
int testStreams(void) { return streams; }
int testExports(void) { return exports; }

int testMappings(void) {
  LOCKED;
  int count = 0;
  for (int i = 0; i < MOST_BLOCKS; i++) count += blocks[i].base && blocks[i].fd < 0;
  return count;
}

// ---- Devices ----

const char *hipGetErrorString(int error) {
  return error == NO_DEVICE ? "the test machine has no GPU" : "the stand-in for HIP refused";
}

int hipGetLastError(void) { return OK; }

int hipGetDeviceCount(int *count) {
  *count = strlen(visible());
  return check_device(0);
}

int hipGetDevice(int *device) {
  *device = current;
  return check_device(current);
}

int hipSetDevice(int device) {
  if (!check_device(device)) current = device;
  return check_device(device);
}

int hipDeviceGetPCIBusId(char *text, int size, int device) {
  if (!check_device(device)) snprintf(text, size, "0000:C%c:00.0", visible()[device]);
  return check_device(device);
}

int hipDeviceCanAccessPeer(int *can, int device, int peer) {
  *can = device != peer;
  return check_device(device) ?: check_device(peer);
}

int hipDeviceEnablePeerAccess(int peer, unsigned flags) { return check_device(peer); }

// ---- Memory ----

int hipMemGetAddressRange(void **base, size_t *size, void *address) {
  LOCKED;
  Block *block = block_at(address, 1);
  if (!block) return INVALID_VALUE;
  if (base) *base = block->base;
  if (size) *size = block->size;
  return OK;
}

int hipIpcGetMemHandle(Handle *handle, void *address) {
  LOCKED;
  Block *block = block_at(address, 1);
  if (!block || block->fd < 0) return INVALID_VALUE;
  memset(handle, 0, sizeof *handle);
  handle->pid = getpid(), handle->fd = block->fd, handle->size = block->size;
  exports++;
  return OK;
}

int hipIpcOpenMemHandle(void **base, Handle handle, unsigned flags) {
  LOCKED;
  if (handle.pid == getpid()) return INVALID_CONTEXT;  // a process can't open its own
  char path[64];
  snprintf(path, sizeof path, "/proc/%d/fd/%d", handle.pid, handle.fd);
  int fd = open(path, O_RDWR | O_CLOEXEC);
  if (fd < 0) return INVALID_VALUE;
  *base = mmap(NULL, handle.size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  close(fd);
  add_block(*base, handle.size, -1);
  return OK;
}

int hipIpcCloseMemHandle(void *base) {
  LOCKED;
  Block *block = block_at(base, 1);
  if (!block || block->base != base || block->fd >= 0) return INVALID_VALUE;
  munmap(base, block->size);
  block->base = NULL;
  return OK;
}

// ---- Streams and events ----

int hipStreamCreateWithFlags(Stream **stream, unsigned flags) {
  LOCKED;
  *stream = calloc(1, sizeof **stream);
  streams++;
  return OK;
}

int hipStreamDestroy(Stream *stream) {
  LOCKED;
  run_until(stream, stream->queued);
  free(stream);
  streams--;
  return OK;
}

int hipMemcpyAsync(void *to, const void *from, size_t size, int kind, Stream *stream) {
  LOCKED;
  Copy *copy = malloc(sizeof *copy);
  *copy = (Copy){to, from, size, NULL};
  *(stream->first ? &stream->last->next : &stream->first) = copy;
  stream->last = copy;
  stream->queued++;
  return OK;
}

int hipMemcpyPeerAsync(void *to, int target, const void *from, int source, size_t size,
                       Stream *stream) {
  return check_device(target) ?: check_device(source) ?: hipMemcpyAsync(to, from, size, 0, stream);
}

int hipEventCreateWithFlags(Event **event, unsigned flags) {
  *event = calloc(1, sizeof **event);
  return OK;
}

int hipEventDestroy(Event *event) {
  free(event);
  return OK;
}

int hipEventRecord(Event *event, Stream *stream) {
  LOCKED;
  *event = (Event){stream, stream->queued, 0};
  return OK;
}

int hipEventQuery(Event *event) {
  LOCKED;
  // MoRI and the adapter each look a few times as they post, to see whether the call was refused.
  if (holding || event->queries++ < 8) return NOT_READY;
  run_until(event->stream, event->position);
  return failing ? LAUNCH_FAILURE : OK;
}

int hipEventSynchronize(Event *event) {
  int result;
  while ((result = hipEventQuery(event)) == NOT_READY) usleep(100);
  return result;
}
