/* `tutti plan`: shows the schedule that a call would follow, from the library's own selector and generators. */
#include "bootstrap/team.h"
#include "commands.h"
#include "common/tool.h"
#include "plan/selector.h"
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char usage[] =
    "Usage: tutti plan COLLECTIVE --ranks N [OPTIONS]\n\n"
    "Prints the schedule that a float32 call would follow between hosts, and the alternatives. Nothing runs, so the\n"
    "times are predictions. It reads TUTTI_ALGO, NCCL_ALGO, TUTTI_ALLGATHER_RADIX and TUTTI_REPRODUCIBLE.\n"
    "COLLECTIVE is allreduce, allgather, reducescatter, broadcast, reduce, alltoall, gather, scatter or barrier.\n\n"
    "  -n, --ranks N          how many ranks\n"
    "  -b, --bytes SIZE       the call's largest buffer, such as all that is gathered (default 1M)\n"
    "      --hosts H          fill H hosts in rank order, as evenly as possible (default: a host for each rank)\n"
    "      --algorithm NAME   as TUTTI_ALGO\n"
    "      --network NAME     tcp or rdma (default tcp)\n"
    "      --rank R           whose rounds and bytes to show (default 0, which is also the root)\n";

enum { ROUNDS_SHOWN = 24 };

struct request {
    enum call_kind kind;
    int nranks, nhosts, rank;
    size_t bytes;
    enum medium network;
    struct settings settings;
};

static enum medium parse_network(const char *text)
{
    for (enum medium medium = MEDIUM_TCP; medium <= MEDIUM_RDMA; medium++)
        if (!strcasecmp(text, medium_models[medium].name))
            return medium;
    die_usage("--network is \"%s\", not tcp or rdma", text);
}

static void parse_request(int argc, char **argv, struct request *request)
{
    static const struct option options[] = {
        {"ranks", required_argument, NULL, 'n'},   {"bytes", required_argument, NULL, 'b'},
        {"hosts", required_argument, NULL, 'H'},   {"algorithm", required_argument, NULL, 'a'},
        {"network", required_argument, NULL, 'N'}, {"rank", required_argument, NULL, 'r'},
        {"help", no_argument, NULL, 'h'},          {0}};
    *request = (struct request){.bytes = MIB, .network = MEDIUM_TCP};
    must(settings_load(&request->settings));
    for (int option; (option = getopt_long(argc, argv, "n:b:h", options, NULL)) != -1;) {
        switch (option) {
        case 'n':
            request->nranks = (int)parse_integer("--ranks", optarg, 1, MAX_RANKS);
            break;
        case 'b':
            request->bytes = parse_bytes("--bytes", optarg);
            if (request->bytes > KIB * GIB)
                die_usage("--bytes is \"%s\", which is more than 1024G", optarg);
            break;
        case 'H':
            request->nhosts = (int)parse_integer("--hosts", optarg, 1, MAX_RANKS);
            break;
        case 'a':
            if (snprintf(request->settings.algorithm, sizeof(setting_TEXT), "%s", optarg) >= (int)sizeof(setting_TEXT))
                die_usage("--algorithm is too long");
            break;
        case 'N':
            request->network = parse_network(optarg);
            break;
        case 'r':
            request->rank = (int)parse_integer("--rank", optarg, 0, MAX_RANKS - 1);
            break;
        default:
            fputs(usage, option == 'h' ? stdout : stderr);
            exit(option == 'h' ? 0 : EXIT_USAGE);
        }
    }
    if (optind != argc - 1 || !request->nranks)
        die_usage("name one collective and the number of ranks, as in `tutti plan allgather --ranks 96`");
    if (!kind_from_name(argv[optind], &request->kind))
        die_usage("\"%s\" is not a collective. `tutti plan --help` lists them", argv[optind]);
    request->nhosts = request->nhosts ? request->nhosts : request->nranks;
    if (request->nhosts > request->nranks)
        die_usage("%d ranks cannot fill %d hosts", request->nranks, request->nhosts);
    if (request->rank >= request->nranks)
        die_usage("there is no rank %d among %d", request->rank, request->nranks);
}

static void print_transfers(const char *label, const struct transfer *transfers, int count)
{
    for (int i = 0; i < count; i++)
        printf("%s%d", i ? "," : label, transfers[i].peer);
    long chunks = 0;
    for (int i = 0; i < count; i++)
        chunks += transfers[i].span.count;
    if (count)
        printf(" (%ld chunk%s)", chunks, chunks == 1 ? "" : "s");
}

