#include "common/launcher.h"
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static struct job job = {.size = 1};
static const struct launcher *launcher;
static unsigned rounds;

bool job_from_variables(struct job *found, const char *name, const char *rank_name, const char *size_name)
{
    if (!variable(rank_name) || !variable(size_name))
        return false;
    found->launcher = name;
    found->size = parse_integer(size_name, variable(size_name), 1, MAX_PROCESSES);
    found->rank = parse_integer(rank_name, variable(rank_name), 0, found->size - 1);
    return true;
}

/* Unrelated jobs of one rank each would print plausible and meaningless figures. */
static void refuse_other_launchers(void)
{
    static const char *const sizes[] = {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE",      "MV2_COMM_WORLD_SIZE", "WORLD_SIZE",
                                        "JSM_NAMESPACE_SIZE",   "FLUX_JOB_SIZE", "PALS_LOCAL_SIZE"};
    static const char *const ranks[] = {"PMI_RANK", "PMI_ID", "PALS_RANKID", "ALPS_APP_PE"};
    const char *sign = NULL;
    for (size_t i = 0; i < COUNT_OF(ranks); i++)
        if (variable(ranks[i]) && strcmp(variable(ranks[i]), "0") != 0)
            sign = ranks[i];
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        if (variable(sizes[i]) && strcmp(variable(sizes[i]), "1") != 0)
            sign = sizes[i];
    if (sign)
        die("%s=%s says that this is one of several processes, but their launcher offers neither PMIx nor PMI.\n"
            "  Set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT for each, or unset %s to run alone.",
            sign, variable(sign), sign);
}

static int count_earlier_neighbours(void)
{
    char host[NOTE_BYTES] = "";
    gethostname(host, sizeof host - 1);
    char(*hosts)[NOTE_BYTES] = allocate(job.size, sizeof host);
    job_gather(host, sizeof host, hosts);
    int count = 0;
    for (int rank = 0; rank < job.rank; rank++)
        count += strcmp(hosts[rank], host) == 0;
    free(hosts);
    return count;
}

const struct job *job_join(void)
{
    /* Launchers that are often started by others come first. */
    static const struct launcher *const launchers[] = {&launcher_run, &launcher_torchrun, &launcher_pmix, &launcher_pmi,
                                                       &launcher_tcp};
    job.local_rank = -1;
    for (size_t i = 0; i < COUNT_OF(launchers) && !launcher; i++)
        if (launchers[i]->join(&job))
            launcher = launchers[i];
    if (job.size == 1 && launcher != &launcher_run && launcher != &launcher_torchrun)
        refuse_other_launchers();
    if (job.local_rank < 0)
        job.local_rank = count_earlier_neighbours();
    return &job;
}

void job_leave(void)
{
    job_barrier();
    if (launcher && launcher->leave)
        launcher->leave(&job);
}

/* Posts `mine`, and reads the bytes of `count` processes from `first` on. */
static void exchange(const char *mine, size_t bytes, int first, int count, char *theirs)
{
    for (size_t done = 0; done < bytes; done += NOTE_BYTES) {
        size_t piece = MIN(bytes - done, NOTE_BYTES);
        struct note note = {0};
        memcpy(note.bytes, mine + done, piece);
        if (job.size > 1)
            launcher->post(&job, ++rounds, &note);
        for (int i = 0; i < count; i++) {
            if (job.size > 1)
                launcher->fetch(&job, rounds, first + i, &note);
            memcpy(theirs + i * bytes + done, note.bytes, piece);
        }
    }
}

void job_gather(const void *mine, size_t bytes, void *all)
{
    exchange(mine, bytes, 0, all ? job.size : 0, all);
}

void job_broadcast(void *data, size_t bytes, int root)
{
    exchange(data, bytes, root, job.rank != root, data);
}

void job_barrier(void)
{
    exchange("", 1, 0, 0, NULL);
}
