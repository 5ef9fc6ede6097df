// On rank 0 a second thread answers, and makes the only MPI calls while the first computes:
// one-sided MPI would make the others wait for rank 0's whole task.
#include "cluster/tasks.h"

#include "base/log.h"
#include "cluster/cluster.h"
#include "cluster/waiting.h"
#include "journal/stop.h"

enum { NO_TASK = -1, PROGRESS_STEPS = 1000 };

typedef enum { FAILED, COMPUTED, RESTORED } Ending;

static struct {
    JournalKey key;
    bool is_restored;
} running;

// Rank 0 only.
static struct {
    GMutex lock;
    int count, next, finished, restored;
    bool failed;
    double own_share;
    Progress progress;
} board;

// Other ranks' running tasks are taken to be as far along as rank 0's, within what is known.
static void show_progress(void) {
    int busy = MIN(board.next, board.count) - board.finished;
    board.progress.first = (int64_t)PROGRESS_STEPS * board.restored;
    progress_update(&board.progress, (int64_t)(PROGRESS_STEPS * (board.finished + board.own_share * busy)));
}

static int take_next(Ending last) {
    g_mutex_lock(&board.lock);
    board.finished++;
    board.restored += last == RESTORED;
    board.failed |= last == FAILED;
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

static void *dispatch([[maybe_unused]] void *unused) {
    for (int working = MIN(cluster_size(), board.count) - 1; working > 0;) {
        int asked[2]; // the rank, and how its last task ended
        MPI_Request request;
        MPI_Irecv(asked, 2, MPI_INT, MPI_ANY_SOURCE, TAG_ASK, MPI_COMM_WORLD, &request);
        wait_asleep(&request);
        int task = take_next(asked[1]);
        MPI_Send(&task, 1, MPI_INT, asked[0], TAG_TASK, MPI_COMM_WORLD);
        working -= task == NO_TASK;
    }
    return NULL;
}

static int ask_for_next(Ending last) {
    if (cluster_leads())
        return take_next(last);
    int task = NO_TASK;
    MPI_Request request;
    MPI_Irecv(&task, 1, MPI_INT, 0, TAG_TASK, MPI_COMM_WORLD, &request);
    MPI_Send((int[]){cluster_rank(), last}, 2, MPI_INT, 0, TAG_ASK, MPI_COMM_WORLD);
    wait_asleep(&request);
    return task;
}

static void log_ranks(const Phase *phase, const int *owners, double busy_seconds) {
    g_autofree int *milliseconds = g_new0(int, cluster_size());
    milliseconds[cluster_rank()] = (int)(1000 * busy_seconds);
    reduce_everywhere(milliseconds, cluster_size(), MPI_MAX);
    if (!cluster_leads())
        return;
    g_autofree char *restored = board.restored ? g_strdup_printf(" (%d from the journal)", board.restored) : NULL;
    log_say("%s: %d task%s%s in %.1f s", phase->name, phase->count, phase->count == 1 ? "" : "s",
            restored ? restored : "", clock_seconds() - board.progress.started);
    double most = 0, mean = 0;
    for (int rank = 0; rank < cluster_size(); rank++) {
        int tasks = 0;
        for (int task = 0; task < phase->count; task++)
            tasks += owners[task] == rank;
        log_detail("%s: rank %d ran %d in %.2f s", phase->name, rank, tasks, milliseconds[rank] / 1000.0);
        most = MAX(most, milliseconds[rank]);
        mean += (double)milliseconds[rank] / cluster_size();
    }
    if (cluster_size() > 1 && mean > 0)
        log_detail("%s: imbalance %.2f (the busiest rank's time over the mean)", phase->name, most / mean);
}

JournalKey tasks_key(void) {
    return running.key;
}

void tasks_report_restored(void) {
    running.is_restored = true;
}

static Ending run_task(void *result, const Phase *phase, int task, JournalKey phase_key, GError **error) {
    running.key = journal_key(phase_key, "task", task);
    running.is_restored = journal_read(running.key, result, phase->result_bytes);
    if (running.is_restored)
        return RESTORED;
    if (!stop_check(error) || !phase->run(result, task, phase->context, error) ||
        !journal_put(running.key, result, phase->result_bytes, error))
        return FAILED;
    if (running.key)
        journal_drop_drafts();
    return running.is_restored ? RESTORED : COMPUTED;
}

static void *run_phase(const Phase *phase, JournalKey key, GError **error) {
    g_autofree char *results = g_malloc0_n(phase->count, phase->result_bytes);
    g_autofree int *owners = g_new0(int, phase->count);
    GThread *dispatcher = NULL;
    if (cluster_leads()) {
        board.count = phase->count;
        board.next = cluster_size();
        board.finished = board.restored = 0;
        board.failed = false;
        board.own_share = 0;
        board.progress = progress_start(phase->name, 0, (int64_t)PROGRESS_STEPS * phase->count);
        dispatcher = g_thread_new("dispatcher", dispatch, NULL);
    }
    Ending last = COMPUTED;
    double started = clock_seconds();
    for (int task = cluster_rank() < phase->count ? cluster_rank() : NO_TASK; task != NO_TASK;
         task = ask_for_next(last)) {
        last = run_task(results + task * phase->result_bytes, phase, task, key, error);
        owners[task] = cluster_rank();
    }
    double busy_seconds = clock_seconds() - started;
    if (dispatcher) {
        g_thread_join(dispatcher);
        progress_end(&board.progress);
        board.count = 0;
    }
    if (!cluster_agree(last != FAILED, error))
        return NULL;
    reduce_everywhere(owners, phase->count, MPI_MAX);
    for (int task = 0; task < phase->count; task++)
        broadcast(results + task * phase->result_bytes, phase->result_bytes, owners[task]);
    log_ranks(phase, owners, busy_seconds);
    return g_steal_pointer(&results);
}

void *tasks_run(const Phase *phase, GError **error) {
    static GData *uses; // of each name
    int use = GPOINTER_TO_INT(g_datalist_get_data(&uses, phase->name));
    g_datalist_set_data(&uses, phase->name, GINT_TO_POINTER(use + 1));
    return run_phase(phase, journal_key(journal_key(journal_root(phase->name), "use", use), "tasks", phase->count),
                     error);
}

void *tasks_run_unsaved(const Phase *phase, GError **error) {
    return run_phase(phase, 0, error);
}
