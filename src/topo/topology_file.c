/* NCCL's XML: each <cpu> is a NUMA node, and a <pci> within another hangs from that switch. Clouds supply such files
 * because a virtual machine's own PCI tree hides the switches. The declarations are those of expat.h. */
#include "topo/pci_tree.h"
#include <dlfcn.h>
#include <fcntl.h>

enum { MOST_BYTES = 1 << 20, MOST_NODES = 4096, MOST_LEVELS = 16, OUTSIDE_CPU = -2 };

struct reading {
    struct pci_tree tree;
    int numa, parent, levels;
    const char *fault;
};

static const char *attribute(const char **attributes, const char *name, const char *otherwise)
{
    for (; *attributes; attributes += 2)
        if (strcmp(attributes[0], name) == 0)
            return attributes[1];
    return otherwise;
}

static void start_element(void *context, const char *name, const char **attributes)
{
    struct reading *reading = context;
    if (strcmp(name, "cpu") == 0)
        reading->numa = (int)MAX(strtol(attribute(attributes, "numaid", "-1"), NULL, 0), -1);
    if (strcmp(name, "pci") != 0 || reading->fault)
        return;
    const char *bus_id = attribute(attributes, "busid", "");
    struct pci_node node = {pci_address_of(bus_id), strtoul(attribute(attributes, "class", "0"), NULL, 16),
                            reading->numa, reading->parent};
    if (reading->numa == OUTSIDE_CPU)
        reading->fault = "a <pci> is outside any <cpu>";
    else if (!node.address && strcmp(bus_id, "0000:00:00.0") != 0)
        reading->fault = "a <pci> has no busid of the form 0000:3b:00.0";
    else if (reading->tree.count == MOST_NODES || ++reading->levels > MOST_LEVELS)
        reading->fault = "it has more than 4,096 <pci> elements, or more than 16 levels of them";
    else if ((reading->parent = pci_tree_add(&reading->tree, node)) < 0)
        reading->fault = "out of host memory";
}

static void end_element(void *context, const char *name)
{
    struct reading *reading = context;
    if (strcmp(name, "cpu") == 0)
        reading->numa = OUTSIDE_CPU;
    if (strcmp(name, "pci") != 0 || reading->fault)
        return;
    reading->parent = reading->tree.nodes[reading->parent].parent;
    reading->levels--;
}

static bool refuse(char why[TOPOLOGY_CAUSE_BYTES], const char *cause)
{
    snprintf(why, TOPOLOGY_CAUSE_BYTES, "%s", cause);
    return false;
}

static bool parse(const char *text, int bytes, struct reading *reading, char why[TOPOLOGY_CAUSE_BYTES])
{
    void *library = dlopen("libexpat.so.1", RTLD_LAZY | RTLD_LOCAL);
    if (!library)
        return refuse(why, dlerror());
    void *(*create)(const char *) = dlsym(library, "XML_ParserCreate");
    void (*set_context)(void *, void *) = dlsym(library, "XML_SetUserData");
    void (*set_handlers)(void *, typeof(start_element), typeof(end_element)) = dlsym(library, "XML_SetElementHandler");
    int (*feed)(void *, const char *, int, int) = dlsym(library, "XML_Parse");
    int (*error_of)(void *) = dlsym(library, "XML_GetErrorCode");
    const char *(*error_named)(int) = dlsym(library, "XML_ErrorString");
    unsigned long (*line_of)(void *) = dlsym(library, "XML_GetCurrentLineNumber");
    void (*destroy)(void *) = dlsym(library, "XML_ParserFree");
    void *parser = create(NULL);
    if (!parser)
        return refuse(why, "out of host memory");
    set_context(parser, reading);
    set_handlers(parser, start_element, end_element);
    bool is_xml = feed(parser, text, bytes, true);
    if (!is_xml)
        snprintf(why, TOPOLOGY_CAUSE_BYTES, "line %lu: %s", line_of(parser), error_named(error_of(parser)));
    destroy(parser);
    if (reading->fault)
        return refuse(why, reading->fault);
    return is_xml && (reading->tree.count || refuse(why, "it has no <pci> element"));
}

bool topology_file_read(const char *path, struct pci_tree *tree, char why[TOPOLOGY_CAUSE_BYTES])
{
    /* Without waiting, in case it is a pipe. */
    int fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    char *text = fd < 0 ? NULL : malloc(MOST_BYTES + 1);
    ssize_t bytes = text ? read(fd, text, MOST_BYTES + 1) : -1;
    struct reading reading = {.numa = OUTSIDE_CPU, .parent = PCI_NO_SWITCH};
    bool is_read = bytes < 0            ? refuse(why, strerror(errno))
                   : bytes > MOST_BYTES ? refuse(why, "it is larger than 1 MiB")
                                        : parse(text, (int)bytes, &reading, why);
    if (is_read)
        *tree = reading.tree;
    else
        free(reading.tree.nodes);
    free(text);
    if (fd >= 0)
        close(fd);
    return is_read;
}

static void write_children(FILE *file, const struct pci_tree *tree, int numa, int parent, int depth)
{
    for (int i = parent + 1; i < tree->count; i++) {
        const struct pci_node *node = &tree->nodes[i];
        if (node->numa != numa || node->parent != parent)
            continue;
        unsigned domain = node->address >> 16, rest = (uint16_t)node->address;
        fprintf(file, "%*s<pci busid=\"%04x:%02x:%02x.%x\" class=\"0x%06x\">\n", 2 * depth, "", domain, rest >> 8,
                rest >> 3 & 31, rest & 7, node->class);
        write_children(file, tree, numa, i, depth + 1);
        fprintf(file, "%*s</pci>\n", 2 * depth, "");
    }
}

bool topology_file_write(const char *path, const struct pci_tree *tree)
{
    FILE *file = fopen(path, "we");
    if (!file)
        return false;
    fputs("<system version=\"1\">\n", file);
    for (int i = 0; i < tree->count; i++) {
        int numa = tree->nodes[i].numa, first = 0;
        while (tree->nodes[first].numa != numa)
            first++;
        if (first < i)
            continue;
        fprintf(file, "  <cpu numaid=\"%d\">\n", numa);
        write_children(file, tree, numa, PCI_NO_SWITCH, 2);
        fputs("  </cpu>\n", file);
    }
    fputs("</system>\n", file);
    bool is_written = !ferror(file);
    return fclose(file) == 0 && is_written;
}
