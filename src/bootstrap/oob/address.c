#include "bootstrap/oob/address.h"
#include "base/util.h"
#include <arpa/inet.h>
#include <ifaddrs.h>
#include <inttypes.h>
#include <netdb.h>

#define LOOK_UP_INTERVAL (250 * MILLISECOND)
#define ORDINARY_INTERFACES "^lo,docker,virbr"

static const uint8_t ipv4_prefix[12] = {[10] = 0xff, [11] = 0xff};

static bool is_ipv4(const struct address *address)
{
    return memcmp(address->ip, ipv4_prefix, sizeof ipv4_prefix) == 0;
}

static bool is_loopback(const uint8_t ip[16])
{
    return memcmp(ip, ipv4_prefix, sizeof ipv4_prefix) == 0 ? ip[sizeof ipv4_prefix] == IN_LOOPBACKNET
                                                            : memcmp(ip, &in6addr_loopback, 16) == 0;
}

static void read_ip(const struct sockaddr *socket, uint8_t ip[16])
{
    if (socket->sa_family == AF_INET6) {
        memcpy(ip, (const char *)socket + offsetof(struct sockaddr_in6, sin6_addr), 16);
    } else {
        memcpy(ip, ipv4_prefix, sizeof ipv4_prefix);
        memcpy(ip + sizeof ipv4_prefix, (const char *)socket + offsetof(struct sockaddr_in, sin_addr), 4);
    }
}

socklen_t address_to_socket(const struct address *address, union socket_address *socket)
{
    if (is_ipv4(address)) {
        socket->v4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(address->port)};
        memcpy(&socket->v4.sin_addr, address->ip + sizeof ipv4_prefix, 4);
        return sizeof socket->v4;
    }
    socket->v6 = (struct sockaddr_in6){.sin6_family = AF_INET6, .sin6_port = htons(address->port)};
    memcpy(&socket->v6.sin6_addr, address->ip, 16);
    return sizeof socket->v6;
}

/* An abstract address, so that a killed process leaves no file. */
socklen_t name_to_socket(uint64_t name, union socket_address *socket)
{
    socket->local = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length = snprintf(socket->local.sun_path + 1, sizeof socket->local.sun_path - 1, "tutti-%016" PRIx64, name);
    return offsetof(struct sockaddr_un, sun_path) + 1 + length;
}

void address_of_peer(int fd, struct address *address)
{
    union socket_address peer = {0};
    if (getpeername(fd, &peer.any, &(socklen_t){sizeof peer}) == 0)
        read_ip(&peer.any, address->ip);
}

const char *address_text(const struct address *address, char text[ADDRESS_TEXT_BYTES])
{
    char ip[INET6_ADDRSTRLEN];
    if (is_ipv4(address))
        inet_ntop(AF_INET, address->ip + sizeof ipv4_prefix, ip, sizeof ip);
    else
        inet_ntop(AF_INET6, address->ip, ip, sizeof ip);
    snprintf(text, ADDRESS_TEXT_BYTES, is_ipv4(address) ? "%s:%d" : "[%s]:%d", ip, address->port);
    return text;
}

/* Reads a port that ends at `end`. Returns 0 if there is none. */
static int read_port(const char *text, char end)
{
    int port = 0;
    for (; *text >= '0' && *text <= '9' && port <= UINT16_MAX; text++)
        port = port * 10 + (*text - '0');
    return *text == end && port <= UINT16_MAX ? port : 0;
}

ncclResult_t address_split(const char *text, setting_TEXT host, uint16_t *port)
{
    const char *colon = strrchr(text, ':');
    size_t length = colon ? (size_t)(colon - text) : 0;
    bool bracketed = length > 2 && text[0] == '[' && colon[-1] == ']';
    if (!length || length >= sizeof(setting_TEXT) || !read_port(colon + 1, 0) ||
        (!bracketed && strcspn(text, ":[]") < length))
        return fail(ncclInvalidArgument, "NCCL_COMM_ID=\"%s\" is not of the form host:port or [ipv6]:port", text);
    snprintf(host, sizeof(setting_TEXT), "%.*s", (int)length - 2 * bracketed, text + bracketed);
    *port = read_port(colon + 1, 0);
    return ncclSuccess;
}

