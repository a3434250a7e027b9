/* The files behind team.h, from the lowest up: each calls only those that come before it here. All of it runs under the
 * event loop's lock, unless a comment says otherwise. */
#pragma once

#include "bootstrap/id.h"
#include "bootstrap/network.h"
#include "bootstrap/oob/channel.h"
#include "bootstrap/wire.h"
#include "transport/net/striped.h"

/* control.c: who a rank is, its failure, and how it connects and waits. */
struct team_control {
    struct team *team;
    pthread_cond_t changed;
    struct listener listener;
    unsigned generation; /* the event loop's, when the listener opened */
    bool is_listening, is_abandoned, has_left;
    struct peer_info own, *peer_infos; /* the table is NULL until the rendezvous is over */

    char failure_text[ERROR_TEXT_BYTES], remote_text[ERROR_TEXT_BYTES];
    ncclResult_t remote_code;
    bool failure_is_shared; /* another process or rank is known to have failed too */
    void (*on_failure)(struct team_control *control, const struct frame *frame);

    /* Opaque. All but `network` exist by the time that the listener opens, and only `callbacks` surely before. */
    struct callbacks *callbacks;
    struct agreement *agreement;
    struct gossip *gossip;
    struct allgather *allgather;
    struct links *links;
    struct descriptors *descriptors;
    struct rendezvous *rendezvous;
    struct network *network;
};

/* A forked child may be handed its parent's team, but has none of its sockets. */
bool control_is_served(const struct team_control *control);
__attribute__((format(printf, 3, 4))) ncclResult_t control_fail(struct team_control *control, ncclResult_t code,
                                                                const char *format, ...);
void control_take_failure(struct team_control *control, const struct frame *frame);
/* Tells one connection of the team's failure, if there is one. */
void control_pass_failure(const struct team_control *control, struct connection *connection);
/* Fails the team for the way that a connection to `who` ended. */
ncclResult_t control_fail_for(struct team_control *control, const char *who, enum ending ending, const char *why);
/* Fails the team if it returns NULL. */
struct connection *control_connect(struct team_control *control, const struct peer_info *peer, enum purpose purpose,
                                   uint64_t argument);
/* Logs a connection that has opened, if it replaces one that was cut. */
void control_report_repair(const struct team_control *control, const struct connection *connection);

/* A wait that notices when TUTTI_WARN_AFTER and TUTTI_TIMEOUT have passed. It starts as zeros, and returns at least
 * every WATCHDOG_TICK. */
struct deadline {
    struct stopwatch clock;
    uint64_t extension; /* of both limits */
    bool warned;
};
enum lateness { LATE_NOT_YET, LATE_WARN, LATE_TIME_OUT };
enum lateness control_wait(struct team_control *control, struct deadline *deadline);
/* Warns, or fails the team. */
void control_report_late(struct team_control *control, enum lateness lateness, const char *text);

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
struct kept *control_keep(struct team_control *control, const struct frame *frame, struct kept_list *list);
void kept_free_all(struct kept_list *list);

/* root.c: the bootstrap root, in whichever process the id names. For ID_LISTENING, root_open fills in the endpoint.
 * Otherwise `leader` is rank 0, and its errors use that team's call and numbers. */
ncclResult_t root_open(struct id *id, const struct settings *settings, const struct team *leader);
/* False if this process does not hold it. */
bool root_fail(const struct id *id, const char *text);

/* gossip.c: the graph between ranks, which carries deaths, departures and notes. */
struct gossip_events {
    void (*allgather)(struct team_control *control, const struct frame *frame); /* blocks, or a roll call */
    void (*note)(struct team_control *control);                                 /* gossip_next_note may have one */
    void (*reconnected)(struct team_control *control, struct connection *connection); /* frames may have been lost */
};
struct gossip *gossip_create(struct team_control *control, const struct gossip_events *events);
void gossip_start(struct gossip *gossip);
enum reply_status gossip_admit(struct gossip *gossip, struct connection *connection);
void gossip_spread(struct gossip *gossip, enum news_kind kind, int to, const void *body, size_t size);
/* Tells everyone, unless it is known already. */
void gossip_report_loss(struct gossip *gossip, int rank, enum standing standing);
void gossip_send_all(struct gossip *gossip, const struct frame *frame);
/* The graph's connection to `peer` that this rank made, or that the peer did; NULL if there is none. */
struct connection *gossip_find(const struct gossip *gossip, int peer, bool calling);
bool gossip_has_left(const struct gossip *gossip, int peer);
const char *gossip_cause_of_leaving(const struct team *team, int peer);
/* Fails the team for a connection that has ended. If the peer is simply not there, news of why gets GRACE_TIME to come
 * first, and cancelling the timer drops the matter. The caller sets the first two fields. */
