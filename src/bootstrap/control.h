/* What the files behind team.h share. All of it is under the event loop's lock.
 *   meeting.c  collects check-ins, in whichever process the id names
 *   join.c     a rank's side of that, up to the table of members
 *   excuse.c   what a rank says if it cannot get that far
 *   gossip.c   the graph between ranks: deaths, departures and notes
 *   exchange.c set-up collectives, over that graph
 *   network.c  the choice of transport
 *   handout.c  links and descriptors */
#pragma once

#include "bootstrap/id.h"
#include "bootstrap/oob/listener.h"
#include "bootstrap/wire.h"

enum presence {
    PEER_PRESENT,
    PEER_MISSING, /* not found when the graph was mended: it has left, unless news of its death follows */
    PEER_LOST,    /* not found when the graph was made: it has died, unless other news follows */
    PEER_DEAD,
    PEER_LEFT,
};

struct peer {
    enum presence presence;
    uint64_t sequence; /* of the last news from it */
    int via;           /* the neighbour that first brought its last note to everyone */
    uint64_t via_at;
    uint64_t step, step_heard_at; /* its last answer to a roll call */
};

/* A copy of a frame. */
struct kept {
    TAILQ_ENTRY(kept) entry;
    union {
        struct news_head news;
        struct allgather_head allgather;
    };
    size_t size;
    _Alignas(max_align_t) char body[];
};
TAILQ_HEAD(kept_list, kept);

struct team_control {
    struct team *team;
    pthread_cond_t changed;
    unsigned generation;
    struct listener listener;
    bool listener_is_open, has_left;
    struct peer_info own, *peer_infos;
    int recorder_fd;

    char failure_text[ERROR_TEXT_BYTES], remote_text[ERROR_TEXT_BYTES];
    char bad_setting[ERROR_TEXT_BYTES]; /* empty if there is none */
    ncclResult_t remote_code;

    /* Callbacks run in `calling`, without the lock. */
    struct timer calling;
    bool in_callback, observer_told;
    int ticking;
    pthread_t ticker;
    struct team_observer observer;
    void (*on_note)(struct team *team, int from, const void *note, size_t size);

    /* join.c */
    struct id id;
    struct connections waiters;
    struct connection *upstream;
    char upstream_name[RANK_TEXT_BYTES];
    bool checked_in, redirected, warned;
    bool abandoned;
    bool stranded;          /* the rank to wait behind is gone, and so is the root */
    bool calling_is_futile; /* the root has been sent the failure, or cannot be reached */
    bool turned_away;       /* a caller has been told of a shortage here */

    /* gossip.c */
    struct peer *peers;
    struct connections graph;
    struct kept_list history;
    struct kept *undelivered;
    size_t history_bytes;
    struct timer judging;

    /* exchange.c */
    uint64_t step; /* set-up collectives begun */
    struct kept_list blocks;
    uint64_t roll_call_step;
    int roll_caller;

    struct network *network;

    /* handout.c */
    struct link_slot *_Atomic *links; /* by rank and lane */
    LIST_HEAD(, offer) offers;
    struct connections fetchers;
    struct timer serving;
};

/* team.c */
__attribute__((format(printf, 3, 4))) ncclResult_t control_fail(struct team_control *control, ncclResult_t code,
                                                                const char *format, ...);
void control_take_failure(struct team_control *control, const struct frame *frame);
/* Tells one connection of the team's failure, if there is one. */
void control_pass_failure(const struct team_control *control, struct connection *connection);
/* Fails the team for the way that a connection to `who` ended. */
void control_fail_for(struct team_control *control, const char *who, enum ending ending, const char *why);
ncclResult_t control_open_listener(struct team_control *control);
/* Fails the team if it returns NULL. */
struct connection *control_connect(struct team_control *control, const struct peer_info *peer, enum purpose purpose,
                                uint64_t argument);
struct kept *control_keep(struct team_control *control, const struct frame *frame, struct kept_list *list);
void kept_free_all(struct kept_list *list);

/* A wait that notices when TUTTI_WARN_AFTER and TUTTI_TIMEOUT have passed since `start`. */
struct vigil {
    uint64_t start;
    bool warned;
};
enum vigil_outcome { VIGIL_WOKEN, VIGIL_WARN, VIGIL_TIME_OUT };
enum vigil_outcome control_wait(struct team_control *control, struct vigil *vigil);
/* Warns, or fails the team, as the outcome says. */
void control_report_late(struct team_control *control, enum vigil_outcome outcome, const char *text);

/* meeting.c. For ID_LISTENING, root_open fills in the endpoint. */
ncclResult_t root_open(struct id *id, const struct settings *settings);
/* Closes the id's root, if this process holds it and nobody has come. */
void root_cancel(const struct id *id);
/* False if this process does not hold it. */
bool root_fail(const struct id *id, const char *text);

/* join.c */
enum reply_status join_admit(struct team_control *control, struct connection *connection);
void join_close(struct team_control *control);

/* excuse.c */
/* Takes the event loop's lock itself. */
void excuse_failed_join(struct team_control *control);
bool excuse_is_known(const struct team_control *control, const struct child_failure *excuse);

/* gossip.c */
void gossip_start(struct team_control *control);
enum reply_status gossip_admit(struct team_control *control, struct connection *connection);
void gossip_spread(struct team_control *control, enum news_kind kind, int to, const void *body, size_t size);
void gossip_send_hint(struct team_control *control, int to, const void *body, size_t size);
/* The graph's connection to `peer` that this rank made, or that the peer did; NULL if there is none. */
struct connection *gossip_find(const struct team_control *control, int peer, bool calling);
/* The next note or departure that on_note has not seen, which the caller frees. */
struct kept *gossip_next_note(struct team_control *control);
void gossip_leave(struct team_control *control);

/* allgather.c */
void exchange_hear_roll_call(struct team_control *control, const struct frame *frame);

/* network.c. Only network_link runs under the lock; network_open is a set-up collective. */
bool network_has_rdma(const struct settings *settings);
ncclResult_t network_open(struct team *team);
void network_close(struct team *team);
ncclResult_t network_link(const struct team_control *control, struct connection *connection, struct link **link);

/* handout.c */
enum reply_status handout_admit(struct team_control *control, struct connection *connection);
void handout_close(struct team_control *control);
