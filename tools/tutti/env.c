/* `tutti env`: shows each setting as a job started here would see it. */
#include "base/settings.h"
#include "commands.h"
#include "common/tool.h"
#include "plan/overrides.h"
#include <stdio.h>
#include <string.h>

static const char usage[] = "Usage: tutti env [--set | --markdown]\n\n"
                            "Prints every setting, with its meaning, its value and where that came from.\n"
                            "The exit status is 1 if a value is bad or a TUTTI_ name is misspelt.\n\n"
                            "  --set        only the settings that have been given a value\n"
                            "  --markdown   the reference page\n";

static const char page_head[] =
    "# Settings\n\n"
    "`tutti env` prints the values in force, and checks them. `tutti env --markdown` writes this page.\n\n"
    "Settings are read afresh for each communicator, except that the `NCCL_DEBUG` ones are read once. The first of\n"
    "these that names a setting wins:\n\n"
    "1. The environment.\n"
    "2. The file `NCCL_CONF_FILE`, or else `~/.nccl.conf` and then `~/.rccl.conf`.\n"
    "3. `/etc/nccl.conf` and then `/etc/rccl.conf`.\n\n"
    "A file has a `NAME=value` on each line, `#` starts a line of comment, and the limit is 64 KiB. A value has at\n"
    "most 255 characters, and an empty one means the default. Sizes take a binary `K`, `M`, `G` or `T`.\n"
    "If a file repeats an `NCCL_` name, the first line wins, as in NCCL. For a `TUTTI_` name the last one does.\n"
    "`tutti env` prints `(set)` in place of `TUTTI_KEY`, so put the key back if you save its output as a file.\n\n"
    "A bad `TUTTI_` value fails init with an error that quotes it. An `NCCL_` value that Tutti does not understand\n"
    "gets one notice on standard error, as does a misspelt `TUTTI_` name, and the job goes on. That setting then "
    "takes\n"
    "the number that its value begins with, or else its default.\n"
    "Other `NCCL_` and `RCCL_` names are ignored; [compatibility.md](compatibility.md) goes through them. Where\n"
    "\"Same\" says yes, init fails unless all ranks have the same value.\n\n"
    "| Name | Value | Default | Same | Meaning |\n"
    "|---|---|---|---|---|\n";

static void print_accepted(const struct setting *setting)
{
    static const char *const kinds[] = {[TYPE_FLAG] = "0 or 1",     [TYPE_INTEGER] = "integer", [TYPE_BYTES] = "size",
                                        [TYPE_SECONDS] = "seconds", [TYPE_TEXT] = "text",       [TYPE_SECRET] = "text"};
    for (const char *letter = setting->words ?: kinds[setting->type]; *letter; letter++)
        *letter == '|' ? fputs(", ", stdout) : putchar(*letter);
}

static int print_page(void)
{
    fputs(page_head, stdout);
    for (const struct setting *setting = settings_table; setting < settings_table + SETTINGS; setting++) {
        const char *quote = *setting->fallback ? "`" : "";
        printf("| `%s` | ", setting->name);
        print_accepted(setting);
        printf(" | %s%s%s | %s | %s |\n", quote, setting->fallback, quote, setting->agreed ? "yes" : "",
               setting->description);
    }
    return 0;
}

static int print_values(bool only_set)
{
    struct setting_texts texts = {0};
    struct settings settings;
    struct overrides overrides;
    settings_gather(&texts);
    ncclResult_t parsed = settings_parse(&texts, &settings);
    fputs(texts.complaints, stderr);
    must(parsed);
    must(overrides_parse(&settings, &overrides));
    for (int i = 0; i < SETTINGS; i++) {
        const struct setting *setting = &settings_table[i];
        const char *origin = texts.at[i].origin;
        setting_TEXT value;
        if (!only_set) {
            printf("%s# %s (", i ? "\n" : "", setting->description);
            print_accepted(setting);
            puts(")");
        }
        if (origin)
            printf("# Set in %s.\n", origin);
        if (origin || !only_set)
            printf("%s=%s\n", setting->name, setting_format(setting, &settings, value));
    }
    return texts.complaints[0] || overrides.ignores_a_word;
}

int env_command(int argc, char **argv)
{
    if (argc == 1)
        return print_values(false);
    if (argc == 2 && strcmp(argv[1], "--set") == 0)
        return print_values(true);
    if (argc == 2 && strcmp(argv[1], "--markdown") == 0)
        return print_page();
    if (argc > 2 || (strcmp(argv[1], "--help") != 0 && strcmp(argv[1], "-h") != 0))
        die_usage("env does not take \"%s\". `tutti env --help` says what it takes", argv[argc - 1]);
    fputs(usage, stdout);
    return 0;
}
