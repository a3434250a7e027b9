/* `tutti plan`: shows the schedule that a call would follow, from the library's own selector and generators. */
#include "bootstrap/team.h"
#include "commands.h"
#include "common/tool.h"
#include "kernels/work.h"
#include "plan/predict.h"
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char usage[] =
    "Usage: tutti plan COLLECTIVE --ranks N [OPTIONS]\n\n"
    "Prints the schedule that a float32 call would follow, and the alternatives. Nothing runs, so the\n"
    "times are predictions. It reads TUTTI_ALGO, NCCL_ALGO, TUTTI_ALLGATHER_RADIX and TUTTI_REPRODUCIBLE.\n"
    "COLLECTIVE is allreduce, allgather, reducescatter, broadcast, reduce, alltoall, gather, scatter or barrier.\n\n"
    "  -n, --ranks N          how many ranks\n"
    "  -b, --bytes SIZE       the call's largest buffer, such as all that is gathered (default 1M)\n"
    "      --hosts H          fill H hosts in rank order, as evenly as possible (default: a host for each rank)\n"
    "      --gpus LINK        the ranks have a GPU each, and a domain's are joined by nvlink, xgmi or pcie;\n"
    "                         host is for cards with no peer access (default: the ranks use host memory)\n"
    "      --domain D         each D ranks in a row map each other's GPUs or, without --gpus, share a cache\n"
    "                         or NUMA node of the one host (default: those of a host)\n"
    "      --algorithm NAME   as TUTTI_ALGO\n"
    "      --network NAME     tcp or rdma (default tcp)\n"
    "      --rank R           whose rounds and bytes to show (default 0, which is also the root)\n";

enum { ROUNDS_SHOWN = 24 };

enum gpus { NO_GPUS, GPUS_NVLINK, GPUS_XGMI, GPUS_PCIE, GPUS_APART };

struct request {
    enum call_kind kind;
    int nranks, nhosts, rank, domain;
    enum gpus gpus;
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

static enum gpus parse_gpus(const char *text)
{
    static const char *const names[] = {[GPUS_NVLINK] = "nvlink", "xgmi", "pcie", "host"};
    for (enum gpus gpus = GPUS_NVLINK; gpus <= GPUS_APART; gpus++)
        if (!strcasecmp(text, names[gpus]))
            return gpus;
    die_usage("--gpus is \"%s\", not nvlink, xgmi, pcie or host", text);
}

static void parse_request(int argc, char **argv, struct request *request)
{
    static const struct option options[] = {
        {"ranks", required_argument, NULL, 'n'},   {"bytes", required_argument, NULL, 'b'},
        {"hosts", required_argument, NULL, 'H'},   {"algorithm", required_argument, NULL, 'a'},
        {"network", required_argument, NULL, 'N'}, {"rank", required_argument, NULL, 'r'},
        {"gpus", required_argument, NULL, 'G'},    {"domain", required_argument, NULL, 'D'},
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
        case 'G':
            request->gpus = parse_gpus(optarg);
            break;
        case 'D':
            request->domain = (int)parse_integer("--domain", optarg, 1, GPU_MAX_NEAR);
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
    if (request->domain && (request->gpus ? request->gpus == GPUS_APART : request->nhosts > 1))
        die_usage("--domain needs --gpus nvlink, xgmi or pcie, or else --hosts 1 and no GPUs");
    if (request->rank >= request->nranks)
        die_usage("there is no rank %d among %d", request->rank, request->nranks);
}

/* Describes the machines as a communicator on them would. Returns whether all ranks read each other directly. */
static bool describe_machines(const struct request *request, struct machine_shape *shape)
{
    int nranks = request->nranks, on_host = (int)divide_up(nranks, request->nhosts);
    int domain = request->gpus == GPUS_APART ? 1 : request->domain ?: MIN(on_host, GPU_MAX_NEAR);
    bool by_host = request->gpus ? domain == 1 || (request->nhosts > 1 && domain <= on_host) : !request->domain;
    for (int rank = 0; rank < nranks; rank++)
        shape->domains[rank] = by_host ? (int)((long)rank * request->nhosts / nranks) : rank / domain;
    shape->one_host = request->nhosts == 1;

    bool shares_memory = !request->settings.shm_disable;
    if (!request->gpus) {
        shape->fabric = (struct fabric){{shares_memory ? MEDIUM_MEMORY : request->network,
                                         shares_memory && shape->one_host ? MEDIUM_NUMA : request->network}};
        return shares_memory && shape->one_host && nranks <= HOST_DIRECT_RANKS;
    }
    enum medium unmapped = shares_memory ? MEDIUM_PCIE : request->network;
    enum medium mapped = request->gpus == GPUS_PCIE && on_host > 1 ? MEDIUM_PCIE : MEDIUM_GPU;
    shape->fabric = (struct fabric){
        {by_host && domain < on_host ? unmapped : mapped, shape->one_host ? unmapped : request->network}};
    return shape->one_host && domain >= nranks && nranks <= GPU_MAX_RANKS;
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
    /* A GPU cuts a call to suit its FIFOs. */
    if (request->gpus)
        printf("bytes sent by rank %d: %" PRIu64 "\n", request->rank, volume.bytes);
    else
        printf("segments: %zu\nbytes sent by rank %d: %" PRIu64 ", in %" PRIu64 " messages\n", cut.nsegments,
               request->rank, volume.bytes, volume.messages);
    printf("predicted time: %.1f us (a prediction from the %s model, not a measurement)\n",
           (double)plan_predict_ns(plan, &terms, &selector->fabric, bytes) / MICROSECOND,
           medium_models[selector->fabric.medium[selector->layout.nhosts > 1 ? BETWEEN_HOSTS : WITHIN_HOST]].name);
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
    struct machine_shape shape = {allocate(request.nranks, sizeof *shape.domains)};
    bool direct = describe_machines(&request, &shape);
    struct selector selector;
    must(selector_open_on(&selector, &request.settings, request.nranks, &shape));
    free(shape.domains);
    if (direct && !selector_is_forced(&selector, request.kind))
        selector_keep_direct(&selector, request.kind);

    struct call call = {.kind = request.kind, .type = ELEMENT_FLOAT32};
    size_t chunks = kind_is_sliced(call.kind) ? 1 : request.nranks;
    call.count = call.kind == CALL_BARRIER ? 0 : divide_up(request.bytes, chunks * element_bytes(call.type));
    /* Rounding up to whole elements must not change the radices. */
    call.count -= request.bytes < PRIME_RADICES_FROM && chunks * call_bytes(&call) >= PRIME_RADICES_FROM;
    printf("%s of %zu bytes, on %d ranks and %d hosts\n", kind_name(call.kind), chunks * call_bytes(&call),
           request.nranks, request.nhosts);
    if (request.gpus)
        printf("GPU domains: %d\n", selector.layout.nhosts);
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
