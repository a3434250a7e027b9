/* A network of the test's own, which holds only a loopback interface. */
#pragma once

#include <stdbool.h>

/* False if this machine allows none. The other two must come after it. */
bool namespace_enter(void);
/* Drops every packet, and lets them through again. */
void namespace_cut(void);
void namespace_mend(void);
