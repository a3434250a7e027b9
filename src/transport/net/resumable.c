/* On each new carrier, the ends tell each other how much they have received. A byte that the peer's host has confirmed
 * is safe, since a broken carrier still gives up what it holds. Until then the byte must be at hand: a short offer is
 * copied, and a long one is reported as moved when it is confirmed, unless waiting for that costs more than a copy. */
#include "transport/net/resumable.h"
#include "base/byte_queue.h"
#include "base/util.h"
#include "transport/pieces.h"

/* The end of an offer is copied at once if it is this short. Confirmations are asked for once in so many bytes. */
static const size_t COPIED_AT_ONCE = 128 * KIB, CONFIRM_EVERY = 64 * KIB, SALVAGED_AT_ONCE = 64 * KIB;
/* A parked link that holds this much unread resumes only to send, or its peer could get ever further ahead. */
static const size_t MOST_SALVAGED = 4 * MIB;
/* Only the caller's looks count as waiting, since it may be at work on other messages between them. */
enum { BYTES_COPIED_IN_ONE_LOOK = 2048, MOVES_OF_BUSY_LINK = 100 };

struct greeting {
    _Alignas(CACHE_LINE) uint64_t received; /* a whole line, for the reason of SOCKET_HEADER_PADDING */
};

enum carrier_state {
    CARRIER_PAUSED,
    CARRIER_GREETING,
    CARRIER_FLOWING,
    CARRIER_RETIRING,
    CARRIER_PARKED,
    CARRIER_BROKEN,
    CARRIER_ENDED,
};

struct resumable_link {
    struct link link;
    struct link_methods methods;
    void (*changed)(void *owner);
    void *owner;

    pthread_mutex_t lock;
    struct link *carrier;
    enum carrier_state state;
    bool is_new, was_used; /* nothing has moved on this carrier; something has since resumable_retire */
    bool stalled[2];       /* by `sending`: the last call moved nothing */
    bool is_busy;
    bool is_full;   /* it withholds its greeting: see MOST_SALVAGED */
    unsigned moves; /* since resumable_is_busy */
    char why[256];
    struct greeting greetings[2]; /* these two by `sending` */
    size_t greeted[2];

    /* Places in the outgoing stream: as far as the caller, the carrier and the peer are known to have got. */
    uint64_t reported, written, confirmed;
    uint64_t asked_at;      /* `written`, when `confirmed` was last brought up to date */
    size_t looks;           /* for which the caller has waited for a confirmation */
    struct byte_queue kept; /* the bytes before `reported` */

    uint64_t received;
    struct byte_queue salvaged; /* from earlier carriers */
};

static ncclResult_t greet(struct resumable_link *link, bool sending)
{
    size_t *greeted = &link->greeted[sending], moved = 0;
    struct iovec rest = {(char *)&link->greetings[sending] + *greeted, sizeof(struct greeting) - *greeted};
    if (rest.iov_len)
        TRY(link_move(link->carrier, sending, &rest, 1, &moved));
    *greeted += moved;
    return ncclSuccess;
}

static bool has_greeted(const struct resumable_link *link)
{
    return link->greeted[false] + link->greeted[true] == 2 * sizeof(struct greeting);
}

static ncclResult_t take(struct resumable_link *link, const struct iovec *pieces, int npieces, size_t *moved)
{
    TRY(greet(link, false));
    if (link->greeted[false] == sizeof(struct greeting))
        TRY(link_move(link->carrier, false, pieces, npieces, moved));
    link->received += *moved;
    return ncclSuccess;
}

static void confirm(struct resumable_link *link, uint64_t place)
{
    link->confirmed = MAX(link->confirmed, place);
    uint64_t needed = link->reported - MIN(link->reported, link->confirmed);
    link->kept.start = link->kept.end - MIN(queue_size(&link->kept), needed);
}

static void ask_carrier(struct resumable_link *link)
{
    confirm(link, link->written - MIN(link->written, link->carrier->methods->unconfirmed(link->carrier)));
    link->asked_at = link->written;
}

