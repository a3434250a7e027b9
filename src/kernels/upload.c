/* Writes to device memory what does not fit a launch. */
#include "kernels/block.h"

/* A block for each run. */
KERNEL(upload, struct upload, upload)
{
    unsigned run = block_index();
    FOR_EACH(i, (int)upload->runs[run].count)
        upload->runs[run].to[i] = upload->words[upload->runs[run].first + i];
}
