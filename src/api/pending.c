/* Stands in for the layers that are not written yet. */
#include "base/error.h"

#define PENDING(name)                                                \
    __attribute__((weak)) ncclResult_t name(void)                    \
    {                                                                \
        return fail(ncclInternalError, #name " is not written yet"); \
    }

PENDING(gpu_open)
PENDING(gpu_drain)
PENDING(gpu_close)
PENDING(gpu_submit)
PENDING(gpu_poll)
PENDING(gpu_memory_bytes)
PENDING(gpu_suspend)
PENDING(gpu_suspendable_bytes)
PENDING(tls_set_key)
PENDING(team_abandon)
PENDING(team_check)
PENDING(team_create)
PENDING(team_derive_id)
PENDING(team_describe)
PENDING(team_destroy)
PENDING(team_exchange)
PENDING(team_fail)
PENDING(team_failure_text)
PENDING(team_fetch_fd)
PENDING(team_join)
PENDING(team_link)
PENDING(team_make_id)
PENDING(team_map_shared)
PENDING(team_observe)
PENDING(team_offer_fd)
PENDING(team_on_note)
PENDING(team_send_note)
PENDING(team_tick)
PENDING(team_withdraw_fd)
PENDING(team_discard_id)
