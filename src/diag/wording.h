/* The phrases that verdicts are made of. Each appends to a text, as far as it has room. */
#pragma once

#include "bootstrap/team.h"
#include "diag/snapshot.h"

__attribute__((format(printf, 2, 3))) void say(char text[ERROR_TEXT_BYTES], const char *format, ...);
void say_communicator(char text[ERROR_TEXT_BYTES], const struct team *team);
/* Starts a line about a rank. */
void say_rank(char text[ERROR_TEXT_BYTES], const struct team *team, int rank);
void say_call(char text[ERROR_TEXT_BYTES], const char *before, const struct recorder_entry *entry);
void say_last_call(char text[ERROR_TEXT_BYTES], const struct snapshot *snapshot);
