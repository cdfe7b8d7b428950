/* Stands in for libze_loader.so.1, with one GPU under its first driver and two under its second. */
#include "memory.h"

enum { OUT_OF_MEMORY = 0x70000003, UNKNOWN = 0x7ffffffe };

/* How every descriptor begins. */
struct tagged { uint32_t stype; struct tagged *next; uint32_t words[5]; };

static int drivers[2], gpus[GPUS], context, commands;

#define ENTER MAY_FAIL(UNKNOWN)
#define IN_CONTEXT ENTER; REQUIRE(in == &context && context > 0)
#define ALLOCATE(kind) REQUIRE(alignment == 0); return (*out = allocate(kind, size, 64)) ? 0 : OUT_OF_MEMORY

static int list(uint32_t *count, int **out, int *first, uint32_t all) {
    if (*count == 0) *count = all;
    else for (uint32_t index = 0; index < *count; index++) out[index] = first + index;
    return 0;
}

int zeInit(uint32_t flags) { ENTER; REQUIRE(flags == 1); return 0; }
int zeDriverGet(uint32_t *count, int **out) { ENTER; return list(count, out, drivers, 2); }
int zeContextDestroy(int *in) { IN_CONTEXT; REQUIRE(commands < context); context--; held--; return 0; }
int zeCommandListDestroy(int *list) { REQUIRE(list == &commands); commands--; held--; return 0; }
int zeMemFree(int *in, void *address) { IN_CONTEXT; release(address); return 0; }

int zeDeviceGet(int *driver, uint32_t *count, int **out) {
    ENTER;
    return driver == drivers ? list(count, out, gpus, 1) : list(count, out, gpus + 1, GPUS - 1);
}

int zeDeviceGetProperties(int *gpu, struct tagged *out) {
    ENTER;
    REQUIRE(out->stype == 0x3 && !out->next);
    sprintf((char *)out + 112, "Stand-in %d", (int)(gpu - gpus));
    return 0;
}

int zeContextCreate(int *driver, const struct tagged *wanted, int **out) {
    ENTER;
    REQUIRE((driver == drivers || driver == drivers + 1) && wanted->stype == 0xd);
    ++*(*out = &context);
    held++;
    return 0;
}

int zeCommandListCreateImmediate(int *in, int *gpu, const struct tagged *queue, int **out) {
    IN_CONTEXT;
    REQUIRE(gpu && queue->stype == 0xe && queue->words[3] == 1);
    ++*(*out = &commands);
    held++;
    return 0;
}

int zeCommandListAppendMemoryCopy(int *list, void *to, const void *from, size_t size, void *signal, uint32_t waits, void *events) {
    ENTER;
    REQUIRE(list == &commands && !signal && !waits && !events);
    copy(to, from, size);
    return 0;
}

int zeMemAllocDevice(int *in, const struct tagged *device, size_t size, size_t alignment, int *gpu, void **out) {
    IN_CONTEXT;
    REQUIRE(gpu && device->stype == 0x15 && device->next->stype == 0x18 && device->next->words[0] == 2);
    ALLOCATE(DEVICE);
}

int zeMemAllocHost(int *in, const struct tagged *host, size_t size, size_t alignment, void **out) {
    IN_CONTEXT;
    REQUIRE(host->stype == 0x16);
    ALLOCATE(PINNED);
}

int zeMemAllocShared(int *in, const struct tagged *device, const struct tagged *host, size_t size, size_t alignment, int *gpu, void **out) {
    IN_CONTEXT;
    REQUIRE(gpu && device->stype == 0x15 && !device->next && host->stype == 0x16);
    ALLOCATE(SHARED);
}

int zeMemGetAddressRange(int *in, const void *address, void **base, size_t *size) {
    IN_CONTEXT;
    *base = find(address)->base;
    *size = find(address)->size;
    return 0;
}

/* The descriptor stays the driver's. An old one passes over the request. */
int zeMemGetAllocProperties(int *in, const void *address, struct tagged *out, int **gpu) {
    IN_CONTEXT;
    REQUIRE(!gpu && find(address) && out->stype == 0x17 && out->next->stype == 0x1a && out->next->words[0] == 2);
#ifndef OLD
    out->next->words[1] = (uint32_t)find(address)->fd;
#endif
    return 0;
}
