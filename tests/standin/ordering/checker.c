/* Checks kernels and streams against scoped happens-before. ../README.md gives the rules.
 * A copy, a fill and a stream's wait or write each count as a kernel of one thread. All of it runs with the lock. */
#include "shadow.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* The accesses that come before, and those of them that a fence has made visible at each scope. */
struct knowledge {
    struct clock known, released[SCOPES];
    uint32_t invalidated; /* when an acquire last dropped the cached lines of other GPUs' memory */
};

struct thread {
    struct knowledge own;       /* beyond its block's */
    struct clock seen[SCOPES];  /* what it has loaded from flags, which a fence of that scope acquires */
    struct knowledge gathering; /* of the barrier that has this index as its name */
    unsigned arrived;
    struct access unfenced; /* its last flag in another GPU's memory, until a fence at system scope */
    int unfenced_gpu;
};

/* A block's agents pass to another once its kernel has ended. */
struct team {
    struct team *next;
    struct run *run;
    int device;
    unsigned first_agent, size;
    struct knowledge common;
    struct knowledge waves;  /* Shared memory is not followed, so waves' barriers are taken to order each other. */
    struct thread threads[]; /* one more than `size` */
};

/* The first piece of work of a stream, and what the stream knows. */
struct run {
    struct clock known;
    struct clock settled; /* the part of that which the runtime has published to the whole system */
    uint32_t invalidated;
    int device;
    struct team **teams; /* by block; NULL between pieces of work */
};

extern const char __ehdr_start[]; // NOLINT(bugprone-reserved-identifier,cert-dcl*)
#define CALLER ((int32_t)((const char *)__builtin_return_address(0) - __ehdr_start - 1))

const bool ordering_is_checked = true;
static uint32_t now = 1;
static struct team *teams;
static struct run *run;
/* What the host has waited for, and what it may have learnt from flags in its memory. */
static struct clock host, posted_to_host, posted_by[MAX_DEVICES];
/* The writes that each GPU's HDP has been made to pass on. */
static struct clock flushed[MAX_DEVICES];

static void learn(struct knowledge *knowledge, const struct knowledge *other)
{
    clock_join(&knowledge->known, &other->known);
    knowledge->invalidated = MAX(knowledge->invalidated, other->invalidated);
    for (enum scope scope = SCOPE_device; scope < SCOPES; scope++)
        clock_join(&knowledge->released[scope], &other->released[scope]);
}

static void forget(struct knowledge *knowledge)
{
    knowledge->known.length = knowledge->released[SCOPE_device].length = knowledge->released[SCOPE_system].length = 0;
    knowledge->invalidated = 0;
}

static struct team *team_start(unsigned size)
{
    static unsigned agents;
    struct team **link = &teams;
    while (*link && ((*link)->run || (*link)->device != run->device || (*link)->size != size))
        link = &(*link)->next;
    if (!*link) {
        *link = allocate_zeroed(sizeof **link + (size + 1) * sizeof(struct thread));
        **link = (struct team){.device = run->device, .first_agent = agents, .size = size};
        if ((agents += size) > MAX_AGENTS)
            abort();
    }
    struct team *team = *link;
    team->run = run;
    forget(&team->common);
    forget(&team->waves);
    learn(&team->common, &(struct knowledge){run->known, {{0}, run->known, run->settled}, run->invalidated});
    return team;
}

static struct team *this_team(void)
{
    struct team **team = &run->teams[standin_place.block];
    return *team ?: (*team = team_start(standin_place.threads));
}

static struct thread *this_thread(void)
{
    return &this_team()->threads[standin_place.thread];
}

static void add_own_accesses(struct clock *clock, unsigned agent)
{
    clock_set(clock, agent, true, now);
    clock_set(clock, agent, false, now++);
}

static void print_access(const char *what, struct access access)
{
    static const char *const kinds[] = {"plain", "device-scope", "system-scope"};
    fprintf(stderr, "  a %s %s on GPU %d, ", kinds[access.scope], what, access.device);
    fprintf(stderr, access.code ? "by the code at 0x%x\n" : "by a stream\n", access.code);
}

static _Noreturn void report(const char *fault, struct access later, bool writes, struct access earlier, bool wrote)
{
    fprintf(stderr, "stand-in %s: memory ordering: %s\n", vendor_name, fault);
    if (earlier.time)
        print_access(wrote ? "write" : "read", earlier);
    print_access(writes ? "write" : "read", later);
    abort();
}

