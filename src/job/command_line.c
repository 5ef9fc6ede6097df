#include "job/command_line.h"

#include <string.h>

#include "base/log.h"
#include "base/words.h"
#include "cache/engine_table.h"
#include "job/job_file.h"
#include "job/paths.h"

enum { SCORED_DEFAULT_MAX = 4096 };

static bool find_command(Command *command, const char *name) {
    for (Command candidate = 0; candidate < COMMAND_COUNT; candidate++)
        if (g_str_equal(name, command_table[candidate].name)) {
            *command = candidate;
            return true;
        }
    return false;
}

static char *command_hint(const char *name) {
    Guess guess = guess_new(name);
    for (Command command = 0; command < COMMAND_COUNT; command++)
        guess_consider(&guess, command_table[command].name);
    return guess_hint(&guess);
}

static bool refuse_flag(const char *flag, GError **error) {
    if (flag[1] != '-' && option_find(flag + 1, NULL))
        return fail_input(error, "unknown option \"%s\"; write it with two dashes, as -%s", flag, flag);
    return fail_input(error, "unknown option \"%s\"; `kvcal-mpi --help` lists them", flag);
}

// Texts add up. Of any other flag the last counts, so that a script's flags can be overridden.
static void keep_flag(Options *options, GHashTable *flags, const Option *option, const char *value) {
    const char *earlier = g_hash_table_lookup(flags, option);
    g_autofree char *resolved = paths_resolve(option, value, NULL);
    bool adds = earlier && option->kind == OPTION_CORPUS;
    if (earlier && !adds && !g_str_equal(earlier, resolved))
        options->repeated |= option_bit(option);
    g_hash_table_insert(flags, (void *)option, adds ? g_strconcat(earlier, ",", resolved, NULL) : g_strdup(resolved));
}

// As a shell expands `--text *.txt`.
static bool is_further_text(const char *word) {
    return word && *word != '-' && !find_command(&(Command){0}, word) && !g_str_has_suffix(word, ".yaml") &&
           !g_str_has_suffix(word, ".yml");
}

// Moves `*cursor` to the flag's last argument.
static bool read_flag(Options *options, GHashTable *flags, char ***cursor, GError **error) {
    const char *flag = g_str_equal(**cursor, "-h") ? "--help" : **cursor;
    if (!g_str_has_prefix(flag, "--") || !flag[2])
        return refuse_flag(flag, error);
    g_auto(GStrv) halves = g_strsplit(flag + 2, "=", 2);
    const Option *option = option_find(halves[0], error);
    if (!option)
        return false;
    const char *value = halves[1], *next = (*cursor)[1];
    if (!value && option->kind == OPTION_SWITCH)
        value = "true";
    else if (!value)
        value = next && !g_str_has_prefix(next, "--") ? *++*cursor : "";
    keep_flag(options, flags, option, value);
    while (option->kind == OPTION_CORPUS && is_further_text((*cursor)[1]))
        keep_flag(options, flags, option, *++*cursor);
    return true;
}

static bool read_operand(Options *options, GHashTable *flags, char **job, const char *word, GError **error) {
    if (!options->command_given && find_command(&options->command, word)) {
        options->command_given = true;
        return true;
    }
    const Option *folder = option_find("folder", NULL);
    g_autofree char *path = paths_resolve(folder, word, NULL);
    bool is_folder = option_applies(folder, options->command) && !g_file_test(path, G_FILE_TEST_IS_REGULAR);
    bool is_bare_word = !strpbrk(word, "./") && !g_file_test(path, G_FILE_TEST_EXISTS);
    if (is_folder ? g_hash_table_contains(flags, folder)
                  : *job || options->command == SELFTEST || (options->command_given && is_bare_word))
        return fail_input(
            error, "unexpected argument \"%s\"; put commas in a list, and quotes around a value with spaces", word);
    g_autofree char *hint = command_hint(word);
    if (!options->command_given && is_bare_word)
        return fail_input(error, "unknown command \"%s\"%s; `kvcal-mpi --help` lists them", word, hint);
    if (is_folder)
        g_hash_table_insert(flags, (void *)folder, g_steal_pointer(&path));
    else
        *job = g_steal_pointer(&path);
    return true;
}

