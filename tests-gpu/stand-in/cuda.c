/* Stands in for libcuda.so.1. */
#include "memory.h"

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, UNKNOWN = 999 };

static int is_initialised, contexts[GPUS];
static _Thread_local int depth;

#define ENTER MAY_FAIL(UNKNOWN); REQUIRE(is_initialised)
#define IN_CONTEXT ENTER; REQUIRE(depth == 1)

int cuInit(unsigned flags) { MAY_FAIL(UNKNOWN); REQUIRE(flags == 0); is_initialised = 1; return 0; }
int cuDeviceGetCount(int *count) { ENTER; *count = GPUS; return 0; }
int cuDeviceGet(int *device, int index) { ENTER; REQUIRE(index < GPUS); *device = index; return 0; }
int cuDeviceGetName(char *name, int size, int device) { ENTER; snprintf(name, (size_t)size, "Stand-in %d", device); return 0; }
int cuDevicePrimaryCtxRetain(int **context, int device) { ENTER; ++*(*context = &contexts[device]); held++; return 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { REQUIRE(contexts[device]-- > 0 && depth == 0); held--; return 0; }
int cuCtxPushCurrent_v2(int *context) { ENTER; REQUIRE(*context > 0); depth++; return 0; }
int cuCtxPopCurrent_v2(int **context) { IN_CONTEXT; *context = contexts; depth--; return 0; }
int cuCtxSynchronize(void) { IN_CONTEXT; return 0; }
int cuMemAlloc_v2(void **out, size_t size) { IN_CONTEXT; return (*out = allocate(DEVICE, size, 0)) ? 0 : OUT_OF_MEMORY; }
int cuMemAllocHost_v2(void **out, size_t size) { IN_CONTEXT; return (*out = allocate(PINNED, size, 512)) ? 0 : OUT_OF_MEMORY; }
int cuMemFree_v2(void *address) { IN_CONTEXT; REQUIRE(release(address) != PINNED); return 0; }
int cuMemFreeHost(void *address) { IN_CONTEXT; REQUIRE(release(address) == PINNED); return 0; }
int cuMemcpy(void *to, const void *from, size_t size) { IN_CONTEXT; copy(to, from, size); return 0; }

int cuMemAllocManaged(void **out, size_t size, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(flags == 1);
    return (*out = allocate(SHARED, size, 512)) ? 0 : OUT_OF_MEMORY;
}

int cuGetErrorName(int status, const char **name) {
    *name = status == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : NULL;
    return *name ? 0 : INVALID_VALUE;
}

int cuPointerGetAttribute(uint64_t *id, int attribute, void *address) {
    REQUIRE(attribute == 7);
    if (!find(address)) return INVALID_VALUE;
    *id = find(address)->id;
    return 0;
}

#ifndef OLD
int cuMemGetHandleForAddressRange(int *fd, char *address, size_t size, int type, unsigned long long flags) {
    IN_CONTEXT;
    struct block *block = find(address);
    REQUIRE(block && block->kind == DEVICE && address == block->base && size <= block->size);
    REQUIRE(size % (size_t)getpagesize() == 0 && type == 1 && flags == 0);
    *fd = dup(block->fd);
    return 0;
}
#endif