static bool on_host(const struct region *region)
{
    return region->kind == REGION_PINNED || region->kind == REGION_REGISTERED;
}

static bool in_a_gpu(const struct region *region)
{
    return !on_host(region) && region->kind != REGION_MANAGED;
}

static bool is_remote(const struct region *region)
{
    return in_a_gpu(region) && region->gpu != device_gpu(run->device);
}

/* For a write of another GPU that the runtime has not published. */
static const char *fault_of_caches(const struct region *region, struct access earlier, bool atomic, bool writes)
{
    if (!atomic && !writes && in_a_gpu(region) && vendor_passes_hdp(device_gpu(earlier.device), region->gpu) &&
        earlier.time > clock_time(&flushed[run->device], earlier.agent, true))
        return "a write over PCIe may still be in the HDP";
    if (!region->cached)
        return NULL;
    if (atomic && !vendor_caches_are_coherent(true))
        return "a flag between GPUs is in cached memory";
    if (!vendor_caches_are_coherent(false))
        return "these GPUs share cached memory only between kernels";
    if (!atomic && !writes && is_remote(region) &&
        earlier.time > MAX(this_team()->common.invalidated, this_thread()->own.invalidated))
        return "no acquire has dropped the cached copy of another GPU's memory";
    return NULL;
}

static void check_pair(const struct shadow *shadow, struct access later, bool writes, struct access earlier, bool wrote)
{
    if (!earlier.time || earlier.agent == later.agent)
        return;
    bool apart = earlier.device != later.device;
    bool atomic = MIN(earlier.scope, later.scope) >= (apart ? SCOPE_system : SCOPE_device);
    bool unsettled = apart && wrote && earlier.time > clock_time(&run->settled, earlier.agent, true);
    const char *fault = unsettled ? fault_of_caches(shadow->region, earlier, atomic, writes) : NULL;
    if (fault)
        report(fault, later, writes, earlier, wrote);
    if (!atomic && earlier.time > clock_time(&this_team()->common.known, earlier.agent, wrote) &&
        earlier.time > clock_time(&this_thread()->own.known, earlier.agent, wrote))
        report("nothing orders these accesses at a wide enough scope", later, writes, earlier, wrote);
}

static void touch(const volatile void *start, size_t bytes, bool writes, enum scope scope, int32_t code)
{
    struct shadow shadow;
    for (const char *address = (const char *)start; bytes && shadow_at(address, &shadow);) {
        struct access access = {now, code, this_team()->first_agent + standin_place.thread, run->device, scope};
        if (code && shadow.region->kind == REGION_MAPPED && !(shadow.region->allowed >> run->device & 1))
            report("this GPU was given no access to that virtual memory", access, writes, (struct access){0}, false);
        if (code && !writes && is_remote(shadow.region) &&
            vendor_passes_hdp(device_gpu(run->device), shadow.region->gpu))
            report("a read over PCIe may be stale in the HDP", access, false, (struct access){0}, false);
        size_t count = MIN(bytes, shadow.count);
        struct shadow_byte checked = {0};
        for (struct shadow_byte *byte = shadow.bytes; byte < shadow.bytes + count; byte++) {
            if (memcmp(byte, &checked, sizeof checked) != 0) {
                checked = *byte;
                check_pair(&shadow, access, writes, byte->write, true);
                if (writes)
                    check_pair(&shadow, access, writes, byte->read, false);
            }
            *byte = writes ? (struct shadow_byte){access} : (struct shadow_byte){byte->write, access};
        }
        address += count;
        bytes -= count;
    }
}

static void receive(const struct shadow *shadow, uint64_t value, enum scope scope)
{
    const struct message *message = *shadow->message;
    struct clock *seen = this_thread()->seen;
    if (message && message->value == value) {
        if (message->device == run->device)
            clock_join(&seen[SCOPE_device], &message->released[SCOPE_device]);
        if (scope == SCOPE_system)
            clock_join(&seen[SCOPE_system], &message->released[SCOPE_system]);
    } else if (value && on_host(shadow->region) && scope == SCOPE_system) {
        clock_join(&seen[SCOPE_system], &posted_to_host);
    }
}

/* Without a fence, a store still follows the block's loads up to its last barrier, and whatever this GPU had published
 * before the flags that the thread has read. */
