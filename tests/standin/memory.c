/* Device memory is a memfd, so that other processes can map it. */
#include "standin.h"
#include "tally.h"
#include <fcntl.h>
#include <sanitizer/asan_interface.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

/* GUARD is a whole number of pages on any machine. */
enum { GUARD = 64 << 10, GARBAGE_BYTES = 256 << 10, DESCRIPTOR = 1, DMA_BUF = 1, ON_DEVICE = 1, READ_WRITE = 3 };

/* The memfd's name tells other processes which GPU it is on. */
#define MEMORY_NAME "stand-in GPU %d"

struct physical {
    int descriptor, device, lent;
    unsigned handles, mappings;
    size_t bytes;
    bool imported, exportable, on_host;
    bool on_fabric;
    int gpu;
};

struct ipc_contents {
    pid_t process;
    int descriptor;
    ino_t inode;
};

static struct region *regions;
static size_t used[MAX_DEVICES];
static int newest_descriptor;
static bool hidden;

size_t memory_total(void)
{
    return variable("STANDIN_MEMORY", 16L << 30);
}

int memory_info(size_t *left, size_t *total)
{
    *total = memory_total();
    return ANSWER(left, *total - MIN(*total, used[current_device]));
}

static struct region *overlapping(const void *address, size_t bytes, bool reserved)
{
    struct region *region = regions;
    while (region &&
           ((region->kind == REGION_RESERVED) != reserved || (uintptr_t)address + bytes <= (uintptr_t)region->base ||
            (const char *)address >= region->base + region->bytes))
        region = region->next;
    return region;
}

struct region *region_at(const void *address)
{
    return overlapping(address, 1, false);
}

struct region *reservation_at(const void *address)
{
    return overlapping(address, 1, true);
}

struct region *first_mapping(const void *address)
{
    const struct region *range = reservation_at(address);
    return range ? overlapping(range->base, range->bytes, false) : NULL;
}

/* The file's mode tells whoever maps it. */
void memory_make_uncached(void)
{
    fchmod(newest_descriptor, S_IRUSR | S_IWUSR);
    if (regions && regions->physical && regions->physical->descriptor == newest_descriptor)
        regions->cached = false;
}

void memory_hide(bool hide)
{
    for (const struct region *region = regions; region && hide != hidden; region = region->next)
        if (region->kind == REGION_DEVICE || region->kind == REGION_OPENED || region->allowed)
            mprotect(region->base, region->bytes, hide ? PROT_NONE : PROT_READ | PROT_WRITE);
    hidden = hide;
}

static void region_add(enum region_kind kind, void *base, size_t bytes, struct physical *physical)
{
    static uint64_t last_id;
    struct region *region = allocate_zeroed(sizeof *region);
    *region =
        (struct region){regions, kind, base, bytes, physical ? physical->device : current_device, ++last_id, physical};
    regions = region;
    struct stat status;
    if (physical && fstat(physical->descriptor, &status) == 0) {
        physical->mappings++;
        region->file = status.st_ino;
        region->gpu = physical->gpu;
        region->cached = status.st_mode & S_IXUSR && !physical->on_host && kind != REGION_MANAGED;
    }
}

static void physical_collect(struct physical *physical)
{
    if (physical->handles || physical->mappings)
        return;
    if (!physical->imported && !physical->on_host)
        used[physical->device] -= physical->bytes;
    close(physical->descriptor);
    if (physical->lent)
        close(physical->lent);
    free(physical);
}

static void region_remove(struct region *region)
{
    struct region **link = &regions;
    while (*link != region)
        link = &(*link)->next;
    *link = region->next;
    if (region->physical) {
        region->physical->mappings--;
        physical_collect(region->physical);
    }
    free(region);
}

/* New memory starts with garbage, as far as that is cheap. */
static int physical_create(struct physical **created, size_t bytes, int device)
{
    static char garbage[GARBAGE_BYTES];
    if (!garbage[0])
        memset(garbage, 0xa5, sizeof garbage);
    if (fails("out_of_memory") || bytes > memory_total() || used[device] + bytes > memory_total())
        return OUT_OF_MEMORY;
    char name[32];
    snprintf(name, sizeof name, MEMORY_NAME, device_gpu(device));
    int descriptor = memfd_create(name, MFD_CLOEXEC);
    if (descriptor < 0)
        return OUT_OF_MEMORY;
    if (ftruncate(descriptor, bytes) || write(descriptor, garbage, MIN(bytes, sizeof garbage)) < 0) {
        close(descriptor);
        return OUT_OF_MEMORY;
    }
    fchmod(newest_descriptor = descriptor, S_IRWXU);
    used[device] += bytes;
    *created = allocate_zeroed(sizeof **created);
    **created =
        (struct physical){.descriptor = descriptor, .device = device, .bytes = bytes, .gpu = device_gpu(device)};
    return OK;
}

