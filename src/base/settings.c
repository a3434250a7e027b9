/* Turns the text of each setting into its value, and back. */
#include "base/settings.h"
#include "base/log.h"
#include "base/util.h"
#include <inttypes.h>
#include <limits.h>
#include <locale.h>
#include <stdatomic.h>

#define HIDDEN_SECRET "(set)"

static bool parse_choice(const char *words, const char *text, int *index)
{
    for (*index = 0; *words; ++*index) {
        size_t length = strcspn(words, "|");
        if (strlen(text) == length && strncasecmp(words, text, length) == 0)
            return true;
        words += length + (words[length] == '|');
    }
    return false;
}

static void format_choice(const char *words, int index, setting_TEXT text)
{
    while (index-- > 0)
        words += strcspn(words, "|") + 1;
    snprintf(text, sizeof(setting_TEXT), "%.*s", (int)strcspn(words, "|"), words);
}

enum net_kind settings_net_kind(const struct settings *settings)
{
    int index;
    return parse_choice(settings_table[SETTING_net].words, settings->net, &index) ? (enum net_kind)index : NET_PLUGIN;
}

static bool parse_integer(const char *range, const char *text, long *value)
{
    char *end;
    long least = range ? strtol(range, &end, 10) : LONG_MIN;
    long most = range ? strtol(end + strlen(".."), NULL, 10) : LONG_MAX;
    errno = 0;
    *value = strtol(text, &end, 0);
    return !errno && end != text && !*end && *value >= least && *value <= most;
}

static bool parse_flag(const char *text, bool *value)
{
    int word;
    long number;
    if (parse_choice("false|true", text, &word))
        number = word;
    else if (!parse_integer("0..1", text, &number))
        return false;
    *value = number;
    return true;
}

static bool parse_bytes(const char *text, size_t *value)
{
    char *end;
    int unit = 0;
    errno = 0;
    long number = strtol(text, &end, 0);
    if (errno || end == text || number < 0 || (*end && !parse_choice("B|K|M|G|T", end, &unit)))
        return false;
    return !__builtin_mul_overflow((size_t)number, (size_t)1 << 10 * unit, value);
}

static bool parse_seconds(const char *text, uint64_t *nanoseconds)
{
    /* The application's locale may write a decimal comma. */
    locale_t plain = newlocale(LC_ALL_MASK, "C", NULL);
    char *end;
    double seconds = strtod_l(text, &end, plain);
    freelocale(plain);
    if (end == text || *end || !(seconds >= 0 && seconds <= 1e9))
        return false;
    /* Only 0 itself may mean "never". */
    *nanoseconds = seconds > 0 ? (uint64_t)MAX(seconds * SECOND + 0.5, 1) : 0;
    return true;
}

bool setting_parse(const struct setting *setting, const char *text, struct settings *settings)
{
    void *field = (char *)settings + setting->offset;
    switch (setting->type) {
    case TYPE_FLAG:
        return parse_flag(text, field);
    case TYPE_CHOICE:
        return parse_choice(setting->words, text, field);
    case TYPE_INTEGER:
        return parse_integer(setting->words, text, field);
    case TYPE_BYTES:
        return parse_bytes(text, field);
    case TYPE_SECONDS:
        return parse_seconds(text, field);
    default:
        snprintf(field, sizeof(setting_TEXT), "%s", text);
        int word;
        if (setting->words && parse_choice(setting->words, text, &word))
            format_choice(setting->words, word, field);
        return setting->type != TYPE_SECRET || strcmp(text, HIDDEN_SECRET) != 0;
    }
}

/* NCCL reads the number that a value begins with, and makes do with its default if that is no use. */
static void parse_as_nccl(const struct setting *setting, const char *text, struct settings *settings)
{
    char *end, digits[32];
    long number = strtol(text, &end, 0);
    /* Its other flags are on only at 1. */
    snprintf(digits, sizeof digits, "%ld", setting == &settings_table[SETTING_ib_disable] ? number != 0 : number);
    if (end == text || !setting_parse(setting, digits, settings))
        setting_parse(setting, setting->fallback, settings);
}

