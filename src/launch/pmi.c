/* Joins a job through version 1 of the PMI wire protocol: MPICH's and Intel's mpirun, `srun --mpi=pmi2` and Flux.
 * Requests and answers are lines of NAME=VALUE words. */
#include "launch/launch.h"
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

enum { LINE_BYTES = 2048 };

static const char peer[] = "the launcher's PMI server";
static int server;
static char space[256];
static char answer[LINE_BYTES];

static ncclResult_t read_answer(void)
{
    size_t length = 0;
    for (; length < sizeof answer - 1; length++) {
        TRY(socket_receive(server, &answer[length], 1, peer));
        if (answer[length] == '\n')
            break;
    }
    answer[length] = 0;
    return ncclSuccess;
}

/* What follows " NAME=" in the last answer. */
static ncclResult_t field(const char *pattern, const char **value)
{
    const char *found = strstr(answer, pattern);
    if (!found)
        return fail(ncclRemoteError, "%s answered \"%s\", without \"%s\"", peer, answer, pattern);
    *value = found + strlen(pattern);
    return ncclSuccess;
}

static ncclResult_t read_number(const char *pattern, int *number)
{
    const char *value;
    TRY(read_answer());
    TRY(field(pattern, &value));
    *number = atoi(value);
    return ncclSuccess;
}

__attribute__((format(printf, 1, 2))) static ncclResult_t ask(const char *format, ...)
{
    char line[LINE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    TRY(socket_send(server, line, strlen(line), peer));
    TRY(read_answer());
    const char *code = strstr(answer, " rc=");
    return code && atoi(code + strlen(" rc=")) ? fail(ncclRemoteError, "%s answered \"%s\"", peer, answer)
                                               : ncclSuccess;
}

static ncclResult_t join_by_port(const char *address)
{
    char host[256];
    int id;
    snprintf(host, sizeof host, "%s", address);
    char *port = strrchr(host, ':');
    if (!port)
        return fail(ncclInvalidUsage, "PMI_PORT must be HOST:PORT, not \"%s\"", address);
    *port++ = 0;
    TRY(variable_number("PMI_ID", 0, INT_MAX, &id));
    TRY(socket_connect(host, port, peer, &server));
    launch.name = "PMI";
    TRY(ask("cmd=initack pmiid=%d\n", id));
    TRY(read_number(" size=", &launch.size));
    TRY(read_number(" rank=", &launch.rank));
    return read_answer(); /* the debugging level */
}

static ncclResult_t join(void)
{
    const char *address = variable("PMI_PORT"), *name;
    if (variable("PMI_FD"))
        TRY(launch_from_variables("PMI", "PMI_RANK", "PMI_SIZE"));
    if (launch.name)
        TRY(variable_number("PMI_FD", 0, INT_MAX, &server));
    else if (address && variable("PMI_ID"))
        TRY(join_by_port(address));
    else
        return ncclSuccess;
    const char *local_rank = variable("MPI_LOCALRANKID") ?: variable("SLURM_LOCALID");
    launch.local_rank = local_rank ? atoi(local_rank) : -1;
    TRY(ask("cmd=init pmi_version=1 pmi_subversion=1\n"));
    TRY(ask("cmd=get_my_kvsname\n"));
    TRY(field(" kvsname=", &name));
    snprintf(space, sizeof space, "%.*s", (int)strcspn(name, " "), name);
    return ncclSuccess;
}

static ncclResult_t post(unsigned round, const struct launch_note *note)
{
    char digits[2 * NOTE_BYTES + 1] = "";
    for (size_t i = 0, length = note_length(note); i < length; i++)
        snprintf(digits + 2 * i, 3, "%02x", (unsigned char)note->bytes[i]);
    TRY(ask("cmd=put kvsname=%s key=tutti-%u-%d value=%s\n", space, round, launch.rank, digits));
    return ask("cmd=barrier_in\n");
}

static ncclResult_t fetch(unsigned round, int rank, struct launch_note *note)
{
    const char *digits;
    TRY(ask("cmd=get kvsname=%s key=tutti-%u-%d\n", space, round, rank));
    TRY(field(" value=", &digits));
    *note = (struct launch_note){0};
    for (size_t i = 0, length = strspn(digits, "0123456789abcdef") / 2; i < MIN(length, sizeof *note); i++)
        sscanf(digits + 2 * i, "%2hhx", (unsigned char *)&note->bytes[i]);
    return ncclSuccess;
}

static ncclResult_t leave(void)
{
    TRY(ask("cmd=finalize\n"));
    close(server);
    return ncclSuccess;
}

const struct launcher launcher_pmi = {join, post, fetch, leave};
