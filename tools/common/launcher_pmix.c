/* Joins a job through PMIx: Open MPI's mpirun, `srun --mpi=pmix` and others. The library is opened at run time. */
#include "common/launcher.h"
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
    char launcher[PATH_MAX];
    char *parent = text_of("/proc/%d/exe", getppid());
    void *library = NULL;
    if (realpath(parent, launcher)) {
        char *beside = text_of("%s/../lib/libpmix.so.2", dirname(launcher));
        library = dlopen(beside, RTLD_NOW | RTLD_GLOBAL);
        free(beside);
    }
    free(parent);
    /* Global, because PMIx's plug-ins refer back to it. */
    if (!library && !(library = dlopen("libpmix.so.2", RTLD_NOW | RTLD_GLOBAL)))
        die("the launcher speaks PMIx, but %s. Put the folder of libpmix.so.2 in LD_LIBRARY_PATH", dlerror());
    return library;
}

static void check(pmix_status_t status, const char *call)
{
    if (status != PMIX_SUCCESS)
        die("cannot work with the launcher: %s answered %s", call, pmix.Error_string(status));
}

#define CALL(name, ...) check(pmix.name(__VA_ARGS__), "PMIx_" #name)
#define LOAD(library, name)                                 \
    do {                                                    \
        if (!(pmix.name = dlsym((library), "PMIx_" #name))) \
            die("cannot use PMIx: %s", dlerror());          \
    } while (0)

static pmix_value_t *get(pmix_rank_t rank, const char *key)
{
    pmix_proc_t owner = self;
    pmix_value_t *value;
    owner.rank = rank;
    CALL(Get, &owner, key, NULL, 0, &value);
    return value;
}

static bool join(struct job *job)
{
    if (!variable("PMIX_NAMESPACE") || !variable("PMIX_RANK"))
        return false;
    void *library = open_pmix();
    LOAD(library, Init);
    LOAD(library, Put);
    LOAD(library, Commit);
    LOAD(library, Fence);
    LOAD(library, Get);
    LOAD(library, Finalize);
    LOAD(library, Error_string);
    CALL(Init, &self, NULL, 0);
    pmix_value_t *size = get(PMIX_RANK_WILDCARD, PMIX_JOB_SIZE), *local_rank = get(self.rank, PMIX_LOCAL_RANK);
    *job = (struct job){"PMIx", self.rank, size->data.uint32, local_rank->data.uint16};
    free(size);
    free(local_rank);
    return true;
}

/* Clients cache values, so every round has a new key. */
static void name_key(pmix_key_t key, unsigned round)
{
    snprintf(key, sizeof(pmix_key_t), "tutti.%u", round);
}

static void post(const struct job *job, unsigned round, const struct note *note)
{
    (void)job;
    pmix_key_t key;
    name_key(key, round);
    pmix_value_t value = {.type = PMIX_BYTE_OBJECT, .data.bo = {(char *)note, note_length(note)}};
    pmix_info_t collect = {.key = PMIX_COLLECT_DATA, .value = {.type = PMIX_BOOL, .data.flag = true}};
    CALL(Put, PMIX_GLOBAL, key, &value);
    CALL(Commit);
    CALL(Fence, NULL, 0, &collect, 1);
}

static void fetch(const struct job *job, unsigned round, int rank, struct note *note)
{
    (void)job;
    pmix_key_t key;
    name_key(key, round);
    pmix_value_t *value = get(rank, key);
    *note = (struct note){0};
    memcpy(note, value->data.bo.bytes, MIN(value->data.bo.size, sizeof *note));
    free(value->data.bo.bytes);
    free(value);
}

static void leave(const struct job *job)
{
    (void)job;
    CALL(Finalize, NULL, 0);
}

const struct launcher launcher_pmix = {join, post, fetch, leave};
