/* Any 128 bytes are either refused or give addresses that can be used and printed. */
#include "base/util.h"
#include "bootstrap/id.h"
#include "net/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    ncclUniqueId bytes = {0};
    struct id id;
    memcpy(&bytes, data, MIN(size, sizeof bytes));
    if (id_parse(&bytes, &id) != ncclSuccess)
        return 0;
    ENSURE(id.kind < ID_KINDS && id.version == PROTOCOL_VERSION);
    union socket_address socket;
    ENSURE(name_to_socket(id.endpoint.name, &socket) <= sizeof socket);
    for (int i = 0; i < ENDPOINT_ADDRESSES; i++) {
        const struct address *address = &id.endpoint.addresses[i];
        char text[ADDRESS_TEXT_BYTES];
        setting_TEXT host;
        uint16_t port = 0;
        ENSURE(address_to_socket(address, &socket) <= sizeof socket);
        address_split(address_text(address, text), host, &port);
        ENSURE(port == address->port);
    }
    return 0;
}
