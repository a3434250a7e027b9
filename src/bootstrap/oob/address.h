/* Where a process can be reached, and the settings that decide it. */
#pragma once

#include "base/settings.h"
#include <net/if.h>
#include <netinet/in.h>
#include <sys/un.h>

enum { ENDPOINT_ADDRESSES = 4, ADDRESS_TEXT_BYTES = 56 };

struct address {
    uint8_t ip[16]; /* IPv4 is mapped into IPv6 */
    uint16_t port;  /* 0 in an unused slot */
};

struct endpoint {
    uint64_t place; /* equal for processes that can use each other's Unix sockets */
    uint64_t name;  /* of the Unix listener */
    struct address addresses[ENDPOINT_ADDRESSES];
};

struct interface {
    struct address address;
    uint8_t mask[16];
    char name[IF_NAMESIZE];
};

union socket_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
    struct sockaddr_un local;
};

socklen_t address_to_socket(const struct address *address, union socket_address *socket);
socklen_t name_to_socket(uint64_t name, union socket_address *socket);
/* Sets only the IP, and only if the socket is connected. */
void address_of_peer(int fd, struct address *address);
const char *address_text(const struct address *address, char text[ADDRESS_TEXT_BYTES]);

/* Splits NCCL_COMM_ID. */
ncclResult_t address_split(const char *text, setting_TEXT host, uint16_t *port);
/* A scheduler may publish a name late, so one that is unknown is asked for again, for `patience`. */
ncclResult_t address_resolve(const char *text, enum socket_family family, uint64_t patience,
                             struct address found[ENDPOINT_ADDRESSES]);
/* Many hosts know their own name as 127.0.1.1, and others know it as something else. Such a name means every address.
 */
struct endpoint endpoint_to_listen_at(const char *text, struct endpoint found);
/* An empty range is 0 to 0: any port. */
ncclResult_t port_range_parse(const char *text, int *first, int *last);

/* The position in NCCL_SOCKET_IFNAME of the word that admits an interface, or -1. */
int interface_match(const char *filter, const char *name);
/* The addresses to listen on, best first. Finding none is an error only if a setting names no interface that is up. */
ncclResult_t interfaces_choose(const struct settings *settings, struct interface chosen[ENDPOINT_ADDRESSES],
                               int *count);
bool interface_is_near(const struct interface *interface, const struct address *address);
