/* Plumbing of the command-line tools. Unlike the library, a tool ends at its first error. */
#pragma once

#include "launch/variables.h"

enum { EXIT_USAGE = 2 };

/* Print "PROGRAM: message" on standard error and exit, with status 1 or EXIT_USAGE. */
__attribute__((noreturn, format(printf, 1, 2))) void die(const char *format, ...);
__attribute__((noreturn, format(printf, 1, 2))) void die_usage(const char *format, ...);

/* For calls into the library's internals. */
static inline void must(ncclResult_t result)
{
    if (result != ncclSuccess)
        die("%s", error_text());
}

/* Zeroed memory. */
__attribute__((returns_nonnull)) void *allocate(size_t count, size_t size);
__attribute__((returns_nonnull, format(printf, 1, 2))) char *text_of(const char *format, ...);

/* `what` names the flag or variable in the message about a bad value. */
long parse_integer(const char *what, const char *text, long min, long max);
double parse_number(const char *what, const char *text, double min, double max);
/* A number, perhaps with a fraction, and then nothing or a binary K, M or G. */
size_t parse_bytes(const char *what, const char *text);

/* The full path of one of Tutti's libraries, in the build or installation that this program is part of. */
char *find_library(const char *name);
