/* NCCL_TOPO_FILE over what hwloc finds in the stand-in's PCI tree, and files that cannot be used. */
#include "topo/pci_tree.h"
#include <setjmp.h>
#include <stdarg.h>
#include <sys/stat.h>

#include <cmocka.h>

static char path[] = "/tmp/tutti-topology-XXXXXX";

static void write_file(const char *head, const char *repeated, int times, const char *tail)
{
    FILE *file = fopen(path, "w");
    if (!file) {
        fail_msg("cannot write %s", path);
        return;
    }
    fputs(head, file);
    while (times-- > 0)
        fputs(repeated, file);
    fputs(tail, file);
    assert_int_equal(fclose(file), 0);
}

/* hwloc has 18 and 28 under one switch, with 38 near them, on NUMA node 0, and 58 on node 1. */
static void the_file_comes_before_hwloc(void **state)
{
    (void)state;
    write_file("<!-- A cloud's. -->\n<system version='1'>\n"
               "<cpu numaid='1' arch='x86_64'><pci busid='ffff:ff:01.0' class='0x060400'>"
               "  <pci busid='0000:18:00.0' class='0x030200'><gpu dev='0'><nvlink target='0000:28:00.0'/></gpu></pci>"
               "  <pci busid='0101:00:00.0' class='0x020700'/>"
               "  <pci busid='ffff:ff:02.0'><pci busid='000A:00:00.0'/></pci></pci>"
               " <pci busid='0102:00:00.0'/><pci busid='0103:00:00.0'/></cpu>"
               "<cpu numaid='3'><pci busid='0104:00:00.0'/></cpu></system>",
               "", 0, "");
    setenv("NCCL_TOPO_FILE", path, 1);
    static const struct {
        const char *first, *second;
        enum distance distance;
    } pairs[] = {{"0000:18:00.0", "0101:00:00.0", DISTANCE_PIX},    {"0000:18:00.0", "000a:00:00.0", DISTANCE_PXB},
                 {"0000:18:00.0", "0102:00:00.0", DISTANCE_PHB},    {"0102:00:00.0", "0103:00:00.0", DISTANCE_PHB},
                 {"0000:18:00.0", "0104:00:00.0", DISTANCE_SYS},    {"0000:18:00.0", "0000:28:00.0", DISTANCE_SYS},
                 {"0000:18:00.0", "0000:58:00.0", DISTANCE_PHB},    {"0000:28:00.0", "0000:38:00.0", DISTANCE_PXB},
                 {"0000:18:00.0", "0105:00:00.0", DISTANCE_UNKNOWN}};
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        pci_address first = pci_address_of(pairs[i].first), second = pci_address_of(pairs[i].second);
        assert_int_equal(pci_distance(first, second), pairs[i].distance);
        assert_int_equal(pci_distance(second, first), pairs[i].distance);
    }
}

static int levels_above(const struct pci_tree *tree, const struct pci_node *node)
{
    return node->parent == PCI_NO_SWITCH ? 0 : 1 + levels_above(tree, &tree->nodes[node->parent]);
}

static void a_dump_reads_back(void **state)
{
    (void)state;
    struct pci_tree found = {0}, read_back = {0};
    char why[TOPOLOGY_CAUSE_BYTES];
    hwloc_add_devices(&found);
    assert_true(found.count > 9);
    assert_true(topology_file_write(path, &found));
    assert_true(topology_file_read(path, &read_back, why));
    assert_int_equal(read_back.count, found.count);
    for (const struct pci_node *node = found.nodes; node < found.nodes + found.count; node++) {
        const struct pci_node *copy = node->address ? pci_tree_find(&read_back, node->address) : NULL;
        assert_true(!node->address || (copy && copy->numa == node->numa && copy->class == node->class &&
                                       levels_above(&read_back, copy) == levels_above(&found, node)));
    }
    assert_false(topology_file_write("/dev/full", &found));
    free(found.nodes);
    free(read_back.nodes);
}

static void expect_refused(const char *file, const char *cause)
{
    struct pci_tree tree = {0};
    char why[TOPOLOGY_CAUSE_BYTES];
    assert_false(topology_file_read(file, &tree, why));
    assert_int_equal(tree.count, 0);
    if (!strstr(why, cause))
        fail_msg("\"%s\" does not say \"%s\"", why, cause);
}

static void bad_files_are_refused_with_their_cause(void **state)
{
    (void)state;
    static const struct {
        const char *head, *repeated;
        int times;
        const char *tail, *cause;
    } files[] = {{"", "", 0, "", "line 1: no element found"},
                 {"<system>\n<cpu>\n<pci busid='0000:18:00.0'>\n</cpu>", "", 0, "", "line 4: mismatched tag"},
                 {"<graphs/>", "", 0, "", "no <pci> element"},
                 {"<system><pci busid='0000:18:00.0'/></system>", "", 0, "", "outside any <cpu>"},
                 {"<cpu><pci busid='18:00'/></cpu>", "", 0, "", "has no busid"},
                 {"<cpu>", "<pci busid='0000:18:00.0'/>", 4097, "</cpu>", "more than 4,096"},
                 {"<cpu>", "<pci busid='0000:18:00.0'>", 17, "", "16 levels"},
                 {"<cpu>", " ", 1 << 20, "</cpu>", "larger than 1 MiB"}};
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        write_file(files[i].head, files[i].repeated, files[i].times, files[i].tail);
        expect_refused(path, files[i].cause);
    }
    expect_refused("/", "Is a directory");
    unlink(path);
    expect_refused(path, "No such file");
    assert_int_equal(mkfifo(path, 0600), 0);
    expect_refused(path, "no element found");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_file_comes_before_hwloc),
        cmocka_unit_test(a_dump_reads_back),
        cmocka_unit_test(bad_files_are_refused_with_their_cause),
    };
    close(mkstemp(path));
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    unlink(path);
    return failures;
}
