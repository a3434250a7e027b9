/* Each of reduce_copy.h's functions behind one kernel. */
#include "job.h"
#include "kernels/reduce_copy.h"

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
    struct operands operands = {pointers->sources, pointers->destinations,
                                job->nsources,     job->ndestinations,
                                job->offset,       job->kind == JOB_SCALE ? &job->factor : NULL,
                                job->nsources > 1};
    if (job->kind == JOB_COPY)
        copy_bytes(operands, job->count * element_bytes(job->how.type), threads);
    else
        reduce_copy(job->how, operands, job->count, threads);
}
