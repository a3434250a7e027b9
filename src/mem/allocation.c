#include "mem/allocation.h"
#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *tree;
static uint64_t last_id;
static _Atomic long registrations;

static void take_lock(void)
{
    pthread_mutex_lock(&lock);
}

static void drop_lock(void)
{
    pthread_mutex_unlock(&lock);
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(take_lock, drop_lock, drop_lock);
}

/* Ranges that overlap are equal. */
static int compare_ranges(const void *left, const void *right)
{
    const struct allocation *a = left, *b = right;
    return (uintptr_t)a->base >= (uintptr_t)b->base + b->bytes ? 1
                                                               : -((uintptr_t)b->base >= (uintptr_t)a->base + a->bytes);
}

static struct allocation *holder(const void *address, size_t bytes)
{
    struct allocation **node = tfind(&(struct allocation){(char *)address, 1}, &tree, compare_ranges);
    if (!node || (uintptr_t)address < (uintptr_t)(*node)->base)
        return NULL;
    return bytes <= (*node)->bytes - ((const char *)address - (*node)->base) ? *node : NULL;
}

ncclResult_t allocation_add(const struct allocation *allocation)
{
    struct allocation *kept = malloc(sizeof *kept);
    if (!kept)
        return fail_errno("cannot list an allocation");
    *kept = *allocation;
    kept->pid = getpid();
    take_lock();
    kept->id = ++last_id;
    struct allocation **node = tsearch(kept, &tree, compare_ranges);
    bool listed = node && *node == kept;
    drop_lock();
    if (listed)
        return ncclSuccess;
    free(kept);
    return node ? fail(ncclInvalidUsage, "Memory from ncclMemAlloc was freed by something other than ncclMemFree")
                : fail_errno("cannot list an allocation");
}

bool allocation_remove(const void *base, struct allocation *removed)
{
    take_lock();
    struct allocation *allocation = holder(base, 1);
    bool starts_there = allocation && allocation->base == base;
    if (starts_there) {
        *removed = *allocation;
        registrations -= allocation->registrations;
        tdelete(allocation, &tree, compare_ranges);
        free(allocation);
    }
    drop_lock();
    return starts_there;
}

bool allocation_find(const void *address, size_t bytes, struct allocation *found)
{
    take_lock();
    const struct allocation *allocation = holder(address, bytes);
    if (allocation)
        *found = *allocation;
    drop_lock();
    return allocation != NULL;
}

bool allocation_register(const void *address, size_t bytes, int change)
{
    take_lock();
    struct allocation *allocation = holder(address, bytes);
    bool counted = allocation && allocation->device == DEVICE_HOST && allocation->registrations + change >= 0;
    if (counted) {
        allocation->registrations += change;
        registrations += change;
    }
    drop_lock();
    return counted;
}

bool allocation_find_registered(const void *address, size_t bytes, struct allocation *found)
{
    return registrations && allocation_find(address, bytes, found) && found->registrations;
}
