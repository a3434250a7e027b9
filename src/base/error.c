#include "base/error.h"
#include "base/log.h"
#include "base/util.h"
#include <stdarg.h>

static _Thread_local char own_text[ERROR_TEXT_BYTES];
static _Thread_local char borrowed_text[ERROR_TEXT_BYTES];
static _Thread_local bool is_quiet; /* own_text has not been logged */
static char process_text[ERROR_TEXT_BYTES];
static pthread_mutex_t process_lock = PTHREAD_MUTEX_INITIALIZER;

void error_set(const char *format, ...)
{
    char text[ERROR_TEXT_BYTES] = ""; /* not own_text, which an argument may be */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (is_quiet || strcmp(text, own_text) != 0)
        log_warn("%s", text);
    is_quiet = false;
    memcpy(own_text, text, sizeof own_text);
    LOCK_GUARD(&process_lock);
    memcpy(process_text, text, sizeof process_text);
}

void error_set_quietly(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(own_text, sizeof own_text, format, arguments);
    va_end(arguments);
    is_quiet = true;
}

static const char *remedy(int error)
{
    switch (error) {
    case EMFILE:
        return ". The process is out of file descriptors: raise `ulimit -n`";
    case ENFILE:
        return ". The machine is out of file descriptors: raise fs.file-max";
    case EFBIG:
        return ". Raise the limit on a file's size, `ulimit -f`, which shared memory counts against too";
    case ENOMEM:
        return ". The process is out of host memory";
    default:
        return "";
    }
}

void error_set_errno(const char *format, ...)
{
    int error = errno;
    char what[ERROR_TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(what, sizeof what, format, arguments);
    va_end(arguments);
    errno = error;
    error_set("%s: %m%s", what, remedy(error));
}

const char *error_text(void)
{
    if (own_text[0])
        return own_text;
    LOCK_GUARD(&process_lock);
    memcpy(borrowed_text, process_text, sizeof borrowed_text);
    return borrowed_text;
}
