#include "launch/launch.h"

struct launch_state launch;

const char *variable(const char *name)
{
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

ncclResult_t variable_number(const char *name, int least, int most, int *number)
{
    char *end;
    const char *text = variable(name) ?: "";
    long value = strtol(text, &end, 10);
    if (end == text || *end || value < least || value > most)
        return fail(ncclInvalidUsage, "%s is \"%s\", but must be a whole number from %d to %d", name, text, least,
                    most);
    *number = (int)value;
    return ncclSuccess;
}

ncclResult_t launch_from_variables(const char *name, const char *rank_name, const char *size_name)
{
    if (!variable(rank_name) || !variable(size_name))
        return ncclSuccess;
    TRY(variable_number(size_name, 1, MAX_PROCESSES, &launch.size));
    TRY(variable_number(rank_name, 0, launch.size - 1, &launch.rank));
    launch.name = name;
    return ncclSuccess;
}
