/* Joins a job through PMIx: Open MPI's mpirun, `srun --mpi=pmix` and others. The library is opened at run time. */
#include "launch/launch.h"
#include <dlfcn.h>
#include <libgen.h>
#include <pmix.h>
#include <stdio.h>

static struct {
    __typeof__(PMIx_Init) *Init;
    __typeof__(PMIx_Put) *Put;
    __typeof__(PMIx_Commit) *Commit;
    __typeof__(PMIx_Fence) *Fence;
    __typeof__(PMIx_Get) *Get;
    __typeof__(PMIx_Finalize) *Finalize;
    __typeof__(PMIx_Error_string) *Error_string;
} pmix;
static pmix_proc_t self;

/* The launcher's own copy suits its server best, and is often outside the loader's path. */
static void *open_pmix(void)
{
    char parent[32], launcher[PATH_MAX], beside[PATH_MAX] = "";
    void *library = NULL;
    snprintf(parent, sizeof parent, "/proc/%d/exe", getppid());
    /* Global, because PMIx's plug-ins refer back to it. */
    if (realpath(parent, launcher)) {
        APPEND(beside, sizeof beside, "%s/../lib/libpmix.so.2", dirname(launcher));
        library = dlopen(beside, RTLD_NOW | RTLD_GLOBAL);
    }
    return library ?: dlopen("libpmix.so.2", RTLD_NOW | RTLD_GLOBAL);
}

static ncclResult_t check(pmix_status_t status, const char *call)
{
    if (status == PMIX_SUCCESS)
        return ncclSuccess;
    return fail(ncclRemoteError, "cannot work with the launcher: %s answered %s", call, pmix.Error_string(status));
}

#define CALL(name, ...) TRY(check(pmix.name(__VA_ARGS__), "PMIx_" #name))
#define LOAD(library, name)                                         \
    TRY((pmix.name = dlsym((library), "PMIx_" #name)) ? ncclSuccess \
                                                      : fail(ncclSystemError, "cannot use PMIx: %s", dlerror()))

static ncclResult_t get(pmix_rank_t rank, const char *key, pmix_value_t *value)
{
    pmix_proc_t owner = self;
    pmix_value_t *found;
    owner.rank = rank;
    CALL(Get, &owner, key, NULL, 0, &found);
    *value = *found;
    free(found);
    return ncclSuccess;
}

static ncclResult_t join(void)
{
    if (!variable("PMIX_NAMESPACE") || !variable("PMIX_RANK"))
        return ncclSuccess;
    void *library = open_pmix();
    if (!library)
        return fail(ncclSystemError,
                    "the launcher speaks PMIx, but %s. Put the folder of libpmix.so.2 in LD_LIBRARY_PATH", dlerror());
    LOAD(library, Init);
    LOAD(library, Put);
    LOAD(library, Commit);
    LOAD(library, Fence);
    LOAD(library, Get);
    LOAD(library, Finalize);
    LOAD(library, Error_string);
    CALL(Init, &self, NULL, 0);
    pmix_value_t size, local_rank;
    TRY(get(PMIX_RANK_WILDCARD, PMIX_JOB_SIZE, &size));
    TRY(get(self.rank, PMIX_LOCAL_RANK, &local_rank));
    launch.name = "PMIx";
    launch.rank = (int)self.rank;
    launch.size = (int)size.data.uint32;
    launch.local_rank = local_rank.data.uint16;
    return ncclSuccess;
}

/* Clients cache values, so every round has a new key. */
static void name_key(pmix_key_t key, unsigned round)
{
    snprintf(key, sizeof(pmix_key_t), "tutti.%u", round);
}

static ncclResult_t post(unsigned round, const struct launch_note *note)
{
    pmix_key_t key;
    name_key(key, round);
    pmix_value_t value = {.type = PMIX_BYTE_OBJECT, .data.bo = {(char *)note, note_length(note)}};
    pmix_info_t collect = {.key = PMIX_COLLECT_DATA, .value = {.type = PMIX_BOOL, .data.flag = true}};
    CALL(Put, PMIX_GLOBAL, key, &value);
    CALL(Commit);
    CALL(Fence, NULL, 0, &collect, 1);
    return ncclSuccess;
}

static ncclResult_t fetch(unsigned round, int rank, struct launch_note *note)
{
    pmix_key_t key;
    name_key(key, round);
    pmix_value_t value;
    TRY(get(rank, key, &value));
    *note = (struct launch_note){0};
    memcpy(note, value.data.bo.bytes, MIN(value.data.bo.size, sizeof *note));
    free(value.data.bo.bytes);
    return ncclSuccess;
}

static ncclResult_t leave(void)
{
    CALL(Finalize, NULL, 0);
    return ncclSuccess;
}

const struct launcher launcher_pmix = {join, post, fetch, leave};
