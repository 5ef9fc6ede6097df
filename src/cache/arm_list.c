#include "cache/arm_list.h"

#include <string.h>

#include "base/words.h"
#include "cache/engines.h"
#include "cache/plan.h"

enum { ARMS_MAX = 256 };

// Cuts "+WORD123" off the end of `text`, unless `count` was set before.
static bool cut_count(char *text, const char *word, int *count) {
    char *plus = strrchr(text, '+');
    guint64 number;
    if (*count >= 0 || !plus || !g_str_has_prefix(plus + 1, word) ||
        !g_ascii_string_to_unsigned(plus + 1 + strlen(word), 10, 0, SPARED_MAX, &number, NULL))
        return false;
    *count = (int)number;
    *plus = '\0';
    return true;
}

static Arm *parse_formats(const char *text, const ModelConfig *config, bool needs_tables, GError **error) {
    g_auto(GStrv) names = g_strsplit(text, "/", SIDE_COUNT);
    Format keys, values;
    if (!format_parse(&keys, names[0] ? names[0] : "", error) ||
        !format_parse(&values, names[1] ? names[1] : names[0], error))
        return NULL;
    if (!needs_tables || (keys.kind != FORMAT_FITTED && values.kind != FORMAT_FITTED))
        return arm_uniform(text, config, keys, values);
    error_set(error, EXIT_BAD_INPUT,
              "%s needs fitted tables: run calibrate with --formats, then give its folder as plan:DIR", text);
    return NULL;
}

// Keys that span tokens bring the window that they need, unless `recent` gives another.
static bool set_recent(Arm *arm, int recent, GError **error) {
    for (int cell = 0; cell < cell_count(arm->config); cell++) {
        if (!format_spans_tokens(arm->formats[cell], cell_at(arm->config, cell).side == SIDE_KEYS))
            continue;
        arm->spared.recent = MAX(arm->spared.recent, TOKEN_GROUP);
        if (recent >= 0 && !format_check_recent(arm->formats[cell], recent, error))
            return false;
    }
    arm->spared.recent = recent < 0 ? arm->spared.recent : recent;
    return true;
}

static Arm *parse_arm(const char *name, const ModelConfig *config, bool needs_tables, GError **error) {
    g_autofree char *text = g_strdup(name);
    int sinks = -1, recent = -1;
    while (cut_count(text, "sinks", &sinks) || cut_count(text, "recent", &recent)) {
    }
    g_autoptr(Arm) arm = g_str_has_prefix(text, "plan:") ? plan_read(text + strlen("plan:"), config, error)
                         : strchr(text, ':')             ? engine_arm_parse(text, config, error)
                                                         : parse_formats(text, config, needs_tables, error);
    if (!arm || !set_recent(arm, recent, error))
        return NULL;
    g_free(arm->name);
    arm->name = g_strdup(name);
    arm->spared.sinks = sinks < 0 ? arm->spared.sinks : sinks;
    return g_steal_pointer(&arm);
}

Arm *arm_parse(const char *name, const ModelConfig *config, GError **error) {
    return parse_arm(name, config, true, error);
}

static bool add_arms(GPtrArray *arms, char **names, const ModelConfig *config, bool needs_tables, GError **error) {
    if (g_strv_length(names) == 0 || g_strv_length(names) > ARMS_MAX)
        return fail_input(error, "there must be 1 to %d arms, not %u", ARMS_MAX, g_strv_length(names));
    g_autoptr(GHashTable) seen = g_hash_table_new(g_str_hash, g_str_equal);
    for (; *names; names++) {
        if (!g_hash_table_add(seen, *names))
            return fail_input(error, "%s is named twice", *names);
        if (g_str_equal(*names, "ref"))
            continue;
        Arm *arm = parse_arm(*names, config, needs_tables, error);
        if (!arm)
            return false;
        g_ptr_array_add(arms, arm);
    }
    return true;
}

static GPtrArray *parse_list(const char *text, const ModelConfig *config, bool needs_tables, GError **error) {
    g_autoptr(GPtrArray) arms = arm_list_new();
    g_ptr_array_add(arms, arm_reference(config));
    g_auto(GStrv) names = words_split(text);
    if (add_arms(arms, names, config, needs_tables, error))
        return g_steal_pointer(&arms);
    g_prefix_error(error, "--arms: ");
    return NULL;
}

GPtrArray *arm_list_parse(const char *text, const ModelConfig *config, GError **error) {
    return parse_list(text, config, true, error);
}

GPtrArray *arm_list_parse_for_sizes(const char *text, const ModelConfig *config, GError **error) {
    return parse_list(text, config, false, error);
}