static void describe_mistake(const struct setting *setting, const struct setting_text *text, char *mistake, size_t size)
{
    static const char *const expected[] = {
        [TYPE_FLAG] = "0 or 1",
        [TYPE_CHOICE] = "one of",
        [TYPE_INTEGER] = "an integer",
        [TYPE_BYTES] = "a size in bytes, such as 4096, 64K or 256M",
        [TYPE_SECONDS] = "a number of seconds from 0 to 1e9, such as 30 or 0.5",
        [TYPE_SECRET] = "the secret itself, which `tutti env` does not print",
    };
    if (text->too_long)
        snprintf(mistake, size, "%s, set in %s, is longer than %zu characters", setting->name, text->origin,
                 sizeof text->value - 1);
    else
        snprintf(mistake, size, "%s is \"%s\" in %s, but %s be %s%s%s", setting->name, text->value, text->origin,
                 setting_is_nccl_s(setting) ? "should" : "must", expected[setting->type], setting->words ? " " : "",
                 setting->words ?: "");
}

ncclResult_t settings_parse(struct setting_texts *texts, struct settings *settings)
{
    ncclResult_t result = ncclSuccess;
    *settings = (struct settings){0};
    for (int i = 0; i < SETTINGS; i++) {
        const struct setting *setting = &settings_table[i];
        const struct setting_text *text = &texts->at[i];
        if (!text->too_long && setting_parse(setting, text->value[0] ? text->value : setting->fallback, settings))
            continue;
        char mistake[4 * sizeof(setting_TEXT)];
        describe_mistake(setting, text, mistake, sizeof mistake);
        if (setting_is_nccl_s(setting)) {
            parse_as_nccl(setting, text->value, settings);
            settings_complain(texts, "%s. Going on with \"%s\"\n", mistake,
                              setting_format(setting, settings, (setting_TEXT){0}));
        } else {
            setting_parse(setting, setting->fallback, settings);
            result = result ?: fail(ncclInvalidArgument, "%s", mistake);
        }
    }
    return result;
}

static void format_seconds(uint64_t nanoseconds, setting_TEXT text)
{
    int length =
        snprintf(text, sizeof(setting_TEXT), "%" PRIu64 ".%09" PRIu64, nanoseconds / SECOND, nanoseconds % SECOND);
    while (text[length - 1] == '0')
        length--;
    text[length - (text[length - 1] == '.')] = 0;
}

const char *setting_format(const struct setting *setting, const struct settings *settings, setting_TEXT text)
{
    const void *field = (const char *)settings + setting->offset;
    const size_t size = sizeof(setting_TEXT);
    switch (setting->type) {
    case TYPE_FLAG:
        snprintf(text, size, "%d", *(const bool *)field);
        break;
    case TYPE_CHOICE:
        format_choice(setting->words, *(const int *)field, text);
        break;
    case TYPE_INTEGER:
        snprintf(text, size, "%ld", *(const long *)field);
        break;
    case TYPE_BYTES:
        snprintf(text, size, "%zu", *(const size_t *)field);
        break;
    case TYPE_SECONDS:
        format_seconds(*(const uint64_t *)field, text);
        break;
    case TYPE_TEXT:
        memcpy(text, field, size);
        break;
    case TYPE_SECRET:
        snprintf(text, size, "%s", *(const char *)field ? HIDDEN_SECRET : "");
        break;
    }
    return text;
}

void settings_agreed(const struct settings *settings, char text[SETTINGS_AGREED_BYTES])
{
    setting_TEXT value;
    memset(text, 0, SETTINGS_AGREED_BYTES);
    for (const struct setting *setting = settings_table; setting < settings_table + SETTINGS; setting++)
        if (setting->agreed)
            APPEND(text, SETTINGS_AGREED_BYTES, "%s=%s\n", setting->name, setting_format(setting, settings, value));
}

static ncclResult_t load_through(struct setting_texts *texts, struct settings *settings)
{
    static atomic_flag complained = ATOMIC_FLAG_INIT, listed = ATOMIC_FLAG_INIT;
    log_start();
    settings_gather(texts);
    ncclResult_t result = settings_parse(texts, settings);
    if (texts->complaints[0] && !atomic_flag_test_and_set(&complained))
        for (char *rest, *line = strtok_r(texts->complaints, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest))
            log_notice("%s", line);
    TRY(result);

    setting_TEXT value;
    if (!atomic_flag_test_and_set(&listed))
        for (int i = 0; i < SETTINGS; i++)
            if (texts->at[i].origin)
                log_info(LOG_ENV, "%s=%s from %s", settings_table[i].name,
                         setting_format(&settings_table[i], settings, value), texts->at[i].origin);
    return ncclSuccess;
}

/* The texts would take a good part of a small stack. */
ncclResult_t settings_load(struct settings *settings)
{
    struct setting_texts *texts = TRY_ALLOC(calloc(1, sizeof *texts), "room for the settings");
    ncclResult_t result = load_through(texts, settings);
    free(texts);
    return result;
}
