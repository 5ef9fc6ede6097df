#include <errno.h>
#include <stdio.h>

#include "base/log.h"
#include "cache/plugin.h"
#include "cluster/binding.h"
#include "cluster/cluster.h"
#include "commands/commands.h"
#include "job/command_line.h"
#include "job/help.h"

static const struct {
    bool (*run)(Options *options, GError **error);
    bool collective;
} commands[COMMAND_COUNT] = {
    [EXPORT] = {command_export, false},     [CALIBRATE] = {command_calibrate, true},
    [EVALUATE] = {command_evaluate, true},  [ALLOCATE] = {command_allocate, true},
    [SELFTEST] = {command_selftest, true},  [SHOW] = {command_show, false},
    [TOKENIZE] = {command_tokenize, false}, [EXTRACT] = {command_extract, true},
    [FETCH] = {command_fetch, false},       [WEIGHTS] = {command_weights, true},
    [SIZE] = {command_size, true},          [GENERATE] = {command_generate, true},
};

static bool run_alone(Options *options, GError **error) {
    if (options->help)
        help_print(options);
    else if (options->version)
        puts("kvcal " KVCAL_VERSION);
    else
        return commands[options->command].run(options, error);
    return true;
}

static bool load_plugin(const char *path, GError **error) {
    if (!cluster_agree(plugin_load(path, error), error))
        return false;
    g_autofree char *leaders = g_strdup(plugin_hash());
    cluster_share_text(&leaders);
    return cluster_agree(
        g_str_equal(leaders, plugin_hash()) || fail_input(error, "the plug-in %s differs from rank 0's", path), error);
}

static bool run(char **arguments, GError **error) {
    binding_take_idle_cores();
    // Under a launcher even a usage error needs MPI, so that it is printed once.
    if (cluster_was_launched())
        cluster_start();
    g_auto(Options) options = {0};
    if (!cluster_agree(command_line_read(&options, arguments, error), error))
        return false;
    log_set_quiet(options.quiet || !cluster_leads());
    command_line_say_replaced(&options);
    if (options.help || options.version || !commands[options.command].collective)
        return cluster_agree(!cluster_leads() || run_alone(&options, error), error);
    if (!cluster_was_launched())
        cluster_start();
    return (!options.plugin || load_plugin(options.plugin, error)) && commands[options.command].run(&options, error);
}

static bool flush_output(GError **error) {
    return (fflush(stdout) == 0 && !ferror(stdout)) || fail_run(error, "cannot write to stdout: %s", g_strerror(errno));
}

int main([[maybe_unused]] int argc, char **argv) {
    g_autoptr(GError) error = NULL;
    bool done = run(argv + 1, &error) && flush_output(&error);
    if (!done && cluster_leads()) {
        fflush(stdout);
        fprintf(stderr, "kvcal: %s\n", error->message);
        log_detail("failed: %s", error->message);
    }
    cluster_stop();
    return done ? 0 : error->code;
}
