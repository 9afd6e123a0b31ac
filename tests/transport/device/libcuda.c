/* A stand-in for NVIDIA's driver, built on its real header. GPU memory is a memfd.
 *
 * It refuses what the header forbids, so that the production calls and their order are tested.
 * Memory can't be touched before cuMemSetAccess, nor after cuMemUnmap.
 */
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { UNIT = 2 << 20, MOST = 256 };

/* Set by the tests: the host's GPUs that this process sees, in the order of its own numbers. */
int test_visible[8], test_visible_count, test_peer_access = 1;
int test_refusals, test_allocations;

static struct { int fd, gpu, exportable; size_t size; } handles[MOST]; /* size 0: unused */
static struct { CUdeviceptr at; size_t size; int mapped, gpu; } ranges[MOST];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int started, streams;
static __thread CUcontext context;
static __thread CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

static void unlock(int *unused) { pthread_mutex_unlock(&lock); }
#define ENTER                                                                  \
    __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&lock);   \
    REQUIRE(started, CUDA_ERROR_NOT_INITIALIZED)
#define REQUIRE(condition, code) if (!(condition)) return test_refusals++, code
#define VALID(condition) REQUIRE(condition, CUDA_ERROR_INVALID_VALUE)
#define DEVICE(number) REQUIRE(0 <= (number) && (number) < test_visible_count, CUDA_ERROR_INVALID_DEVICE)
#define HANDLE(handle) VALID(0 < (handle) && (handle) < MOST && handles[handle].size)

/* The device whose context is current on this thread, or -1 unless its capture mode is relaxed. */
int test_thread_device(void) {
    return capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED ? (int)(long)context - 1 : -1;
}

/* Handles and address ranges that have not been given back. */
int test_held(void) {
    int count = 0;
    for (int i = 0; i < MOST; i++) count += (handles[i].size > 0) + (ranges[i].size > 0);
    return count;
}

static int range_at(CUdeviceptr at, size_t size) {
    for (int i = 0; i < MOST; i++)
        if (size && ranges[i].at == at && ranges[i].size == size) return i;
    return -1;
}

static CUresult new_handle(CUmemGenericAllocationHandle *handle, int fd, int gpu, size_t size, int exportable) {
    int i = 1;
    while (i < MOST && handles[i].size) i++;
    REQUIRE(i < MOST && fd >= 0, CUDA_ERROR_OUT_OF_MEMORY);
    handles[i].fd = fd, handles[i].gpu = gpu, handles[i].size = size, handles[i].exportable = exportable;
    *handle = i;
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) { VALID(flags == 0); started = 1; return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { *version = CUDA_VERSION; return CUDA_SUCCESS; }

CUresult cuGetProcAddress(const char *name, void **found, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
    char newer[128];
    void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    snprintf(newer, sizeof newer, "%s_v2", name);
    if (!(*found = dlsym(self, name))) *found = dlsym(self, newer);
    if (status) *status = *found ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) { ENTER; *count = test_visible_count; return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int number) { ENTER; DEVICE(number); *device = number; return CUDA_SUCCESS; }

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    ENTER; DEVICE(device);
    memset(uuid->bytes, 0, sizeof uuid->bytes); /* a zero in it must not cut it short */
    uuid->bytes[15] = test_visible[device];
    return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer) {
    ENTER; DEVICE(device); DEVICE(peer);
    *can = device != peer && test_peer_access;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *primary, CUdevice device) {
    ENTER; DEVICE(device);
    *primary = (CUcontext)(long)(device + 1);
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext current) {
    ENTER; REQUIRE((unsigned long)current <= (unsigned)test_visible_count, CUDA_ERROR_INVALID_CONTEXT);
    context = current;
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    ENTER; REQUIRE(context, CUDA_ERROR_INVALID_CONTEXT);
    VALID(*mode <= CU_STREAM_CAPTURE_MODE_RELAXED);
    CUstreamCaptureMode before = capture_mode;
    capture_mode = *mode, *mode = before;
    return CUDA_SUCCESS;
}

/* Only streams that don't wait for the default one are made. */
CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) {
    ENTER; REQUIRE(context, CUDA_ERROR_INVALID_CONTEXT);
    VALID(flags == CU_STREAM_NON_BLOCKING);
    *stream = (CUstream)((1L << 40) + ++streams);
    return CUDA_SUCCESS;
}

