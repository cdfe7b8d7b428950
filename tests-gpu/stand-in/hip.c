/* Stands in for libamdhip64.so, and for the HSA runtime behind it. */
#include "memory.h"

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, UNKNOWN = 999 };

static _Thread_local int current;

#define ENTER MAY_FAIL(UNKNOWN)
#define ALLOCATE(kind) ENTER; return (*out = allocate(kind, size, 256)) ? 0 : OUT_OF_MEMORY

int hipInit(unsigned flags) { ENTER; REQUIRE(flags == 0); return 0; }
const char *hipGetErrorName(int status) { return status == OUT_OF_MEMORY ? "hipErrorOutOfMemory" : "hipErrorUnknown"; }
int hipGetDeviceCount(int *count) { ENTER; *count = GPUS; return 0; }
int hipDeviceGet(int *device, int index) { ENTER; REQUIRE(index < GPUS); *device = index; return 0; }
int hipDeviceGetName(char *name, int size, int device) { ENTER; snprintf(name, (size_t)size, "Stand-in %d", device); return 0; }
int hipGetDevice(int *index) { ENTER; REQUIRE(current == 0); *index = current; return 0; }
int hipSetDevice(int index) { ENTER; REQUIRE(index < GPUS); current = index; return 0; }
int hipDeviceSynchronize(void) { ENTER; return 0; }
int hipMalloc(void **out, size_t size) { ALLOCATE(DEVICE); }
int hipHostMalloc(void **out, size_t size, unsigned flags) { REQUIRE(flags == 0); ALLOCATE(PINNED); }
int hipMallocManaged(void **out, size_t size, unsigned flags) { REQUIRE(flags == 1); ALLOCATE(SHARED); }
int hipFree(void *address) { ENTER; REQUIRE(release(address) != PINNED); return 0; }
int hipHostFree(void *address) { ENTER; REQUIRE(release(address) == PINNED); return 0; }
int hipMemcpy(void *to, const void *from, size_t size, int kind) { ENTER; REQUIRE(kind == 4); copy(to, from, size); return 0; }

int hipPointerGetAttribute(uint32_t *id, int attribute, void *address) {
    REQUIRE(attribute == 7);
    if (!find(address)) return INVALID_VALUE;
    *id = (uint32_t)find(address)->id;
    return 0;
}

#ifndef OLD
int hsa_amd_portable_export_dmabuf(const char *address, size_t size, int *fd, uint64_t *offset) {
    MAY_FAIL(0x1000);
    struct block *block = find(address);
    REQUIRE(block && block->kind == DEVICE && reach(address, size));
    *fd = dup(block->fd);
    *offset = (uint64_t)(address - block->base);
    return 0;
}
#endif
