#include "base/log.h"
#include "base/process.h"
#include "base/settings.h"
#include "base/util.h"
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>

enum log_level { LEVEL_NONE, LEVEL_VERSION, LEVEL_WARN, LEVEL_INFO };
enum { LINE_BYTES = 2 * ERROR_TEXT_BYTES };

_Atomic unsigned log_topics;
_Atomic int log_device;
_Thread_local bool log_is_muted;
static _Atomic enum log_level level;
static _Atomic int destination = STDOUT_FILENO;
static pthread_once_t started = PTHREAD_ONCE_INIT;

/* One write for each line, so that the lines of ranks that share a file do not mix. */
static void write_line(int fd, const char *prefix, const char *format, va_list arguments)
{
    char line[LINE_BYTES];
    int error = errno;
    size_t length = snprintf(line, sizeof line, "%s", prefix);
    vsnprintf(line + length, sizeof line - length - 1, format, arguments);
    length = strlen(line);
    line[length++] = '\n';
    /* A log that cannot be written has nowhere to say so. */
    sigset_t before = write_signals_hold();
    (void)!write(fd, line, length);
    write_signals_drop(&before);
    errno = error;
}

__attribute__((format(printf, 3, 4))) static void print_line(int fd, const char *prefix, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    write_line(fd, prefix, format, arguments);
    va_end(arguments);
}

static void write_record(const char *severity, const char *format, va_list arguments)
{
    char prefix[HOST_NAME_MAX + 64];
    path_expand("%h:%p", prefix, sizeof prefix);
    APPEND(prefix, sizeof prefix, ":%d [%d] NCCL %s ", gettid(), log_device, severity);
    write_line(destination, prefix, format, arguments);
}

bool path_expand(const char *pattern, char *path, size_t size)
{
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host - 1);
    size_t used = snprintf(path, size, "%s", "");
    for (; *pattern && used < size; pattern++) {
        int code = pattern[0] == '%' && pattern[1] && strchr("hp%", pattern[1]) ? *++pattern : 0;
        if (code == 'h')
            used += snprintf(path + used, size - used, "%.*s", (int)strcspn(host, "."), host);
        else if (code == 'p')
            used += snprintf(path + used, size - used, "%d", getpid());
        else
            used += snprintf(path + used, size - used, "%c", *pattern);
    }
    return used < size;
}

static enum log_level parse_level(const char *text)
{
    static const char *const names[] = {"NONE", "VERSION", "WARN", "INFO", "ABORT", "TRACE"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (strcasecmp(text, names[i]) == 0)
            return MIN(i, LEVEL_INFO);
    /* Jobs run with such values under NCCL, so this is no error. */
    if (*text)
        print_line(STDERR_FILENO, "tutti: ", "NCCL_DEBUG is \"%s\", which logs nothing. Use VERSION, WARN or INFO.",
                   text);
    return LEVEL_NONE;
}

/* NCCL has more subsystems, of which there is nothing to say here. */
static unsigned parse_topics(const char *text)
{
    static const char *const names[] = {"INIT",   "COLL", "P2P",   "SHM",       "NET", "GRAPH",
                                        "TUNING", "ENV",  "ALLOC", "BOOTSTRAP", "REG", "DESTROY"};
    setting_TEXT list;
    unsigned topics = 0;
    snprintf(list, sizeof list, "%s", text);
    for (char *rest, *word = strtok_r(list, "^, ", &rest); word; word = strtok_r(NULL, ", ", &rest))
        for (size_t i = 0; i < COUNT_OF(names); i++)
            if (strcasecmp(word, names[i]) == 0 || strcasecmp(word, "ALL") == 0)
                topics |= 1U << i;
    return *text == '^' ? ~topics : topics;
}

static void open_destination(const char *pattern)
{
    static _Atomic int own = -1;
    char path[PATH_MAX];
    destination = STDOUT_FILENO;
    if (!*pattern)
        return;
    reserve_standard_descriptors();
    errno = ENAMETOOLONG;
    int fd = path_expand(pattern, path, sizeof path)
                 ? open(path, O_WRONLY | O_CREAT | O_TRUNC | O_APPEND | O_CLOEXEC, 0666)
                 : -1;
    if (fd < 0) {
        print_line(STDERR_FILENO, "tutti: ", "Cannot write NCCL_DEBUG_FILE \"%s\": %m", path);
        return;
    }
    /* The descriptor's number never changes, since another thread may be about to write to it. */
    if (own >= 0) {
        dup3(fd, own, O_CLOEXEC);
        close(fd);
    } else {
        own = fd;
    }
    destination = own;
}

static void configure(void)
{
    int error = errno;
    /* Any thread that logs may be the first, however little stack it has left. */
    static struct setting_texts texts;
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    LOCK_GUARD(&lock);
    memset(&texts, 0, sizeof texts);
    settings_gather(&texts);
    const char *topics = texts.at[SETTING_debug_subsys].value;
    level = parse_level(texts.at[SETTING_debug].value);
    open_destination(level > LEVEL_NONE ? texts.at[SETTING_debug_file].value : "");
    log_topics &= LOG_OBSERVED;
    log_topics |=
        level < LEVEL_INFO ? 0 : parse_topics(*topics ? topics : settings_table[SETTING_debug_subsys].fallback);

    /* The tools have a copy of this code, which must not pose as the library that they open. */
    Dl_info library;
    if (level > LEVEL_NONE && dladdr((void *)configure, &library) &&
        strcmp(library.dli_fname, program_invocation_name) != 0)
        print_line(destination, "", "NCCL version %d.%d.%d+tutti" TUTTI_VERSION " in %s", NCCL_MAJOR, NCCL_MINOR,
                   NCCL_PATCH, library.dli_fname);
    errno = error;
}

void log_start(void)
{
    pthread_once(&started, configure);
}

void log_restart(void)
{
    log_start();
    configure();
}

void log_notice(const char *format, ...)
{
    va_list arguments;
    log_start();
    va_start(arguments, format);
    write_line(STDERR_FILENO, "tutti: ", format, arguments);
    va_end(arguments);
    if (destination != STDOUT_FILENO) {
        va_start(arguments, format);
        write_record("WARN", format, arguments);
        va_end(arguments);
    }
}

void log_warn(const char *format, ...)
{
    va_list arguments;
    log_start();
    va_start(arguments, format);
    if (level >= LEVEL_WARN && !log_is_muted)
        write_record("WARN", format, arguments);
    va_end(arguments);
}

void log_write_info(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    write_record("INFO", format, arguments);
    va_end(arguments);
}

void log_print(const char *format, ...)
{
    va_list arguments;
    log_start();
    va_start(arguments, format);
    write_line(destination, "", format, arguments);
    va_end(arguments);
}
