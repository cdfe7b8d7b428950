/* What the stand-in GPU runtimes share. A device allocation is a memfd, which the soft fabric takes
 * as a dma-buf, behind an address at which any access faults.
 *
 * STAND_IN_FAIL names a function that fails. STAND_IN_DAMAGE flips a bit in each copy from a device.
 * A misuse aborts, and whatever is still held at exit is reported on stderr. */
#define _GNU_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define GPUS 3
#define LARGEST (1ul << 30)
#define MOST 64

#define REQUIRE(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "stand-in: %s needs %s\n", __func__, #condition), abort()))
#define MAY_FAIL(status) \
    if (getenv("STAND_IN_FAIL") && !strcmp(getenv("STAND_IN_FAIL"), __func__)) return status

enum kind { FREE, DEVICE, PINNED, SHARED };

static struct block {
    enum kind kind;
    char *base, *view;
    size_t lead, size;
    int fd;
    uint64_t id;
} blocks[MOST];

/* Allocations, contexts and command lists. */
static int held;

__attribute__((destructor)) static void report_leaks(void) {
    if (held) fprintf(stderr, "stand-in: %d objects leaked\n", held);
}

/* The address is `lead` bytes into a page, since no runtime promises page alignment. */
static void *allocate(enum kind kind, size_t size, size_t lead) {
    static uint64_t ids;
    struct block *block = blocks;
    if (size > LARGEST) return NULL;
    while (block->kind != FREE) REQUIRE(++block < blocks + MOST);
    size += lead;
    int fd = memfd_create("stand-in", MFD_CLOEXEC);
    REQUIRE(ftruncate(fd, (off_t)size) == 0);
    char *view = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    char *base = kind == DEVICE ? mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) : view;
    REQUIRE(view != MAP_FAILED && base != MAP_FAILED);
    *block = (struct block){kind, base, view, lead, size, fd, ++ids};
    held++;
    return base + lead;
}

static struct block *find(const void *address) {
    for (struct block *block = blocks; block < blocks + MOST; block++)
        if (block->kind != FREE && (uintptr_t)address - (uintptr_t)block->base < block->size) return block;
    return NULL;
}

static enum kind release(void *address) {
    struct block *block = find(address);
    REQUIRE(block && address == block->base + block->lead);
    enum kind kind = block->kind;
    munmap(block->view, block->size);
    if (kind == DEVICE) munmap(block->base, block->size);
    close(block->fd);
    block->kind = FREE;
    held--;
    return kind;
}

static char *reach(const void *address, size_t size) {
    struct block *block = find(address);
    if (!block) return (char *)address;
    size_t offset = (size_t)((const char *)address - block->base);
    REQUIRE(offset + size <= block->size);
    return block->view + offset;
}

static void copy(void *to, const void *from, size_t size) {
    memcpy(reach(to, size), reach(from, size), size);
    if (getenv("STAND_IN_DAMAGE") && find(from) && find(from)->kind == DEVICE) reach(to, size)[size - 1] ^= 1;
}
