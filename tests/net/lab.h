/* Each scenario runs in a network namespace of its own, which can hold more of them as hosts. Nothing leaves it. */
#pragma once

#include "harness/harness.h"

struct scenario {
    const char *name;
    void (*run)(void);
};

/* Each list ends with an empty entry. */
extern const struct scenario healing_scenarios[], plugin_scenarios[], host_scenarios[], limit_scenarios[],
    sharing_scenarios[], shortage_scenarios[], stranger_scenarios[], ucx_scenarios[], ucx_tcp_scenarios[];
/* Runs those whose names match. `lists` ends with NULL. Only a machine that the test has made needs no isolation. */
int lab_main(const char *pattern, const struct scenario *const *lists, bool isolates);

/* Memory that all of a scenario's processes share. */
extern struct board {
    ncclUniqueId id;
    _Atomic int has_id, stage, arrived, rounds;
    pid_t pids[HARNESS_MAX_RANKS];
    double figures[HARNESS_MAX_RANKS][4];
} *board;

__attribute__((format(printf, 1, 2))) void lab_shell(const char *format, ...);
/* Host h has one interface, "net" and its number, on a bridge: 10.1.0.(h + 1) and fd00::(h + 1). */
void lab_add_hosts(int count);
/* Before the process uses the library. Host -1 is the scenario's own namespace. */
void lab_enter(int host);

/* Clears the board, and runs `body` in a process for each rank. */
void lab_start(int nranks, void (*body)(int rank, int nranks));
/* Every process must exit with 0, but those that lab_kill ended. */
void lab_finish(int nranks);
void lab_run(int nranks, void (*body)(int rank, int nranks));
void lab_kill(int rank);
void lab_await(const _Atomic int *counter, int value);
void lab_barrier(int nranks);

/* For the ranks that start from now on. */
void lab_encrypt(void);
/* Rank 0 makes the id, and the others wait for it. */
ncclUniqueId lab_id(int rank);
ncclComm_t lab_join(int rank, int nranks);
/* An all-reduce of `count` numbers, whose result is checked if it succeeds. */
ncclResult_t lab_sum(ncclComm_t comm, size_t count);
void lab_join_and_sum(int rank, int nranks);
/* As a pretended host. It makes one call, and then counts itself in `board->arrived`. */
ncclComm_t lab_join_as_own_host(int rank, int nranks);
/* Keeps the standard error of the ranks that start from now on, and prints it if one fails. */
void lab_keep_notices(void);
enum { SOME = -1 };
/* So many of those lines must match the regular expression. */
void lab_expect_notice(const char *pattern, int count);
/* The call must give this code, and the last error must mention `text`. */
#define REFUSED(call, code, text) lab_expect(__FILE__, __LINE__, call, code, text)
void lab_expect(const char *file, int line, ncclResult_t result, ncclResult_t code, const char *text);
