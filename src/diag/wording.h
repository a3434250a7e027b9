/* The phrases that verdicts are made of. Each appends to a text, as far as it has room. */
#pragma once

#include "bootstrap/team.h"
#include "diag/snapshot.h"

#define say(text, ...) APPEND(text, ERROR_TEXT_BYTES, __VA_ARGS__)
void say_communicator(char text[ERROR_TEXT_BYTES], const struct team *team);
/* Starts a line about a rank. */
void say_rank(char text[ERROR_TEXT_BYTES], const struct team *team, int rank);
/* "AllReduce count=409600 float32 sum"; say_call puts "operation 7, " or "transfer 2, " before that. */
void say_arguments(char text[ERROR_TEXT_BYTES], const struct recorder_entry *entry);
void say_call(char text[ERROR_TEXT_BYTES], const char *before, const struct recorder_entry *entry);
void say_last_call(char text[ERROR_TEXT_BYTES], const struct snapshot *snapshot);
