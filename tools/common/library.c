#include "common/library.h"
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

struct library library;
_Thread_local ncclResult_t (*library_settle)(void);

static void describe(void)
{
    struct link_map *map;
    if (dlinfo(library.handle, RTLD_DI_LINKMAP, &map) || !realpath(map->l_name, library.path))
        die("cannot tell which file the library was loaded from");
    LIBRARY(ncclGetVersion, &library.version);
    int code = library.version, major = code < 10000 ? 1000 : 10000;
    if (library.tuttiGetVersion)
        snprintf(library.name, sizeof library.name, "Tutti %s", library.tuttiGetVersion());
    else
        snprintf(library.name, sizeof library.name, "%s %d.%d.%d", library.ncclAllToAll ? "RCCL" : "NCCL", code / major,
                 code % major / 100, code % 100);
}

void library_open(const char *path)
{
    char *own = path ? NULL : find_library("libtutti.so");
    /* Deep binding keeps the library's calls to itself away from a preloaded one. Sanitizers forbid it. */
    library.handle = dlopen(path ? path : own, RTLD_NOW | RTLD_LOCAL | (SANITIZED ? 0 : RTLD_DEEPBIND));
    if (!library.handle)
        die("cannot open the library: %s", dlerror());
    free(own);
#define LOAD(function) library.function = dlsym(library.handle, #function);
    LIBRARY_FUNCTIONS(LOAD)
#undef LOAD
    describe();
}

const char *library_error(ncclResult_t result)
{
    static _Thread_local char text[ERROR_TEXT_BYTES];
    const char *detail = library.ncclGetLastError ? library.ncclGetLastError(NULL) : NULL;
    if (detail && *detail)
        snprintf(text, sizeof text, "%s", detail);
    else
        snprintf(text, sizeof text, "%s", library.ncclGetErrorString ? library.ncclGetErrorString(result) : "no text");
    return text;
}

void library_failed(const char *function, ncclResult_t result)
{
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host - 1);
    die("%s failed with error %d (%s, pid %d): %s", function, result, host, getpid(), library_error(result));
}

void library_lacks(const char *function)
{
    die("this needs %s, which %s lacks", function, library.path);
}
