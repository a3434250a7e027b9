/* One rank's view of who is in the job, and its means to reach them outside the data path. */
#pragma once

#include "base/gpu_context.h"
#include "diag/recorder.h"
#include "transport/link.h"
#include "transport/shm/doorbell.h"

enum { MAX_RANKS = 131072, TEAM_NAME_BYTES = 64, TEAM_NOTE_BYTES = 64 * 1024, EVERYONE = -1 };

struct member {
    uint64_t machine; /* equal for ranks that compete for the same processors, whatever NCCL_HOSTID says */
    uint64_t process; /* equal for ranks in one address space */
    int host;         /* hosts count from 0, in the order of their first ranks; a host's ranks can share memory */
    int local_rank;
    int domain; /* on a large host, its ranks' cache and NUMA domains, counted like hosts; host_open sets it */
    int pid;
    int global_rank; /* valid if the team has_global_ranks */
    enum device_kind device;
    char hostname[64];
};

/* Lets the engine that runs a team's calls act when no application thread does. */
struct team_observer {
    void (*failed)(void *context); /* once, on a background thread, after `failure` is set; it must not block */
    void (*tick)(
        void *context); /* before the watchdog reads the recorder, so that a GPU rank can bring it up to date */
    void *context;
};

struct team {
    /* The creator sets these before team_join. */
    int rank, nranks;
    enum device_kind device;
    struct gpu_context gpu;
    char name[TEAM_NAME_BYTES];
    struct settings settings;
    const char *call; /* the one that makes the team, for errors */
    /* Until `is_built`, errors give a rank the number that the caller knows: its parent's, unless this is NULL. The
     * team frees it. */
    int *parent_ranks;
    _Atomic bool is_built;

    /* team_join sets these. */
    uint64_t job; /* the same on all ranks, and no secret */
    struct member *members;
    int nhosts, nlocal, local_rank;
    int *local_ranks;           /* ascending */
    bool oversubscribed;        /* this machine has more ranks than they have processors between them */
    const char *network;        /* the name of the transport between hosts */
    struct recorder *recorders; /* by local rank, in a memfd named "tutti-recorder" that stays open */
    struct recorder *recorder;

    _Atomic bool has_global_ranks; /* see team_label */
    struct doorbell doorbell;      /* rung when the team fails or a link is ready */
    _Atomic ncclResult_t failure;  /* the first failure, for good */
    _Atomic bool failure_reported; /* by team_check */
    /* Opaque: the state of the bootstrap, of the watchdog, and of windows and signals. */
    struct team_control *control;
    struct watchdog *watchdog;
    struct inquiry *inquiry; /* opaque; see diag/inquiry.h */
    struct monitor *monitor; /* see diag/monitor.h */
    struct windows *windows;
};

/* Starts to listen for the ranks of a new job. */
ncclResult_t team_make_id(ncclUniqueId *id);
/* Stops listening for an id that no rank will use, if this process made it. */
void team_discard_id(const ncclUniqueId *id);
/* An id that every rank of `parent` computes alike, with no message, for a team whose rank 0 is `leader` of the parent.
 * It works after the parent has failed. Ids with different salts are unrelated. */
void team_derive_id(const struct team *parent, int leader, uint64_t salt, ncclUniqueId *id);

/* Loads the settings. A bad one fails team_join, which tells the other ranks. */
ncclResult_t team_create(struct team **team);
/* Meets the other ranks, and compares versions and settings with them. team_fail ends the wait. */
ncclResult_t team_join(struct team *team, const ncclUniqueId *id);
/* Tells the others that this rank has left. Never waits for a peer. */
void team_destroy(struct team *team);

/* For a rank that has run out of something before team_join: fails the id's bootstrap root, even with no descriptor
 * free. */
void team_report_init_failure(const ncclUniqueId *id, int rank, const char *cause);
/* A child's root may not be open, so the parent carries the news, even if it has failed. The cause is the child's
 * failure or, with no child, this thread's last error. */
void team_report_child_failure(struct team *parent, uint64_t salt, const struct team *child);
/* Fails the child if such news has come. */
void team_check_child_failure(const struct team *parent, uint64_t salt, struct team *child);

/* Fails the team on every rank, if nothing has yet. The others get the same code and text, except that they see
 * ncclRemoteError for a failure of this rank's own resources or arguments. Safe from any thread. Returns the team's
 * failure. */
__attribute__((format(printf, 3, 4))) ncclResult_t team_fail(struct team *team, ncclResult_t code, const char *format,
                                                             ...);
