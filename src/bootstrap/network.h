/* What the network between hosts offers to those who move memory in place: see link.h. */
#pragma once

#include "bootstrap/team.h"
#include "transport/net/adapters.h"

/* NULL if the team uses TCP. */
const struct adapter_facts *network_adapters(const struct team *team);
/* Whether a link that breaks goes on over TCP, for which the CPU must be able to read what it has carried. */
bool network_heals_over_tcp(const struct team *team);

/* These come before and after the links' use of the memory, and may make GPU calls. */
ncclResult_t network_register(const struct team *team, struct link_memory *memory);
void network_deregister(const struct team *team, struct link_memory *memory);

/* A message is long enough for a provider's protocol for long messages, and a rank has up to two peers. */
enum { TRIAL_BYTES = 256 * KIB, TRIAL_MEMORY_BYTES = 2 * TRIAL_BYTES };

struct trial_memory {
    struct link_memory *memory[2]; /* by `sending` */
    ncclResult_t (*copy)(void *context, void *to, const void *from, size_t bytes);
    void *context;
};

/* A set-up collective, made at most once. If it does not pass, which all ranks see alike, one of them says why. */
ncclResult_t network_try_gpudirect(struct team *team, const struct trial_memory *memory, bool *passed);
