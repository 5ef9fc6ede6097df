#include "kernels/devices.h"

#include <dlfcn.h>
#include <glob.h>
#include <malloc.h>
#include <stdlib.h>

#include "kernels/cpu/cpu.h"

// By default a waiting thread spins for milliseconds. If another program takes a core, it then holds up the very
// thread that it waits for, and a run takes five times as long.
__attribute__((constructor(101))) static void shorten_spinning(void) {
    if (!getenv("OMP_WAIT_POLICY"))
        setenv("GOMP_SPINCOUNT", "3000", false);
}

static Device *open_cpu(GError **error) {
    // Each pass takes and frees the same buffers. Kept on the heap, their pages are not faulted in again.
    mallopt(M_MMAP_MAX, 0);
    mallopt(M_TRIM_THRESHOLD, -1);
    return cpu_open_fastest(error);
}

// Asks the driver itself, so that the answer does not depend on the plug-in. Gives a CUresult, or -1 with no driver.
static int count_gpus(int *count) {
    enum { NO_DEVICE = 100, STUB_LIBRARY = 34 };
    *count = 0;
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY);
    int (*start)(unsigned) = driver ? dlsym(driver, "cuInit") : NULL;
    int (*get_count)(int *) = driver ? dlsym(driver, "cuDeviceGetCount") : NULL;
    if (!start || !get_count)
        return -1;
    int status = start(0);
    return status == NO_DEVICE ? 0 : status == STUB_LIBRARY ? -1 : status ? status : get_count(count);
}

// A GPU whose driver is broken or missing still has its device file.
static bool gpu_is_visible(void) {
    const char *listed = g_getenv("CUDA_VISIBLE_DEVICES");
    if (listed && (!*listed || *listed == '-'))
        return false;
    int count;
    if (count_gpus(&count) == 0)
        return count > 0;
    glob_t files;
    bool found = glob("/dev/nvidia[0-9]*", GLOB_NOSORT, NULL, &files) == 0;
    globfree(&files);
    return found;
}

// It lies beside the program in a build folder, and among the libraries once installed. NULL if there is none.
static char *find_plugin(void) {
    const char *named = g_getenv("KVCAL_CUDA_PLUGIN");
    if (named)
        return g_strdup(named);
    g_autofree char *program = g_file_read_link("/proc/self/exe", NULL);
    g_autofree char *folder = g_path_get_dirname(program ? program : ".");
    const char *const places[] = {".", INSTALLED_PLUGIN_FOLDER};
    for (size_t i = 0; i < G_N_ELEMENTS(places); i++) {
        g_autofree char *path = g_build_filename(folder, places[i], "libkvcal-cuda.so", NULL);
        if (g_file_test(path, G_FILE_TEST_EXISTS))
            return g_steal_pointer(&path);
    }
    return NULL;
}

static Device *open_cuda(int local_rank, GError **error) {
    g_autofree char *path = find_plugin();
    char failure[512] = "this build has no CUDA plug-in; build again with nvcc on the PATH";
    if (path) {
        void *plugin = dlopen(path, RTLD_NOW);
        CudaOpen *open = plugin ? dlsym(plugin, CUDA_OPEN_SYMBOL) : NULL;
        if (!open)
            g_strlcpy(failure, dlerror(), sizeof failure);
        Device *device = open ? open(local_rank, failure, sizeof failure) : NULL;
        if (device)
            return device;
    }
    error_set(error, EXIT_FAILED, "cannot use a GPU: %s (--device cpu runs without one)", failure);
    return NULL;
}

Device *device_open(const char *kind, int local_rank, GError **error) {
    bool on_gpu = g_str_equal(kind, "cuda") || (g_str_equal(kind, "auto") && gpu_is_visible());
    return on_gpu ? open_cuda(local_rank, error) : open_cpu(error);
}
