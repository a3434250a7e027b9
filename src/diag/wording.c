#include "diag/wording.h"
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void say(char text[ERROR_TEXT_BYTES], const char *format, ...)
{
    size_t length = strlen(text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text + length, ERROR_TEXT_BYTES - length, format, arguments);
    va_end(arguments);
}

void say_communicator(char text[ERROR_TEXT_BYTES], const struct team *team)
{
    if (team->name[0])
        say(text, "communicator \"%s\"", team->name);
    else
        say(text, "communicator %016" PRIx64, team->job);
}

void say_rank(char text[ERROR_TEXT_BYTES], const struct team *team, int rank)
{
    say(text, "\n  %s: ", team_describe(team, rank, (char[RANK_TEXT_BYTES]){0}));
}

void say_call(char text[ERROR_TEXT_BYTES], const char *before, const struct recorder_entry *entry)
{
    say(text, "%s%s", before, entry_describe_numbered(entry, (char[ENTRY_TEXT_BYTES]){0}));
}

void say_last_call(char text[ERROR_TEXT_BYTES], const struct snapshot *snapshot)
{
    const struct recorder_entry *last = snapshot_entry(snapshot, snapshot->issued);
    const struct recorder_entry *pending = snapshot_entry(snapshot, snapshot->completed + 1);
    if (pending)
        say_call(text, "has not finished ", pending);
    else if (last)
        say_call(text, "its last call was ", last);
    else
        say(text, "has made no call");
}
