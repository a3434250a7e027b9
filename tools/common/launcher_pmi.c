/* Joins a job through version 1 of the PMI wire protocol: MPICH's and Intel's mpirun, `srun --mpi=pmi2` and Flux.
 * Requests and answers are lines of NAME=VALUE words. */
#include "common/launcher.h"
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LINE_BYTES = 2048 };

static const char peer[] = "the launcher's PMI server";
static int server;
static char *space;
static char answer[LINE_BYTES];

static void read_answer(void)
{
    size_t length = 0;
    for (; length < sizeof answer - 1; length++) {
        wire_receive(server, &answer[length], 1, peer);
        if (answer[length] == '\n')
            break;
    }
    answer[length] = 0;
}

/* What follows " NAME=" in the last answer. */
static const char *field(const char *pattern)
{
    const char *found = strstr(answer, pattern);
    if (!found)
        die("%s answered \"%s\", without \"%s\"", peer, answer, pattern);
    return found + strlen(pattern);
}

__attribute__((format(printf, 1, 2))) static void ask(const char *format, ...)
{
    char line[LINE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    wire_send(server, line, strlen(line), peer);
    read_answer();
    if (strstr(answer, " rc=") && atoi(field(" rc=")) != 0)
        die("%s answered \"%s\"", peer, answer);
}

static void join_by_port(struct job *job, const char *address)
{
    char *host = text_of("%s", address), *port = strrchr(host, ':');
    if (!port)
        die("PMI_PORT must be HOST:PORT, not \"%s\"", address);
    *port++ = 0;
    server = wire_connect(host, port, peer);
    free(host);
    job->launcher = "PMI";
    ask("cmd=initack pmiid=%ld\n", parse_integer("PMI_ID", variable("PMI_ID"), 0, INT_MAX));
    read_answer();
    job->size = atoi(field(" size="));
    read_answer();
    job->rank = atoi(field(" rank="));
    read_answer(); /* the debugging level */
}

static bool join(struct job *job)
{
    if (variable("PMI_FD") && job_from_variables(job, "PMI", "PMI_RANK", "PMI_SIZE"))
        server = parse_integer("PMI_FD", variable("PMI_FD"), 0, INT_MAX);
    else if (variable("PMI_PORT") && variable("PMI_ID"))
        join_by_port(job, variable("PMI_PORT"));
    else
        return false;
    ask("cmd=init pmi_version=1 pmi_subversion=1\n");
    ask("cmd=get_my_kvsname\n");
    const char *name = field(" kvsname=");
    space = text_of("%.*s", (int)strcspn(name, " "), name);
    return true;
}

static void post(const struct job *job, unsigned round, const struct note *note)
{
    char digits[2 * NOTE_BYTES + 1] = "";
    for (size_t i = 0, length = note_length(note); i < length; i++)
        snprintf(digits + 2 * i, 3, "%02x", (unsigned char)note->bytes[i]);
    ask("cmd=put kvsname=%s key=tutti-%u-%d value=%s\n", space, round, job->rank, digits);
    ask("cmd=barrier_in\n");
}

static void fetch(const struct job *job, unsigned round, int rank, struct note *note)
{
    (void)job;
    ask("cmd=get kvsname=%s key=tutti-%u-%d\n", space, round, rank);
    const char *digits = field(" value=");
    *note = (struct note){0};
    for (size_t i = 0, length = strspn(digits, "0123456789abcdef") / 2; i < MIN(length, sizeof *note); i++)
        sscanf(digits + 2 * i, "%2hhx", (unsigned char *)&note->bytes[i]);
}

static void leave(const struct job *job)
{
    (void)job;
    ask("cmd=finalize\n");
    close(server);
}

const struct launcher launcher_pmi = {join, post, fetch, leave};