static const Option *find_rival(GHashTable *values, const Option *option) {
    for (const Option *other = option_table; option->rivalry && other->name; other++)
        if (other != option && other->rivalry == option->rivalry && g_hash_table_contains(values, other))
            return other;
    return NULL;
}

static bool check_applies(GHashTable *values, Command command, GError **error) {
    for (const Option *option = option_table; option->name; option++) {
        if (!g_hash_table_contains(values, option))
            continue;
        if (!option_applies(option, command))
            return fail_input(error, "%s takes no --%s", command_table[command].name, option->name);
        const Option *rival = find_rival(values, option);
        if (rival)
            return fail_input(error, "give --%s or --%s, not both", option->name, rival->name);
    }
    return true;
}

static bool read_job(Options *options, GHashTable *values, const char *path, GError **error) {
    g_autofree char *name = NULL;
    if (!job_file_read(values, &name, path, error))
        return false;
    // `fetch` and `tokenize` take what they need from another command's job.
    Command own = options->command == TOKENIZE ? FETCH : options->command;
    if (name && !find_command(&own, name)) {
        g_autofree char *hint = command_hint(name);
        return fail_input(error, "%s: \"%s\" is not a command%s", path, name, hint);
    }
    if (name && own == SHOW)
        return fail_input(error, "%s: show is not a command that a job can run", path);
    if (!options->command_given)
        options->command = own;
    bool borrows = options->command == FETCH || options->command == TOKENIZE;
    if (check_applies(values, borrows ? own : options->command, error))
        return true;
    g_prefix_error(error, "%s: ", path);
    return false;
}

// An option gives way to a rival that is given at a higher level.
static bool apply_option(Options *options, const Option *option, GHashTable *flags, GHashTable *job, GError **error) {
    GHashTable *levels[] = {job, flags};
    const char *value = option->fallback;
    for (size_t level = 0; level < G_N_ELEMENTS(levels); level++)
        if (g_hash_table_contains(levels[level], option) || find_rival(levels[level], option))
            value = g_hash_table_lookup(levels[level], option);
    if (!value || option_suits_method(option, options))
        return !value || option_set(options, option, value, error);
    return value == option->fallback || fail_input(error, "--%s needs --sensitivity %s, not %s", option->name,
                                                   option->methods, options->sensitivity);
}

static bool apply(Options *options, GHashTable *flags, GHashTable *job, GError **error) {
    if (!apply_option(options, option_find("sensitivity", NULL), flags, job, error))
        return false;
    for (const Option *option = option_table; option->name; option++)
        if (!apply_option(options, option, flags, job, error))
            return false;
    g_autofree char *scored = g_strdup_printf("%d", CLAMP(options->context - 1, 1, SCORED_DEFAULT_MAX));
    return options->scored || option_set(options, option_find("scored", NULL), scored, error);
}

static void suggest(GHashTable *values, const char *name, const char *value) {
    const Option *option = option_find(name, NULL);
    if (!g_hash_table_contains(values, option) && !find_rival(values, option))
        g_hash_table_insert(values, (void *)option, g_strdup(value));
}

// --smoke stands for other options at its own level: as a flag it shrinks a job, and other flags still count.
static void expand_smoke(GHashTable *flags, GHashTable *job) {
    const Option *smoke = option_find("smoke", NULL);
    GHashTable *level = g_hash_table_contains(flags, smoke) ? flags : job;
    const char *wanted = g_hash_table_lookup(level, smoke),
               *ends = g_hash_table_lookup(job, option_find("span-ends", NULL));
    Options trial = {0};
    if (!wanted || !option_set(&trial, smoke, wanted, NULL) || !trial.smoke)
        return;
    g_autofree char *first = ends ? g_strndup(ends, strcspn(ends, ",")) : g_strdup("1");
    suggest(level, ends ? "span-ends" : "spans", first);
    suggest(level, "context", "4096");
    suggest(level, "scored", "512");
    suggest(job, "arms", "ref,q4_g32,q3_g32,q3_g32_rot,d5_rot,d6_rot,d5_norot,d6_norot");
}

