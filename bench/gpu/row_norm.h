#pragma once

/* The kernel `row_norm` takes a struct rms_norm of bfloat16 rows this wide, and a block of these threads for each. */
enum { NORM_WIDTH = 4096, NORM_THREADS = NORM_WIDTH / 8 };
