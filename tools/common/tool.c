#include "common/tool.h"
#include <ctype.h>
#include <errno.h>
#include <libgen.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef __SANITIZE_ADDRESS__
/* GCC 12's leak checker can misread the bounds of an opened library's thread-local storage, and crash. */
__attribute__((visibility("default"))) const char *__asan_default_options(void)
{
    return "intercept_tls_get_addr=0";
}
#endif

/* No exit handlers run: other threads may be inside a GPU driver or a collective. */
__attribute__((noreturn)) static void exit_with(int status, const char *format, va_list arguments)
{
    char text[2 * ERROR_TEXT_BYTES];
    vsnprintf(text, sizeof text, format, arguments);
    fflush(stdout);
    fprintf(stderr, "%s: %s\n", program_invocation_short_name, text);
    _exit(status);
}

void die(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    exit_with(EXIT_FAILURE, format, arguments);
}

void die_usage(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    exit_with(EXIT_USAGE, format, arguments);
}

void *allocate(size_t count, size_t size)
{
    void *memory = calloc(MAX(count, 1), MAX(size, 1));
    if (!memory)
        die("out of host memory, asking for %zu times %zu bytes", count, size);
    return memory;
}

char *text_of(const char *format, ...)
{
    char *text;
    va_list arguments;
    va_start(arguments, format);
    if (vasprintf(&text, format, arguments) < 0)
        die("out of host memory");
    va_end(arguments);
    return text;
}

long parse_integer(const char *what, const char *text, long min, long max)
{
    char *end;
    errno = 0;
    long value = strtol(text, &end, strncasecmp(text, "0x", 2) == 0 ? 16 : 10);
    if (errno || end == text || *end || value < min || value > max)
        die_usage("%s takes a whole number from %ld to %ld, not \"%s\"", what, min, max, text);
    return value;
}

double parse_number(const char *what, const char *text, double min, double max)
{
    char *end;
    double value = strtod(text, &end);
    if (end == text || *end || !(value >= min && value <= max))
        die_usage("%s takes a number from %g to %g, not \"%s\"", what, min, max, text);
    return value;
}

size_t parse_bytes(const char *what, const char *text)
{
    static const char units[] = "KMG";
    char *end;
    double value = strtod(text, &end);
    bool has_number = end != text;
    const char *unit = *end ? strchr(units, toupper((unsigned char)*end)) : NULL;
    if (unit) {
        value *= (double)(KIB << 10 * (unit - units));
        end++;
    }
    if (unit && strcasecmp(end, "iB") == 0)
        end++;
    if (!has_number || (*end && strcasecmp(end, "B") != 0) || !(value >= 0 && value <= 1024.0 * GIB))
        die_usage("%s takes a size up to 1024G, such as 4096, 64K or 1.5G, not \"%s\"", what, text);
    return (size_t)value;
}

char *find_library(const char *name)
{
    /* An installation keeps the libraries that have vendors' names in a folder of their own. */
    static const char *const folders[] = {BIN_TO_LIB "/tutti", BIN_TO_LIB, "../lib"};
    char program[PATH_MAX];
    if (!realpath("/proc/self/exe", program))
        die("cannot find this program through /proc/self/exe: %m");
    const char *bin = dirname(program);
    for (size_t i = 0; i < COUNT_OF(folders); i++) {
        char folder[PATH_MAX];
        char *path = text_of("%s/%s/%s", bin, folders[i], name);
        bool found = access(path, R_OK) == 0 && realpath(dirname(path), folder);
        free(path);
        if (found)
            return text_of("%s/%s", folder, name);
    }
    die("cannot find %s in %s/%s. Keep the bin and lib folders together", name, bin, BIN_TO_LIB);
}
