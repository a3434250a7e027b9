/* Runs a random program on one rank, in step with the model. */
#include "faults/program.h"
#include <string.h>

void player_open(struct player *player, struct rank *rank, uint64_t seed)
{
    *player = (struct player){.rank = rank, .buffer = buffer_alloc(rank, BUFFER_PLAIN, sizeof(memory_words))};
    model_open(&player->model, rank->nranks, seed);
    memcpy(player->buffer.host, player->model.memory[rank->rank], sizeof(memory_words));
    buffer_upload(rank, &player->buffer, sizeof(memory_words));
    MUST(rank, rank_wait(rank));
    player->comms[0] = rank->comm;
    rank->comm = NULL;
}

void player_close(struct player *player, bool abort)
{
    rank_doing(player->rank, "%s its communicators", abort ? "aborting" : "destroying");
    for (int layout = 0; layout < LAYOUTS; layout++)
        MUST(player->rank, (abort ? ncclCommAbort : ncclCommDestroy)(atomic_exchange(&player->comms[layout], NULL)));
    rank_doing(player->rank, "waiting for its stream to drain");
    rank_wait(player->rank);
    model_close(&player->model);
}

/* The communicator and the buffers of one action. */
struct place {
    ncclComm_t comm;
    tuttiStream_t stream;
    int size, self;
    uint32_t *in, *out;
};

static ncclResult_t issue_collective(const struct action *action, const struct place *p)
{
    int root = (int)(action->root % p->size);
    switch (action->kind) {
    case DO_ALL_REDUCE:
        return ncclAllReduce(p->in, p->out, action->count, ncclUint32, action->op, p->comm, p->stream);
    case DO_REDUCE:
        return ncclReduce(p->in, p->out, action->count, ncclUint32, action->op, root, p->comm, p->stream);
    case DO_REDUCE_SCATTER:
        return ncclReduceScatter(p->in, p->out, action->count, ncclUint32, action->op, p->comm, p->stream);
    case DO_ALL_GATHER:
        return ncclAllGather(p->in, p->out, action->count, ncclUint32, p->comm, p->stream);
    case DO_BROADCAST:
        return ncclBroadcast(p->in, p->out, action->count, ncclUint32, root, p->comm, p->stream);
    case DO_GATHER:
        return ncclGather(p->in, p->out, action->count, ncclUint32, root, p->comm, p->stream);
    case DO_SCATTER:
        return ncclScatter(p->in, p->out, action->count, ncclUint32, root, p->comm, p->stream);
    case DO_ALL_TO_ALL:
        return ncclAlltoAll(p->in, p->out, action->count, ncclUint32, p->comm, p->stream);
    default:
        return tuttiBarrier(p->comm, p->stream);
    }
}

/* All ranks take the messages in one order, which cannot deadlock even outside a group. */
static ncclResult_t issue_transfers(const struct action *action, const struct place *p)
{
    for (int i = 0; i < action->nmessages; i++) {
        const struct message *message = &action->messages[i];
        int from = (int)(message->from % p->size), to = (int)(message->to % p->size);
        ncclResult_t result = ncclGroupStart();
        if (p->self == from)
            result = ncclSend(p->in + message_offset(i), message->count, ncclUint32, to, p->comm, p->stream);
        if (p->self == to && result == ncclSuccess)
            result = ncclRecv(p->out + message_offset(i), message->count, ncclUint32, from, p->comm, p->stream);
        ncclResult_t ended = ncclGroupEnd();
        TRY(result ?: ended);
    }
    return ncclSuccess;
}

/* Changes one argument, without leaving the slots. False if this action gives the rank no way to differ. */
static bool deviate(struct action *action, const struct place *p, uint64_t choice)
{
    for (int i = 0; i < action->nmessages; i++) {
        struct message *message = &action->messages[i];
        if ((message->from % p->size == (unsigned)p->self) != (message->to % p->size == (unsigned)p->self)) {
            message->count = message->count > 0 && choice % 2 ? message->count / 2 : message->count + 1;
            return true;
        }
    }
    if (action->kind == DO_TRANSFERS || p->size == 1)
        return false;
    bool rooted = action->kind == DO_REDUCE || (action->kind >= DO_BROADCAST && action->kind <= DO_SCATTER);
    if (choice % 4 == 0 && rooted)
        action->root = action->root % p->size + 1;
    else if (choice % 4 == 1 && action->kind <= DO_REDUCE_SCATTER)
        action->op = ncclMin;
    else if (choice % 4 == 2 || action->kind == DO_BARRIER)
        action->kind = action->kind == DO_ALL_REDUCE ? DO_BROADCAST : DO_ALL_REDUCE;
    else
        action->count = action->count > 0 && choice / 4 % 2 ? action->count / 16 : action->count + 1;
    return true;
}