static CUresult check_properties(const CUmemAllocationProp *wanted) {
    VALID(wanted->type == CU_MEM_ALLOCATION_TYPE_PINNED && !wanted->win32HandleMetaData);
    VALID(wanted->location.type == CU_MEM_LOCATION_TYPE_DEVICE);
    DEVICE(wanted->location.id);
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *unit, const CUmemAllocationProp *wanted,
                                       CUmemAllocationGranularity_flags which) {
    ENTER; *unit = UNIT;
    return check_properties(wanted);
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *wanted, unsigned long long flags) {
    ENTER; VALID(size && size % UNIT == 0 && flags == 0);
    VALID(check_properties(wanted) == CUDA_SUCCESS);
    char name[32];
    int gpu = test_visible[wanted->location.id];
    snprintf(name, sizeof name, "test-gpu-%d", gpu);
    int fd = memfd_create(name, MFD_CLOEXEC);
    REQUIRE(ftruncate(fd, size) == 0, CUDA_ERROR_OUT_OF_MEMORY);
    test_allocations++;
    return new_handle(handle, fd, gpu, size, wanted->requestedHandleTypes & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    ENTER; HANDLE(handle);
    close(handles[handle].fd);
    handles[handle].size = 0;
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *fd, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
    ENTER; HANDLE(handle);
    VALID(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && handles[handle].exportable && flags == 0);
    *(int *)fd = dup(handles[handle].fd);
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *shared,
                                        CUmemAllocationHandleType type) {
    ENTER; VALID(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    char path[64], name[64] = "";
    struct stat file;
    int fd = (int)(long)shared, gpu, seen = 0; /* the descriptor itself, not a pointer to it */
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    VALID(readlink(path, name, sizeof name - 1) > 0 && sscanf(name, "/memfd:test-gpu-%d", &gpu) == 1);
    for (int i = 0; i < test_visible_count; i++) seen |= test_visible[i] == gpu;
    REQUIRE(seen && fstat(fd, &file) == 0, CUDA_ERROR_NOT_SUPPORTED);
    return new_handle(handle, fcntl(fd, F_DUPFD_CLOEXEC, 0), gpu, file.st_size, 0);
}

static void *reserve(CUdeviceptr at, size_t size) {
    return mmap((void *)at, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED : 0), -1, 0);
}

CUresult cuMemAddressReserve(CUdeviceptr *at, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
    ENTER; VALID(size && size % 4096 == 0 && !(alignment & (alignment - 1)) && flags == 0);
    int i = 0;
    while (i < MOST && ranges[i].size) i++;
    REQUIRE(i < MOST, CUDA_ERROR_OUT_OF_MEMORY);
    *at = ranges[i].at = (CUdeviceptr)reserve(0, size);
    ranges[i].size = size;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr at, size_t size) {
    ENTER; int i = range_at(at, size);
    VALID(i >= 0 && !ranges[i].mapped);
    munmap((void *)at, size);
    ranges[i].size = 0;
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr at, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
    ENTER; HANDLE(handle);
    int i = range_at(at, size);
    VALID(i >= 0 && !ranges[i].mapped && offset == 0 && flags == 0);
    VALID(size % UNIT == 0 && size <= handles[handle].size);
    mmap((void *)at, size, PROT_NONE, MAP_SHARED | MAP_FIXED, handles[handle].fd, 0);
    ranges[i].mapped = 1, ranges[i].gpu = handles[handle].gpu;
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr at, size_t size, const CUmemAccessDesc *access, size_t count) {
    ENTER; int i = range_at(at, size);
    VALID(i >= 0 && ranges[i].mapped && count == 1 && access->location.type == CU_MEM_LOCATION_TYPE_DEVICE);
    DEVICE(access->location.id);
    REQUIRE(test_peer_access || test_visible[access->location.id] == ranges[i].gpu, CUDA_ERROR_INVALID_DEVICE);
    VALID(access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    mprotect((void *)at, size, PROT_READ | PROT_WRITE);
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr at, size_t size) {
    ENTER; int i = range_at(at, size);
    VALID(i >= 0 && ranges[i].mapped);
    reserve(at, size);
    ranges[i].mapped = 0;
    return CUDA_SUCCESS;
}
