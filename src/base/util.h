/* The C library's everyday headers, small arithmetic, the clock, threads and one-line files. */
#pragma once

#include "base/error.h"
#include <errno.h>
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <time.h>
#include <unistd.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
/* Adds to a string in a buffer of `size` bytes, as far as it has room. */
#define APPEND(text, size, ...) ((void)snprintf((text) + strlen(text), (size) - strlen(text), __VA_ARGS__))
#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)
#define MICROSECOND UINT64_C(1000)
#define MILLISECOND UINT64_C(1000000)
#define SECOND UINT64_C(1000000000)

enum { CACHE_LINE = 64 };

static inline void prefetch_to_write(const char *address)
{
#ifdef __x86_64__
    __asm__("prefetchw %0" : : "m"(*address)); /* compilers emit it only when told of the processor */
#else
    __builtin_prefetch(address, 1);
#endif
}

static inline size_t divide_up(size_t value, size_t unit)
{
    return value / unit + (value % unit != 0);
}

static inline size_t round_up(size_t value, size_t unit)
{
    return divide_up(value, unit) * unit;
}

static inline bool ranges_overlap(const void *a, size_t a_bytes, const void *b, size_t b_bytes)
{
    return MAX((uintptr_t)a, (uintptr_t)b) < MIN((uintptr_t)a + a_bytes, (uintptr_t)b + b_bytes);
}

/* For qsort and bsearch. */
static inline int compare_integers(int64_t a, int64_t b)
{
    return (a > b) - (a < b);
}

/* Mixes a value into a hash. It guards against accidents, not attackers. */
static inline uint64_t hash_mix(uint64_t hash, uint64_t value)
{
    hash = (hash ^ value) * UINT64_C(0x9e3779b97f4a7c15);
    return hash ^ hash >> 29;
}

static inline uint64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;
}

/* For times that are compared between hosts. */
static inline uint64_t wall_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;
}

static inline void unlock_at_scope_end(pthread_mutex_t **lock)
{
    pthread_mutex_unlock(*lock);
}

/* Holds a mutex to the end of the block. */
#define LOCK_GUARD(lock)                                                             \
    __attribute__((cleanup(unlock_at_scope_end))) pthread_mutex_t *guarded = (lock); \
    pthread_mutex_lock(guarded)

/* With its newline. Leaves `text` as it is if there is no such file or line. */
void read_first_line(const char *directory, const char *name, char *text, int bytes);

/* Starts a named thread that takes none of the application's signals. */
ncclResult_t thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument);
/* False if the time ran out. */
bool condition_wait_for(pthread_cond_t *condition, pthread_mutex_t *lock, uint64_t timeout_ns);
/* Detaches a thread that has not ended by then. */
void thread_join_within(pthread_t thread, uint64_t timeout_ns);