static ncclResult_t replay(struct resumable_link *link)
{
    size_t lost = link->reported - MIN(link->reported, link->written), moved = 0;
    if (lost)
        TRY(link_move(link->carrier, true, &(struct iovec){link->kept.bytes + link->kept.end - lost, lost}, 1, &moved));
    link->written += moved;
    return ncclSuccess;
}

/* How much of the offer the caller may have back. Without memory for a copy, only a later repair can fail. */
static size_t release(struct resumable_link *link, const struct iovec *pieces, int npieces, size_t offered)
{
    size_t pending = MIN(link->written - link->reported, offered);
    if (pending < offered || link->written - link->asked_at >= CONFIRM_EVERY || link->looks)
        ask_carrier(link);
    size_t safe = MIN(pending, link->confirmed - MIN(link->confirmed, link->reported)), rest = pending - safe;
    if (safe && pending < offered)
        link->looks = 0;
    if (rest > (pending == offered ? COPIED_AT_ONCE : 0) && link->looks++ < rest / BYTES_COPIED_IN_ONE_LOOK)
        return safe;
    link->looks = 0;
    struct byte_queue *kept = &link->kept;
    if (rest && queue_reserve(kept, rest))
        kept->end += pieces_copy(kept->bytes + kept->end, rest, pieces, npieces, safe, true);
    else if (rest)
        kept->start = kept->end;
    return pending;
}

static ncclResult_t give(struct resumable_link *link, const struct iovec *pieces, int npieces, size_t *moved)
{
    TRY(replay(link));
    if (link->written < link->reported)
        return ncclSuccess;
    size_t offered = pieces_bytes(pieces, npieces), skip = link->written - link->reported, sent = 0;
    struct iovec slice[MOST_PIECES];
    if (skip < offered)
        TRY(link_move(link->carrier, true, skip ? slice : pieces,
                      skip ? pieces_slice(slice, MOST_PIECES, pieces, npieces, skip, SIZE_MAX) : npieces, &sent));
    link->written += sent;
    if (link->written > link->reported)
        link->reported += *moved = release(link, pieces, npieces, offered);
    return ncclSuccess;
}

static bool breaks(struct resumable_link *link, ncclResult_t result)
{
    if (result == ncclSuccess)
        return false;
    link->state = CARRIER_BROKEN;
    snprintf(link->why, sizeof link->why, "the connection broke: %m");
    return true;
}

static ncclResult_t move(struct link *base, bool sending, const struct iovec *pieces, int npieces, size_t *moved)
{
    struct resumable_link *link = (struct resumable_link *)base;
    struct byte_queue *salvaged = &link->salvaged;
    ncclResult_t result = ncclSuccess;
    bool changed = false;
    *moved = 0;
    pthread_mutex_lock(&link->lock);
    if (!sending && queue_size(salvaged)) {
        *moved = queue_take(salvaged, pieces, npieces);
    } else if (link->state == CARRIER_FLOWING) {
        changed = breaks(link, (sending ? give : take)(link, pieces, npieces, moved));
        link->is_new &= !*moved;
        changed |= *moved && ++link->moves == MOVES_OF_BUSY_LINK && !link->is_busy;
    } else if (sending && link->confirmed > link->reported) {
        link->reported += *moved = MIN(link->confirmed - link->reported, pieces_bytes(pieces, npieces));
    } else if (link->state == CARRIER_PARKED) {
        link->state = CARRIER_BROKEN;
        changed = true;
    } else if (link->state == CARRIER_ENDED &&
               (sending || !link->carrier || take(link, pieces, npieces, moved) || !*moved)) {
        result = fail_quietly(ncclRemoteError, "%s", link->why);
    }
    if (link->is_full && (sending || queue_size(salvaged) < MOST_SALVAGED)) {
        link->is_full = false;
        changed = true;
    }
    link->stalled[sending] = !*moved;
    link->was_used = true;
    pthread_mutex_unlock(&link->lock);
    if (changed)
        link->changed(link->owner);
    return result;
}

