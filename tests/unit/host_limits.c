// The files are laid out as in the kernel's admin-guide/cgroup-v2.rst and cgroup-v1/memory.rst.
#include "base/host_limits.h"

#include <ftw.h>
#include <glib.h>
#include <stdio.h>

#include "tests/unit/unit.h"

static int remove_entry(const char *path, [[maybe_unused]] const struct stat *status, [[maybe_unused]] int kind,
                        [[maybe_unused]] struct FTW *place) {
    return remove(path);
}

typedef struct {
    size_t bytes;
    int cores;
} Limits;

// `files` are paths and their texts in turn. The system has 1,024,000 bytes available.
static Limits limits_with(const char *const *files) {
    g_autofree char *root = g_dir_make_tmp(NULL, NULL);
    const char *const system[] = {"proc/meminfo", "MemTotal: 9000 kB\nMemFree: 10 kB\nMemAvailable:  1000 kB\n", NULL};
    for (int list = 0; list < 2; list++)
        for (const char *const *file = list ? files : system; *file; file += 2) {
            g_autofree char *path = g_build_filename(root, file[0], NULL), *folder = g_path_get_dirname(path);
            g_mkdir_with_parents(folder, 0700);
            assert_true(g_file_set_contents_full(path, file[1], -1, G_FILE_SET_CONTENTS_NONE, 0600, NULL));
        }
    Limits limits = {host_memory_available(root), host_core_quota(root)};
    nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    return limits;
}
#define AVAILABLE(...) limits_with((const char *[]){__VA_ARGS__, NULL}).bytes
#define CORES(...) limits_with((const char *[]){__VA_ARGS__, NULL}).cores

#define SLURM_V2                                                                                                       \
    "proc/self/cgroup", "0::/slurm/job_7/step_0/task_1\n", "proc/self/mountinfo",                                      \
        "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n30 22 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n",         \
        "cg/slurm/job_7/step_0/task_1/memory.max", "max\n"

TEST(without_a_limit_it_is_the_systems) {
    assert_int_equal(AVAILABLE("proc/self/cgroup", ""), 1024000);
    assert_int_equal(AVAILABLE(SLURM_V2), 1024000);
    assert_int_equal(AVAILABLE(SLURM_V2, "cg/slurm/memory.max", "5000000\n"), 1024000);
}

TEST(the_tightest_ancestor_counts_and_its_page_cache_is_free) {
    assert_int_equal(AVAILABLE(SLURM_V2, "cg/slurm/job_7/step_0/memory.max", "8000\n", "cg/slurm/job_7/memory.max",
                               "9000\n", "cg/slurm/job_7/memory.current", "7000\n", "cg/slurm/job_7/memory.stat",
                               "anon 3000\nfile 4000\nshmem 1000\ninactive_file 2500\nactive_file 500\n"),
                     5000);
    assert_int_equal(AVAILABLE(SLURM_V2, "cg/slurm/memory.max", "9000\n", "cg/slurm/memory.high", "700\n"), 700);
    assert_int_equal(AVAILABLE(SLURM_V2, "cg/slurm/memory.high", "700\n", "cg/slurm/memory.current", "800\n"), 0);
}

static const char v1_mounts[] = "31 30 0:27 / /cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
                                "32 30 0:28 /bo /beside rw - cgroup cgroup rw,hugetlb,memory\n"
                                "33 30 0:28 /box /my\\040groups rw - cgroup cgroup rw,hugetlb,memory\n";

#define CONTAINER_V1                                                                                                   \
    "proc/self/cgroup", "5:cpu,cpuacct:/other\n4:hugetlb,memory:/box/job\n0::/\n", "proc/self/mountinfo", v1_mounts,   \
        "cpu/memory.limit_in_bytes", "1\n", "beside/memory.limit_in_bytes", "2\n"

TEST(v1_is_found_where_only_a_subtree_is_mounted) {
    assert_int_equal(AVAILABLE(CONTAINER_V1, "my groups/job/memory.limit_in_bytes", "9000\n",
                               "my groups/job/memory.usage_in_bytes", "4000\n", "my groups/job/memory.stat",
                               "active_file 1\ntotal_inactive_file 1000\ntotal_active_file 500\n"),
                     6500);
    assert_int_equal(AVAILABLE(CONTAINER_V1, "my groups/memory.limit_in_bytes", "9223372036854771712\n",
                               "my groups/memory.stat", "cache 0\nhierarchical_memory_limit 3000\n"),
                     3000);
}

TEST(a_cpu_quota_counts_whole_cores) {
    assert_int_equal(CORES(SLURM_V2, "cg/slurm/cpu.max", "max 100000\n"), INT_MAX);
    assert_int_equal(CORES(SLURM_V2, "cg/slurm/cpu.max", "350000 100000\n", "cg/slurm/job_7/cpu.max", "max 100000\n"),
                     3);
    assert_int_equal(CORES(SLURM_V2, "cg/cpu.max", "5000 100000\n"), 1);
    assert_int_equal(
        CORES(CONTAINER_V1, "cpu/other/cpu.cfs_quota_us", "-1\n", "cpu/other/cpu.cfs_period_us", "50000\n"), INT_MAX);
    assert_int_equal(CORES(CONTAINER_V1, "cpu/cpu.cfs_quota_us", "200000\n", "cpu/cpu.cfs_period_us", "50000\n"), 4);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(without_a_limit_it_is_the_systems),
                                       cmocka_unit_test(the_tightest_ancestor_counts_and_its_page_cache_is_free),
                                       cmocka_unit_test(v1_is_found_where_only_a_subtree_is_mounted),
                                       cmocka_unit_test(a_cpu_quota_counts_whole_cores)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
