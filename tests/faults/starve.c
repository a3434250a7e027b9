#include "faults/starve.h"
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

static _Atomic long allocations, first_failure, end_of_failures;

static void limit_descriptors(rlim_t count)
{
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = count < limit.rlim_max ? count : limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
}

/* The holes are filled rather than the limit lowered among them, since poll() refuses more entries than the limit. */
void starve_of_descriptors(int spare)
{
    enum { LIMIT = 256 };
    limit_descriptors(LIMIT);
    while (open("/dev/null", O_RDONLY) >= 0)
        ;
    limit_descriptors(LIMIT + spare);
}

void starve_of_memory(int spare, int failures)
{
    first_failure = allocations + spare;
    end_of_failures = first_failure + failures;
}

void starve_no_more(void)
{
    end_of_failures = 0;
    limit_descriptors(RLIM_INFINITY);
}

#if CAN_STARVE_OF_MEMORY
#define EXPORTED __attribute__((visibility("default")))

void *__libc_malloc(size_t bytes);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *memory, size_t bytes);
void *__libc_memalign(size_t alignment, size_t bytes);

/* How the C library and OpenSSL cope is not the subject. dladdr() would make OpenSSL take a second to start. */
static bool is_refused(const void *caller)
{
    struct dl_find_object object;
    if (allocations >= end_of_failures || _dl_find_object((void *)caller, &object) != 0 ||
        !strstr(object.dlfo_link_map->l_name, "libtutti"))
        return false;
    long number = allocations++;
    if (number >= end_of_failures || number < first_failure)
        return false;
    errno = ENOMEM;
    return true;
}

EXPORTED void *malloc(size_t bytes)
{
    return is_refused(__builtin_return_address(0)) ? NULL : __libc_malloc(bytes);
}

EXPORTED void *calloc(size_t count, size_t size)
{
    return is_refused(__builtin_return_address(0)) ? NULL : __libc_calloc(count, size);
}

EXPORTED void *realloc(void *memory, size_t bytes)
{
    return is_refused(__builtin_return_address(0)) ? NULL : __libc_realloc(memory, bytes);
}

EXPORTED void *aligned_alloc(size_t alignment, size_t bytes)
{
    return is_refused(__builtin_return_address(0)) ? NULL : __libc_memalign(alignment, bytes);
}
#endif
