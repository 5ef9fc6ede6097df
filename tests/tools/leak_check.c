// Linked into the sanitized programs, so that LeakSanitizer reports kvcal's leaks and not Open MPI's. Its libraries
// have no frame pointers, so to suppress theirs by stack alone would need the slow unwinder in every allocation.
#include <mpi.h>
#include <sanitizer/lsan_interface.h>
#include <stdlib.h>

// NOLINTBEGIN(bugprone-reserved-identifier): the sanitizers' names
#pragma GCC visibility push(default)

const char *__lsan_default_options(void) {
    return "print_suppressions=0";
}

const char *__lsan_default_suppressions(void) {
    return "leak:libmpi.so\nleak:libopen-pal.so\nleak:libopen-rte.so\nleak:/mca_\n"
           "leak:libpmix.so\nleak:libhwloc.so\nleak:libevent\n";
}

#pragma GCC visibility pop
// NOLINTEND(bugprone-reserved-identifier)

int MPI_Init_thread(int *argc, char ***argv, int required, int *provided) {
    setenv("OMPI_MCA_memory", "^patcher", false); // Open MPI 5 would write over the sanitizer's own hooks
    __lsan_disable();
    int status = PMPI_Init_thread(argc, argv, required, provided);
    __lsan_enable();
    return status;
}

// Until this, Open MPI's memory is in reach and its modules have their names. No second check follows at the exit.
int MPI_Finalize(void) {
    __lsan_do_leak_check();
    return PMPI_Finalize();
}
