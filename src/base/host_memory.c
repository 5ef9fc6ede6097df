#include "base/host_memory.h"

#include <glib.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

typedef struct {
    const char *file_system, *controller; // v2 has one tree, which names no controller
    const char *limits[2], *usage;        // files
    const char *cache[2];                 // keys of memory.stat
} CgroupVersion;

// Above memory.high a process is not killed, but slowed to a crawl.
static const CgroupVersion versions[] = {
    {"cgroup2", NULL, {"memory.max", "memory.high"}, "memory.current", {"\nactive_file ", "\ninactive_file "}},
    {"cgroup",
     "memory",
     {"memory.limit_in_bytes"},
     "memory.usage_in_bytes",
     {"\ntotal_active_file ", "\ntotal_inactive_file "}}};

// Empty if it cannot be read. A newline is put first, so that every line starts with one.
static char *read_text(const char *folder, const char *file) {
    g_autofree char *path = g_build_filename(folder, file, NULL), *text = NULL;
    return g_strconcat("\n", g_file_get_contents(path, &text, NULL, NULL) ? text : "", NULL);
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

static uint64_t room_in_cgroup(const char *folder, const CgroupVersion *version) {
    g_autofree char *figures = read_text(folder, "memory.stat");
    // v1 also tells of the limits above a container's own part of the tree.
    uint64_t limit = number_after(figures, "\nhierarchical_memory_limit ", UINT64_MAX);
    uint64_t used = number_in(folder, version->usage, 0);
    for (int i = 0; i < 2; i++) {
        uint64_t own_limit = version->limits[i] ? number_in(folder, version->limits[i], UINT64_MAX) : UINT64_MAX;
        uint64_t cache = number_after(figures, version->cache[i], 0);
        limit = MIN(limit, own_limit);
        used -= MIN(used, cache);
    }
    return limit - MIN(limit, used);
}

static bool lists(const char *list, const char *word) {
    g_auto(GStrv) words = g_strsplit(list, ",", -1);
    return g_strv_contains((const char *const *)words, word);
}

// Lines are ID:CONTROLLERS:PATH.
static char *own_cgroup(const char *root, const CgroupVersion *version) {
    g_autofree char *text = read_text(root, "proc/self/cgroup");
    g_auto(GStrv) lines = g_strsplit(text, "\n", -1);
    for (char **line = lines; *line; line++) {
        g_auto(GStrv) fields = g_strsplit(*line, ":", 3);
        if (g_strv_length(fields) == 3 && (version->controller ? lists(fields[1], version->controller) : !*fields[1]))
            return g_strdup(fields[2]);
    }
    return NULL;
}

// Slurm limits the job and the step, and puts a task further down.
static uint64_t room_down_to(const char *top, const char *path, const CgroupVersion *version) {
    g_autoptr(GString) folder = g_string_new(top);
    g_auto(GStrv) names = g_strsplit(path, "/", -1);
    uint64_t room = room_in_cgroup(top, version);
    for (char **name = names; *name; name++) {
        g_string_append_printf(folder, "/%s", *name);
        uint64_t own = **name ? room_in_cgroup(folder->str, version) : room;
        room = MIN(room, own);
    }
    return room;
}

// A line of mountinfo is ID PARENT DEVICE SUBTREE PLACE OPTIONS... - FILE_SYSTEM SOURCE OPTIONS.
static uint64_t room_under_mount(const char *root, const char *line, const char *own, const CgroupVersion *version) {
    const char *dash = strstr(line, " - ");
    g_auto(GStrv) before = g_strsplit(line, " ", 6), after = g_strsplit(dash ? dash + 3 : "", " ", 3);
    if (g_strv_length(before) < 6 || g_strv_length(after) < 3 || !g_str_equal(after[0], version->file_system) ||
        (version->controller && !lists(after[2], version->controller)))
        return UINT64_MAX;
    g_autofree char *subtree = g_strcompress(before[3]), *place = g_strcompress(before[4]);
    g_autofree char *top = g_build_filename(root, place, NULL);
    size_t shared = g_str_equal(subtree, "/") ? 0 : strlen(subtree);
    bool is_inside = strncmp(own, subtree, shared) == 0 && (own[shared] == '/' || !own[shared]);
    return is_inside ? room_down_to(top, own + shared, version) : UINT64_MAX;
}

size_t host_memory_available(const char *root) {
    g_autofree char *figures = read_text(root, "proc/meminfo"), *mounts = read_text(root, "proc/self/mountinfo");
    g_auto(GStrv) lines = g_strsplit(mounts, "\n", -1);
    uint64_t room = number_after(figures, "\nMemAvailable:", 0) << 10;
    for (const CgroupVersion *version = versions; version < versions + G_N_ELEMENTS(versions); version++) {
        g_autofree char *own = own_cgroup(root, version);
        for (char **line = lines; own && *line; line++) {
            uint64_t under_mount = room_under_mount(root, *line, own, version);
            room = MIN(room, under_mount);
        }
    }
    return room;
}