static int physical_adopt(struct physical **adopted, int descriptor)
{
    struct stat status;
    REQUIRE(descriptor >= 0 && fstat(descriptor, &status) == 0 && status.st_size > 0, INVALID_VALUE);
    char path[32], name[64] = "";
    int gpu;
    snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
    REQUIRE(readlink(path, name, sizeof name - 1) > 0 && sscanf(name, "/memfd:" MEMORY_NAME, &gpu) == 1, INVALID_VALUE);
    if (!pose_may_open(gpu) || !pose_reaches(device_gpu(current_device), gpu)) {
        close(descriptor);
        return INVALID_DEVICE;
    }
    *adopted = allocate_zeroed(sizeof **adopted);
    **adopted = (struct physical){descriptor, current_device, .bytes = status.st_size, .imported = true, .gpu = gpu};
    return OK;
}

/* With the fault "drop_writes", what is written to a peer's memory never arrives. */
static bool physical_map(void *address, const struct physical *physical)
{
    int sharing = physical->imported && fails("drop_writes") ? MAP_PRIVATE : MAP_SHARED;
    return mmap(address, physical->bytes, PROT_NONE, sharing | MAP_FIXED, physical->descriptor, 0) != MAP_FAILED;
}

static void *reserve(void *address, size_t bytes)
{
    void *reserved =
        mmap(address, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0), -1, 0);
    return reserved == MAP_FAILED ? NULL : reserved;
}

/* An access past the end meets poison, and then a guard. */
static int place(enum region_kind kind, struct physical *physical, void **memory)
{
    size_t bytes = physical->bytes;
    char *base = reserve(NULL, bytes + GUARD);
    bool hide = hidden && (kind == REGION_DEVICE || kind == REGION_OPENED);
    if (!base || !physical_map(base, physical) || (!hide && mprotect(base, bytes, PROT_READ | PROT_WRITE)))
        abort();
    ASAN_POISON_MEMORY_REGION(base + bytes, GUARD);
    region_add(kind, base, bytes, physical);
    return ANSWER(memory, base);
}

int memory_alloc(enum region_kind kind, void **memory, size_t bytes)
{
    struct physical *physical;
    REQUIRE(bytes > 0, INVALID_VALUE);
    PASS(physical_create(&physical, bytes, current_device));
    if (kind == REGION_PINNED) {
        used[current_device] -= bytes;
        physical->on_host = true;
    }
    return place(kind, physical, memory);
}

int memory_free(enum region_kind kind, void *memory)
{
    device_synchronize();
    struct region *region = region_at(memory);
    REQUIRE(region && region->base == memory, INVALID_VALUE);
    REQUIRE(region->kind == kind || (kind == REGION_DEVICE && region->kind == REGION_MANAGED), INVALID_VALUE);
    if (kind != REGION_REGISTERED) {
        ASAN_UNPOISON_MEMORY_REGION(region->base + region->bytes, GUARD);
        munmap(memory, region->bytes + GUARD);
    }
    region_remove(region);
    return OK;
}

int memory_register(void *memory, size_t bytes)
{
    REQUIRE(memory && bytes, INVALID_VALUE);
    REQUIRE(!overlapping(memory, bytes, false), ALREADY_REGISTERED);
    if (fails("register"))
        return OUT_OF_MEMORY;
    region_add(REGION_REGISTERED, memory, bytes, NULL);
    return OK;
}

int memory_device_address(void **address, void *memory)
{
    const struct region *region = region_at(memory);
    REQUIRE(region && (region->kind == REGION_PINNED || region->kind == REGION_REGISTERED), INVALID_VALUE);
    return ANSWER(address, memory);
}

int memory_range(void **base, size_t *bytes, const void *address)
{
    const struct region *region = region_at(address);
    if (!region)
        return NOT_FOUND;
    *bytes = region->bytes;
    return ANSWER(base, region->base);
}

