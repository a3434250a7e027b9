/* What job.c needs from each kind of launcher, and what they share. */
#pragma once

#include "common/job.h"
#include "common/roster.h"
#include "common/tool.h"

struct note {
    char bytes[NOTE_BYTES];
};

/* Without its trailing zeros, which launchers that keep every note need not store. At least 1. */
static inline size_t note_length(const struct note *note)
{
    size_t length = sizeof note->bytes;
    while (length > 1 && note->bytes[length - 1] == 0)
        length--;
    return length;
}

struct launcher {
    /* Returns false if this launcher did not start the process. */
    bool (*join)(struct job *job);
    /* Publishes a note and waits until all processes have. Rounds count from 1. */
    void (*post)(const struct job *job, unsigned round, const struct note *note);
    /* Reads a note of the latest round. */
    void (*fetch)(const struct job *job, unsigned round, int rank, struct note *note);
    void (*leave)(const struct job *job); /* may be NULL */
};

extern const struct launcher launcher_run, launcher_torchrun, launcher_pmix, launcher_pmi, launcher_tcp;

enum { MAX_PROCESSES = 1 << 20 };

/* Reads the job's rank and size from two variables. Returns false if either is unset. */
bool job_from_variables(struct job *job, const char *launcher, const char *rank_name, const char *size_name);

/* Blocking streams. A failure ends the process, with `peer` in the message. */
int wire_connect(const char *host, const char *port, const char *peer);
void wire_send(int stream, const void *data, size_t bytes, const char *peer);
void wire_receive(int stream, void *data, size_t bytes, const char *peer);
/* How long processes wait for each other at the start: TUTTI_TIMEOUT, or five minutes. */
uint64_t join_deadline(void);
