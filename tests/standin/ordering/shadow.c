#include "shadow.h"
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

enum { PAGE = 4096, BUCKETS = 1 << 16 };

struct page {
    struct page *next;
    uint64_t file, number;
    struct shadow_byte bytes[PAGE];
    struct message *messages[PAGE / sizeof(uint32_t)];
};

static void lengthen(struct clock *clock, unsigned length)
{
    if (length <= clock->length)
        return;
    uint32_t *times = realloc(clock->times, length * sizeof *times);
    if (!times)
        abort();
    memset(times + clock->length, 0, (length - clock->length) * sizeof *times);
    *clock = (struct clock){length, times};
}

void clock_join(struct clock *clock, const struct clock *other)
{
    lengthen(clock, other->length);
    for (size_t i = 0, length = other->length; i < length; i++)
        clock->times[i] = MAX(clock->times[i], other->times[i]);
}

void clock_join_reads(struct clock *clock, const struct clock *other)
{
    lengthen(clock, other->length);
    for (size_t i = 1, length = other->length; i < length; i += 2)
        clock->times[i] = MAX(clock->times[i], other->times[i]);
}

void clock_set(struct clock *clock, unsigned agent, bool writes, uint32_t time)
{
    lengthen(clock, 2 * agent + 2);
    clock->times[2 * agent + !writes] = time;
}

/* Ranks of one process each map, and register, the memory that they share. */
static void identify_host_memory(struct region *region)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    char line[512];
    region->file = ~region->id;
    while (maps && fgets(line, sizeof line, maps)) {
        uintptr_t start, end, base = (uintptr_t)region->base;
        uint64_t offset, inode;
        if (sscanf(line, "%" SCNxPTR "-%" SCNxPTR " %*3cs %" SCNx64 " %*s %" SCNu64, &start, &end, &offset, &inode) ==
                4 &&
            start <= base && base < end) {
            region->file = inode;
            region->offset = offset + base - start;
        }
    }
    if (!maps || fclose(maps))
        abort();
}

static struct page *page_at(uint64_t file, uint64_t number)
{
    static struct page *buckets[BUCKETS];
    struct page **link = &buckets[(file * 7919 + number) % BUCKETS];
    while (*link && ((*link)->file != file || (*link)->number != number))
        link = &(*link)->next;
    if (!*link) {
        *link = allocate_zeroed(sizeof **link);
        (*link)->file = file;
        (*link)->number = number;
    }
    return *link;
}

bool shadow_at(const void *address, struct shadow *shadow)
{
    struct region *region = region_at(address);
    if (!region)
        return false;
    if (!region->file)
        identify_host_memory(region);
    uint64_t offset = region->offset + ((const char *)address - region->base), within = offset % PAGE;
    struct page *page = page_at(region->file, offset / PAGE);
    *shadow = (struct shadow){&page->bytes[within], PAGE - within, &page->messages[within / sizeof(uint32_t)], region};
    return true;
}