static int name_memory(char handle[64], const struct physical *physical)
{
    struct stat status;
    fstat(physical->descriptor, &status);
    struct ipc_contents contents = {getpid(), physical->descriptor, status.st_ino};
    memset(handle, 0, 64);
    memcpy(handle, &contents, sizeof contents);
    return OK;
}

static int adopt_named(struct physical **physical, const char handle[64])
{
    struct ipc_contents contents;
    memcpy(&contents, handle, sizeof contents);
    if (fails("import"))
        return INVALID_VALUE;
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", contents.process, contents.descriptor);
    struct stat status;
    bool still_allocated = stat(path, &status) == 0 && status.st_ino == contents.inode;
    REQUIRE(still_allocated, INVALID_VALUE);
    return physical_adopt(physical, open(path, O_RDWR | O_CLOEXEC));
}

int ipc_export(char handle[64], void *base)
{
    const struct region *region = region_at(base);
    if (!region || region->kind != REGION_DEVICE || fails("export"))
        return INVALID_VALUE;
    REQUIRE(region->base == base, INVALID_VALUE);
    return name_memory(handle, region->physical);
}

int dma_buf_export(int *descriptor, void *base, size_t bytes, int type, uint64_t flags)
{
    const struct region *region = region_at(base);
    REQUIRE(type == DMA_BUF && !flags && region && region->kind == REGION_DEVICE, INVALID_VALUE);
    REQUIRE(region->base == base && bytes <= region->bytes && bytes % getpagesize() == 0, INVALID_VALUE);
    int copy = fails("dma_buf") ? -1 : fcntl(region->physical->descriptor, F_DUPFD_CLOEXEC, 0);
    return copy < 0 ? NOT_SUPPORTED : ANSWER(descriptor, copy);
}

int ipc_open(void **base, const char handle[64])
{
    struct ipc_contents contents;
    memcpy(&contents, handle, sizeof contents);
    REQUIRE(contents.process != getpid(), INVALID_CONTEXT);
    struct physical *physical;
    PASS(adopt_named(&physical, handle));
    return place(REGION_OPENED, physical, base);
}

int virtual_reserve(void **address, size_t bytes, size_t alignment)
{
    REQUIRE(bytes && bytes % GRANULARITY == 0 && (alignment & (alignment - 1)) == 0, INVALID_VALUE);
    alignment = MAX(alignment, (size_t)GRANULARITY);
    char *start = reserve(NULL, bytes + alignment);
    if (!start)
        return OUT_OF_MEMORY;
    size_t before = -(uintptr_t)start % alignment;
    munmap(start, before);
    munmap(start + before + bytes, alignment - before);
    region_add(REGION_RESERVED, start + before, bytes, NULL);
    return ANSWER(address, start + before);
}

int virtual_unreserve(void *address, size_t bytes)
{
    struct region *region = reservation_at(address);
    REQUIRE(region && region->base == address && region->bytes == bytes, INVALID_VALUE);
    REQUIRE(!overlapping(address, bytes, false), INVALID_VALUE);
    munmap(address, bytes);
    region_remove(region);
    return OK;
}

int virtual_create(struct physical **physical, size_t bytes, const struct allocation_request *request)
{
    REQUIRE(bytes && bytes % GRANULARITY == 0, INVALID_VALUE);
    REQUIRE(request->type == 1 && request->location_type == ON_DEVICE, INVALID_VALUE);
    PASS(device_check(request->device));
    bool on_fabric = request->handle_types & FABRIC_HANDLE;
    REQUIRE(!on_fabric || (pose_taken() && pose_taken()->fabric), NOT_SUPPORTED);
    if (on_fabric && fails("imex"))
        return NOT_PERMITTED;
    PASS(physical_create(physical, bytes, request->device));
    (*physical)->on_fabric = on_fabric;
    (*physical)->exportable = request->handle_types & DESCRIPTOR;
    return ANSWER(&(*physical)->handles, 1);
}

int virtual_retain(struct physical **physical, void *address)
{
    const struct region *region = region_at(address);
    if (!region || region->kind != REGION_MAPPED)
        return INVALID_VALUE;
    region->physical->handles++;
    return ANSWER(physical, region->physical);
}

int virtual_release(struct physical *physical)
{
    REQUIRE(physical->handles > 0, INVALID_VALUE);
    physical->handles--;
    physical_collect(physical);
    return OK;
}

