/* Bytes that come in at the end and leave at the start. It begins as zeros. */
#pragma once

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

struct byte_queue {
    char *bytes;
    size_t start, end, capacity;
};

static inline size_t queue_size(const struct byte_queue *queue)
{
    return queue->end - queue->start;
}

static inline bool queue_reserve(struct byte_queue *queue, size_t room)
{
    size_t size = queue_size(queue);
    if (size && queue->capacity - queue->end >= room)
        return true;
    if (size && queue->start)
        memmove(queue->bytes, queue->bytes + queue->start, size);
    queue->start = 0;
    queue->end = size;
    size_t capacity = size + MAX(room, size);
    if (capacity <= queue->capacity)
        return true;
    char *bytes = realloc(queue->bytes, capacity);
    if (!bytes)
        return false;
    queue->bytes = bytes;
    queue->capacity = capacity;
    return true;
}
