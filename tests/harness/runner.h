/* The one runner of multi-process tests. Each case runs in a process of its own and gets one line, which starts with
 * "ok", "FAILED" or "SKIPPED". What the case wrote on standard error follows that line. */
#pragma once

#include "harness/harness.h"

enum { ON_HOST = 1, ON_CUDA = 2, ON_HIP = 4, ON_GPU = ON_CUDA | ON_HIP, ON_ANY = ON_HOST | ON_GPU };

struct test_case {
    const char *name;
    struct job job;
    /* The case runs on the devices of -d if they are among these, and is left out otherwise. With 0 it ignores -d. */
    unsigned on;
    /* If set, stands in for job_run and answers like it: for work before the job, or a check after it. */
    int (*run)(struct job *job);
};

/* clang-format off */
#define CASE_ON(on, function, ...) {#function, {.body = (function), __VA_ARGS__}, on}
/* clang-format on */
#define CASE(function, ...) CASE_ON(0, function, __VA_ARGS__)
#define BODY(function) static void function(struct rank *rank, __attribute__((unused)) int nlocal)

#define RUNNER_OPTIONS "d:j:D:"
/* For a program that has options of its own. False if this is not one of RUNNER_OPTIONS. */
bool runner_option(int option, const char *argument);
/* Takes RUNNER_OPTIONS, and then patterns for the cases' names. `own` is getopt's text for one more option, or "", and
 * `usage` describes it. Gives that option's argument, "" if it has none, or NULL if it is absent. */
const char *runner_parse(int argc, char **argv, const char *own, const char *usage);

/* Starts the case if it is chosen, as soon as there is room. The caller need not keep it. */
void runner_add(const struct test_case *test);
/* Waits for the cases, and gives the exit status: 1 if one failed or a pattern chose none, and EXIT_SKIPPED only if all
 * were skipped. */
int runner_finish(void);
/* All of main() for a program that is one table. */
int runner_main(int argc, char **argv, const struct test_case *cases, size_t count);

/* A file in memory to which several processes may append, and all that it holds so far, which the caller frees. */
int output_create(void);
char *output_read(int fd);
