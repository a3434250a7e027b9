/* Whoever first understands a failure describes it with fail(); callers pass the code up. */
#pragma once

#include <nccl.h>

enum { ERROR_TEXT_BYTES = 2048 };

/* Keeps the text as this thread's last error, and logs it. */
__attribute__((cold, format(printf, 1, 2))) void error_set(const char *format, ...);
/* The same, followed by what errno means and, for a limit that ran out, how to raise it. */
__attribute__((cold, format(printf, 1, 2))) void error_set_errno(const char *format, ...);
/* Keeps the text for this thread's caller alone, who knows whether it is a fault, as when a peer has closed a link. */
__attribute__((cold, format(printf, 1, 2))) void error_set_quietly(const char *format, ...);
/* This thread's last error; if it has none, the process's. */
const char *error_text(void);

/* Macros, so that compilers and analysers see which code comes back. */
#define fail(code, ...) (error_set(__VA_ARGS__), (ncclResult_t)(code))
#define fail_quietly(code, ...) (error_set_quietly(__VA_ARGS__), (ncclResult_t)(code))
#define fail_errno(...) (error_set_errno(__VA_ARGS__), ncclSystemError)

#define TRY(call)                                      \
    do {                                               \
        ncclResult_t tried = (call);                   \
        if (__builtin_expect(tried != ncclSuccess, 0)) \
            return tried;                              \
    } while (0)

/* Gives what `allocation` returns. If that is NULL, the caller fails with "cannot allocate" and the rest. */
#define TRY_ALLOC(allocation, ...)                             \
    ({                                                         \
        void *allocated = (allocation);                        \
        if (!allocated)                                        \
            return fail_errno("cannot allocate " __VA_ARGS__); \
        allocated;                                             \
    })
