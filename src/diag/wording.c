#include "diag/wording.h"
#include <inttypes.h>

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

void say_arguments(char text[ERROR_TEXT_BYTES], const struct recorder_entry *entry)
{
    say(text, "%s%s", entry->is_part ? "AlltoAllv: " : "", kind_name(entry->kind));
    if (entry->kind < CALL_BARRIER || kind_is_transfer(entry->kind))
        say(text, " count=%" PRIu64 " %s", entry->count, element_name(entry->type));
    if (kind_reduces(entry->kind))
        say(text, " %s%s", entry->op & RECORDER_COMPRESSED ? "compressed " : "",
            entry->op == RECORDER_PREMULSUM ? "premulsum" : op_name(entry->op & ~RECORDER_COMPRESSED));
    if (kind_has_root(entry->kind) || kind_is_transfer(entry->kind))
        say(text, " %s=%d", kind_has_root(entry->kind) ? "root" : "peer", entry->peer);
}

void say_call(char text[ERROR_TEXT_BYTES], const char *before, const struct recorder_entry *entry)
{
    say(text, "%s%s %" PRIu64 ", ", before, entry_is_message(entry) ? "transfer" : "operation", entry->sequence);
    say_arguments(text, entry);
}

void say_last_call(char text[ERROR_TEXT_BYTES], const struct snapshot *snapshot)
{
    const struct recorder_entry *last = snapshot_entry(snapshot, snapshot->issued);
    const struct recorder_entry *pending = snapshot_entry(snapshot, snapshot->completed + 1);
    if (pending)
        say_call(text, "has not finished ", snapshot->is_stale && last ? last : pending);
    else if (last)
        say_call(text, "its last call was ", last);
    else
        say(text, "has made no call");
}