static void post(const struct shadow *shadow, uint64_t value, enum scope widest, bool replaces)
{
    struct message *message = *shadow->message ?: (*shadow->message = allocate_zeroed(sizeof *message));
    const struct team *team = this_team();
    const struct thread *thread = this_thread();
    message->value = value;
    message->device = run->device;
    if (replaces)
        message->released[SCOPE_device].length = message->released[SCOPE_system].length = 0;
    clock_join(&message->released[SCOPE_device], &thread->seen[SCOPE_device]);
    for (enum scope scope = SCOPE_device; scope <= widest; scope++) {
        clock_join(&message->released[scope], &team->common.released[scope]);
        clock_join(&message->released[scope], &thread->own.released[scope]);
        clock_join_reads(&message->released[scope], &team->common.known);
    }
    if (on_host(shadow->region)) {
        clock_join(&posted_to_host, &message->released[SCOPE_system]);
        clock_join(&posted_by[run->device], &message->released[SCOPE_device]);
    }
}

static uint64_t word_at(const void *word, size_t bytes)
{
    return bytes == 8 ? __atomic_load_n((const uint64_t *)word, __ATOMIC_ACQUIRE)
                      : __atomic_load_n((const uint32_t *)word, __ATOMIC_ACQUIRE);
}

/* A kernel loads a peer's flag only to learn whether its own store there came first, and the load may overtake that. */
static void check_store_then_load(const struct shadow *shadow, enum operation operation)
{
    struct thread *thread = this_thread();
    if (!is_remote(shadow->region))
        return;
    if (operation != LOAD) {
        thread->unfenced = shadow->bytes->write;
        thread->unfenced_gpu = shadow->region->gpu;
    } else if (thread->unfenced.time && thread->unfenced_gpu == shadow->region->gpu) {
        report("a load from another GPU may overtake a store to it", shadow->bytes->read, false, thread->unfenced,
               true);
    }
}

static void note_atomic(enum operation operation, const void *word, size_t bytes, uint64_t old, uint64_t value,
                        enum scope scope, int32_t code)
{
    struct shadow shadow;
    if (!shadow_at(word, &shadow))
        return;
    touch(word, bytes, operation != LOAD, scope, code);
    check_store_then_load(&shadow, operation);
    if (operation != STORE)
        receive(&shadow, old, scope);
    /* Whoever loads a value that kernels have stored twice may have seen only the first store. */
    bool repeats = code && operation == STORE && old == value && *shadow.message && (*shadow.message)->value == value;
    if (operation != LOAD && !repeats)
        post(&shadow, bytes == 8 ? value : (uint32_t)value, scope, operation == STORE);
}

/* The pause lets a peer act on a flag that has gone ahead of the flush. */
static void flush_hdp(int device)
{
    standin_pause();
    clock_join(&flushed[device], &this_team()->common.released[SCOPE_system]);
    clock_join(&flushed[device], &this_thread()->own.released[SCOPE_system]);
}

/* With the fault "uncached", a flag stays in its writer's cache for as long as the runtime has not published it. */
static bool is_held_back(const void *word)
{
    struct shadow shadow;
    if (!shadow_at(word, &shadow) || !shadow.region->cached || !fails("uncached"))
        return false;
    struct access write = shadow.bytes->write;
    return write.device != run->device && write.time > clock_time(&run->settled, write.agent, true);
}

/* One process's kernels never run at the same instant, and only they update words. */
uint64_t ordering_atomic(enum operation operation, void *word, size_t bytes, uint64_t value, uint64_t expected,
                         enum scope scope)
{
    if (operation == LOAD && is_held_back(word))
        return 0;
    if ((uintptr_t)word - (uintptr_t)hdp_registers < sizeof hdp_registers)
        flush_hdp((int)((uint32_t *)word - hdp_registers));
    uint64_t old = word_at(word, bytes);
    operation = operation == COMPARE_SWAP && old != expected ? LOAD : operation;
    value += operation == FETCH_ADD ? old : 0;
    note_atomic(operation, word, bytes, old, value, scope, CALLER);
    if (operation != LOAD && bytes == 8)
        __atomic_store_n((uint64_t *)word, value, __ATOMIC_RELEASE);
    else if (operation != LOAD)
        __atomic_store_n((uint32_t *)word, value, __ATOMIC_RELEASE);
    standin_signals += operation == STORE;
    return old;
}

