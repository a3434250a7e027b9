#include "bootstrap/wire.h"

static const size_t head_bytes[FRAME_TYPES] = {
    [FRAME_JOIN] = sizeof(struct join_request),
    [FRAME_WAIT_THERE] = sizeof(struct peer_info),
    [FRAME_LATE] = sizeof(int32_t),
    [FRAME_TABLE] = sizeof(uint64_t),
    [FRAME_FAILURE] = sizeof(int32_t),
    [FRAME_ALLGATHER] = sizeof(struct allgather_head),
    [FRAME_NEWS] = sizeof(struct news_head),
};

static bool is_rank(int64_t rank, int64_t nranks)
{
    return rank >= 0 && rank < nranks;
}

static bool has_text(const struct frame *frame, size_t most)
{
    return frame->size && frame->size <= most && strnlen(frame->body, frame->size) == frame->size - 1;
}

static bool peer_info_is_sound(const struct peer_info *peer_info, int64_t nranks)
{
    return peer_info->ticket && is_rank(peer_info->rank, nranks) && peer_info->device <= DEVICE_HIP &&
           memchr(peer_info->hostname, 0, sizeof peer_info->hostname);
}

static bool table_is_sound(const struct frame *frame, int nranks)
{
    const struct peer_info *peer_infos = frame->body;
    if (frame->size != nranks * sizeof *peer_infos)
        return false;
    for (int rank = 0; rank < nranks; rank++)
        if (!peer_info_is_sound(&peer_infos[rank], nranks) || peer_infos[rank].rank != rank)
            return false;
    return true;
}

static bool news_is_sound(const struct frame *frame, int nranks)
{
    const struct news_head *news = &frame->news;
    if (!is_rank(news->origin, nranks) || (news->to != EVERYONE && !is_rank(news->to, nranks)))
        return false;
    if (news->sequence == 0 && (news->kind != NEWS_NOTE || news->to == EVERYONE))
        return false;
    if (news->kind == NEWS_NOTE)
        return frame->size && frame->size <= TEAM_NOTE_BYTES;
    if (news->kind == NEWS_CAUSE_OF_LEAVING)
        return has_text(frame, ERROR_TEXT_BYTES);
    if (news->kind == NEWS_CHILD_FAILED)
        return frame->size == sizeof(struct child_failure);
    const struct loss *loss = frame->body;
    if (news->kind == NEWS_LOSS)
        return frame->size == sizeof *loss && is_rank(loss->rank, nranks) && loss->standing != STANDING_PRESENT &&
               loss->standing < STANDINGS;
    if (news->kind == NEWS_VOTE)
        return frame->size == sizeof(struct vote) && ((const struct vote *)frame->body)->stage < VOTE_STAGES;
    return news->kind < NEWS_KINDS && frame->size == (news->kind == NEWS_LEFT ? 0 : sizeof(uint64_t));
}

bool frame_parse(uint32_t type, const void *bytes, size_t size, int nranks, struct frame *frame)
{
    if (type == 0 || type >= FRAME_TYPES || size < head_bytes[type])
        return false;
    size_t head = head_bytes[type];
    *frame = (struct frame){.type = type, .body = (const char *)bytes + head, .size = size - head};
    memcpy(&frame->request, bytes, head);
    switch (frame->type) {
    case FRAME_JOIN:
        return frame->request.nranks <= MAX_RANKS && peer_info_is_sound(&frame->peer_info, frame->request.nranks) &&
               has_text(frame, SETTINGS_AGREED_BYTES + TEAM_NAME_BYTES);
    case FRAME_WAIT_HERE:
        return has_text(frame, RANK_TEXT_BYTES);
    case FRAME_WAIT_THERE:
        return peer_info_is_sound(&frame->peer_info, nranks) && frame->size == 0;
    case FRAME_LATE:
        return is_rank(frame->rank, nranks) && has_text(frame, ERROR_TEXT_BYTES);
    case FRAME_TABLE:
        return table_is_sound(frame, nranks);
    case FRAME_FAILURE:
        return frame->code > ncclSuccess && frame->code < ncclNumResults && frame->code != ncclInProgress &&
               has_text(frame, ERROR_TEXT_BYTES);
    case FRAME_NEWS:
        return news_is_sound(frame, nranks);
    default:
        return true;
    }
}

bool frame_send(struct connection *connection, const struct frame *frame)
{
    return connection_send(connection, frame->type, &frame->request, head_bytes[frame->type], frame->body, frame->size);
}

bool frame_send_all(struct connections *list, const struct frame *frame)
{
    bool sent = true;
    for (struct connection *connection = LIST_FIRST(list); connection; connection = LIST_NEXT(connection, sibling))
        sent &= frame_send(connection, frame);
    return sent;
}

struct frame frame_with_text(enum frame_type type, int32_t number, const char *text)
{
    return (struct frame){.type = type, .code = number, .body = text, .size = strlen(text) + 1};
}

const char *peer_info_describe(const struct peer_info *peer_info, char text[RANK_TEXT_BYTES])
{
    snprintf(text, RANK_TEXT_BYTES, "rank %d (%s, pid %d)",
             (int)((unsigned)peer_info->rank + (unsigned)peer_info->renumbering), peer_info->hostname, peer_info->pid);
    return text;
}
