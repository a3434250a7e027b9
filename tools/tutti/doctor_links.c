/* Tests a job's links as a round-robin tournament, and names those that are broken or much slower than their like. */
#include "common/library.h"
#include "doctor.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Enough for every pair of 32 ranks. In a larger job each rank meets this many peers. */
enum { MAX_ROUNDS = 31, MAX_NAMED = 20 };
/* A link is slow if it takes this many times as long as the best quarter, and the difference is more than noise. */
enum { SLOW_FACTOR = 4, NOISE_MICROSECONDS = 500 };
/* A slow link is tested again and keeps its best figures, since other work can disturb any one test. */
enum { PASSES = 3 };

enum reach { ONE_GPU, ONE_HOST, TWO_HOSTS, REACHES };
static const char *const reach_names[] = {"within a GPU", "within a host", "between hosts"};

struct tested_link {
    int ranks[2];
    enum reach reach;
    struct link_result result;
    float slowness; /* its time over that of a good link of its reach; 0 if it is not slow */
    bool explained; /* by a problem of one of its ranks */
};

struct survey {
    const struct whereabouts *members;
    int nranks, count;
    struct tested_link *links;
};

/* The circle method: rank `last` stays put, and the others pair up around it. With an odd number, one sits out. */
static int opponent(int rank, int round, int nranks)
{
    int last = nranks - 1 + nranks % 2;
    int peer = rank == last ? round : rank == round ? last : (2 * round - rank + last) % last;
    return peer < nranks ? peer : -1;
}

static void show_progress(const char *what, int done, int rounds)
{
    enum { WIDTH = 30 };
    if (isatty(STDERR_FILENO) && done < rounds)
        fprintf(stderr, "\r%s [%-*.*s] round %d of %d\033[K", what, WIDTH, WIDTH * done / rounds,
                "##############################", done + 1, rounds);
    else if (isatty(STDERR_FILENO))
        fputs("\r\033[K", stderr);
    else if (done < rounds)
        fprintf(stderr, "%s: round %d of %d\n", what, done + 1, rounds);
}

static void play_round(const struct launch_state *job, const struct device *device, int round,
                       struct link_result *results)
{
    int peer = opponent(job->rank, round, job->size);
    ncclUniqueId id = {0}, *ids = allocate(job->size, sizeof id);
    struct link_result own = {0};
    if (peer > job->rank)
        LIBRARY(ncclGetUniqueId, &id);
    job_gather(&id, sizeof id, ids);
    if (peer >= 0)
        doctor_test_link(device, &ids[MIN(peer, job->rank)], job->rank > peer, &own);
    /* Said at once, since a frozen peer will hold up the report. */
    if (own.error[0])
        fprintf(stderr, "Rank %d cannot talk to rank %d\n", job->rank, peer);
    own.peer = peer;
    job_gather(&own, sizeof own, results);
    free(ids);
}

static void record_round(struct survey *survey, int round, const struct link_result *results)
{
    struct tested_link *link = &survey->links[round * (survey->nranks / 2)];
    for (int rank = 0; rank < survey->nranks; rank++) {
        int peer = results[rank].peer;
        if (peer < rank)
            continue;
        const struct whereabouts *a = &survey->members[rank], *b = &survey->members[peer];
        enum reach reach = strcmp(a->host, b->host) != 0              ? TWO_HOSTS
                           : a->gpu[0] && strcmp(a->gpu, b->gpu) == 0 ? ONE_GPU
                                                                      : ONE_HOST;
        /* The second end dials, so its error names the addresses. */
        struct link_result result = results[results[peer].error[0] ? peer : rank];
        if (link->result.microseconds > 0)
            result.microseconds = MIN(result.microseconds, link->result.microseconds);
        result.gigabytes_per_second = MAX(result.gigabytes_per_second, link->result.gigabytes_per_second);
        if (!link->result.error[0])
            *link = (struct tested_link){{rank, peer}, reach, result};
        link++;
    }
}

static int compare_floats(const void *left, const void *right)
{
    float a = *(const float *)left, b = *(const float *)right;
    return (a > b) - (a < b);
}

static void judge_reach(struct survey *survey, enum reach reach, bool final)
{
    float *times = allocate(survey->count, sizeof *times), *rates = allocate(survey->count, sizeof *rates);
    int count = 0;
    for (const struct tested_link *link = survey->links; link < survey->links + survey->count; link++) {
        if (link->reach == reach && !link->result.error[0]) {
            times[count] = link->result.microseconds;
            rates[count++] = link->result.gigabytes_per_second;
        }
    }
    qsort(times, count, sizeof *times, compare_floats);
    qsort(rates, count, sizeof *rates, compare_floats);
    if (count && final)
        doctor_fact("", "%d %s: %.1f to %.1f us, %.2f to %.2f GB/s%s", count, reach_names[reach], times[0],
                    times[count - 1], rates[0], rates[count - 1], count == 1 ? " (no other to compare it with)" : "");
    for (struct tested_link *link = survey->links; link < survey->links + survey->count; link++) {
        if (link->reach != reach || link->result.error[0])
            continue;
        float good_time = times[count / 4], good_rate = rates[count - 1 - count / 4];
        float late =
            link->result.microseconds > good_time + NOISE_MICROSECONDS ? link->result.microseconds / good_time : 0;
        float slowness = MAX(late, good_rate / link->result.gigabytes_per_second);
        link->slowness = slowness > SLOW_FACTOR ? slowness : 0;
    }
    free(times);
    free(rates);
}

