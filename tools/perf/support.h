/* Which of the things that the flags ask for this library and device can do. */
#pragma once

#include "workers.h"

/* Turns off, with a message, each feature that is missing. Ends the process if nothing is left to measure. */
void support_trim_options(const struct rank *rank, bool speaks);
bool support_has_type(int type);
bool support_has_op(int op);
