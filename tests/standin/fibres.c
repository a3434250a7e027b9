/* Runs a kernel's threads as fibres of the worker. A fibre runs until it reaches a barrier, pauses or ends.
 * Sanitizers cannot follow the changes of stack, so this file is built without them. */
#include "standin.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <ucontext.h>

enum { STACK_BYTES = 256 << 10, MAX_SHARED_OBJECTS = 32, MAX_SHARED_BYTES = 48 << 10 };

struct fibre {
    void *registers[5];
    struct fibre *next_spare;
    enum { READY, AT_BARRIER, ENDED } state;
    uint64_t barrier;
    bool vote;
};

struct block {
    struct block *next;
    const struct work *work;
    unsigned index, running;
    struct {
        const void *key;
        void *memory;
    } shared[MAX_SHARED_OBJECTS];
    size_t shared_bytes;
    struct barrier {
        unsigned arrived;
        bool vote;
    } *barriers;
    struct fibre *fibres[];
};

struct launch {
    struct block *blocks;
    unsigned started, lanes;
    bool backwards; /* every other launch, so that a missing barrier shows whichever thread should have come first */
};

struct standin_place standin_place;
uint64_t standin_signals;
static void *scheduler[5];
static struct fibre *spare, *fibre;
static struct block *block;
static bool paused;
static unsigned resident[MAX_DEVICES];

static _Noreturn void kernel_fault(const char *what)
{
    fprintf(stderr, "stand-in %s: in block %u of a kernel, %s\n", vendor_name, block->index, what);
    abort();
}

/* These three are weak so that the compiler assumes nothing about what they leave unchanged. */
__attribute__((weak)) void jump(void **to)
{
    __builtin_longjmp(to, 1);
}

__attribute__((weak)) void switch_stack(void **from, void **to)
{
    if (!__builtin_setjmp(from))
        jump(to);
}

static void fibre_main(void)
{
    for (;;) {
        switch_stack(fibre->registers, scheduler);
        block->work->kernel.code->run(block->work->arguments);
        fibre->state = ENDED;
        block->running--;
    }
}

__attribute__((weak)) void enter_new_stack(const ucontext_t *context)
{
    if (!__builtin_setjmp(scheduler))
        setcontext(context);
}

static void add_spare_fibre(void)
{
    ucontext_t context;
    getcontext(&context);
    char *stack = mmap(NULL, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (stack == MAP_FAILED)
        abort();
    fibre = (struct fibre *)(stack + STACK_BYTES) - 1;
    context.uc_stack = (stack_t){.ss_sp = stack, .ss_size = (char *)fibre - stack};
    makecontext(&context, fibre_main, 0);
    enter_new_stack(&context);
    spare = fibre;
}

void *standin_shared(const void *key, size_t bytes)
{
    for (int i = 0; i < MAX_SHARED_OBJECTS; i++) {
        if (!block->shared[i].key) {
            if ((block->shared_bytes += bytes) > MAX_SHARED_BYTES ||
                posix_memalign(&block->shared[i].memory, 64, bytes))
                break;
            block->shared[i].key = key;
            memset(block->shared[i].memory, 0xa5, bytes);
        }
        if (block->shared[i].key == key)
            return block->shared[i].memory;
    }
    kernel_fault("there is too much shared memory");
}

bool standin_barrier(uint64_t name, unsigned count, bool vote)
{
    struct barrier *barrier = &block->barriers[name];
    fibre->state = AT_BARRIER;
    fibre->barrier = name;
    barrier->vote |= vote;
    if (++barrier->arrived == count) {
        for (unsigned i = 0; i < standin_place.threads; i++) {
            struct fibre *other = block->fibres[i];
            if (other->state == AT_BARRIER && other->barrier == name) {
                other->state = READY;
                other->vote = barrier->vote;
            }
        }
        *barrier = (struct barrier){0};
    }
    switch_stack(fibre->registers, scheduler);
    return fibre->vote;
}

void standin_pause(void)
{
    paused = true;
    switch_stack(fibre->registers, scheduler);
}

uint64_t standin_clock(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * UINT64_C(1000000000) + now.tv_nsec;
}

static struct block *block_start(const struct work *work, unsigned index)
{
    unsigned threads = work->kernel.threads;
    struct block *started = allocate_zeroed(sizeof *started + threads * sizeof(struct fibre *));
    started->work = work;
    started->index = index;
    started->running = threads;
    started->barriers = allocate_zeroed((1 + threads) * sizeof(struct barrier));
    for (unsigned i = 0; i < threads; i++) {
        if (!spare)
            add_spare_fibre();
        started->fibres[i] = spare;
        spare->state = READY;
        spare = spare->next_spare;
    }
    return started;
}

static void block_end(struct block *ended)
{
    for (unsigned i = 0; i < ended->work->kernel.threads; i++) {
        ended->fibres[i]->next_spare = spare;
        spare = ended->fibres[i];
    }
    for (int i = 0; i < MAX_SHARED_OBJECTS; i++)
        free(ended->shared[i].memory);
    free(ended->barriers);
    free(ended);
}

static void block_advance(const struct launch *launch)
{
    unsigned threads = block->work->kernel.threads;
    standin_place = (struct standin_place){0, threads, block->index, block->work->kernel.blocks, launch->lanes};
    for (paused = false; block->running && !paused;) {
        bool any_ran = false;
        for (unsigned i = 0; i < threads; i++) {
            standin_place.thread = launch->backwards ? threads - 1 - i : i;
            fibre = block->fibres[standin_place.thread];
            if (fibre->state == READY) {
                any_ran = true;
                switch_stack(scheduler, fibre->registers);
            }
        }
        if (!any_ran)
            kernel_fault("some threads wait at a barrier that the others never reach");
    }
}

bool kernel_advance(struct work *work, int device)
{
    static unsigned launches;
    if (!work->kernel.launch) {
        work->kernel.launch = allocate_zeroed(sizeof(struct launch));
        *work->kernel.launch = (struct launch){.lanes = vendor_wave_lanes(), .backwards = launches++ % 2};
    }
    struct launch *launch = work->kernel.launch;
    for (struct block **link = &launch->blocks;;) {
        if (!*link) {
            if (launch->started == work->kernel.blocks || resident[device] == PROCESSORS * BLOCKS_PER_PROCESSOR)
                break;
            *link = block_start(work, launch->started++);
            resident[device]++;
        }
        block = *link;
        block_advance(launch);
        if (block->running) {
            link = &block->next;
            continue;
        }
        *link = block->next;
        block_end(block);
        resident[device]--;
    }
    if (launch->blocks || launch->started < work->kernel.blocks)
        return false;
    free(launch);
    return true;
}
