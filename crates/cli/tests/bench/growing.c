// The library INNER, as if all its lanes but the first were spare ones: they show only once the
// first has carried 256 KiB.

#include <braid_inspect.h>
#include <dlfcn.h>
#include <string.h>

void *ncclNetPlugin_v8[19];

static void *inner;

#define PASS_ON(function, ...) ((__typeof__(function) *)dlsym(inner, #function))(__VA_ARGS__)

braidResult_t braidGetLaneStats(void *comm, int lane, struct braidLaneStats *out, size_t size) {
    return PASS_ON(braidGetLaneStats, comm, lane, out, size);
}

braidResult_t braidKillLane(void *comm, int lane) {
    return PASS_ON(braidKillLane, comm, lane);
}

braidResult_t braidGetLaneCount(void *comm, int *out) {
    struct braidLaneStats first = {0};
    braidResult_t status = PASS_ON(braidGetLaneStats, comm, 0, &first, sizeof first);
    *out = 1;
    return first.bytes < 256 * 1024 ? status : PASS_ON(braidGetLaneCount, comm, out);
}

__attribute__((constructor)) static void wrap(void) {
    inner = dlopen(INNER, RTLD_NOW);
    memcpy(ncclNetPlugin_v8, dlsym(inner, "ncclNetPlugin_v8"), sizeof ncclNetPlugin_v8);
}
