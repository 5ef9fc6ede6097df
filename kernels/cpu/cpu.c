#include "kernels/cpu/cpu.h"

#include <glib.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/host_limits.h"
#include "kernels/cpu/plain.h"
#include "kernels/math/checksum.h"

extern const CpuPath path_avx512_bf16, path_avx512, path_avx2, path_portable;

const CpuPath *const cpu_paths[] = {
#ifdef __x86_64__
    &path_avx512_bf16, &path_avx512, &path_avx2,
#endif
    &path_portable, NULL};

typedef struct {
    Device device;
    void *scratch;
    size_t scratch_bytes, free_bytes;
    const char *failure;
} Cpu;

static void *allocate([[maybe_unused]] Device *device, size_t bytes) {
    enum { CACHE_LINE = 64, HUGE_PAGE = 2 << 20 };
    bool huge = bytes >= HUGE_PAGE / 2;
    size_t alignment = huge ? HUGE_PAGE : CACHE_LINE, size = round_up(MAX(bytes, 1), alignment);
    void *memory = aligned_alloc(alignment, size);
    if (memory && huge)
        madvise(memory, size, MADV_HUGEPAGE);
    return memory;
}

static void release([[maybe_unused]] Device *device, void *memory) {
    free(memory);
}

static void copy([[maybe_unused]] Device *device, void *to, const void *from, size_t bytes) {
    memcpy(to, from, bytes);
}

static size_t free_bytes(Device *device) {
    Cpu *cpu = (Cpu *)device;
    if (!cpu->free_bytes)
        cpu->free_bytes = host_memory_available("/");
    return cpu->free_bytes;
}

static uint64_t checksum([[maybe_unused]] Device *device, const uint64_t *words, int64_t count) {
    return checksum_words(words, count, 0, 1);
}

static const char *finish(Device *device) {
    return ((Cpu *)device)->failure;
}

static void close_cpu(Device *device) {
    free(((Cpu *)device)->scratch);
    g_free(device->loader);
    g_free(device);
}

void *cpu_scratch(Device *device, size_t bytes) {
    Cpu *cpu = (Cpu *)device;
    if (bytes > cpu->scratch_bytes) {
        free(cpu->scratch);
        cpu->scratch = allocate(device, bytes);
        cpu->scratch_bytes = cpu->scratch ? bytes : 0;
        if (!cpu->scratch)
            cpu->failure = "out of memory";
    }
    return cpu->scratch;
}

Device *cpu_open(const CpuPath *path) {
    Device *device = g_malloc0(sizeof(Cpu));
    *device = (Device){.ops = {.allocate = allocate,
                               .release = release,
                               .upload = copy,
                               .download = copy,
                               .free_bytes = free_bytes,
                               .checksum = checksum,
                               .finish = finish,
                               .close = close_cpu},
                       .fastest_type = TYPE_F32,
                       .chunk_rows = 512,
                       .chunk_vocabulary = 1536};
    snprintf(device->name, sizeof device->name, "cpu (%s)", path ? path->name : "plain");
    plain_install(&device->ops);
    if (path)
        path->install(device);
    device->loader = g_memdup2(device, sizeof(Cpu));
    device->loader->ops.allocate = device_landing;
    return device;
}

Device *cpu_open_fastest(GError **error) {
    const char *wanted = g_getenv("KVCAL_CPU_PATH");
    g_autoptr(GString) usable = g_string_new(NULL);
    for (const CpuPath *const *path = cpu_paths; *path; path++) {
        if (!(*path)->runs_here())
            continue;
        if (!wanted || g_str_equal(wanted, (*path)->name))
            return cpu_open(*path);
        g_string_append_printf(usable, "%s, ", (*path)->name);
    }
    if (g_strcmp0(wanted, "plain") == 0)
        return cpu_open(NULL);
    error_set(error, EXIT_BAD_INPUT, "KVCAL_CPU_PATH is \"%s\"; this CPU runs %splain", wanted, usable->str);
    return NULL;
}
