// On rank 0 a second thread answers, and makes
// the only MPI calls while the first computes: one-sided MPI would make the others wait for rank 0's whole task.
#include "cluster/tasks.h"

#include "base/log.h"
#include "cluster/cluster.h"
#include "cluster/waiting.h"

enum { NO_TASK = -1, PROGRESS_STEPS = 1000 };

// Rank 0 only.
static struct {
    GMutex lock;
    int count, next, finished;
    bool failed;
    double own_share;
    Progress progress;
} board;

// Other ranks' running tasks are taken to be as far along as rank 0's, within what is known.
static void show_progress(void) {
    int running = MIN(board.next, board.count) - board.finished;
    progress_update(&board.progress, (int64_t)(PROGRESS_STEPS * (board.finished + board.own_share * running)));
}

static int take_next(bool last_succeeded) {
    g_mutex_lock(&board.lock);
    board.finished++;
    board.failed |= !last_succeeded;
    int task = board.failed || board.next >= board.count ? NO_TASK : board.next++;
    g_mutex_unlock(&board.lock);
    return task;
}

void tasks_report(double share_done) {
    if (!cluster_leads() || !board.count)
        return;
    g_mutex_lock(&board.lock);
    board.own_share = share_done;
    show_progress();
    g_mutex_unlock(&board.lock);
}

static void *dispatch(G_GNUC_UNUSED void *unused) {
    for (int working = MIN(cluster_size(), board.count) - 1; working > 0;) {
        int asked[2]; // the rank, and whether its last task succeeded
        MPI_Request request;
        MPI_Irecv(asked, 2, MPI_INT, MPI_ANY_SOURCE, TAG_ASK, MPI_COMM_WORLD, &request);
        wait_asleep(&request);
        int task = take_next(asked[1]);
        MPI_Send(&task, 1, MPI_INT, asked[0], TAG_TASK, MPI_COMM_WORLD);
        working -= task == NO_TASK;
    }
    return NULL;
}

static int ask_for_next(bool last_succeeded) {
    if (cluster_leads())
        return take_next(last_succeeded);
    int task = NO_TASK;
    MPI_Request request;
    MPI_Irecv(&task, 1, MPI_INT, 0, TAG_TASK, MPI_COMM_WORLD, &request);
    MPI_Send((int[]){cluster_rank(), last_succeeded}, 2, MPI_INT, 0, TAG_ASK, MPI_COMM_WORLD);
    wait_asleep(&request);
    return task;
}

static void log_ranks(const Phase *phase, const int *owners, double busy_seconds) {
    g_autofree int *milliseconds = g_new0(int, cluster_size());
    milliseconds[cluster_rank()] = (int)(1000 * busy_seconds);
    reduce_everywhere(milliseconds, cluster_size(), MPI_MAX);
    if (!cluster_leads())
        return;
    log_say("%s: %d task%s in %.1f s", phase->name, phase->count, phase->count == 1 ? "" : "s",
            clock_seconds() - board.progress.started);
    for (int rank = 0; rank < cluster_size(); rank++) {
        int tasks = 0;
        for (int task = 0; task < phase->count; task++)
            tasks += owners[task] == rank;
        log_detail("%s: rank %d ran %d in %.2f s", phase->name, rank, tasks, milliseconds[rank] / 1000.0);
    }
}

void *tasks_run(const Phase *phase, GError **error) {
    g_autofree char *results = g_malloc0_n(phase->count, phase->result_bytes);
    g_autofree int *owners = g_new0(int, phase->count);
    GThread *dispatcher = NULL;
    if (cluster_leads()) {
        board.count = phase->count;
        board.next = cluster_size();
        board.finished = 0;
        board.failed = false;
        board.own_share = 0;
        board.progress = progress_start(phase->name, 0, (int64_t)PROGRESS_STEPS * phase->count);
        dispatcher = g_thread_new("dispatcher", dispatch, NULL);
    }
    bool succeeded = true;
    double started = clock_seconds();
    for (int task = cluster_rank() < phase->count ? cluster_rank() : NO_TASK; task != NO_TASK;
         task = ask_for_next(succeeded)) {
        succeeded = phase->run(results + task * phase->result_bytes, task, phase->context, error);
        owners[task] = cluster_rank();
    }
    double busy_seconds = clock_seconds() - started;
    if (dispatcher) {
        g_thread_join(dispatcher);
        progress_end(&board.progress);
        board.count = 0;
    }
    if (!cluster_agree(succeeded, error))
        return NULL;
    reduce_everywhere(owners, phase->count, MPI_MAX);
    for (int task = 0; task < phase->count; task++)
        broadcast(results + task * phase->result_bytes, phase->result_bytes, owners[task]);
    log_ranks(phase, owners, busy_seconds);
    return g_steal_pointer(&results);
}