/* The same, but only the others are told `remote_text`, with ncclRemoteError: for an abort. */
void team_abandon(struct team *team, const char *own_text, const char *remote_text);
/* A rank usually aborts its other communicators when one fails. This tells their ranks who was really at fault. */
void append_recent_failure(char text[ERROR_TEXT_BYTES]);
/* The same for a rank that leaves with nothing pending, which fails only the peers that turn out to need it. They add
 * the cause to their errors. It is empty or starts with a full stop, and lasts as long as the team. */
void team_tell_cause_of_leaving(struct team *team);
const char *team_cause_of_leaving(const struct team *team, int peer);
/* Fails the team because `failed` has. Each rank is told that cause in the words meant for it, after `preface`. */
void team_fail_with(struct team *team, const struct team *failed, const char *preface);
/* Takes the failure of another rank of this host from shared memory, ahead of the news. False if none has failed. */
bool team_adopt_local_failure(struct team *team);
/* The team's failure, if any, whose text becomes this thread's last error. */
ncclResult_t team_check(struct team *team);

/* The first of these ranks that this one knows to have died, left or been cut off, or -1. NULL stands for all. */
int team_find_gone(const struct team *team, const int *ranks, int count);
/* Counts such ranks, and lists them unless `ranks` is NULL. Those that have left count only once the team has failed.
 */
int team_list_failed(const struct team *team, int *ranks);
/* Valid once `failure` is set, and until team_destroy. */
const char *team_failure_text(const struct team *team);
/* NULL removes the observer, and waits for any call of it to return. */
void team_observe(struct team *team, const struct team_observer *observer);
/* Runs the observer's tick on this thread, after any that is under way on another. */
void team_tick(struct team *team);
/* For the watchdog, which serves every team and must not be held up by a thread that ticks without pause. */
void team_tick_unless_ticking(struct team *team);

/* Set-up collectives: all ranks call them in the same order, one at a time. They block, and end if the team fails. */
ncclResult_t bootstrap_allgather(struct team *team, const void *mine, void *all, size_t bytes_each);

/* Hands descriptors to ranks on this host. An offer keeps a duplicate until it is withdrawn; a fetch waits for the
 * offer, and needs nothing from the peer's application threads. Keys with the top bit set are the team's own. */
ncclResult_t team_offer_fd(struct team *team, uint64_t key, int fd);
void team_withdraw_fd(struct team *team, uint64_t key);
ncclResult_t team_fetch_fd(struct team *team, int peer, uint64_t key, int *fd);

/* The network link to a peer. The first call, from either end, starts to connect; *link is NULL until that is done.
 * The team closes its links. */
ncclResult_t team_link(struct team *team, int peer, enum lane lane, struct link **link);
/* Whether it is open, or may yet be, since either end has asked for it. */
bool team_has_link(const struct team *team, int peer, enum lane lane);
/* One-sided calls have links, but no FIFOs, and no place in the flight recorder. */
#define ONE_SIDED_LANE LANES
/* `on_call` runs on a background thread when a peer asks for such a link, and must not block. Its failure is the
 * team's. NULL removes it, and waits for any call of it to return. */
void team_on_one_sided_link(struct team *team, ncclResult_t (*on_call)(struct team *team));

/* Notes are small messages between ranks' background threads, to one peer or EVERYONE else. They still flow after the
 * team has failed, and those sent before team_destroy arrive before the news that their sender has left.
 * The exception is a reply, sent to one peer within REPLY_TIME of its note to everyone: that goes back the way the note
 * came, so it may be overtaken, or lost with a rank on the way.
 * `on_note` must not block; `size` 0 is that news. NULL removes it, and waits for any call of it to return. */
void team_send_note(struct team *team, int peer, const void *note, size_t size);
/* A note that may be overtaken. To a neighbour in the graph it costs one message, not a flood. */
void team_send_hint(struct team *team, int peer, const void *note, size_t size);
void team_on_note(struct team *team, void (*on_note)(struct team *team, int from, const void *note, size_t size));

/* A rank's place on this host, or -1 if it is on another. */
static inline int local_rank_of(const struct team *team, int rank)
{
    return team->members[rank].host == team->members[team->rank].host ? team->members[rank].local_rank : -1;
}

/* The number by which errors call a rank. */
static inline int team_known_as(const struct team *team, int rank)
{
    return !team->is_built && team->parent_ranks && rank >= 0 && rank < team->nranks ? team->parent_ranks[rank] : rank;
}

/* Renames a team that has joined, and gives its ranks' numbers in the whole job. Either may be NULL. */
void team_label(struct team *team, const char *name, const int *global_ranks);

/* Writes "rank 2 (node7, pid 4410)", or "global rank 6 (node7, pid 4410, rank 2 here)". */
enum { RANK_TEXT_BYTES = 128 };
const char *team_describe(const struct team *team, int rank, char text[RANK_TEXT_BYTES]);
