/* What takes the checker's place in the usual stand-ins. */
#include "../standin.h"

const bool ordering_is_checked = false;

void ordering_enter(struct stream *stream, const struct work *work)
{
    (void)stream, (void)work;
}

void ordering_end(struct stream *stream, const struct work *work)
{
    (void)stream, (void)work;
}

struct clock *ordering_record(struct stream *stream)
{
    (void)stream;
    return NULL;
}

void ordering_await(struct stream *stream, const struct clock *recorded)
{
    (void)stream, (void)recorded;
}
