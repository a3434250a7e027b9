/* The processes that a launcher started together, and notes between them that go through that launcher. The state is
 * the process's, for one thread at a time. */
#pragma once

#include "launch/variables.h"

enum { NOTE_BYTES = 256, MAX_PROCESSES = 1 << 20 };

struct launch_note {
    char bytes[NOTE_BYTES];
};

struct launcher {
    /* Leaves launch.name NULL if this launcher did not start the process. */
    ncclResult_t (*join)(void);
    /* Publishes a note and waits until all processes have. Rounds count from 1. */
    ncclResult_t (*post)(unsigned round, const struct launch_note *note);
    /* Reads a note of the latest round. */
    ncclResult_t (*fetch)(unsigned round, int rank, struct launch_note *note);
    ncclResult_t (*leave)(void); /* may be NULL */
};

extern struct launch_state {
    const char *name; /* NULL for a process that was started alone */
    int rank, size;
    int local_rank; /* among the processes on this machine; -1 if the launcher does not say */

    /* NULL if there is none, or if it only sets variables. Those say where rank 0 may listen. */
    const struct launcher *launcher;
    char host[256];
    int port;
    uint64_t identity; /* tells the job from others that use the port */

    uint64_t deadline; /* of any wait for the other processes; 0 for none */
} launch;

/* It is an error if a launcher started several processes and cannot be joined. With `trusts_variables`, PyTorch's four
 * variables win over a launcher further out, whose process may have started these. */
ncclResult_t launch_join(bool trusts_variables);
/* Posts `mine`, and reads the bytes of `count` processes from `first` on. All processes call it alike. */
ncclResult_t launch_exchange(const void *mine, size_t bytes, int first, int count, void *theirs);
ncclResult_t launch_leave(void);

/* The rest is for the launchers. */
extern const struct launcher launcher_run, launcher_torchrun, launcher_pmix, launcher_pmi;

/* Takes the launcher's name, the rank and the size, if both variables are set. */
ncclResult_t launch_from_variables(const char *name, const char *rank_name, const char *size_name);

/* Without its trailing zeros, which launchers that keep every note need not store. At least 1. */
static inline size_t note_length(const struct launch_note *note)
{
    size_t length = sizeof note->bytes;
    while (length > 1 && note->bytes[length - 1] == 0)
        length--;
    return length;
}

/* Blocking sockets. `peer` is for the messages. */
ncclResult_t socket_connect(const char *host, const char *port, const char *peer, int *stream);
ncclResult_t socket_send(int stream, const void *data, size_t bytes, const char *peer);
ncclResult_t socket_receive(int stream, void *data, size_t bytes, const char *peer);
bool socket_is_readable(int stream, uint64_t deadline);
/* How long processes wait for each other at the start: TUTTI_TIMEOUT, or five minutes. */
uint64_t join_deadline(void);