/* Flattened, since each return that follows a system call is mispredicted. */
__attribute__((flatten)) static ncclResult_t resumable_send(struct link *link, const struct iovec *pieces, int npieces,
                                                            size_t *moved)
{
    return move(link, true, pieces, npieces, moved);
}

__attribute__((flatten)) static ncclResult_t resumable_recv(struct link *link, const struct iovec *pieces, int npieces,
                                                            size_t *moved)
{
    return move(link, false, pieces, npieces, moved);
}

static bool resumable_arm(struct link *base, bool sending, struct pollfd *event)
{
    struct resumable_link *link = (struct resumable_link *)base;
    *event = (struct pollfd){.fd = -1};
    LOCK_GUARD(&link->lock);
    bool may_sleep =
        link->state != CARRIER_ENDED && link->state != CARRIER_PARKED && (sending || !queue_size(&link->salvaged));
    if (may_sleep && link->state == CARRIER_FLOWING)
        may_sleep =
            !(sending && link->written > link->reported) && link->carrier->methods->arm(link->carrier, sending, event);
    return may_sleep;
}

static void resumable_withdraw(struct link *base, bool sending)
{
    struct resumable_link *link = (struct resumable_link *)base;
    LOCK_GUARD(&link->lock);
    link_withdraw(link->carrier, sending);
}

static void resumable_close(struct link *base)
{
    struct resumable_link *link = (struct resumable_link *)base;
    if (link->carrier)
        link->carrier->methods->close(link->carrier);
    free(link->kept.bytes);
    free(link->salvaged.bytes);
    free(link);
}

struct link *resumable_link_open(void (*changed)(void *owner), void *owner)
{
    struct resumable_link *link = aligned_alloc(CACHE_LINE, sizeof *link);
    if (link)
        *link = (struct resumable_link){
            {&link->methods},
            {NULL, resumable_send, resumable_recv, resumable_arm, resumable_close, .withdraw = resumable_withdraw},
            changed,
            owner,
            PTHREAD_MUTEX_INITIALIZER};
    return (struct link *)link;
}

bool resumable_is_broken(struct link *base)
{
    struct resumable_link *link = (struct resumable_link *)base;
    LOCK_GUARD(&link->lock);
    return link->state == CARRIER_BROKEN;
}

bool resumable_is_busy(struct link *base)
{
    struct resumable_link *link = (struct resumable_link *)base;
    LOCK_GUARD(&link->lock);
    link->is_busy = link->moves >= MOVES_OF_BUSY_LINK;
    link->moves = 0;
    return link->is_busy;
}

void resumable_pause(struct link *base)
{
    struct resumable_link *link = (struct resumable_link *)base;
    LOCK_GUARD(&link->lock);
    link->state = CARRIER_PAUSED;
}

void resumable_end(struct link *base, const char *why)
{
    struct resumable_link *link = (struct resumable_link *)base;
    LOCK_GUARD(&link->lock);
    link->state = CARRIER_ENDED;
    if (why)
        snprintf(link->why, sizeof link->why, "%s", why);
}

static ncclResult_t salvage(struct resumable_link *link, bool *has_ended)
{
    struct byte_queue *salvaged = &link->salvaged;
    for (size_t moved = 1; moved; salvaged->end += moved) {
        if (!queue_reserve(salvaged, SALVAGED_AT_ONCE))
            return fail(ncclSystemError, "out of host memory for the bytes of a broken connection");
        moved = 0;
        *has_ended = take(link, &(struct iovec){salvaged->bytes + salvaged->end, SALVAGED_AT_ONCE}, 1, &moved);
    }
    if (!queue_size(salvaged)) {
        free(salvaged->bytes);
        *salvaged = (struct byte_queue){0};
    }
    return ncclSuccess;
}

static ncclResult_t close_carrier(struct resumable_link *link)
{
    link_withdraw(link->carrier, false);
    ncclResult_t result = salvage(link, &(bool){0});
    link->carrier->methods->close(link->carrier);
    link->carrier = NULL;
    return result;
}

