/* Counts what this process holds. */
#pragma once

/* Descriptors whose target starts with `prefix`, such as "socket:". */
int count_descriptors(const char *prefix);
int count_threads(void);
/* Its share of the memory that it has touched, in KiB. */
long proportional_memory(void);