void ordering_line(enum operation operation, void *line, void *value)
{
    touch(line, 16, operation == STORE, SCOPE_system, CALLER);
    memcpy(operation == STORE ? line : value, operation == STORE ? value : line, 16);
    standin_signals += operation == STORE;
}

static void apply_fence(int directions, enum scope widest)
{
    const struct team *team = this_team();
    struct thread *thread = this_thread();
    for (enum scope scope = SCOPE_device; scope <= widest && directions & ACQUIRES; scope++)
        clock_join(&thread->own.known, &thread->seen[scope]);
    add_own_accesses(&thread->own.known, team->first_agent + standin_place.thread);
    if (widest == SCOPE_system && directions & INVALIDATES)
        thread->own.invalidated = now++;
    if (widest == SCOPE_system && directions == (ACQUIRES | INVALIDATES | RELEASES))
        thread->unfenced.time = 0;
    for (enum scope scope = SCOPE_device; scope <= widest && directions & RELEASES; scope++) {
        clock_join(&thread->own.released[scope], &team->common.known);
        clock_join(&thread->own.released[scope], &thread->own.known);
    }
}

static const char *const scope_names[] = {"none", "device", "system"};

static void list_fence(const char *file, int line, enum scope scope)
{
    static struct site {
        const char *file;
        int line;
        enum scope scope;
    } listed[256];
    struct site *site = listed;
    while (site < listed + 255 && site->file &&
           (site->line != line || site->scope != scope || strcmp(site->file, file) != 0))
        site++;
    if (!site->file) {
        *site = (struct site){file, line, scope};
        fprintf(stderr, "fence at %s:%d:%s\n", file, line, scope_names[scope]);
    }
}

void ordering_fence(int directions, enum scope scope, const char *file, int line)
{
    static char weak_file[64], from[8], to[8];
    static int weak_line, lists = -1;
    if (lists < 0) {
        lists = variable("STANDIN_LIST_FENCES", 0);
        if (sscanf(getenv("STANDIN_WEAKEN") ?: "", "%63[^:]:%d:%7[^:]:%7s", weak_file, &weak_line, from, to) != 4)
            *from = 0;
    }
    if (lists)
        list_fence(file, line, scope);
    if (*from && (!weak_line || line == weak_line) && !strcmp(file, weak_file) && !strcmp(from, scope_names[scope]))
        scope = strcmp(to, scope_names[SCOPE_device]) == 0 ? SCOPE_device : SCOPE_none;
    apply_fence(directions & ACQUIRES ? directions | INVALIDATES : directions, scope);
}

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl*)
bool __real_standin_barrier(uint64_t name, unsigned count, bool vote);
bool __wrap_standin_barrier(uint64_t name, unsigned count, bool vote);

bool __wrap_standin_barrier(uint64_t name, unsigned count, bool vote)
{
    struct team *team = this_team();
    struct thread *thread = this_thread(), *barrier = &team->threads[name];
    learn(&barrier->gathering, &thread->own);
    add_own_accesses(&barrier->gathering.known, team->first_agent + standin_place.thread);
    forget(&thread->own);
    if (++barrier->arrived == count) {
        learn(name ? &team->waves : &team->common, &barrier->gathering);
        forget(&barrier->gathering);
        barrier->arrived = 0;
    }
    vote = __real_standin_barrier(name, count, vote);
    if (name)
        learn(&thread->own, &team->waves);
    return vote;
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl*)

/* What the compiler calls. */
#define CHECKED(name, size, writes, ...)                     \
    void checked_##name(const void *address, ##__VA_ARGS__); \
    void checked_##name(const void *address, ##__VA_ARGS__)  \
    {                                                        \
        touch(address, size, writes, SCOPE_none, CALLER);    \
    }
#define CHECKED_SIZE(size) CHECKED(load##size, size, false) CHECKED(store##size, size, true)
CHECKED_SIZE(1)
CHECKED_SIZE(2)
CHECKED_SIZE(4)
CHECKED_SIZE(8)
CHECKED_SIZE(16)
CHECKED(loadN, bytes, false, size_t bytes)
CHECKED(storeN, bytes, true, size_t bytes)

void *checked_memmove(void *to, const void *from, size_t bytes);
void *checked_memcpy(void *to, const void *from, size_t bytes) __attribute__((alias("checked_memmove")));
void *checked_memset(void *to, int value, size_t bytes);

