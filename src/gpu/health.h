/* What passes between kernels and the team: faults, progress, and the order to stop. */
#pragma once

#include "gpu/gpu.h"
#include <semaphore.h>

struct health {
    uint64_t last_waiting;
    uint64_t known_at; /* when the count of completed calls was last known to be right */
    pthread_t fetcher;
    sem_t fetch_wanted;
    _Atomic bool has_fetcher;
    _Atomic uint64_t fetched_as_of; /* when the last fetch that is known to have ended began */
};

/* Between these two, failures end waits and the recorder follows the GPU. */
ncclResult_t health_start(struct gpu_rank *rank);
void health_stop(struct gpu_rank *rank);
/* May say no once more than it should. */
bool rank_is_idle(const struct gpu_rank *rank);