static int family_number(enum socket_family family)
{
    return family == FAMILY_IPV4 ? AF_INET : family == FAMILY_IPV6 ? AF_INET6 : AF_UNSPEC;
}

ncclResult_t address_resolve(const char *text, enum socket_family family, uint64_t patience,
                             struct address found[ENDPOINT_ADDRESSES])
{
    setting_TEXT host;
    uint16_t port;
    TRY(address_split(text, host, &port));
    struct addrinfo hints = {.ai_family = family_number(family), .ai_socktype = SOCK_STREAM}, *list;
    int error;
    for (uint64_t start = now_ns(); (error = getaddrinfo(host, NULL, &hints, &list));
         usleep(LOOK_UP_INTERVAL / MICROSECOND))
        if ((error != EAI_AGAIN && error != EAI_NONAME) || now_ns() - start >= patience)
            break;
    if (error == EAI_SYSTEM)
        return fail_errno("cannot look up the host of NCCL_COMM_ID=\"%s\"", text);
    if (error)
        return fail(ncclInvalidArgument, "cannot look up the host of NCCL_COMM_ID=\"%s\"%s: %s", text,
                    family == FAMILY_AUTO ? "" : " in NCCL_SOCKET_FAMILY", gai_strerror(error));
    int count = 0;
    for (struct addrinfo *info = list; info && count < ENDPOINT_ADDRESSES; info = info->ai_next) {
        read_ip(info->ai_addr, found[count].ip);
        found[count++].port = port;
    }
    freeaddrinfo(list);
    return ncclSuccess;
}

struct endpoint endpoint_to_listen_at(const char *text, struct endpoint found)
{
    setting_TEXT host;
    struct address *first = &found.addresses[0];
    if (address_split(text, host, &(uint16_t){0}) == ncclSuccess && is_loopback(first->ip) &&
        strncasecmp(host, "localhost", strlen("localhost")) != 0 && !strchr(host, ':') &&
        !inet_aton(host, &(struct in_addr){0})) {
        found.addresses[1] = (struct address){.port = first->port};
        memcpy(found.addresses[1].ip, ipv4_prefix, sizeof ipv4_prefix);
        memset(first->ip, 0, sizeof first->ip);
    }
    return found;
}

ncclResult_t port_range_parse(const char *text, int *first, int *last)
{
    const char *dash = strchr(text, '-');
    int low = read_port(text, dash ? '-' : 0), high = dash ? read_port(dash + 1, 0) : low;
    if (text[0] && (!low || high < low))
        return fail(ncclInvalidArgument, "TUTTI_PORT_RANGE=\"%s\" is not of the form FIRST-LAST, within 1-65535", text);
    *first = low;
    *last = high;
    return ncclSuccess;
}

int interface_match(const char *filter, const char *name)
{
    bool excluding = *filter == '^';
    filter += excluding;
    bool exact = *filter == '=';
    filter += exact;
    for (int position = 0; *filter; position++) {
        size_t length = strcspn(filter, ",");
        if (length && strncmp(filter, name, length) == 0 && (!exact || !name[length]))
            return excluding ? -1 : position;
        filter += length + (filter[length] == ',');
    }
    return excluding ? 0 : -1;
}

/* Lower is better; -1 rules an address out. Link-local IPv6 is of no use to a peer, which cannot know its scope. */
static int preference(const struct ifaddrs *entry, const char *filter, enum socket_family family)
{
    int found = entry->ifa_addr ? entry->ifa_addr->sa_family : AF_UNSPEC;
    if ((found != AF_INET && found != AF_INET6) || !(entry->ifa_flags & IFF_UP) ||
        (family != FAMILY_AUTO && found != family_number(family)))
        return -1;
    struct in6_addr ip;
    read_ip(entry->ifa_addr, ip.s6_addr);
    /* Where addresses are routed to hosts, a host's own is on its loopback interface. */
    bool is_routed =
        (entry->ifa_flags & IFF_LOOPBACK) && !is_loopback(ip.s6_addr) && strcmp(filter, ORDINARY_INTERFACES) == 0;
    int position = is_routed ? 0 : interface_match(filter, entry->ifa_name);
    if (position < 0 || IN6_IS_ADDR_LINKLOCAL(&ip))
        return -1;
    bool poor = !(entry->ifa_flags & IFF_RUNNING) || (filter[0] == '^' && (entry->ifa_flags & IFF_LOOPBACK));
    return poor << 16 | (found == AF_INET6) << 9 | position << 1 | (strncmp(entry->ifa_name, "ib", 2) != 0);
}

