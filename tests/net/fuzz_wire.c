/* A frame that parses is safe to use: its texts end, and its ranks exist. */
#include "bootstrap/wire.h"
#include "diag/snapshot.h"
#include "net/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct frame frame;
    char text[RANK_TEXT_BYTES];
    if (size < 8)
        return 0;
    int nranks = 1 + data[1] % 4;
    /* Diagnosis sends these inside notes. */
    free(snapshot_copy(data + 8, size - 8, nranks));
    if (!frame_parse(data[0], data + 8, size - 8, nranks, &frame))
        return 0;
    ENSURE((const uint8_t *)frame.body + frame.size == data + size);
    if (frame.type == FRAME_JOIN || frame.type == FRAME_WAIT_THERE)
        ENSURE(strlen(peer_info_describe(&frame.peer_info, text)) < sizeof text && frame.peer_info.rank >= 0);
    if (frame.type == FRAME_JOIN || frame.type == FRAME_WAIT_HERE || frame.type == FRAME_LATE ||
        frame.type == FRAME_FAILURE)
        ENSURE(strlen(frame.body) + 1 == frame.size);
    if (frame.type == FRAME_NEWS)
        ENSURE(frame.news.origin >= 0 && frame.news.origin < nranks && frame.news.to >= EVERYONE &&
               frame.news.to < nranks);
    for (int rank = 0; frame.type == FRAME_TABLE && rank < nranks; rank++)
        ENSURE(((const struct peer_info *)frame.body)[rank].rank == rank);
    return 0;
}
