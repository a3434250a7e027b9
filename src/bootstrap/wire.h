/* The frames that ranks and bootstrap roots send each other. Any change here needs a new PROTOCOL_VERSION. */
#pragma once

#include "bootstrap/agreement.h"
#include "bootstrap/oob/connection.h"
#include "bootstrap/team.h"

/* Why a connection was made: hello.purpose. */
enum purpose {
    PURPOSE_RENDEZVOUS,
    PURPOSE_WAIT,       /* for the table, behind a rank that came earlier */
    PURPOSE_GRAPH,      /* to rank + 2^k */
    PURPOSE_REPAIR,     /* to the next rank that has not gone */
    PURPOSE_LINK,       /* raw, as are all from here on; hello.argument is the lane */
    PURPOSE_DESCRIPTOR, /* raw; hello.argument is the key */
};

/* Each has a head of fixed size, and perhaps a body. */
enum frame_type {
    FRAME_JOIN = 1,   /* struct join_request; the settings that must agree */
    FRAME_WAIT_HERE,  /* no head; who holds the root */
    FRAME_WAIT_THERE, /* struct peer_info */
    FRAME_LATE,       /* int32_t, the rank that is to print it; a text */
    FRAME_TABLE,      /* uint64_t, the job; a peer_info for each rank */
    FRAME_FAILURE,    /* int32_t, the code; a text */
    FRAME_ALLGATHER,  /* struct allgather_head; blocks */
    FRAME_NEWS,       /* struct news_head; a note, a child's failure, a loss, a vote, or a set-up step's number */
    FRAME_TYPES
};

enum { PROCESSOR_WORDS = 8 };

struct peer_info {
    uint64_t ticket; /* never 0 */
    uint64_t machine, process, host;
    uint64_t processors[PROCESSOR_WORDS]; /* the affinity mask, folded */
    struct endpoint endpoint;
    int64_t renumbering; /* added to the rank in errors: see team_known_as */
    int32_t rank, pid;
    uint32_t device, has_rdma;
    char hostname[64];
};

struct join_request {
    struct peer_info peer_info;
    int64_t nranks;
    uint64_t warn_after, timeout;
};

struct allgather_head {
    uint64_t step, round;
};

enum news_kind {
    NEWS_NOTE,
    NEWS_LEFT,
    NEWS_ROLL_CALL,
    NEWS_PRESENT,
    NEWS_CHILD_FAILED,
    NEWS_LOSS,
    NEWS_VOTE,
    NEWS_CAUSE_OF_LEAVING,
    NEWS_KINDS
};

/* A rank that has gone without a word. */
struct loss {
    int32_t rank;
    uint32_t standing;
};

/* Why a rank will not come to a child of the team. */
struct child_failure {
    uint64_t salt;
    char text[ERROR_TEXT_BYTES];
};

struct news_head {
    uint64_t sequence; /* for each origin, from 1; NEWS_LEFT has the last of all, and a reply 0 */
    int32_t origin, to;
    uint64_t kind;
};

struct frame {
    enum frame_type type;
    union {
        struct join_request request;
        struct peer_info peer_info;
        int32_t rank, code;
        uint64_t job;
        struct allgather_head allgather;
        struct news_head news;
    };
    const void *body;
    size_t size; /* of the body, which ends with a zero if it is a text */
};

/* Checks every length, rank and enumeration in a frame, for a team of `nranks`. */
bool frame_parse(uint32_t type, const void *bytes, size_t size, int nranks, struct frame *frame);
bool frame_send(struct connection *connection, const struct frame *frame);
/* False if any of them ran out of memory. */
bool frame_send_all(struct connections *list, const struct frame *frame);
struct frame frame_with_text(enum frame_type type, int32_t number, const char *text);

const char *peer_info_describe(const struct peer_info *peer_info, char text[RANK_TEXT_BYTES]);
