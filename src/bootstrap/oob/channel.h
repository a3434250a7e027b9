/* A channel is a connection for frames that has no socket of its own. All those that one process opens to another share
 * a trunk, and end as it does. The event loop always reads a trunk, so no channel's owner can hold up another's. */
#pragma once

#include "bootstrap/oob/listener.h"

/* Like connect_to, with RETRY_NONE. */
struct connection *channel_open(const struct endpoint *target, bool over_tcp, struct hello hello,
                                const struct credentials *credentials);
/* What a listener's `admit` returns for a hello that `is_trunk`. It is then called again, for each channel. */
enum reply_status trunk_admit(struct listener *listener, struct connection *connection);