// With --engine and no budget, the smallest safe setting is wanted. allocate has only predictions to go by.
static void set_safe_budget(Options *options) {
    options->seeks_safe =
        options->engine && options->command != EXPORT && options->memory == 0 &&
        !(options->numbers_set & (option_bit(option_find("bits", NULL)) | option_bit(option_find("max-kl", NULL))));
    if (options->seeks_safe)
        options->max_kl = options->safe_kl / (options->command == ALLOCATE ? PREDICTION_MARGIN : 1);
}

// Operands in 16 bits would round the weights again, so no flag can change the precision.
static void suggest_for_weights(GHashTable *job) {
    suggest(job, "formats", "F16,Q8_0,Q4_K_M,Q4_0,int4_g32");
    suggest(job, "context", "256");
    suggest(job, "max-kl", "0.05");
    suggest(job, "precision", "f32");
}

static bool check_together(const Options *options, GError **error) {
    if (option_applies(option_find("folder", NULL), options->command) && !options->folder)
        return fail_input(error, "%s needs a result folder", command_table[options->command].name);
    if (options->memory > 0 && !options->length)
        return fail_input(error, "--memory needs --length, the tokens of each sequence");
    if (options->batch && options->memory == 0 && options->command != SIZE && options->command != FETCH)
        return fail_input(error, "--batch needs --memory");
    if (options->seed && options->command == EVALUATE)
        return fail_input(error,
                          "--seed has no effect on evaluate, which draws nothing; other tokens need --span-ends");
    g_auto(GStrv) texts = words_split(options->text ? options->text : "");
    if (g_strv_length(texts) > 1 && (options->command == EXTRACT || options->command == TOKENIZE))
        return fail_input(error, "%s reads one --text, not %u", command_table[options->command].name,
                          g_strv_length(texts));
    if (options->any_kernels && !options->engine)
        return fail_input(error, "--any-kernels needs --engine");
    if (options->length && options->length < 3 && options->command != SIZE)
        return fail_input(error, "--length must be at least 3");
    return options->recall < 1 || fail_input(error, "--recall must be under 1");
}

// A job file may come from anyone, and a plug-in is code.
static bool check_plugin_is_wanted(const Options *options, GHashTable *flags, const char *job_path, GError **error) {
    if (!options->plugin || options->command == FETCH || options->command == TOKENIZE ||
        g_hash_table_contains(flags, option_find("plugin", NULL)))
        return true;
    return fail_input(error, "%s names a plug-in, and a job file cannot load code; if you trust it, add --plugin %s",
                      job_path, options->plugin);
}

bool command_line_read(Options *options, char **arguments, GError **error) {
    g_autoptr(GHashTable) flags = g_hash_table_new_full(NULL, NULL, NULL, g_free);
    g_autoptr(GHashTable) job = g_hash_table_new_full(NULL, NULL, NULL, g_free);
    g_autofree char *job_path = NULL;
    *options = (Options){.command = CALIBRATE};
    for (char **cursor = arguments; *cursor; cursor++)
        if (!(**cursor == '-' ? read_flag(options, flags, &cursor, error)
                              : read_operand(options, flags, &job_path, *cursor, error)))
            return false;
    if ((job_path && !read_job(options, job, job_path, error)) || !check_applies(flags, options->command, error))
        return false;
    expand_smoke(flags, job);
    const Option *engine = option_find("engine", NULL);
    if (g_hash_table_contains(flags, engine) || g_hash_table_contains(job, engine))
        suggest(job, "bits", NULL);
    if (options->command == EXPORT)
        suggest(job, "model", NULL); // the folder names it
    if (options->command == EXTRACT)
        suggest(job, "length", "5000");
    if (options->command == SIZE) {
        suggest(job, "batch", "8");
        suggest(job, "length", "32768");
    }
    if (options->command == WEIGHTS)
        suggest_for_weights(job);
    if (!apply(options, flags, job, error))
        return false;
    set_safe_budget(options);
    return options->help || options->version ||
           (check_together(options, error) && check_plugin_is_wanted(options, flags, job_path, error));
}

void command_line_say_replaced(const Options *options) {
    for (const Option *option = option_table; option->name; option++) {
        g_autofree char *value = options->repeated & option_bit(option) ? option_get(options, option) : NULL;
        if (value)
            log_say("--%s is given more than once; the last, %s, counts.", option->name, value);
    }
}
