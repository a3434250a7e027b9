#include "gpu/registration.h"
#include "gpu/rank.h"
#include "mem/allocation.h"
#include "mem/window_state.h"
#include <stdlib.h>
#include <unistd.h>

_Static_assert(MAX_WINDOWS + GPU_MAX_RANKS * LOANS_EACH == GPU_MAX_WINDOWS && (int)LOAN_RANKS == GPU_MAX_RANKS,
               "the kernel has a view for each window and each loan");

#define LOAN_KEY(serial) ((uint64_t)'L' << 48 | (serial))

struct loan {
    _Atomic uint64_t allocation; /* its id, or 0 once it is deregistered */
    char *base;
    _Atomic int registrations;
    _Atomic uint64_t serial;    /* 0 if the loan is free */
    _Atomic uint64_t last_call; /* that may use it; UINT64_MAX while it is registered */
};

struct borrowed {
    uint64_t serial;
    void *address; /* NULL if it is this rank's own, or could not be mapped */
    size_t bytes;
};

struct loans {
    struct window_mapper *mapper;
    pthread_mutex_t lock; /* gpu_deregister does not wait for it, since its holder may be waiting for a peer */
    uint64_t serials;
    _Atomic uint64_t seen; /* the news that this rank has caught up with */
    _Atomic int ending;    /* loans that are deregistered, and not yet free */
    void *stream;
    struct loan own[LOANS_EACH];
    struct borrowed borrowed[][LOANS_EACH]; /* by rank */
};

static struct loan_seat *seat_of(const struct gpu_rank *rank, int owner)
{
    return &window_seat_of(rank->windows, owner)->loans;
}

ncclResult_t loans_open(struct gpu_rank *rank)
{
    if (rank->proxy || rank->reach == REACH_ALL || !rank->windows || !rank->windows->seats || !rank->windows->mapper)
        return ncclSuccess;
    rank->loans = calloc(1, sizeof *rank->loans + rank->team->nranks * sizeof *rank->loans->borrowed);
    if (!rank->loans)
        return fail_errno("cannot allocate a table of registrations");
    rank->loans->mapper = rank->windows->mapper;
    pthread_mutex_init(&rank->loans->lock, NULL);
    return ncclSuccess;
}

static void give_back(struct window_mapper *mapper, struct borrowed *borrowed)
{
    if (borrowed->address) {
        mapper->unmap(mapper, borrowed->address, borrowed->bytes);
        mapper->unreserve(mapper, borrowed->address, borrowed->bytes);
    }
    *borrowed = (struct borrowed){0};
}

void loans_close(struct gpu_rank *rank)
{
    struct loans *loans = rank->loans;
    if (!loans)
        return;
    for (int owner = 0; owner < rank->windows->nlocal; owner++)
        for (int i = 0; i < LOANS_EACH; i++)
            if (loans->borrowed[owner][i].address)
                give_back(loans->mapper, &loans->borrowed[owner][i]);
    runtime_stream_destroy(&rank->gpu, loans->stream);
    free(loans);
    rank->loans = NULL;
}

/* Maps nothing if the loan has ended meanwhile. */
static ncclResult_t map_loan(struct gpu_rank *rank, int owner, int i, struct borrowed *borrowed)
{
    struct window_mapper *mapper = rank->loans->mapper;
    struct loan_seat *mine = seat_of(rank, rank->team->rank), *theirs = seat_of(rank, owner);
    int descriptor = -1;
    /* Either the owner sees that this rank is fetching, and keeps its offer, or this rank sees that the loan has ended.
     */
    mine->fetching = true;
    borrowed->bytes = theirs->bytes[i];
    ncclResult_t result = theirs->lent[i] == borrowed->serial
                              ? team_fetch_fd(rank->team, owner, LOAN_KEY(borrowed->serial), &descriptor)
                              : ncclSuccess;
    mine->fetching = false;
    if (result != ncclSuccess || descriptor < 0)
        return result;

    void *address;
    if ((result = mapper->reserve(mapper, borrowed->bytes, &address)) == ncclSuccess) {
        if ((result = mapper->map(mapper, address, borrowed->bytes, descriptor)) == ncclSuccess)
            borrowed->address = address;
        else
            mapper->unreserve(mapper, address, borrowed->bytes);
    }
    close(descriptor);
    return result;
}

/* The view is written now, not in stream order: a kernel that this rank has already enqueued may come to need it. */
static ncclResult_t borrow(struct gpu_rank *rank, int owner, int i, struct borrowed *borrowed)
{
    struct loans *loans = rank->loans;
    int me = rank->team->rank;
    if (owner != me)
        TRY(map_loan(rank, owner, i, borrowed));
    struct window_view view = {owner == me ? loans->own[i].base : borrowed->address};
    if (!view.base)
        return ncclSuccess;
    if (!loans->stream)
        TRY(runtime_stream_create(&rank->gpu, &loans->stream));
    TRY(runtime_copy(&rank->gpu, &rank_arena(rank, me)->windows[MAX_WINDOWS + owner * LOANS_EACH + i], &view,
                     sizeof view, loans->stream));
    TRY(runtime_stream_synchronize(&rank->gpu, loans->stream));
    seat_of(rank, me)->borrowed[owner][i] = borrowed->serial;
    return ncclSuccess;
}

static bool anyone_fetching(const struct gpu_rank *rank)
{
    for (int peer = 0; peer < rank->team->nranks; peer++)
        if (seat_of(rank, peer)->fetching)
            return true;
    return false;
}

