/* Vector clocks, and the last accesses to each byte that a GPU can reach. */
#pragma once

#include "../standin.h"
#include "ordering.h"

/* An agent is a thread of a kernel. A clock holds, for each, how far its writes are known and then how far its reads.
 */
struct clock {
    unsigned length;
    uint32_t *times;
};

enum { MAX_AGENTS = 1 << 16 };

void clock_join(struct clock *clock, const struct clock *other);
void clock_join_reads(struct clock *clock, const struct clock *other);
void clock_set(struct clock *clock, unsigned agent, bool writes, uint32_t time);

static inline uint32_t clock_time(const struct clock *clock, unsigned agent, bool writes)
{
    return 2 * agent < clock->length ? clock->times[2 * agent + !writes] : 0;
}

struct access {
    uint32_t time; /* 0 if there has been none */
    int32_t code;  /* where it was made, from the library's start; 0 for a stream's own work */
    uint16_t agent;
    uint8_t device;
    uint8_t scope; /* SCOPE_none if it is not atomic */
};

/* What an atomic store hands to whoever loads it. */
struct message {
    uint64_t value;
    int device;
    struct clock released[SCOPES];
};

struct shadow {
    struct shadow_byte {
        struct access write, read;
    } *bytes;
    size_t count; /* of those that follow side by side */
    struct message **message;
    const struct region *region;
};

/* The same for every mapping of the memory. False if the driver does not know the address. */
bool shadow_at(const void *address, struct shadow *shadow);
