/* Shows what the jobs with a rank on this machine are doing, and what holds them up. */
#include "status.h"
#include "commands.h"
#include "common/tool.h"
#include <getopt.h>

static const char usage[] =
    "Usage: tutti status [OPTION]... [PID]...\n\n"
    "Shows your jobs that have a rank on this machine, or in one of the given processes, with their ranks on all\n"
    "hosts. The first lines give each job's verdict. It works while ranks are stopped.\n\n"
    "  --all                    list every communicator and rank of a large job\n"
    "  --watch[=SECONDS]        refresh at that interval (2)\n"
    "  --json                   print JSON, on one line\n"
    "  --prometheus             print Prometheus's text format\n"
    "  --check                  print only the verdicts, and exit with 1 if a job is stalled or has failed\n"
    "  --stalled-after SECONDS  how long a wait must last to be a stall (2)";

struct status_options {
    enum { AS_TEXT, AS_JSON, AS_PROMETHEUS } format;
    bool all, check;
    double watch;
    uint64_t stalled_after;
};

static struct status_options parse_options(int argc, char **argv)
{
    static const struct option known[] = {
        {"all", no_argument, NULL, 'a'},   {"watch", optional_argument, NULL, 'w'},
        {"json", no_argument, NULL, 'j'},  {"prometheus", no_argument, NULL, 'p'},
        {"check", no_argument, NULL, 'c'}, {"stalled-after", required_argument, NULL, 's'},
        {"help", no_argument, NULL, 'h'},  {0}};
    struct status_options options = {.stalled_after = STALL_TIME};
    for (int option; (option = getopt_long(argc, argv, "h", known, NULL)) != -1;) {
        if (option == 'h') {
            puts(usage);
            exit(0);
        }
        if (option == '?')
            die_usage("`tutti status --help` lists the options");
        if ((option == 'j' && options.format == AS_PROMETHEUS) || (option == 'p' && options.format == AS_JSON))
            die_usage("give --json or --prometheus, not both");
        if (option == 'j' || option == 'p')
            options.format = option == 'j' ? AS_JSON : AS_PROMETHEUS;
        if (option == 'w')
            options.watch = optarg ? parse_number("--watch", optarg, 0.1, 86400) : 2;
        if (option == 's')
            options.stalled_after = (uint64_t)(parse_number("--stalled-after", optarg, 0.2, 1e9) * SECOND);
        options.all |= option == 'a';
        options.check |= option == 'c';
    }
    return options;
}

/* Returns whether a job is stalled or has failed. */
static bool show_once(const struct status_options *options, char *const *pids, size_t npids)
{
    struct status status = {0};
    status_gather(&status, pids, npids);
    status_judge(&status, options->stalled_after);
    if (options->watch > 0 && options->format == AS_TEXT)
        fputs(isatty(STDOUT_FILENO) ? "\033[H\033[2J" : "\n", stdout);
    if (options->format == AS_JSON)
        status_print_json(&status, stdout);
    else if (options->format == AS_PROMETHEUS)
        status_print_prometheus(&status, stdout);
    else
        status_print_verdicts(&status, stdout);
    if (options->format == AS_TEXT && !options->check)
        status_print_ranks(&status, options->all, stdout);
    if (fflush(stdout) != 0 || ferror(stdout))
        die("cannot write the status: %m");
    bool in_trouble = false;
    FOR_COMMS(comm, &status)
        in_trouble |= comm->state >= JOB_STALLED;
    status_free(&status);
    return in_trouble;
}

int status_command(int argc, char **argv)
{
    struct status_options options = parse_options(argc, argv);
    size_t npids = MAX(argc - optind, 1);
    char **pids = allocate(npids, sizeof(char *));
    for (int i = optind; i < argc; i++)
        pids[i - optind] = text_of("%ld", parse_integer("a process id", argv[i], 1, INT32_MAX));
    pids[0] = pids[0] ?: text_of("[0-9]*");
    bool fails;
    while (!(fails = show_once(&options, pids, npids) && options.check) && options.watch > 0) {
        uint64_t ns = (uint64_t)(options.watch * SECOND);
        nanosleep(&(struct timespec){(time_t)(ns / SECOND), (long)(ns % SECOND)}, NULL);
    }
    for (size_t i = 0; i < npids; i++)
        free(pids[i]);
    free(pids);
    return fails;
}
