/* Where windows are placed, with a kind of memory that only keeps count. */
#include "harness/random.h"
#include "mem/flat_map.h"
#include <setjmp.h>
#include <stdarg.h>

/* cmocka has a fail() too. */
#undef fail
#include <cmocka.h>

enum { MAPS = 24, STEPS = 20000 };

static int reservations, mappings;
static uintptr_t next_address = (uintptr_t)1 << 40;

static ncclResult_t reserve(const void *context, size_t bytes, void **address)
{
    (void)context;
    *address = (void *)next_address;
    next_address += bytes;
    reservations++;
    return ncclSuccess;
}

static void unreserve(const void *context, void *address, size_t bytes)
{
    (void)context, (void)address, (void)bytes;
    reservations--;
}

static ncclResult_t map(const void *context, const union memory_handle *handle, void *at, size_t bytes,
                        struct mapping *mapping)
{
    (void)context, (void)handle;
    *mapping = (struct mapping){at, bytes, true};
    mappings++;
    return ncclSuccess;
}

static void unmap(const void *context, const struct mapping *mapping)
{
    (void)context, (void)mapping;
    mappings--;
}

static bool is_free(struct flat_map *const *maps, const char *address, size_t bytes)
{
    for (int i = 0; i < MAPS; i++)
        if (maps[i] && maps[i]->mappings->address < address + bytes &&
            address < maps[i]->mappings->address + maps[i]->mappings->bytes)
            return false;
    return true;
}

static bool any_has_room(struct flat_map *const *maps, size_t bytes)
{
    for (int i = 0; i < MAPS; i++)
        for (size_t start = 0; maps[i] && start + bytes <= maps[i]->stride; start += GIB / 2)
            if (is_free(maps, maps[i]->reservation + start, bytes))
                return true;
    return false;
}

static int reservations_in_use(struct flat_map *const *maps)
{
    int count = 0;
    for (int i = 0; i < MAPS; i++) {
        bool first = maps[i];
        for (int j = 0; j < i && first; j++)
            first = !maps[j] || maps[j]->reservation != maps[i]->reservation;
        count += first;
    }
    return count;
}

static void maps_never_overlap_and_reserve_only_what_they_need(void **state)
{
    (void)state;
    static const struct memory_methods methods = {.reserve = reserve, unreserve, map, unmap};
    struct flat_space space = {{&methods}, 1, PTHREAD_MUTEX_INITIALIZER};
    struct team team = {.nlocal = 1};
    struct flat_map *maps[MAPS] = {0}, *made = NULL;
    uint64_t seed = 1;
    for (int step = 0; step < STEPS; step++) {
        int i = (int)random_below(&seed, MAPS);
        flat_map_close(&space, maps[i]);
        maps[i] = NULL;
        assert_int_equal(reservations, reservations_in_use(maps));

        size_t bytes = (1 + random_below(&seed, random_one_in(&seed, 8) ? 12 : 3)) * GIB / 2;
        struct memory_extent extent = {bytes, 4 * KIB, random_below(&seed, 4) * 4 * KIB};
        int expected = reservations + !any_has_room(maps, bytes);
        assert_int_equal(flat_map_open(&space, &team, 0, &(union memory_handle){0}, &extent, &made), ncclSuccess);
        char *address = made->mappings->address;
        assert_int_equal(reservations, expected);
        assert_ptr_equal(made->flat, address + extent.offset);
        assert_true(address >= made->reservation && address + bytes <= made->reservation + made->stride);
        assert_true(is_free(maps, address, bytes));
        maps[i] = made;
    }
    for (int i = 0; i < MAPS; i++)
        flat_map_close(&space, maps[i]);
    assert_int_equal(reservations, 0);
    assert_int_equal(mappings, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(maps_never_overlap_and_reserve_only_what_they_need)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
