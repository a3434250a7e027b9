/* Finds the text of each setting in the configuration files and the environment. The log reads its own settings from
 * here, so nothing here logs. */
#include "base/settings.h"
#include "base/util.h"
#include <ctype.h>
#include <limits.h>

enum { LONGEST_NAME = 64, LARGEST_FILE = 64 * 1024, MOST_TYPOS = 3 };

struct substring {
    const char *start;
    size_t length;
};

enum { OWN, AGREED };

const struct setting settings_table[SETTINGS] = {
#define SETTING(type, field, name, fallback, agreed, words, description) \
    {name, fallback, words, description, TYPE_##type, agreed, offsetof(struct settings, field)},
#include "base/settings_table.h"
#undef SETTING
};

const struct setting *setting_named(const char *name, size_t length)
{
    for (const struct setting *setting = settings_table; setting < settings_table + SETTINGS; setting++)
        if (strlen(setting->name) == length && memcmp(setting->name, name, length) == 0)
            return setting;
    return NULL;
}

/* Levenshtein's distance, in any case. `name` is at most LONGEST_NAME long. */
static int typos_between(struct substring name, const char *known)
{
    int row[LONGEST_NAME + 1];
    for (size_t i = 0; i <= name.length; i++)
        row[i] = (int)i;
    for (; *known; known++) {
        int diagonal = row[0]++;
        for (size_t i = 1; i <= name.length; i++) {
            int replaced = diagonal + (toupper((unsigned char)name.start[i - 1]) != *known);
            diagonal = row[i];
            row[i] = MIN(replaced, MIN(row[i], row[i - 1]) + 1);
        }
    }
    return row[name.length];
}

static void complain_of_name(struct setting_texts *texts, struct substring name, const char *origin)
{
    const size_t prefix = strlen("TUTTI_");
    const char *nearest = NULL;
    int fewest = MOST_TYPOS + 1;
    name.length = MIN(name.length, LONGEST_NAME);
    /* Only what follows the prefixes is compared, so that TUTTI_DEBUG finds NCCL_DEBUG. */
    struct substring stem = {name.start + prefix, name.length - prefix};
    for (int i = 0; i < SETTINGS; i++) {
        int typos = typos_between(stem, strchr(settings_table[i].name, '_') + 1);
        if (typos < fewest && 2 * (size_t)typos < stem.length) {
            fewest = typos;
            nearest = settings_table[i].name;
        }
    }
    settings_complain(texts, "%.*s, set in %s, is not a setting. ", (int)name.length, name.start, origin);
    if (nearest)
        settings_complain(texts, "Did you mean %s?\n", nearest);
    else
        settings_complain(texts, "`tutti env` lists them.\n");
}

static struct substring trim(const char *start, const char *end)
{
    while (start < end && isspace((unsigned char)*start))
        start++;
    while (start < end && isspace((unsigned char)end[-1]))
        end--;
    return (struct substring){start, end - start};
}

static void take_value(struct setting_text *text, struct substring value, const char *origin)
{
    *text = (struct setting_text){.origin = origin, .too_long = value.length >= sizeof text->value};
    if (!text->too_long)
        memcpy(text->value, value.start, value.length);
}

/* Of a file's lines for one name, NCCL takes the first. For Tutti's own names, the last wins. */
static void take_line(struct setting_texts *texts, const struct setting *setting, struct substring value,
                      const char *origin)
{
    struct setting_text *text = &texts->at[setting - settings_table];
    if (!text->in_this_file || !setting_is_nccl_s(setting))
        take_value(text, value, origin);
    else if (strlen(text->value) != value.length || memcmp(text->value, value.start, value.length) != 0)
        settings_complain(texts, "%s is set twice in %s. As in NCCL, the first line wins\n", setting->name, origin);
    text->in_this_file = true;
}

static void scan_line(struct setting_texts *texts, const char *line, const char *end, const char *origin)
{
    const char *equals = memchr(line, '=', end - line);
    if (!equals)
        return;
    struct substring name = trim(line, equals), value = trim(equals + 1, end);
    const struct setting *setting = setting_named(name.start, name.length);
    if (setting)
        take_line(texts, setting, value, origin);
    else if (name.length >= strlen("TUTTI_") && memcmp(name.start, "TUTTI_", strlen("TUTTI_")) == 0)
        complain_of_name(texts, name, origin);
}

void settings_scan(struct setting_texts *texts, const char *lines, size_t size, const char *origin)
{
    for (int i = 0; i < SETTINGS; i++)
        texts->at[i].in_this_file = false;
    /* Some editors start a file with a byte order mark. */
    size_t start = size >= 3 && memcmp(lines, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    for (size_t at = start; at <= size; at++) {
        if (at == size || lines[at] == '\n' || lines[at] == '\r') {
            scan_line(texts, lines + start, lines + at, origin);
            start = at + 1;
        }
    }
}

static void scan_file(struct setting_texts *texts, const char *path, const char *origin, bool required)
{
    FILE *file = fopen(path, "re");
    if (!file) {
        if (required || (errno != ENOENT && errno != ENOTDIR))
            settings_complain(texts, "Cannot read settings from %s: %m\n", path);
        return;
    }
    char *lines = malloc(LARGEST_FILE + 1);
    size_t size = lines ? fread(lines, 1, LARGEST_FILE + 1, file) : 0;
    if (!lines || ferror(file))
        settings_complain(texts, "Cannot read settings from %s: %m\n", path);
    else if (size > LARGEST_FILE)
        settings_complain(texts, "Cannot read settings from %s: it is larger than %d bytes\n", path, LARGEST_FILE);
    else
        settings_scan(texts, lines, size, origin);
    free(lines);
    fclose(file);
}

static void scan_home_file(struct setting_texts *texts, const char *name)
{
    const char *home = secure_getenv("HOME");
    char path[PATH_MAX];
    if (home && snprintf(path, sizeof path, "%s%s", home, name + strlen("~")) < (int)sizeof path)
        scan_file(texts, path, name, false);
}

/* A library that is opened with RTLD_DEEPBIND may find `environ` empty, so that serves only to find misspelt names. */
static void scan_environment(struct setting_texts *texts)
{
    static const char origin[] = "the environment";
    for (char **entry = environ; entry && *entry; entry++)
        if (strncmp(*entry, "TUTTI_", strlen("TUTTI_")) == 0)
            scan_line(texts, *entry, *entry + strlen(*entry), origin);
    for (int i = 0; i < SETTINGS; i++) {
        const char *value = getenv(settings_table[i].name);
        if (value)
            take_value(&texts->at[i], trim(value, value + strlen(value)), origin);
    }
}

void settings_gather(struct setting_texts *texts)
{
    scan_file(texts, "/etc/rccl.conf", "/etc/rccl.conf", false);
    scan_file(texts, "/etc/nccl.conf", "/etc/nccl.conf", false);
    const char *chosen = secure_getenv("NCCL_CONF_FILE");
    if (chosen && *chosen) {
        scan_file(texts, chosen, chosen, true);
    } else {
        scan_home_file(texts, "~/.rccl.conf");
        scan_home_file(texts, "~/.nccl.conf");
    }
    scan_environment(texts);
}
