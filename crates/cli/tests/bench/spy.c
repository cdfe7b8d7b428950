// A plugin that passes everything on to the library INNER, under other names. On closing a send
// half it tells how it was driven, counting only buffers of SPY_SIZE bytes. That close fails on
// the rank that SPY_CANNOT_CLOSE names.

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct table {
    const char *name;
    void *init, *devices;
    int (*get_properties)(int, const char **);
    void *listen, *connect, *accept;
    int (*reg_mr)(void *, void *, size_t, int, void **);
    void *reg_mr_dma_buf, *dereg_mr;
    int (*isend)(void *, void *, int, int, void *, void **);
    void *irecv, *iflush;
    int (*test)(void *, int *, int *);
    int (*close_send)(void *);
    void *close_recv, *close_listen, *get_device_mr, *irecv_consumed;
} ncclNetPlugin_v8;

enum { MOST = 256, SYSTEM_ERROR = 2 };

static struct table inner;
static int watched_size, sends, registrations, most_in_flight;
// Sends that replaced a finished one while others were still in flight.
static int refills, one_has_finished;
static void *buffers[MOST], *requests[MOST];
static int buffer_count, in_flight;

static int find(void **list, int count, void *item) {
    while (count-- && list[count] != item) {}
    return count;
}

// The name is the first of the properties.
static int get_properties(int device, const char **properties) {
    int status = inner.get_properties(device, properties);
    *properties = "<b>&\"";
    return status;
}

static int reg_mr(void *comm, void *data, size_t size, int type, void **handle) {
    registrations += size == (size_t)watched_size;
    return inner.reg_mr(comm, data, size, type, handle);
}

static int isend(void *comm, void *data, int size, int tag, void *handle, void **request) {
    int status = inner.isend(comm, data, size, tag, handle, request);
    if (size == watched_size && *request) {
        sends++;
        refills += one_has_finished;
        requests[in_flight++] = *request;
        if (in_flight > most_in_flight) most_in_flight = in_flight;
        if (find(buffers, buffer_count, data) < 0) buffers[buffer_count++] = data;
    }
    return status;
}

static int test(void *request, int *done, int *sizes) {
    int status = inner.test(request, done, sizes);
    int at = find(requests, in_flight, request);
    if (*done && at >= 0) {
        requests[at] = requests[--in_flight];
        one_has_finished = in_flight > 0;
    }
    return status;
}

static int close_send(void *comm) {
    if (sends)
        fprintf(stderr, "%d sends, %d in flight, %s, %d buffers, %d registered singly\n", sends,
                most_in_flight, refills ? "refilled" : "drained", buffer_count, registrations);
    const char *failing = getenv("SPY_CANNOT_CLOSE");
    if (failing && !strcmp(failing, getenv("RANK"))) return SYSTEM_ERROR;
    // The others close, and exit, just after that failure.
    if (failing) usleep(20000);
    return inner.close_send(comm);
}

__attribute__((constructor)) static void wrap(void) {
    const char *size = getenv("SPY_SIZE");
    watched_size = size ? atoi(size) : -1;
    inner = *(struct table *)dlsym(dlopen(INNER, RTLD_NOW), "ncclNetPlugin_v8");
    struct table *own = &ncclNetPlugin_v8;
    *own = inner;
    own->name = "spy";
    own->get_properties = get_properties;
    own->reg_mr = reg_mr;
    own->isend = isend;
    own->test = test;
    own->close_send = close_send;
}