/* A peer that asked a departed rank for a descriptor would fail the team. */
void loans_retract(struct gpu_rank *rank)
{
    if (!rank->loans || !rank->loans->serials || rank->team->failure)
        return;
    for (int i = 0; i < LOANS_EACH; i++)
        seat_of(rank, rank->team->rank)->lent[i] = 0;
    seat_of(rank, 0)->news++;
    for (uint64_t since = now_ns(); anyone_fetching(rank) && now_ns() - since < SECOND;)
        usleep(100);
}

/* Once the owner's call has ended, no peer is using its buffers. */
static void end_loans(struct gpu_rank *rank)
{
    struct loans *loans = rank->loans;
    struct team *team = rank->team;
    team_tick(team);
    for (int i = 0; i < LOANS_EACH && !team->failure; i++) {
        struct loan *loan = &loans->own[i];
        if (!loan->serial || team->recorder->completed < loan->last_call)
            continue;
        if (atomic_exchange(&seat_of(rank, team->rank)->lent[i], 0))
            seat_of(rank, 0)->news++;
        if (anyone_fetching(rank))
            continue;
        team_withdraw_fd(team, LOAN_KEY(loan->serial));
        loan->serial = 0;
        loans->ending--;
    }
}

/* A loan that cannot be mapped is never acknowledged, and so its owner goes on staging it. */
static void follow_loans(struct gpu_rank *rank)
{
    struct loans *loans = rank->loans;
    GPU_VISIT(&rank->gpu);
    uint64_t news = seat_of(rank, 0)->news;
    for (int owner = 0; owner < rank->team->nranks && visit.result == ncclSuccess; owner++) {
        for (int i = 0; i < LOANS_EACH; i++) {
            struct borrowed *borrowed = &loans->borrowed[owner][i];
            uint64_t serial = seat_of(rank, owner)->lent[i];
            if (serial == borrowed->serial)
                continue;
            give_back(loans->mapper, borrowed);
            if ((borrowed->serial = serial))
                borrow(rank, owner, i, borrowed);
        }
    }
    loans->seen = news;
}

void loans_update(struct gpu_rank *rank)
{
    struct loans *loans = rank->loans;
    if (!loans || (loans->seen == seat_of(rank, 0)->news && !loans->ending))
        return;
    pthread_mutex_lock(&loans->lock);
    if (loans->ending)
        end_loans(rank);
    if (loans->seen != seat_of(rank, 0)->news)
        follow_loans(rank);
    pthread_mutex_unlock(&loans->lock);
}

static int loan_of(const struct loans *loans, const struct allocation *allocation)
{
    for (int i = 0; i < LOANS_EACH; i++)
        if (loans->own[i].allocation == allocation->id)
            return i;
    return -1;
}

int loans_find(const struct gpu_rank *rank, const void *address, size_t bytes, size_t *offset)
{
    struct allocation found;
    int me = rank->team->rank;
    int i =
        rank->loans && rank->loans->seen && allocation_find(address, bytes, &found) ? loan_of(rank->loans, &found) : -1;
    for (int peer = 0; peer < rank->team->nranks && i >= 0; peer++)
        if (seat_of(rank, peer)->borrowed[me][i] != rank->loans->own[i].serial)
            return -1;
    if (i < 0)
        return -1;
    *offset = (const char *)address - found.base;
    return MAX_WINDOWS + me * LOANS_EACH + i;
}

static ncclResult_t lend(struct gpu_rank *rank, const struct allocation *allocation, void **handle)
{
    struct loans *loans = rank->loans;
    int i = loan_of(loans, allocation);
    if (i >= 0) {
        loans->own[i].registrations++;
        *handle = &loans->own[i];
        return ncclSuccess;
    }
    if (loans->ending)
        end_loans(rank);
    for (i = 0; i < LOANS_EACH && loans->own[i].serial;)
        i++;
    if (i == LOANS_EACH)
        return ncclSuccess;

    struct window_piece piece;
    struct loan *loan = &loans->own[i];
    struct loan_seat *seat = seat_of(rank, rank->team->rank);
    TRY(loans->mapper->share(loans->mapper, allocation->base, allocation->bytes, &piece));
    ncclResult_t result = team_offer_fd(rank->team, LOAN_KEY(++loans->serials), piece.descriptor);
    close(piece.descriptor);
    TRY(result);
    loan->base = allocation->base;
    loan->registrations = 1;
    loan->last_call = UINT64_MAX;
    loan->serial = loans->serials;
    loan->allocation = allocation->id;
    seat->bytes[i] = piece.bytes;
    seat->lent[i] = loan->serial;
    seat_of(rank, 0)->news++;
    *handle = loan;
    return ncclSuccess;
}

ncclResult_t gpu_register(struct gpu_rank *rank, void *buffer, size_t bytes, void **handle)
{
    struct allocation found;
    *handle = NULL;
    if (!rank->loans || !allocation_find(buffer, bytes, &found) || found.device != rank->gpu.kind)
        return ncclSuccess;
    pthread_mutex_lock(&rank->loans->lock);
    ncclResult_t result = lend(rank, &found, handle);
    pthread_mutex_unlock(&rank->loans->lock);
    return result;
}

bool gpu_deregister(struct gpu_rank *rank, void *handle)
{
    struct loans *loans = rank->loans;
    struct loan *loan = NULL;
    for (int i = 0; loans && i < LOANS_EACH; i++)
        loan = handle == &loans->own[i] && loans->own[i].registrations > 0 ? handle : loan;
    if (!loan || --loan->registrations > 0)
        return loan != NULL;
    /* First, so that any call that still finds the loan is among those counted here. */
    loan->allocation = 0;
    loan->last_call = rank->team->recorder->issued;
    loans->ending++;
    if (pthread_mutex_trylock(&loans->lock) == 0) {
        end_loans(rank);
        pthread_mutex_unlock(&loans->lock);
    }
    return true;
}
