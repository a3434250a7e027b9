#include "harness/runner.h"
#include <fcntl.h>
#include <fnmatch.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MOST_AT_ONCE = 64, MOST_PATTERNS = 64 };

static const char common_usage[] =
    "usage: %s [OPTION]... [PATTERN]...\n"
    "Runs the cases whose names match a shell pattern, or else all.\n"
    "  -d LIST     host, cuda, hip, for rank 0, rank 1 and so on, repeating (host); some cases name their own\n"
    "  -j N        cases at once (1)\n"
    "  -D SECONDS  the deadline of each case\n%s";

struct running {
    pid_t pid;
    int output;
    double start;
    char title[256];
};

static struct {
    const char *devices;
    int at_once;
    double seconds;
    char **patterns;
    int npatterns;
    bool matched[MOST_PATTERNS];
    struct running running[MOST_AT_ONCE];
    int nrunning, passed, failed, skipped;
} runner = {.devices = "host", .at_once = 1};

int output_create(void)
{
    int fd = memfd_create("output", MFD_CLOEXEC);
    REQUIRE(NULL, fd >= 0 && fcntl(fd, F_SETFL, O_APPEND) == 0, "cannot make a file for output: %m");
    return fd;
}

char *output_read(int fd)
{
    struct stat file;
    REQUIRE(NULL, fstat(fd, &file) == 0, "cannot read the output: %m");
    char *text = calloc(1, file.st_size + 1);
    REQUIRE(NULL, text && pread(fd, text, file.st_size, 0) == file.st_size, "cannot read the output: %m");
    return text;
}

static int parse_count(int option, const char *argument, int most)
{
    char *end;
    long count = strtol(argument, &end, 10);
    REQUIRE(NULL, !*end && count >= 1 && count <= most, "-%c takes 1 to %d, not \"%s\"", option, most, argument);
    return (int)count;
}

bool runner_option(int option, const char *argument)
{
    if (option == 'd')
        runner.devices = argument;
    else if (option == 'j')
        runner.at_once = parse_count(option, argument, MOST_AT_ONCE);
    else if (option == 'D')
        runner.seconds = parse_count(option, argument, 1000000);
    else
        return false;
    return true;
}

const char *runner_parse(int argc, char **argv, const char *own, const char *usage)
{
    char options[32];
    const char *given = NULL;
    snprintf(options, sizeof options, RUNNER_OPTIONS "h%s", own);
    for (int option; (option = getopt(argc, argv, options)) != -1;) {
        if (option == *own) {
            given = own[1] == ':' ? optarg : "";
        } else if (!runner_option(option, optarg)) {
            fprintf(option == 'h' ? stdout : stderr, common_usage, basename(argv[0]), usage);
            exit(option == 'h' ? 0 : 2);
        }
    }
    runner.patterns = argv + optind;
    runner.npatterns = argc - optind;
    REQUIRE(NULL, runner.npatterns <= MOST_PATTERNS, "there are more than %d patterns", MOST_PATTERNS);
    return given;
}

static bool choose(const struct test_case *test)
{
    unsigned place = strstr(runner.devices, "hip") ? ON_HIP : strstr(runner.devices, "cuda") ? ON_CUDA : ON_HOST;
    if (test->on && !(test->on & place))
        return false;
    bool chosen = runner.npatterns == 0;
    for (int i = 0; i < runner.npatterns; i++)
        if (fnmatch(runner.patterns[i], test->name, 0) == 0)
            chosen = runner.matched[i] = true;
    return chosen;
}

static void describe(struct running *running, const char *name, const struct job *job)
{
    snprintf(running->title, sizeof running->title, "%s (%d as %s on %s%s%s%s%s%s)", name, job->nranks,
             layout_name(job->layout), job->devices ?: "host", job->host_streams ? ", host streams" : "",
             job->hosts ? ", hosts " : "", job->hosts ?: "", job->settings ? ", " : "", job->settings ?: "");
}

static void report(const struct running *ended, int status)
{
    (*(status == 0 ? &runner.passed : status == EXIT_SKIPPED ? &runner.skipped : &runner.failed))++;
    printf("%s: %s in %.1f s\n",
           status == 0              ? "ok"
           : status == EXIT_SKIPPED ? "SKIPPED"
                                    : "FAILED",
           ended->title, seconds_now() - ended->start);
}

static void await_a_case(void)
{
    int status;
    pid_t pid = wait(&status);
    REQUIRE(NULL, pid > 0, "cannot wait for a case: %m");
    for (struct running *ended = runner.running; ended < runner.running + runner.nrunning; ended++) {
        if (ended->pid != pid)
            continue;
        report(ended, WIFEXITED(status) ? WEXITSTATUS(status) : 1);
        char *output = output_read(ended->output);
        fputs(output, stdout);
        if (WIFSIGNALED(status))
            printf("The case's own process hung or crashed: %s\n", strsignal(WTERMSIG(status)));
        fflush(stdout);
        free(output);
        close(ended->output);
        *ended = runner.running[--runner.nrunning];
        return;
    }
}

void runner_add(const struct test_case *test)
{
    if (!choose(test))
        return;
    while (runner.nrunning >= runner.at_once)
        await_a_case();
    int (*run)(struct job *) = test->run ?: job_run;
    struct job job = test->job;
    job.devices = test->on ? runner.devices : job.devices;
    job.seconds = runner.seconds > 0 ? runner.seconds : job.seconds;
    struct running started = {.start = seconds_now()};
    describe(&started, test->name, &job);
    if (job.unforked) {
        report(&started, run(&job));
        return;
    }

    started.output = output_create();
    fflush(NULL);
    started.pid = fork();
    REQUIRE(NULL, started.pid >= 0, "cannot fork: %m");
    if (started.pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        REQUIRE(NULL, dup2(started.output, STDERR_FILENO) >= 0, "cannot keep the output: %m");
        close(started.output);
        for (int i = 0; i < runner.nrunning; i++)
            close(runner.running[i].output);
        exit(run(&job));
    }
    runner.running[runner.nrunning++] = started;
}

int runner_finish(void)
{
    while (runner.nrunning > 0)
        await_a_case();
    printf("%d passed, %d failed, %d skipped\n", runner.passed, runner.failed, runner.skipped);
    for (int i = 0; i < runner.npatterns; i++)
        REQUIRE(NULL, runner.matched[i], "no case for %s matches \"%s\"", runner.devices, runner.patterns[i]);
    REQUIRE(NULL, runner.passed + runner.failed + runner.skipped > 0, "there is no case for %s", runner.devices);
    return runner.failed ? 1 : runner.passed ? 0 : EXIT_SKIPPED;
}

int runner_main(int argc, char **argv, const struct test_case *cases, size_t count)
{
    runner_parse(argc, argv, "", "");
    for (size_t i = 0; i < count; i++)
        runner_add(&cases[i]);
    return runner_finish();
}
