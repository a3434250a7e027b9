/* NVTX has no library. A profiler names its own in the environment, and that fills in its client's function tables. */
#include "diag/ranges.h"
#include "base/log.h"
#include "base/util.h"
#include <dlfcn.h>

enum { NVTX_VERSION = 3, NVTX_CALLBACKS_TABLE = 1, NVTX_VERSION_TABLE = 3 };
enum { NVTX_CORE_MODULE = 1, NVTX_RANGE_PUSH = 9, NVTX_RANGE_POP = 11 };

static int (*push)(const char *name), (*pop)(void);

/* The size is the last slot's number. Every other function of every module lands in one unused place. */
static int nvtx_module_table(unsigned module, void ****table, unsigned *size)
{
    static const unsigned sizes[] = {0, 16, 9, 15, 7, 16, 7};
    static void *unused, **core[18], **others[18];
    if (module < NVTX_CORE_MODULE || module >= COUNT_OF(sizes))
        return 0;
    for (size_t i = 1; i + 1 < COUNT_OF(core); i++)
        core[i] = others[i] = &unused;
    core[NVTX_RANGE_PUSH] = (void **)&push;
    core[NVTX_RANGE_POP] = (void **)&pop;
    if (table)
        *table = module == NVTX_CORE_MODULE ? core : others;
    if (size)
        *size = sizes[module];
    return 1;
}

static void nvtx_hear_version(__attribute__((unused)) uint32_t version)
{
}

static const void *nvtx_export_table(uint32_t id)
{
    static const struct {
        size_t size;
        typeof(nvtx_module_table) *module_table;
    } callbacks = {sizeof callbacks, nvtx_module_table};
    static const struct {
        size_t size;
        uint32_t version, reserved;
        typeof(nvtx_hear_version) *hear_version;
    } version = {sizeof version, NVTX_VERSION, 0, nvtx_hear_version};
    return id == NVTX_CALLBACKS_TABLE ? (const void *)&callbacks : id == NVTX_VERSION_TABLE ? &version : NULL;
}

static void find_profiler(void)
{
    const char *injection = secure_getenv("NVTX_INJECTION64_PATH");
    if (injection && *injection) {
        void *library = dlopen(injection, RTLD_NOW);
        int (*initialize)(typeof(nvtx_export_table) *) = library ? dlsym(library, "InitializeInjectionNvtx2") : NULL;
        if (!initialize || !initialize(nvtx_export_table)) {
            log_warn("calls get no NVTX ranges, since %s could not be started", injection);
            push = NULL;
        }
    } else if (secure_getenv("ROCP_TOOL_LIBRARIES")) {
        void *library = dlopen("librocprofiler-sdk-roctx.so.1", RTLD_NOW);
        push = library ? dlsym(library, "roctxRangePushA") : NULL;
        pop = library ? dlsym(library, "roctxRangePop") : NULL;
    }
}

bool ranges_are_wanted(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_profiler);
    return push && pop;
}

void range_push(const char *name)
{
    push(name);
}

void range_pop(void)
{
    pop();
}
