#pragma once

#include <stddef.h>

/* A name may be any bytes, or be cut in the middle of a character, but JSON and Prometheus take only UTF-8. This ends
 * the text within `size` bytes, and turns each byte that is not UTF-8 into '?'. */
void make_utf8(char *text, size_t size);
