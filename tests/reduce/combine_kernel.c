/* Each of combine.h's functions behind one kernel. */
#include "job.h"
#include "kernels/combine.h"

/* Whole packs only, and one destination. */
DEVICE void combine_by_packs(struct reduction how, struct operands operands, size_t bytes, struct threads threads)
{
    for (size_t at = operands.offset + 8 * (size_t)threads.index; at < operands.offset + bytes;
         at += 8 * threads.count) {
        struct fold fold = fold_start(how, load_element(operands.sources[0], at, 8));
        NO_UNROLL
        for (int s = 1; s < operands.nsources; s++)
            fold = fold_next(how, fold, load_element(operands.sources[s], at, 8));
        store_element(operands.destinations[0], at, 8, fold_finish(how, fold));
    }
}

KERNEL(run_job, struct job, job)
{
    SHARED(struct job_pointers, pointers);
    if (thread_index() == 0) {
        UNROLL
        for (int s = 0; s < JOB_SOURCES; s++)
            pointers->sources[s] = job->pointers.sources[s];
        UNROLL
        for (int d = 0; d < JOB_DESTINATIONS; d++)
            pointers->destinations[d] = job->pointers.destinations[d];
    }
    block_sync();

    struct threads threads = {block_index() * block_threads() + thread_index(), grid_blocks() * block_threads()};
    struct operands operands = {pointers->sources, pointers->destinations, job->nsources, job->ndestinations,
                                job->offset};
    size_t bytes = job->count * element_bytes(job->how.type);
    if (job->kind == JOB_REDUCE)
        combine(job->how, operands, job->count, threads);
    else if (job->kind == JOB_COPY)
        combine_copy(operands, bytes, threads);
    else if (job->kind == JOB_SCALE)
        combine_scale(job->how.type, job->factor, (const char *)pointers->sources[0] + job->offset,
                      (char *)pointers->destinations[0] + job->offset, job->count, threads);
    else
        combine_by_packs(job->how, operands, bytes, threads);
}
