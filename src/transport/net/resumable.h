/* A link that outlives the connections that carry it, and loses and repeats no byte between one and the next. It may be
 * used while its owner, on another thread, calls the functions here. While it has no carrier it moves nothing, and its
 * owner rings the doorbell after each call. */
#pragma once

#include "transport/link.h"

/* `changed` is called on a thread that has found the carrier broken, or the link parked, busy or ready to resume. NULL
 * if memory has run out. */
struct link *resumable_link_open(void (*changed)(void *owner), void *owner);
/* Whether the carrier has broken, and the owner has yet to answer with resumable_pause or resumable_end. */
bool resumable_is_broken(struct link *link);
/* Whether it has been used much since the last call. */
bool resumable_is_busy(struct link *link);
/* Stops using the carrier. Both ends must have paused before either adopts the next. */
void resumable_pause(struct link *link);
/* Saves what the last carrier has received, and closes it. The new one, which must have the method `unconfirmed`, is
 * taken over even if this fails. */
ncclResult_t resumable_adopt(struct link *link, struct link *carrier);
/* After resumable_adopt, for a carrier that is the first at both ends. */
void resumable_skip_greeting(struct link *link);
/* Agrees with the peer where to resume, and sends again what was lost. It is called after resumable_adopt, and then
 * whenever the carrier is ready for `events`, until there are none. An error means that bytes are lost for good. */
ncclResult_t resumable_advance(struct link *link, short *events);
/* If nobody waits for the link, and it has not been used since the last call, stops sending for the owner to half close
 * the carrier. resumable_advance then saves what still comes, until the carrier breaks. */
bool resumable_retire(struct link *link);
/* Saves the last bytes of a carrier that the peer has closed, and closes it. The link counts as broken when it next
 * needs one. */
ncclResult_t resumable_park(struct link *link);
/* No carrier will follow. What has arrived can still be received, and all else fails: with `why`, if that is given. */
void resumable_end(struct link *link, const char *why);