static void print_rounds(const struct plan *plan, int rank)
{
    printf("\nrounds of rank %d:\n", rank);
    for (int k = 0, shown = 0; k < plan->nrounds; k++) {
        struct round round;
        plan_round(plan, &(struct role){rank}, k, &round);
        if (round_is_idle(&round))
            continue;
        if (shown++ == ROUNDS_SHOWN) {
            printf("  and so on, to round %d\n", plan->nrounds);
            break;
        }
        printf("  %d:", k + 1);
        print_transfers(" send to ", round.sends, round.nsends);
        print_transfers(" receive from ", round.recvs, round.nrecvs);
        if (round.reduce.nsources)
            printf(" reduce %d sources", round.reduce.nsources);
        puts(round.ncopies ? " copy" : "");
    }
}

static void print_choice(const struct request *request, const struct selector *selector, const struct plan *plan,
                         size_t bytes)
{
    char text[PLAN_TEXT_BYTES];
    struct cut cut = plan_cut(plan, bytes, false);
    struct cost_terms terms = plan_cost_terms(plan);
    struct volume volume = plan_volume(plan, &(struct role){request->rank}, bytes);
    printf("algorithm: %s\n", algorithm_name(plan->algorithm));
    printf("schedule: %s\n",
           plan->algorithm == ALGORITHM_RADIX ? radices_text(&plan->radices, text) : plan_describe(plan, text));
    printf("rounds: %d\n", plan->nrounds);
    printf("segments: %zu\n", cut.nsegments);
    printf("bytes sent by rank %d: %" PRIu64 ", in %" PRIu64 " messages\n", request->rank, volume.bytes,
           volume.messages);
    printf("predicted time: %.1f us (a prediction from the %s model, not a measurement)\n",
           (double)plan_predict_ns(plan, &terms, &selector->fabric, bytes) / MICROSECOND,
           medium_models[selector->fabric.medium[request->nhosts > 1 ? BETWEEN_HOSTS : WITHIN_HOST]].name);
    if (request->nhosts == 1 && !selector_is_forced(selector, plan->kind) && !request->settings.shm_disable)
        puts(
            "Ranks on one host follow this plan only if an algorithm is forced; otherwise they share memory directly.");
    print_rounds(plan, request->rank);
}

static void print_alternatives(const struct request *request, struct selector *selector, const struct plan *chosen,
                               size_t bytes)
{
    struct candidates *candidates;
    must(selector_candidates(selector, request->kind, &candidates));
    printf("\nalternatives:\n  %8s %9s %14s %14s  %s\n", "rounds", "segments", "bytes sent", "predicted us", "plan");
    for (int i = 0; i < candidates->table.count; i++) {
        const struct plan *plan = &candidates->table.plans[i];
        char text[PLAN_TEXT_BYTES];
        if (plan != chosen && plan_suits(plan, bytes))
            printf("  %8d %9zu %14" PRIu64 " %14.1f  %s%s\n", plan->nrounds, plan_cut(plan, bytes, false).nsegments,
                   plan_volume(plan, &(struct role){request->rank}, bytes).bytes,
                   (double)plan_predict_ns(plan, &candidates->terms[i], &selector->fabric, bytes) / MICROSECOND,
                   plan_describe(plan, text), plan->on_request ? " (only on request)" : "");
    }
}

int plan_command(int argc, char **argv)
{
    struct request request;
    parse_request(argc, argv, &request);
    int *hosts = allocate(request.nranks, sizeof *hosts);
    for (int rank = 0; rank < request.nranks; rank++)
        hosts[rank] = (int)((long)rank * request.nhosts / request.nranks);
    struct selector selector;
    struct fabric fabric = {{request.settings.shm_disable ? request.network : MEDIUM_MEMORY, request.network}};
    must(selector_open(&selector, &request.settings, request.nranks, hosts, fabric));
    free(hosts);

    struct call call = {.kind = request.kind, .type = ELEMENT_FLOAT32};
    size_t chunks = kind_is_sliced(call.kind) ? 1 : request.nranks;
    call.count = call.kind == CALL_BARRIER ? 0 : divide_up(request.bytes, chunks * element_bytes(call.type));
    /* Rounding up to whole elements must not change the radices. */
    call.count -= request.bytes < PRIME_RADICES_FROM && chunks * call_bytes(&call) >= PRIME_RADICES_FROM;
    printf("%s of %zu bytes, on %d ranks and %d hosts\n", kind_name(call.kind), chunks * call_bytes(&call),
           request.nranks, request.nhosts);
    if (request.nranks == 1 || call_is_empty(&call)) {
        puts("schedule: none, since nothing moves between ranks\nrounds: 0");
    } else {
        const struct plan *plan;
        must(selector_choose(&selector, &call, &plan));
        print_choice(&request, &selector, plan, call_bytes(&call));
        print_alternatives(&request, &selector, plan, call_bytes(&call));
    }
    selector_close(&selector);
    return 0;
}
