/* The environment that a launcher sets. */
#pragma once

#include "base/util.h"

/* NULL if the variable is empty, too. */
const char *variable(const char *name);
ncclResult_t variable_number(const char *name, int least, int most, int *number);
