#include "base/host_limits.h"

#include <glib.h>
#include <stdint.h>
#include <string.h>

#include "base/file.h"

typedef struct {
    const char *file_system, *controller; // v2 has one tree, which names no controller
    uint64_t (*measure)(const char *folder);
} Tree;

// Empty if it cannot be read. A newline is put first, so that every line starts with one.
static char *read_text(const char *folder, const char *file) {
    g_autofree char *path = g_build_filename(folder, file, NULL), *text = file_text_or_empty(path);
    return g_strconcat("\n", text, NULL);
}

static uint64_t number_after(const char *text, const char *key, uint64_t otherwise) {
    const char *start = strstr(text, key);
    char *end = NULL;
    uint64_t number = start ? g_ascii_strtoull(start += strlen(key), &end, 10) : 0;
    return end == start ? otherwise : number;
}

static uint64_t number_in(const char *folder, const char *file, uint64_t otherwise) {
    g_autofree char *text = read_text(folder, file);
    return number_after(text, "\n", otherwise);
}

static uint64_t room_under(uint64_t limit, uint64_t used, uint64_t cache) {
    return limit == UINT64_MAX ? limit : limit - MIN(limit, used - MIN(used, cache));
}

// Above memory.high a process is not killed, but slowed to a crawl.
static uint64_t memory_room_v2(const char *folder) {
    g_autofree char *figures = read_text(folder, "memory.stat");
    uint64_t most = number_in(folder, "memory.max", UINT64_MAX), high = number_in(folder, "memory.high", UINT64_MAX);
    return room_under(MIN(most, high), number_in(folder, "memory.current", 0),
                      number_after(figures, "\nactive_file ", 0) + number_after(figures, "\ninactive_file ", 0));
}

// It also tells of the limits above a container's own part of the tree.
static uint64_t memory_room_v1(const char *folder) {
    g_autofree char *figures = read_text(folder, "memory.stat");
    uint64_t own = number_in(folder, "memory.limit_in_bytes", UINT64_MAX);
    uint64_t above = number_after(figures, "\nhierarchical_memory_limit ", UINT64_MAX);
    return room_under(MIN(own, above), number_in(folder, "memory.usage_in_bytes", 0),
                      number_after(figures, "\ntotal_active_file ", 0) +
                          number_after(figures, "\ntotal_inactive_file ", 0));
}

static uint64_t whole_cores(uint64_t quota, uint64_t period) {
    return quota == UINT64_MAX || !period ? UINT64_MAX : MAX(quota / period, 1);
}

// "QUOTA PERIOD", or "max PERIOD".
static uint64_t core_quota_v2(const char *folder) {
    g_autofree char *text = read_text(folder, "cpu.max");
    return whole_cores(number_after(text, "\n", UINT64_MAX), number_after(text, " ", 0));
}

// No quota is -1, which reads as UINT64_MAX.
static uint64_t core_quota_v1(const char *folder) {
    return whole_cores(number_in(folder, "cpu.cfs_quota_us", UINT64_MAX), number_in(folder, "cpu.cfs_period_us", 0));
}

static bool lists(const char *list, const char *word) {
    g_auto(GStrv) words = g_strsplit(list, ",", -1);
    return g_strv_contains((const char *const *)words, word);
}

// Lines are ID:CONTROLLERS:PATH.
static char *own_cgroup(const char *root, const Tree *tree) {
    g_autofree char *text = read_text(root, "proc/self/cgroup");
    g_auto(GStrv) lines = g_strsplit(text, "\n", -1);
    for (char **line = lines; *line; line++) {
        g_auto(GStrv) fields = g_strsplit(*line, ":", 3);
        if (g_strv_length(fields) == 3 && (tree->controller ? lists(fields[1], tree->controller) : !*fields[1]))
            return g_strdup(fields[2]);
    }
    return NULL;
}

// Slurm limits the job and the step, and puts a task further down.
static uint64_t least_down_to(const char *top, const char *path, const Tree *tree) {
    g_autoptr(GString) folder = g_string_new(top);
    g_auto(GStrv) names = g_strsplit(path, "/", -1);
    uint64_t least = tree->measure(top);
    for (char **name = names; *name; name++) {
        g_string_append_printf(folder, "/%s", *name);
        uint64_t own = **name ? tree->measure(folder->str) : least;
        least = MIN(least, own);
    }
    return least;
}

// A line of mountinfo is ID PARENT DEVICE SUBTREE PLACE OPTIONS... - FILE_SYSTEM SOURCE OPTIONS.
static uint64_t least_under_mount(const char *root, const char *line, const char *own, const Tree *tree) {
    const char *dash = strstr(line, " - ");
    g_auto(GStrv) before = g_strsplit(line, " ", 6), after = g_strsplit(dash ? dash + 3 : "", " ", 3);
    if (g_strv_length(before) < 6 || g_strv_length(after) < 3 || !g_str_equal(after[0], tree->file_system) ||
        (tree->controller && !lists(after[2], tree->controller)))
        return UINT64_MAX;
    g_autofree char *subtree = g_strcompress(before[3]), *place = g_strcompress(before[4]);
    g_autofree char *top = g_build_filename(root, place, NULL);
    size_t shared = g_str_equal(subtree, "/") ? 0 : strlen(subtree);
    bool is_inside = strncmp(own, subtree, shared) == 0 && (own[shared] == '/' || !own[shared]);
    return is_inside ? least_down_to(top, own + shared, tree) : UINT64_MAX;
}

static uint64_t least_in(const char *root, const Tree trees[2]) {
    g_autofree char *mounts = read_text(root, "proc/self/mountinfo");
    g_auto(GStrv) lines = g_strsplit(mounts, "\n", -1);
    uint64_t least = UINT64_MAX;
    for (const Tree *tree = trees; tree < trees + 2; tree++) {
        g_autofree char *own = own_cgroup(root, tree);
        for (char **line = lines; own && *line; line++) {
            uint64_t under_mount = least_under_mount(root, *line, own, tree);
            least = MIN(least, under_mount);
        }
    }
    return least;
}

size_t host_memory_available(const char *root) {
    g_autofree char *figures = read_text(root, "proc/meminfo");
    uint64_t system = number_after(figures, "\nMemAvailable:", 0) << 10;
    uint64_t room = least_in(root, (Tree[]){{"cgroup2", NULL, memory_room_v2}, {"cgroup", "memory", memory_room_v1}});
    return MIN(system, room);
}

int host_core_quota(const char *root) {
    uint64_t cores = least_in(root, (Tree[]){{"cgroup2", NULL, core_quota_v2}, {"cgroup", "cpu", core_quota_v1}});
    return (int)MIN(cores, G_MAXINT);
}
