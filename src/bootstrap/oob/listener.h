/* The called side. A process has one set of listening sockets, the acceptors, behind which each rank and each bootstrap
 * root has a listener. */
#pragma once

#include "bootstrap/oob/connection.h"

struct listener {
    uint64_t ticket;
    struct credentials credentials;
    /* Sees a caller that has proved itself, and adopts it to say REPLY_WELCOME or REPLY_LATER. */
    enum reply_status (*admit)(struct listener *listener, struct connection *connection);
    /* The process can take no calls; error_text() says why. May be NULL. */
    void (*blocked)(struct listener *listener);
    /* The process is exiting. */
    void (*exiting)(struct listener *listener);
    LIST_ENTRY(listener) entry;
};

/* An open listener holds the event loop. Of two with one ticket, the later is found. */
ncclResult_t listener_open(struct listener *listener);
void listener_close(struct listener *listener);
struct listener *listener_find(uint64_t ticket);
/* Answers a caller that was told REPLY_LATER with a descriptor, and closes the connection. */
void listener_hand_over(struct connection *connection, int fd);

/* Listens as the settings say, unless the process does already. Needs an open listener. */
ncclResult_t listeners_bind(const struct settings *settings, struct endpoint *endpoint);
/* One more acceptor, at the first of these addresses that will do. */
struct acceptor;
ncclResult_t acceptor_open(struct endpoint endpoint, struct acceptor **acceptor);
void acceptor_close(struct acceptor *acceptor);

uint64_t listeners_name(void);
bool listeners_are_near(const struct address *address);
