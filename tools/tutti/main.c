#include "commands.h"
#include "common/tool.h"
#include <stdio.h>
#include <string.h>

static const struct {
    const char *name;
    int (*run)(int argc, char **argv);
    const char *summary;
} commands[] = {
    {"run", run_command, "start the ranks of a job on this machine"},
    {"status", status_command, "show what a job is doing, and which rank or link holds it up"},
    {"doctor", doctor_command, "check this machine, and the links of a job"},
    {"plan", plan_command, "show the schedule of a collective, and its predicted time"},
    {"env", env_command, "show and check the settings"},
};

static void print_usage(FILE *out)
{
    fputs("Usage: tutti COMMAND [ARGUMENTS]\n\nCommands:\n", out);
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        fprintf(out, "  %-8s %s\n", commands[i].name, commands[i].summary);
    fputs("\n`tutti COMMAND --help` describes one. `tutti --version` prints the version.\n", out);
}

int main(int argc, char **argv)
{
    if (argc < 2) {
        print_usage(stderr);
        return EXIT_USAGE;
    }
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (strcmp(argv[1], commands[i].name) == 0)
            return commands[i].run(argc - 1, argv + 1);
    if (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0)
        print_usage(stdout);
    else if (strcmp(argv[1], "--version") == 0)
        puts("tutti " TUTTI_VERSION);
    else
        die_usage("there is no command \"%s\". `tutti --help` lists them", argv[1]);
    return 0;
}
