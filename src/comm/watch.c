#include "comm/diagnose.h"
#include "comm/trace.h"

ncclResult_t watch_start(struct team *team)
{
    journal_open(team);
    return trace_open(team);
}

void watch_stop(struct team *team)
{
    trace_close(team);
}
