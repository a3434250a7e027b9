#include "launch/launch.h"
#include <stdio.h>

static unsigned rounds;

/* Unrelated jobs of one rank each would give plausible and meaningless results. */
static ncclResult_t refuse_other_launchers(void)
{
    static const char *const sizes[] = {
        "OMPI_COMM_WORLD_SIZE", "PMI_SIZE",      "MV2_COMM_WORLD_SIZE", "WORLD_SIZE",
        "JSM_NAMESPACE_SIZE",   "FLUX_JOB_SIZE", "PALS_LOCAL_SIZE",     "SLURM_STEP_NUM_TASKS"};
    static const char *const ranks[] = {"PMI_RANK", "PMI_ID", "PALS_RANKID", "ALPS_APP_PE", "RANK"};
    const char *sign = NULL;
    for (size_t i = 0; i < COUNT_OF(ranks); i++)
        if (strcmp(variable(ranks[i]) ?: "0", "0") != 0)
            sign = ranks[i];
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        if (strcmp(variable(sizes[i]) ?: "1", "1") != 0)
            sign = sizes[i];
    if (!sign)
        return ncclSuccess;
    return fail(ncclInvalidUsage,
                "%s=%s says that this is one of several processes, but their launcher offers neither PMIx nor PMI.\n"
                "  Set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT for each, or unset %s to run alone.",
                sign, variable(sign), sign);
}

/* The first name of a list such as "gpu[03-08,11],cpu1". */
static void append_first_node(const char *list)
{
    while (*list && *list != ',') {
        bool range = *list == '[';
        size_t length = range ? strcspn(++list, "-,]") : 1;
        APPEND(launch.host, sizeof launch.host, "%.*s", (int)length, list);
        list += range ? strcspn(list, "]") : 1;
        list += range && *list;
    }
}

static bool has_pytorch_s_variables(void)
{
    return variable("MASTER_ADDR") && variable("MASTER_PORT") && variable("RANK") && variable("WORLD_SIZE");
}

static ncclResult_t read_address(void)
{
    /* A batch script has SLURM_NTASKS too, but is one process. Only srun sets the step's variables. */
    const char *host = variable("MASTER_ADDR"), *nodes = variable("SLURM_STEP_NODELIST"),
               *job = variable("SLURM_JOB_ID"), *step = variable("SLURM_STEP_ID");
    if (has_pytorch_s_variables()) {
        TRY(launch_from_variables("MASTER_ADDR", "RANK", "WORLD_SIZE"));
        if (variable("LOCAL_RANK"))
            TRY(variable_number("LOCAL_RANK", 0, MAX_PROCESSES, &launch.local_rank));
    } else if (nodes && job && step) {
        TRY(launch_from_variables("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"));
        if (variable("SLURM_LOCALID"))
            TRY(variable_number("SLURM_LOCALID", 0, MAX_PROCESSES, &launch.local_rank));
        launch.identity = hash_mix(hash_mix(0, atol(job)), atol(step));
        launch.port = (int)(20000 + launch.identity % 12000);
        append_first_node(nodes);
        host = host ?: strcmp(launch.host, nodes) == 0 ? "127.0.0.1" : NULL;
    }
    if (host)
        snprintf(launch.host, sizeof launch.host, "%s", host);
    return launch.name && variable("MASTER_PORT") ? variable_number("MASTER_PORT", 1, UINT16_MAX, &launch.port)
                                                  : ncclSuccess;
}

ncclResult_t launch_join(bool trusts_variables)
{
    /* Launchers that are often started by others come first. The first two set PyTorch's variables themselves. */
    static const struct launcher *const launchers[] = {&launcher_run, &launcher_torchrun, &launcher_pmix,
                                                       &launcher_pmi};
    if (launch.launcher)
        return ncclSuccess;
    launch = (struct launch_state){.size = 1, .local_rank = -1, .deadline = launch.deadline};
    size_t count = trusts_variables && has_pytorch_s_variables() ? 2 : COUNT_OF(launchers);
    for (size_t i = 0; i < count && !launch.name; i++) {
        TRY(launchers[i]->join());
        launch.launcher = launch.name ? launchers[i] : NULL;
    }
    if (launch.launcher == &launcher_run || launch.launcher == &launcher_torchrun)
        return ncclSuccess;
    if (!launch.name)
        TRY(read_address());
    return launch.size == 1 && !(trusts_variables && launch.name) ? refuse_other_launchers() : ncclSuccess;
}

ncclResult_t launch_exchange(const void *mine, size_t bytes, int first, int count, void *theirs)
{
    for (size_t done = 0; done < bytes; done += NOTE_BYTES) {
        size_t piece = MIN(bytes - done, NOTE_BYTES);
        struct launch_note note = {0};
        memcpy(note.bytes, (const char *)mine + done, piece);
        if (launch.size > 1)
            TRY(launch.launcher->post(++rounds, &note));
        for (int i = 0; i < count; i++) {
            if (launch.size > 1)
                TRY(launch.launcher->fetch(rounds, first + i, &note));
            memcpy((char *)theirs + i * bytes + done, note.bytes, piece);
        }
    }
    return ncclSuccess;
}

ncclResult_t launch_leave(void)
{
    return launch.launcher && launch.launcher->leave ? launch.launcher->leave() : ncclSuccess;
}