static const char *remedy(bool broken, enum reach reach)
{
    if (reach == TWO_HOSTS)
        return broken
                   ? "check routes and firewalls (TUTTI_PORT_RANGE), and that NCCL_SOCKET_IFNAME names a shared network"
                   : "check the cable, the switch port, `ethtool -S` and other traffic";
    return broken ? "run again with NCCL_DEBUG=INFO; NCCL_P2P_DISABLE=1 avoids direct access between GPUs"
                  : "check for other work on its processors or GPU, and the width of the PCIe link";
}

/* A rank is to blame if all its links of one reach, two at least, are bad while others' are not. */
static void blame_rank(struct survey *survey, int rank, enum reach reach)
{
    int own = 0, broken = 0, slow = 0, good_elsewhere = 0;
    for (const struct tested_link *link = survey->links; link < survey->links + survey->count; link++) {
        bool mine = link->reach == reach && (link->ranks[0] == rank || link->ranks[1] == rank);
        own += mine;
        broken += mine && link->result.error[0];
        slow += mine && link->slowness > 0;
        good_elsewhere += link->reach == reach && !link->result.error[0] && link->slowness == 0;
    }
    if (own < 2 || broken + slow < own || !good_elsewhere)
        return;
    const struct link_result *example = NULL;
    for (struct tested_link *link = survey->links; link < survey->links + survey->count; link++) {
        if (link->reach == reach && (link->ranks[0] == rank || link->ranks[1] == rank)) {
            link->explained = true;
            example = example && example->error[0] ? example : &link->result;
        }
    }
    const char *host = survey->members[rank].host;
    if (example && broken)
        doctor_problem(remedy(true, reach), "rank %d (%s) is broken on %d of its %d links %s: %s", rank, host, broken,
                       own, reach_names[reach], example->error);
    else if (example)
        doctor_problem(remedy(false, reach),
                       "rank %d (%s) is slow on all its %d links %s, such as %.1f us and %.3f GB/s", rank, host, own,
                       reach_names[reach], example->microseconds, example->gigabytes_per_second);
}

static int worst_first(const void *left, const void *right)
{
    const struct tested_link *a = left, *b = right;
    int by_error = (b->result.error[0] != 0) - (a->result.error[0] != 0);
    return by_error ? by_error : compare_floats(&b->slowness, &a->slowness);
}

static void blame_links(struct survey *survey)
{
    int named = 0;
    qsort(survey->links, survey->count, sizeof *survey->links, worst_first);
    for (const struct tested_link *link = survey->links; link < survey->links + survey->count; link++) {
        bool broken = link->result.error[0];
        if (link->explained || (!broken && link->slowness == 0) || named++ >= MAX_NAMED)
            continue;
        char *name =
            text_of("the link between rank %d (%s) and rank %d (%s)", link->ranks[0],
                    survey->members[link->ranks[0]].host, link->ranks[1], survey->members[link->ranks[1]].host);
        if (broken)
            doctor_problem(remedy(true, link->reach), "%s is broken: %s", name, link->result.error);
        else
            doctor_problem(remedy(false, link->reach),
                           "%s is slow: %.1f us and %.3f GB/s, %.0f times worse than others", name,
                           link->result.microseconds, link->result.gigabytes_per_second, link->slowness);
        free(name);
    }
    if (named > MAX_NAMED)
        doctor_problem("mend those above, and run again", "%d more links are broken or slow", named - MAX_NAMED);
}

/* A bit for each round that has a slow link. */
static uint32_t suspect_rounds(struct survey *survey)
{
    uint32_t rounds = 0;
    for (enum reach reach = 0; reach < REACHES; reach++)
        judge_reach(survey, reach, false);
    for (int i = 0; i < survey->count; i++)
        rounds |= (uint32_t)(survey->links[i].slowness > 0) << i / (survey->nranks / 2);
    return rounds;
}

void doctor_test_job(const struct launch_state *job, const struct device *device, const struct whereabouts *members)
{
    int all_rounds = job->size - 1 + job->size % 2, rounds = MIN(all_rounds, MAX_ROUNDS);
    int count = members ? rounds * (job->size / 2) : 0;
    struct link_result *results = members ? allocate(job->size, sizeof *results) : NULL;
    struct survey survey = {members, job->size, count, allocate(count, sizeof *survey.links)};
    uint32_t wanted = UINT32_MAX;
    for (int pass = 0; pass < PASSES; pass++) {
        for (int i = 0; i < rounds; i++) {
            if (!(wanted >> i & 1))
                continue;
            if (members)
                show_progress(pass ? "Testing slow links again" : "Testing links", i, rounds);
            play_round(job, device, i * all_rounds / rounds, results);
            if (members)
                record_round(&survey, i, results);
        }
        wanted = suspect_rounds(&survey);
        job_broadcast(&wanted, sizeof wanted, 0);
    }
    if (members) {
        show_progress("", rounds, rounds);
        doctor_fact("Links", "tested %d of %ld, among %d ranks (%s)", survey.count, job->size * (job->size - 1L) / 2,
                    job->size, job->name);
        for (enum reach reach = 0; reach < REACHES; reach++) {
            judge_reach(&survey, reach, true);
            for (int rank = 0; rank < job->size; rank++)
                blame_rank(&survey, rank, reach);
        }
        blame_links(&survey);
    }
    free(survey.links);
    free(results);
}