struct suspicion {
    struct gossip *gossip;
    int peer;
    struct timer timer;
    enum ending ending;
    char why[512];
};
void gossip_suspect(struct suspicion *suspicion, enum ending ending, const char *why);
const struct child_failure *gossip_find_child_failure(const struct gossip *gossip, uint64_t salt);
/* The next note or departure, which the caller frees. From the first call on, none is forgotten unread. */
struct kept *gossip_next_note(struct gossip *gossip);
void gossip_leave(struct gossip *gossip);
void gossip_free(struct gossip *gossip);

/* callbacks.c: the observer and the reader of notes. */
struct callbacks *callbacks_create(struct team_control *control);
void callbacks_schedule(struct team_control *control);
void callbacks_stop(struct callbacks *callbacks);

/* allgather.c */
struct allgather *allgather_create(int nranks);
void allgather_hear(struct team_control *control, const struct frame *frame);
void allgather_send_again(struct team_control *control, struct connection *connection);
void allgather_free(struct allgather *allgather);

/* providers.c: the links that each transport makes. */
enum { TRIAL_LANE = ONE_SIDED_LANE + 1, LINK_LANES };
/* A UCX link's number serves once, so the second trial has a lane of its own there. */
enum { UCX_LANES = LINK_LANES + 1 };
/* A transport other than TCP, or else zeros. */
struct network {
    const struct plugin *plugin;
    int device; /* the plug-in's */
    struct adapter_facts adapters;
    struct ucx_port *port;
    char *addresses; /* by rank */
    size_t address_bytes;
    bool has_passed; /* its first trial */
};
bool network_is_tcp(const struct team_control *control);
/* Whether a lane's links start on UCX, and go on over TCP if their own TCP connection is reset. */
bool network_heals(const struct team_control *control, int lane);
void network_size_striping(const struct team_control *control, struct striping *striping);
/* For a network other than TCP. */
ncclResult_t network_link(const struct team_control *control, struct connection *connection, int lane,
                          struct link **link);

/* links.c */
struct links *links_create(int nranks);
enum reply_status links_admit(struct team_control *control, struct connection *connection);
/* Trials have links of their own, whose faults do not fail the team. Ending the trials closes them. */
void links_admit_trials(struct links *links, bool admits);
/* Like team_link, it takes the lock itself. */
ncclResult_t links_trial(struct team_control *control, int peer, struct link **link);
/* Parks a few idle links of any team, if the process is short of descriptors. `fd` has just been opened. */
void links_make_room(int fd);
void links_close(struct links *links);

/* trial.c and network.c: the choice of transport, without the lock. network_open is a set-up collective. */
ncclResult_t trial_run(struct team *team, const struct trial_memory *in_place); /* which may be NULL */
bool network_has_rdma(const struct settings *settings);
ncclResult_t network_open(struct team *team);
void network_close(struct team *team);

/* descriptors.c */
struct descriptors *descriptors_create(void);
enum reply_status descriptors_admit(struct descriptors *descriptors, struct connection *connection);
void descriptors_close(struct descriptors *descriptors);

/* rendezvous.c: a rank's way from the id to the table of members. */
enum rendezvous_stage {
    STAGE_CONNECTING, /* no connection to the root is open */
    STAGE_AT_ROOT,
    STAGE_IN_TREE,  /* it was sent to wait behind another rank, or has the table */
    STAGE_NO_TABLE, /* the root has failed, or never took this rank in, so no table will list it */
};
struct rendezvous *rendezvous_create(struct team_control *control);
/* Returns once there is a table or the team has failed. */
ncclResult_t rendezvous_run(struct rendezvous *rendezvous, struct id *id);
enum rendezvous_stage rendezvous_stage(const struct rendezvous *rendezvous);
enum reply_status rendezvous_admit(struct rendezvous *rendezvous, struct connection *connection);
void rendezvous_send_all(struct rendezvous *rendezvous, const struct frame *frame);
void rendezvous_close(struct rendezvous *rendezvous);

/* init_failure.c. The memory is set aside before it may be needed. init_failure_report takes it over, and takes the
 * lock itself. */
struct init_failure *init_failure_reserve(void);
void init_failure_report(struct team_control *control, const struct id *id, struct init_failure *reserve);