static ncclResult_t issue(struct player *player, struct action action, int slot)
{
    const struct model *model = &player->model;
    int rank = player->rank->rank, bank = (model->steps_done - 1) % 2, members[PROGRAM_RANKS];
    memory_words *memory = (memory_words *)player->buffer.device;
    struct place place = {player->comms[action.layout],
                          player->rank->stream,
                          model_members(model, action.layout, rank, members),
                          model->layouts[action.layout].index[rank],
                          (*memory)[bank][action.source] + input_offset(rank),
                          (*memory)[!bank][slot]};
    if (place.size == 0)
        return ncclSuccess;
    if (player->deviates && !player->deviated_on && deviate(&action, &place, hash_mix(model->random, slot)))
        player->deviated_on = place.comm;
    return action.kind == DO_TRANSFERS ? issue_transfers(&action, &place) : issue_collective(&action, &place);
}

static ncclResult_t wait_for_all(struct player *player)
{
    ncclResult_t result = rank_wait(player->rank);
    for (int layout = 0; layout < LAYOUTS && result == ncclSuccess; layout++) {
        ncclComm_t comm = player->comms[layout];
        if (comm || layout == 0)
            TRY(ncclCommGetAsyncError(comm, &result));
    }
    return result;
}

static ncclResult_t check(struct player *player)
{
    const struct rank *rank = player->rank;
    buffer_download(rank, &player->buffer, sizeof(memory_words));
    TRY(wait_for_all(player));
    const uint32_t *got = (uint32_t *)player->buffer.host, *wanted = (uint32_t *)player->model.memory[rank->rank];
    if (player->deviated_on || memcmp(got, wanted, sizeof(memory_words)) == 0)
        return ncclSuccess;
    size_t at = 0;
    while (got[at] == wanted[at])
        at++;
    rank_fail(rank, __FILE__, __LINE__, "WRONG RESULT with no error: word %zu of slot %zu is %u, not %u",
              at % SLOT_WORDS, at / SLOT_WORDS % SLOTS, got[at], wanted[at]);
}

static ncclResult_t split(struct player *player, const struct step *step)
{
    int rank = player->rank->rank, members[PROGRAM_RANKS], size = 0, index = 0;
    TRY(wait_for_all(player));
    TRY(ncclCommDestroy(atomic_exchange(&player->comms[step->split], NULL)));
    if (model_members(&player->model, step->parent, rank, members) == 0)
        return ncclSuccess;
    ncclComm_t child = NULL;
    ncclResult_t result = ncclCommSplit(player->comms[step->parent], step->color[rank], step->key[rank], &child, NULL);
    player->comms[step->split] = child;
    TRY(result);
    if (child)
        TRY(ncclCommCount(child, &size) ?: ncclCommUserRank(child, &index));
    REQUIRE(player->rank,
            size == model_members(&player->model, step->split, rank, members) && (!child || members[index] == rank),
            "a split made it rank %d of %d", index, size);
    return ncclSuccess;
}

ncclResult_t player_step(struct player *player, bool last)
{
    struct step step = model_invent(&player->model);
    model_apply(&player->model, &step);
    if (player->dawdles && step.sleeper == player->rank->rank)
        sleep_seconds(step.dawdling);
    rank_doing(player->rank, "in the split of step %d", player->model.steps_done);
    if (step.split)
        TRY(split(player, &step));

    rank_doing(player->rank, "in step %d", player->model.steps_done);
    ncclResult_t result = step.grouped ? ncclGroupStart() : ncclSuccess;
    for (int slot = 0; slot < step.nactions && result == ncclSuccess; slot++)
        result = issue(player, step.actions[slot], slot);
    ncclResult_t ended = step.grouped ? ncclGroupEnd() : ncclSuccess;
    TRY(result ?: ended);
    /* On a stream, later calls would carry a failed call's data into communicators that have not failed. */
    return step.checked || last || player->cautious ? check(player) : ncclSuccess;
}