/* Whoever asked for a new carrier must get to use it. A sender must not get ever further ahead of its receiver. */
bool resumable_retire(struct link *base)
{
    struct resumable_link *link = (struct resumable_link *)base;
    LOCK_GUARD(&link->lock);
    bool is_idle = link->state == CARRIER_FLOWING && !link->was_used && !link->stalled[false] && !link->stalled[true] &&
                   link->written == link->reported && queue_size(&link->salvaged) < SALVAGED_AT_ONCE;
    link->was_used = false;
    struct pollfd event;
    if (!is_idle ||
        (link->is_new && link->carrier->methods->arm(link->carrier, false, &event) && poll(&event, 1, 0) <= 0))
        return false;
    link->state = CARRIER_RETIRING;
    return true;
}

ncclResult_t resumable_park(struct link *base)
{
    struct resumable_link *link = (struct resumable_link *)base;
    LOCK_GUARD(&link->lock);
    if (has_greeted(link))
        ask_carrier(link);
    ncclResult_t result = close_carrier(link);
    if (link->state != CARRIER_ENDED)
        link->state = result == ncclSuccess ? CARRIER_PARKED : CARRIER_PAUSED;
    return result;
}

ncclResult_t resumable_adopt(struct link *base, struct link *carrier)
{
    struct resumable_link *link = (struct resumable_link *)base;
    ncclResult_t result = ncclSuccess;
    LOCK_GUARD(&link->lock);
    link->is_full = !link->carrier && queue_size(&link->salvaged) >= MOST_SALVAGED && !link->stalled[true] &&
                    link->confirmed >= link->reported;
    if (link->carrier) {
        result = close_carrier(link);
    } else if (!link->methods.name) {
        link->methods.name = carrier->methods->name;
        link->methods.header_padding = carrier->methods->header_padding;
    }
    link->carrier = carrier;
    link->is_new = true;
    link->state = result == ncclSuccess ? CARRIER_GREETING : CARRIER_PAUSED;
    link->greetings[true] = (struct greeting){link->received};
    link->greeted[false] = link->greeted[true] = 0;
    return result;
}

void resumable_skip_greeting(struct link *base)
{
    struct resumable_link *link = (struct resumable_link *)base;
    link->greeted[false] = link->greeted[true] = sizeof(struct greeting);
    link->state = CARRIER_FLOWING;
}

static ncclResult_t resume(struct resumable_link *link)
{
    uint64_t place = link->greetings[false].received;
    if (place < MAX(link->confirmed, link->reported - queue_size(&link->kept)))
        return fail(ncclRemoteError, "it lacks bytes that are no longer at hand, as when a proxy has dropped them");
    link->written = link->asked_at = place;
    confirm(link, place);
    link->state = CARRIER_FLOWING;
    return ncclSuccess;
}

ncclResult_t resumable_advance(struct link *base, short *events)
{
    struct resumable_link *link = (struct resumable_link *)base;
    ncclResult_t result = ncclSuccess;
    LOCK_GUARD(&link->lock);
    *events = 0;
    if (link->is_full)
        return ncclSuccess;
    if (link->state == CARRIER_GREETING && !breaks(link, greet(link, true) ?: greet(link, false)) && has_greeted(link))
        result = resume(link);
    bool has_ended = false;
    if (link->state == CARRIER_RETIRING)
        result = salvage(link, &has_ended);
    if (has_ended)
        link->state = CARRIER_BROKEN;
    if (link->state == CARRIER_FLOWING)
        breaks(link, replay(link));
    if (link->state == CARRIER_GREETING && result == ncclSuccess)
        *events = link->greeted[true] < sizeof(struct greeting) ? POLLOUT : POLLIN;
    else if (link->state == CARRIER_RETIRING && result == ncclSuccess)
        *events = POLLIN;
    else
        *events = link->state == CARRIER_FLOWING && link->written < link->reported ? POLLOUT : 0;
    return result;
}
