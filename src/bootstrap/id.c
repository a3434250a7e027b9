#include "bootstrap/control.h"
#include "topo/identity.h"
#include <string.h>

ncclResult_t id_parse(const ncclUniqueId *bytes, struct id *id)
{
    struct id read;
    memcpy(&read, bytes, sizeof read);
    if (read.magic == ID_MAGIC && read.version != PROTOCOL_VERSION)
        return fail(ncclInvalidUsage,
                    "the unique id is of protocol version %d, and this library of version %d. Use one release on all "
                    "ranks",
                    read.version, PROTOCOL_VERSION);
    if (read.magic != ID_MAGIC || read.kind >= ID_KINDS)
        return fail(ncclInvalidArgument, "the unique id did not come from Tutti's ncclGetUniqueId. Copy all 128 bytes "
                                         "to every rank, and load this library in all of them");
    *id = read;
    return ncclSuccess;
}

ncclResult_t id_from_settings(const struct settings *settings, struct id *id)
{
    *id = (struct id){ID_MAGIC, PROTOCOL_VERSION, ID_FIXED};
    TRY(address_resolve(settings->comm_id, settings->socket_family, id->endpoint.addresses));
    /* Ranks may know the host by different names, so only the port counts. */
    id->ticket = hash_mix(ID_MAGIC, id->endpoint.addresses[0].port);
    static const char purpose[] = "tutti key";
    uint8_t digest[DIGEST_BYTES];
    loop_lock();
    ncclResult_t result = digest_keyed(settings->key, strlen(settings->key), purpose, sizeof purpose, digest);
    loop_unlock();
    if (result == ncclSuccess)
        memcpy(id->secret, digest, SECRET_BYTES);
    return result;
}

ncclResult_t team_make_id(ncclUniqueId *bytes)
{
    struct settings settings;
    struct id id = {ID_MAGIC, PROTOCOL_VERSION, ID_LISTENING};
    TRY(settings_load(&settings));
    if (settings.comm_id[0]) {
        TRY(id_from_settings(&settings, &id));
    } else {
        TRY(random_bytes(&id.ticket, sizeof id.ticket));
        TRY(random_bytes(id.secret, sizeof id.secret));
        loop_lock();
        ncclResult_t result = root_open(&id, &settings);
        loop_settle();
        loop_unlock();
        TRY(result);
    }
    memcpy(bytes, &id, sizeof id);
    return ncclSuccess;
}

void team_discard_id(const ncclUniqueId *bytes)
{
    struct id id;
    memcpy(&id, bytes, sizeof id);
    loop_lock();
    root_cancel(&id);
    loop_settle();
    loop_unlock();
}

/* The secret stays the parent's. A proof covers the ticket, so one made for another team is of no use. */
void team_derive_id(const struct team *parent, int leader, uint64_t salt, ncclUniqueId *bytes)
{
    const struct team_control *control = parent->control;
    struct id id = {ID_MAGIC, PROTOCOL_VERSION, ID_DERIVED, hash_mix(hash_mix(parent->job, leader), salt),
                    .endpoint = control->peer_infos[leader].endpoint};
    memcpy(id.secret, control->listener.credentials.secret, SECRET_BYTES);
    memcpy(bytes, &id, sizeof id);
}