int virtual_export(int *descriptor, struct physical *physical, int type)
{
    REQUIRE(type == DESCRIPTOR && physical->exportable, INVALID_VALUE);
    int copy = fails("export") ? -1 : fcntl(physical->descriptor, F_DUPFD_CLOEXEC, 0);
    return copy < 0 ? INVALID_VALUE : ANSWER(descriptor, copy);
}

int virtual_lend(int *descriptor, struct physical *physical, int type)
{
    if (!physical->lent)
        PASS(virtual_export(&physical->lent, physical, type));
    struct stat own, lent;
    bool nobody_has_closed_it =
        !fstat(physical->descriptor, &own) && !fstat(physical->lent, &lent) && own.st_ino == lent.st_ino;
    REQUIRE(nobody_has_closed_it, INVALID_VALUE);
    return ANSWER(descriptor, physical->lent);
}

int virtual_import(struct physical **physical, int descriptor, int type)
{
    REQUIRE(type == DESCRIPTOR, INVALID_VALUE);
    if (fails("import"))
        return INVALID_VALUE;
    PASS(physical_adopt(physical, fcntl(descriptor, F_DUPFD_CLOEXEC, 0)));
    return ANSWER(&(*physical)->handles, 1);
}

int fabric_export(char handle[64], struct physical *physical)
{
    REQUIRE(physical->on_fabric, INVALID_VALUE);
    return name_memory(handle, physical);
}

int fabric_import(struct physical **physical, const char handle[64])
{
    PASS(adopt_named(physical, handle));
    return ANSWER(&(*physical)->handles, 1);
}

int virtual_map(void *address, size_t bytes, size_t offset, struct physical *physical)
{
    const struct region *range = reservation_at(address);
    REQUIRE(range && (char *)address + bytes <= range->base + range->bytes, INVALID_VALUE);
    REQUIRE((uintptr_t)address % GRANULARITY == 0 && !overlapping(address, bytes, false), INVALID_VALUE);
    REQUIRE(offset == 0 && bytes == physical->bytes, NOT_SUPPORTED);
    if (!physical_map(address, physical))
        return OUT_OF_MEMORY;
    region_add(REGION_MAPPED, address, bytes, physical);
    return OK;
}

static bool is_whole_mappings(char *address, size_t bytes)
{
    const char *end = address + bytes;
    for (const struct region *region; address < end; address += region->bytes)
        if (!(region = region_at(address)) || region->kind != REGION_MAPPED || region->base != address)
            return false;
    return address == end;
}

int virtual_allow(void *address, size_t bytes, const struct access_request *access, size_t count)
{
    REQUIRE(bytes && is_whole_mappings(address, bytes), INVALID_VALUE);
    for (size_t i = 0; i < count; i++) {
        REQUIRE(access[i].location_type == ON_DEVICE && access[i].flags == READ_WRITE, INVALID_VALUE);
        PASS(device_check(access[i].device));
        if (!pose_reaches(device_gpu(access[i].device), region_at(address)->physical->gpu))
            return INVALID_DEVICE;
        for (char *at = address; at < (char *)address + bytes; at += region_at(at)->bytes)
            region_at(at)->allowed |= 1U << access[i].device;
    }
    return !hidden && mprotect(address, bytes, PROT_READ | PROT_WRITE) ? OUT_OF_MEMORY : OK;
}

int virtual_unmap(void *address, size_t bytes)
{
    REQUIRE(is_whole_mappings(address, bytes), INVALID_VALUE);
    for (struct region *region; (region = overlapping(address, bytes, false));)
        region_remove(region);
    return reserve(address, bytes) ? OK : OUT_OF_MEMORY;
}

__attribute__((visibility("default"))) size_t standin_pinned_words(uint32_t mask, uint32_t value)
{
    size_t count = 0;
    pthread_mutex_lock(&big_lock);
    for (const struct region *region = regions; region; region = region->next) {
        bool pinned = region->kind == REGION_REGISTERED || region->kind == REGION_PINNED;
        const uint32_t *words = (const uint32_t *)region->base;
        size_t length = pinned ? region->bytes / sizeof value : 0;
        /* Addresses, times and signatures lie there too, and match by chance. Only tests' data repeats. */
        for (size_t i = 0; i < length; i++)
            count += (words[i] & mask) == value &&
                     ((i > 0 && words[i - 1] == words[i]) || (i + 1 < length && words[i + 1] == words[i]));
    }
    pthread_mutex_unlock(&big_lock);
    return count;
}
