#include "comm/diagnose.h"

ncclResult_t diagnose_mismatch(struct team *team, int peer, uint64_t index)
{
    char own[RANK_TEXT_BYTES];
    return team_fail(team, ncclInvalidUsage, "ranks disagree: call %llu of %s differs from that of rank %d",
                     (unsigned long long)index, team_describe(team, team->rank, own), peer);
}

ncclResult_t diagnose_lost_link(struct team *team, int peer)
{
    char other[RANK_TEXT_BYTES];
    return team_fail(team, ncclRemoteError, "lost the link to %s: %s", team_describe(team, peer, other), error_text());
}
