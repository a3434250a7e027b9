/* The collective library under test, opened at run time: Tutti, NCCL or RCCL, of any version. */
#pragma once

#include "common/tool.h"
#include <rccl/rccl.h>
#include <tutti.h>
#include <tutti_device.h>

/* clang-format off */
#define LIBRARY_FUNCTIONS(F)                                                                                          \
    F(ncclGetVersion) F(ncclGetErrorString) F(ncclGetLastError) F(ncclGetUniqueId) F(ncclCommInitRank)                \
    F(ncclCommInitRankConfig) F(ncclCommDestroy) F(ncclCommAbort) F(ncclCommGetAsyncError) F(ncclGroupStart)          \
    F(ncclGroupEnd) F(ncclAllReduce) F(ncclAllGather) F(ncclReduceScatter) F(ncclBroadcast) F(ncclReduce)             \
    F(ncclAlltoAll) F(ncclAllToAll) F(ncclGather) F(ncclScatter) F(ncclSend) F(ncclRecv) F(ncclRedOpCreatePreMulSum)  \
    F(ncclRedOpDestroy) F(ncclMemAlloc) F(ncclMemFree) F(ncclCommRegister) F(ncclCommDeregister)                      \
    F(ncclCommWindowRegister) F(ncclCommWindowDeregister) F(rcclGetAlgoInfo) F(rcclGetAlgoName)                       \
    F(rcclGetProtocolName) F(tuttiGetVersion) F(ncclDevCommCreate) F(ncclDevCommDestroy)                            \
    F(tuttiAllReduceAddRMSNorm)
/* clang-format on */

/* A function that the library lacks is NULL. */
extern struct library {
    void *handle;
    char path[PATH_MAX];
    char name[64]; /* "Tutti 0.1.0", "NCCL 2.28.9" */
    int version;
#define DECLARE(function) __typeof__(function) *(function);
    LIBRARY_FUNCTIONS(DECLARE)
#undef DECLARE
} library;

/* NULL opens the Tutti that this program came with. */
void library_open(const char *path);

/* What the library says about a failed call, in a buffer of this thread's. */
const char *library_error(ncclResult_t result);
__attribute__((noreturn)) void library_failed(const char *function, ncclResult_t result);
__attribute__((noreturn)) void library_lacks(const char *function);

/* Waits for this thread's non-blocking communicators, and gives their state. NULL if it has none. */
extern _Thread_local ncclResult_t (*library_settle)(void);

/* Calls a function, and ends the process if it is missing or fails. */
#define LIBRARY(function, ...)                            \
    do {                                                  \
        if (!library.function)                            \
            library_lacks(#function);                     \
        ncclResult_t got = library.function(__VA_ARGS__); \
        if (got == ncclInProgress && library_settle)      \
            got = library_settle();                       \
        if (got != ncclSuccess)                           \
            library_failed(#function, got);               \
    } while (0)