static int take_best(struct ifaddrs *list, const char *filter, enum socket_family family, struct interface *chosen)
{
    int count = 0;
    for (; count < ENDPOINT_ADDRESSES; count++) {
        struct ifaddrs *best = NULL;
        for (struct ifaddrs *entry = list; entry; entry = entry->ifa_next) {
            int rank = preference(entry, filter, family);
            if (rank >= 0 && (!best || rank < preference(best, filter, family)))
                best = entry;
        }
        if (!best)
            break;
        chosen[count] = (struct interface){0};
        read_ip(best->ifa_addr, chosen[count].address.ip);
        snprintf(chosen[count].name, sizeof chosen[count].name, "%s", best->ifa_name);
        if (best->ifa_netmask)
            read_ip(best->ifa_netmask, chosen[count].mask);
        best->ifa_flags &= ~IFF_UP;
    }
    return count;
}

/* As for InfiniBand with no IP address. A job on one host needs none. */
static bool names_only_bare_interfaces(const char *filter, const struct ifaddrs *list)
{
    bool names_any = false;
    for (; list; list = list->ifa_next) {
        if (preference(list, filter, FAMILY_AUTO) >= 0)
            return false;
        names_any |= (list->ifa_flags & IFF_UP) && interface_match(filter, list->ifa_name) >= 0;
    }
    return names_any;
}

static ncclResult_t refuse_filter(const struct settings *settings, const struct ifaddrs *list)
{
    char names[512] = "";
    size_t length = 0;
    for (; list && length < sizeof names; list = list->ifa_next)
        if (preference(list, "^", FAMILY_AUTO) >= 0)
            length += snprintf(names + length, sizeof names - length, "%s%s (%s)", length ? ", " : "", list->ifa_name,
                               list->ifa_addr->sa_family == AF_INET ? "AF_INET" : "AF_INET6");
    static const char *const families[] = {"", " with NCCL_SOCKET_FAMILY=AF_INET", " with NCCL_SOCKET_FAMILY=AF_INET6"};
    return fail(ncclInvalidUsage, "NCCL_SOCKET_IFNAME=\"%s\"%s matches no interface that is up. This host has: %s",
                settings->socket_ifname, families[settings->socket_family], length ? names : "none");
}

ncclResult_t interfaces_choose(const struct settings *settings, struct interface chosen[ENDPOINT_ADDRESSES], int *count)
{
    static const char *const defaults[] = {ORDINARY_INTERFACES, "docker,virbr", "lo"};
    bool asked = settings->socket_ifname[0];
    struct ifaddrs *list;
    *count = 0;
    if (getifaddrs(&list) != 0)
        return asked || errno == EMFILE ? fail_errno("cannot list the network interfaces") : ncclSuccess;
    for (size_t i = 0; i < (asked ? 1 : COUNT_OF(defaults)) && *count == 0; i++)
        *count = take_best(list, asked ? settings->socket_ifname : defaults[i], settings->socket_family, chosen);
    ncclResult_t result = *count || !asked || names_only_bare_interfaces(settings->socket_ifname, list)
                              ? ncclSuccess
                              : refuse_filter(settings, list);
    freeifaddrs(list);
    return result;
}

bool interface_is_near(const struct interface *interface, const struct address *address)
{
    for (size_t i = 0; i < sizeof address->ip; i++)
        if ((interface->address.ip[i] ^ address->ip[i]) & interface->mask[i])
            return false;
    return is_ipv4(address) == is_ipv4(&interface->address);
}
