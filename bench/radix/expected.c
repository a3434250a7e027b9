#include "common/tool.h"
#include "host/message.h"
#include "plan/selector.h"
#include "traffic.h"
#include <stdlib.h>

struct expectation expect_all_gather(int nranks, int rank, size_t chunk_bytes)
{
    int *hosts = allocate(nranks, sizeof *hosts);
    for (int i = 0; i < nranks; i++)
        hosts[i] = i;
    struct settings settings;
    struct selector selector;
    const struct plan *plan;
    must(settings_load(&settings));
    must(selector_open(&selector, &settings, nranks, hosts, (struct fabric){{MEDIUM_MEMORY, MEDIUM_TCP}}));
    must(selector_choose(&selector, &(struct call){CALL_ALL_GATHER, ELEMENT_UINT8, .count = chunk_bytes}, &plan));

    struct volume volume = plan_volume(plan, &(struct role){rank}, chunk_bytes);
    struct cost_terms terms = plan_cost_terms(plan);
    size_t header_bytes = sizeof(struct message_header) + SOCKET_HEADER_PADDING;
    struct expectation expectation = {
        {plan->nrounds, (long)volume.messages, volume.bytes + volume.messages * header_bytes},
        (double)plan_predict_ns(plan, &terms, &selector.fabric, chunk_bytes) / MICROSECOND};
    plan_describe(plan, expectation.schedule);
    selector_close(&selector);
    free(hosts);
    return expectation;
}
