/* The called side. A process has one set of listeners, behind which each rank and each meeting has a door. */
#pragma once

#include "bootstrap/oob/connection.h"

struct door {
    uint64_t ticket;
    struct credentials credentials;
    /* Sees a caller that has proved itself, and adopts it to say VERDICT_WELCOME or VERDICT_LATER. */
    enum verdict (*admit)(struct door *door, struct connection *connection);
    /* The process can take no calls; error_text() says why. */
    void (*blocked)(struct door *door);
    /* The process is exiting. */
    void (*exiting)(struct door *door);
    LIST_ENTRY(door) entry;
};

/* An open door holds the service thread. */
ncclResult_t door_open(struct door *door);
void door_close(struct door *door);
struct door *door_find(uint64_t ticket);
/* Answers a caller that was told VERDICT_LATER with a descriptor, and closes the connection. */
void door_hand_over(struct connection *connection, int fd);

/* Listens as the settings say, unless the process does already. Needs an open door. */
ncclResult_t doors_listen(const struct settings *settings, struct endpoint *endpoint);
/* One more listener, at a given address. */
struct listener;
ncclResult_t listener_open(const struct address *address, struct listener **listener);
void listener_close(struct listener *listener);

uint64_t doors_name(void);
bool doors_are_near(const struct address *address);

/* For the service: its thread is ending; this is a forked child; the process is exiting. */
void doors_stop(void);
void doors_forget(void);
void doors_exit(void);
