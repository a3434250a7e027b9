/* NCCL_DEBUG and its companions. */
#include "api/cases.h"
#include <limits.h>
#include <sys/mman.h>
#include <unistd.h>

static char output[1 << 16];

static void read_output(int fd)
{
    ssize_t size = pread(fd, output, sizeof output - 1, 0);
    output[MAX(size, 0)] = 0;
}

/* Makes a communicator, a call and a mistake, and leaves in `output` what went to the descriptor. */
static void exercise(struct rank *rank, int fd, const char *level, const char *subsystems)
{
    int saved = dup(fd), capture = memfd_create("log", 0);
    CHECK(saved >= 0 && capture >= 0);
    dup2(capture, fd);
    setenv("NCCL_DEBUG", level, 1);
    setenv("NCCL_DEBUG_SUBSYS", subsystems, 1);
    ncclResetDebugInit();
    OK(ncclCommInitRank(&rank->comm, 1, (ncclUniqueId){0}, 0));
    sum_over(rank, rank->comm, 1);
    static int peer = 1;
    ncclSend(NULL, 0, ncclInt, peer++, rank->comm, NULL);
    OK(ncclCommDestroy(rank->comm));
    rank->comm = NULL;
    dup2(saved, fd);
    read_output(capture);
    close(saved);
    close(capture);
}

static bool logged(const char *text)
{
    return strstr(output, text);
}

BODY(levels)
{
    exercise(rank, STDOUT_FILENO, "", "");
    CHECK(!output[0]);
    exercise(rank, STDOUT_FILENO, "version", "");
    CHECK(logged("NCCL version 2.32.3+tutti") && logged("libtutti.so") && !logged("WARN"));
    exercise(rank, STDOUT_FILENO, "WARN", "");
    CHECK(logged(" [0] NCCL WARN ncclSend: the peer is") && !logged("INFO"));
    exercise(rank, STDOUT_FILENO, "TRACE", "");
    char place[32];
    snprintf(place, sizeof place, ":%d:%d [0] NCCL INFO ", getpid(), gettid());
    CHECK(logged(place) && logged("Init COMPLETE") && !logged("AllReduce"));
    exercise(rank, STDERR_FILENO, "DEBUG", "");
    CHECK(logged("NCCL_DEBUG is \"DEBUG\""));
}

BODY(subsystems)
{
    exercise(rank, STDOUT_FILENO, "INFO", "nvls,coll");
    CHECK(logged("AllReduce: opCount 0 ") && !logged("Init COMPLETE"));
    exercise(rank, STDOUT_FILENO, "INFO", "^INIT,COLL");
    CHECK(logged("Destroy COMPLETE") && !logged("Init COMPLETE") && !logged("opCount"));
    exercise(rank, STDOUT_FILENO, "INFO", "ALL");
    CHECK(logged("Destroy COMPLETE") && logged("Init COMPLETE") && logged("opCount"));
}

BODY(file)
{
    char folder[] = "/tmp/tutti-log-XXXXXX", path[PATH_MAX], host[HOST_NAME_MAX + 1];
    CHECK(mkdtemp(folder) && gethostname(host, sizeof host) == 0);
    snprintf(path, sizeof path, "%s/%%h.%%p.%%%%", folder);
    setenv("NCCL_DEBUG_FILE", path, 1);
    snprintf(path, sizeof path, "%s/%s.%d.%%", folder, strtok(host, "."), getpid());
    FILE *log = fopen(path, "w+");
    CHECK(log && fputs("stale", log) >= 0 && fflush(log) == 0);
    exercise(rank, STDOUT_FILENO, "INFO", "");
    CHECK(!output[0]);
    ncclParamDumpAll();
    read_output(fileno(log));
    CHECK(logged("Init COMPLETE") && logged("\nNCCL_DEBUG=INFO\n") && !logged("stale"));
    fclose(log);
    unlink(path);
    rmdir(folder);
}

BODY(only_misspelt_names_of_ours_are_reported)
{
    /* Complaints come once for each process, and rank 0 has already read the settings to make the id. */
    if (rank->rank == 0)
        return;
    setenv("TUTTI_TIMOUT", "5", 1);
    setenv("NCCL_VERSION", "2.28.9-1", 1);
    setenv("NCCL_PROTO", "^LL128", 1);
    setenv("RCCL_MSCCL_ENABLE", "0", 1);
    exercise(rank, STDERR_FILENO, "", "");
    CHECK(strcmp(output,
                 "tutti: TUTTI_TIMOUT, set in the environment, is not a setting. Did you mean TUTTI_TIMEOUT?\n") == 0);
}

const struct test_case logging[] = {CASE(levels, .nranks = 1, .unjoined = true),
                                    CASE(subsystems, .nranks = 1, .unjoined = true),
                                    CASE(file, .nranks = 1, .unjoined = true),
                                    CASE(only_misspelt_names_of_ours_are_reported, .nranks = 2, .unjoined = true),
                                    {0}};
