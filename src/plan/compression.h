/* When a plan's messages are compressed. */
#pragma once

#include "base/call.h"
#include "base/log.h"
#include "bootstrap/team.h"

/* For a team that has slow links. `has_given_notice` is the engine's, and starts false. */
static inline bool decide_to_compress(const struct team *team, const struct call *call, bool *has_given_notice)
{
    if (!call->compresses || team->settings.reproducible)
        return false;
    if (team->settings.compress_from && team->rank == 0 && !*has_given_notice)
        log_notice("float sums of %zu bytes or more lose precision, since TUTTI_COMPRESS_FROM is set",
                   team->settings.compress_from);
    *has_given_notice = true;
    return true;
}
