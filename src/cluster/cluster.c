#include "cluster/cluster.h"

#include <ftw.h>
#include <stdio.h>
#include <string.h>

#include "cluster/waiting.h"

static int rank, size = 1;
static bool started;
static char *own_folder;

bool cluster_was_launched(void) {
    return g_getenv("PMIX_RANK") || g_getenv("PMI_RANK") || g_getenv("OMPI_COMM_WORLD_RANK");
}

void cluster_start(void) {
    if (!cluster_was_launched()) {
        // A lone process needs neither Open MPI's daemon, which wants ssh, nor its quarter-second search for networks.
        g_setenv("OMPI_MCA_ess_singleton_isolated", "1", FALSE);
        g_setenv("OMPI_MCA_pml", "ob1", FALSE);
        g_setenv("OMPI_MCA_btl", "self", FALSE);
        // Lone processes all have the same job number, so each would remove the others' temporary files. Only MPI
        // sees this folder, as GLib has read TMPDIR by now.
        own_folder = g_dir_make_tmp("kvcal-XXXXXX", NULL);
        if (own_folder)
            g_setenv("TMPDIR", own_folder, TRUE);
    }
    // ROMIO, where Open MPI has it: on a full disk the default MPI-IO can lose data in silence, or hang.
    g_setenv("OMPI_MCA_io_ompio_priority", "1", FALSE);
    int provided;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &provided);
    started = true;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (provided < MPI_THREAD_SERIALIZED && size > 1)
        cluster_abort("this MPI library lacks MPI_THREAD_SERIALIZED, which handing out tasks needs");
}

static int remove_entry(const char *path, const struct stat *, int, struct FTW *) {
    return remove(path);
}

void cluster_stop(void) {
    if (!started)
        return;
    // The launcher kills the job when the first rank exits with a failure, so all wait for rank 0's last words.
    fflush(NULL);
    reduce_everywhere(&(int){0}, 1, MPI_MAX);
    MPI_Finalize();
    if (own_folder)
        nftw(own_folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS); // Open MPI 5 leaves folders behind
    g_clear_pointer(&own_folder, g_free);
}

int cluster_rank(void) {
    return rank;
}

int cluster_size(void) {
    return size;
}

static void broadcast_text(char **text, int root) {
    size_t bytes = *text ? strlen(*text) + 1 : 0;
    broadcast(&bytes, sizeof bytes, root);
    if (rank != root) {
        g_free(*text);
        *text = g_malloc0(bytes);
    }
    broadcast(*text, bytes, root);
}

bool cluster_agree(bool succeeded, GError **error) {
    int first_failed = succeeded ? size : rank;
    reduce_everywhere(&first_failed, 1, MPI_MIN);
    if (first_failed == size)
        return true;
    int code = 0;
    g_autofree char *message = NULL;
    if (rank == first_failed) {
        code = (*error)->code;
        message = rank ? g_strdup_printf("rank %d on %s: %s", rank, g_get_host_name(), (*error)->message)
                       : g_strdup((*error)->message);
    }
    broadcast(&code, sizeof code, first_failed);
    broadcast_text(&message, first_failed);
    g_clear_error(error);
    error_set(error, code, "%s", message);
    return false;
}

bool cluster_any(bool own) {
    int any = own;
    reduce_everywhere(&any, 1, MPI_MAX);
    return any;
}

void cluster_sum(int *values, int count) {
    reduce_everywhere(values, count, MPI_SUM);
}

void cluster_share(void *bytes, size_t count) {
    broadcast(bytes, count, 0);
}

void cluster_share_from(int root, void *bytes, size_t count) {
    broadcast(bytes, count, root);
}

void cluster_share_text(char **text) {
    broadcast_text(text, 0);
}

void cluster_share_array(GArray *array) {
    guint length = array->len;
    cluster_share(&length, sizeof length);
    g_array_set_size(array, length);
    cluster_share(array->data, (size_t)length * g_array_get_element_size(array));
}

// Both sleep until the other is ready. After that they spin, as a transfer needs both to be awake.
static void send_pieces(const GPtrArray *pieces) {
    int count = pieces ? (int)pieces->len : 0;
    MPI_Request request;
    MPI_Issend(&count, 1, MPI_INT, 0, TAG_PIECES, MPI_COMM_WORLD, &request);
    wait_asleep(&request);
    for (int i = 0; i < count; i++) {
        const GByteArray *piece = pieces->pdata[i];
        MPI_Send(piece->data, (int)piece->len, MPI_BYTE, 0, TAG_PIECES, MPI_COMM_WORLD);
    }
}

static GPtrArray *receive_pieces(int from) {
    int count = 0;
    MPI_Request request;
    MPI_Irecv(&count, 1, MPI_INT, from, TAG_PIECES, MPI_COMM_WORLD, &request);
    wait_asleep(&request);
    GPtrArray *pieces = count ? g_ptr_array_new_with_free_func((GDestroyNotify)g_byte_array_unref) : NULL;
    for (int i = 0, bytes; i < count; i++) {
        MPI_Status status;
        MPI_Probe(from, TAG_PIECES, MPI_COMM_WORLD, &status);
        MPI_Get_count(&status, MPI_BYTE, &bytes);
        GByteArray *piece = g_byte_array_set_size(g_byte_array_new(), bytes);
        MPI_Recv(piece->data, bytes, MPI_BYTE, from, TAG_PIECES, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        g_ptr_array_add(pieces, piece);
    }
    return pieces;
}

GPtrArray *cluster_hand_in(GPtrArray *pieces, int from) {
    if (rank == 0)
        return from == 0 ? pieces : receive_pieces(from);
    if (rank == from)
        send_pieces(pieces);
    g_clear_pointer(&pieces, g_ptr_array_unref);
    return NULL;
}

void cluster_abort(const char *message) {
    fprintf(stderr, "kvcal: %s\n", message);
    fflush(NULL);
    if (size > 1)
        MPI_Abort(MPI_COMM_WORLD, EXIT_FAILED);
    _Exit(EXIT_FAILED);
}
