#include "bootstrap/id.h"
#include "bootstrap/oob/event_loop.h"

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
    TRY(address_resolve(settings->comm_id, settings->socket_family, settings->link_timeout, id->endpoint.addresses));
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

struct credentials id_credentials(const struct id *id, uint64_t silence)
{
    struct credentials credentials = {.key = tls_current_key(), .silence = silence};
    memcpy(credentials.secret, id->secret, SECRET_BYTES);
    return credentials;
}
