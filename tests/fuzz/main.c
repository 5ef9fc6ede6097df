// FUZZ_TARGET=NAME tool-fuzz MUTANTS SEED FILE...: gives the target each file, and then mutants of them.
// On stderr, a line for each file has "taken" or its error, and a last one the number of mutants that were taken.
// The input that ends a run is left in the file `mutant`.
#include <stdio.h>
#include <stdlib.h>
#include <sys/time.h>
#include <unistd.h>

#include "base/file.h"
#include "tests/fuzz/mutate.h"
#include "tests/fuzz/targets.h"

enum { SECONDS_MAX = 20, KEPT = 64, KEPT_BYTES_MAX = 1 << 16 };

// SIGPROF ends a run that hangs.
static bool run_in_time(GBytes *input, GError **error) {
    setitimer(ITIMER_PROF, &(struct itimerval){.it_value.tv_sec = SECONDS_MAX}, NULL);
    return target_run(input, error);
}

// Mutants that were taken are changed further, which leads away from the files without ending at the first check.
static long run_mutants(GPtrArray *pool, long count, uint32_t seed) {
    g_autoptr(GRand) draws = g_rand_new_with_seed(seed);
    guint files = pool->len;
    long taken = 0;
    while (count--) {
        guint parent = g_rand_int(draws) % (g_rand_int(draws) % 2 ? files : pool->len);
        g_autoptr(GBytes) mutant = mutate(draws, pool->pdata[parent], pool->pdata[g_rand_int(draws) % files]);
        size_t size;
        const char *data = g_bytes_get_data(mutant, &size);
        unlink("mutant");
        g_file_set_contents_full("mutant", data, (gssize)size, G_FILE_SET_CONTENTS_NONE, 0666, NULL);
        g_autoptr(GError) error = NULL;
        if (!run_in_time(mutant, &error))
            continue;
        taken++;
        if (size <= KEPT_BYTES_MAX)
            g_ptr_array_add(pool, g_steal_pointer(&mutant));
        if (pool->len > files + KEPT)
            g_ptr_array_remove_index(pool, files);
    }
    return taken;
}

int main(int count, char **arguments) {
    if (count < 4)
        return EXIT_BAD_INPUT;
    g_autoptr(GPtrArray) pool = g_ptr_array_new_with_free_func((GDestroyNotify)g_bytes_unref);
    for (char **path = arguments + 3; *path; path++) {
        g_autoptr(GError) error = NULL;
        GBytes *input = file_map(*path, &error);
        if (!input)
            g_error("%s", error->message);
        g_ptr_array_add(pool, input);
        fprintf(stderr, "%s\n", run_in_time(input, &error) ? "taken" : error->message);
    }
    fprintf(stderr, "%ld\n", run_mutants(pool, strtol(arguments[1], NULL, 10), strtoul(arguments[2], NULL, 10)));
    return 0;
}
