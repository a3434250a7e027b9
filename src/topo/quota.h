/* Containers are often limited in processor time, not in processors. */
#pragma once

/* How many processors' worth of time this process's control groups allow; INFINITY if there is no limit. `root` is ""
 * except in tests. */
double quota_of_processors(const char *root);