void *checked_memmove(void *to, const void *from, size_t bytes)
{
    touch(from, bytes, false, SCOPE_none, CALLER);
    touch(to, bytes, true, SCOPE_none, CALLER);
    return memmove(to, from, bytes);
}

void *checked_memset(void *to, int value, size_t bytes)
{
    touch(to, bytes, true, SCOPE_none, CALLER);
    return memset(to, value, bytes);
}

static struct run *run_of(struct stream *stream)
{
    if (!stream->run) {
        stream->run = allocate_zeroed(sizeof *stream->run);
        stream->run->device = stream->device;
    }
    return stream->run;
}

static void settle(struct run *settling, const struct clock *more)
{
    clock_join(&settling->known, more);
    clock_join(&settling->settled, more);
}

void ordering_enter(struct stream *stream, const struct work *work)
{
    run = run_of(stream);
    if (run->teams)
        return;
    settle(run, &host);
    clock_join(&run->known, &posted_by[run->device]);
    run->teams = allocate_zeroed((work->kind == WORK_KERNEL ? work->kernel.blocks : 1) * sizeof(struct team *));
}

/* A copy of one aligned word is how the host reads or sets a flag in device memory. */
static void note_stream_work(const struct work *work)
{
    standin_place = (struct standin_place){.threads = 1};
    if (work->kind == WORK_COPY) {
        bool word = work->copy.bytes <= 8;
        touch(work->copy.from, work->copy.bytes, false, word ? SCOPE_system : SCOPE_none, 0);
        touch(work->copy.to, work->copy.bytes, true, word ? SCOPE_system : SCOPE_none, 0);
    } else if (work->kind == WORK_FILL) {
        touch(work->word.address, work->word.bytes, true, SCOPE_none, 0);
    } else if (work->kind != WORK_CALL) {
        uint64_t value = work->kind == WORK_WAIT ? word_at(work->word.address, work->word.bytes) : work->word.value;
        apply_fence(RELEASES, SCOPE_system);
        note_atomic(work->kind == WORK_WAIT ? LOAD : STORE, work->word.address, work->word.bytes, value, value,
                    SCOPE_system, 0);
        apply_fence(ACQUIRES, SCOPE_system);
    }
}

static void team_end(struct team *team, enum scope widest)
{
    clock_join(&run->known, &team->common.known);
    for (unsigned i = 0; i < team->size; i++) {
        struct thread *thread = &team->threads[i];
        clock_join(&run->known, &thread->own.known);
        for (enum scope scope = SCOPE_device; scope <= widest; scope++)
            clock_join(&run->known, &thread->seen[scope]);
        add_own_accesses(&run->known, team->first_agent + i);
        run->invalidated = MAX(run->invalidated, MAX(team->common.invalidated, thread->own.invalidated));
        forget(&thread->own);
        thread->unfenced.time = 0;
        thread->seen[SCOPE_device].length = thread->seen[SCOPE_system].length = 0;
    }
    team->run = NULL;
}

void ordering_end(struct stream *stream, const struct work *work)
{
    /* HIP puts a release at system scope before a stream's write, but its wait is a kernel like any other. */
    bool system_wide = standin_end_publishes || work->kind == WORK_WRITE;
    run = stream->run;
    if (work->kind != WORK_KERNEL)
        note_stream_work(work);
    for (struct team *team = teams; team; team = team->next)
        if (team->run == run)
            team_end(team, system_wide ? SCOPE_system : SCOPE_device);
    if (system_wide)
        clock_join(&run->settled, &run->known);
    free((void *)run->teams);
    run->teams = NULL;
}

struct clock *ordering_record(struct stream *stream)
{
    struct run *recorder = run_of(stream);
    clock_join(&recorder->settled, &recorder->known);
    size_t bytes = recorder->known.length * sizeof(uint32_t);
    struct clock *copy = allocate_zeroed(sizeof *copy + bytes);
    *copy = (struct clock){recorder->known.length, (uint32_t *)(copy + 1)};
    if (bytes)
        memcpy(copy->times, recorder->known.times, bytes);
    return copy;
}

void ordering_await(struct stream *stream, const struct clock *recorded)
{
    if (stream)
        settle(run_of(stream), recorded);
    else
        clock_join(&host, recorded);
}
