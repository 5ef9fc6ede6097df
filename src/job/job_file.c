#include "job/job_file.h"

#include <yaml.h>

#include "base/file.h"
#include "base/json.h"
#include "job/paths.h"

G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(yaml_parser_t, yaml_parser_delete)
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(yaml_event_t, yaml_event_delete)

// Read as events, so that deep nesting is refused at its second level.
static bool advance(yaml_parser_t *parser, yaml_event_t *event, GError **error) {
    yaml_event_delete(event);
    if (yaml_parser_parse(parser, event))
        return true;
    event->start_mark = parser->problem_mark;
    return fail_input(error, "not valid YAML: %s", parser->problem);
}

static bool append_scalar(GString *items, const yaml_event_t *event, const Option *option, const char *base,
                          GError **error) {
    const char *text = (const char *)event->data.scalar.value;
    bool is_null = event->data.scalar.style == YAML_PLAIN_SCALAR_STYLE &&
                   (g_str_equal(text, "~") || g_ascii_strcasecmp(text, "null") == 0);
    if (is_null || !*text)
        return fail_input(error, "%s needs a value; leave the line out for its default", option->name);
    if (strlen(text) < event->data.scalar.length)
        return fail_input(error, "%s holds a NUL", option->name);
    g_autofree char *resolved = paths_resolve(option, text, base);
    g_string_append_printf(items, "%s%s", items->len ? "," : "", resolved);
    return true;
}

// A list becomes its items with commas between them.
static bool read_value(GString *items, yaml_parser_t *parser, yaml_event_t *event, const Option *option,
                       const char *base, GError **error) {
    if (!advance(parser, event, error))
        return false;
    if (event->type == YAML_SCALAR_EVENT)
        return append_scalar(items, event, option, base, error);
    if (event->type == YAML_SEQUENCE_START_EVENT && !option->is_list)
        return fail_input(error, "%s takes one value, not a list", option->name);
    for (bool in_list = event->type == YAML_SEQUENCE_START_EVENT; in_list; in_list = event->type == YAML_SCALAR_EVENT) {
        if (!advance(parser, event, error) ||
            (event->type == YAML_SCALAR_EVENT && !append_scalar(items, event, option, base, error)))
            return false;
        if (event->type == YAML_SEQUENCE_END_EVENT)
            return true;
    }
    return fail_input(error, "a value must be a word, a number or a list of them");
}

static bool read_entry(GHashTable *values, char **command, yaml_parser_t *parser, yaml_event_t *event, const char *base,
                       GError **error) {
    static const Option command_key = {.name = "command", .kind = OPTION_TEXT};
    g_autofree char *key = g_strdup((char *)event->data.scalar.value);
    bool is_command = g_str_equal(key, command_key.name);
    const Option *option = is_command ? &command_key : option_find(key, error);
    if (!option)
        return false;
    if (is_command ? *command != NULL : g_hash_table_contains(values, option))
        return fail_input(error, "%s is given twice", key);
    g_autoptr(GString) value = g_string_new(NULL);
    if (!read_value(value, parser, event, option, base, error))
        return false;
    if (is_command) {
        *command = g_strdup(value->str);
        return true;
    }
    g_hash_table_insert(values, (void *)option, g_strdup(value->str));
    g_auto(Options) trial = {0};
    return option_set(&trial, option, value->str, error);
}

static bool read_mapping(GHashTable *values, char **command, yaml_parser_t *parser, yaml_event_t *event,
                         const char *base, GError **error) {
    static const yaml_event_type_t outline[] = {YAML_STREAM_START_EVENT,  YAML_DOCUMENT_START_EVENT,
                                                YAML_MAPPING_START_EVENT, YAML_MAPPING_END_EVENT,
                                                YAML_DOCUMENT_END_EVENT,  YAML_STREAM_END_EVENT};
    for (size_t step = 0; step < G_N_ELEMENTS(outline);) {
        if (!advance(parser, event, error))
            return false;
        if (event->type == outline[step])
            step++;
        else if (event->type == YAML_DOCUMENT_START_EVENT)
            return fail_input(error, "a second YAML document starts here; give each job a file of its own");
        else if (outline[step] != YAML_MAPPING_END_EVENT || event->type != YAML_SCALAR_EVENT)
            return fail_input(error, "a job file is one list of `option: value` lines");
        else if (!read_entry(values, command, parser, event, base, error))
            return false;
    }
    return true;
}

bool job_file_read(GHashTable *values, char **command, const char *path, GError **error) {
    g_autoptr(GBytes) bytes = file_read_at_most(path, 1, error);
    if (!bytes)
        return false;
    g_auto(yaml_parser_t) parser;
    g_auto(yaml_event_t) event = {0};
    yaml_parser_initialize(&parser);
    const unsigned char *text = g_bytes_get_data(bytes, NULL);
    yaml_parser_set_input_string(&parser, text ? text : (const unsigned char *)"", g_bytes_get_size(bytes));
    g_autofree char *absolute = g_canonicalize_filename(path, NULL), *base = g_path_get_dirname(absolute);
    if (read_mapping(values, command, &parser, &event, base, error))
        return true;
    g_prefix_error(error, "%s, line %zu: ", path, event.start_mark.line + 1);
    return false;
}

char *job_file_text(const Options *options) {
    GString *text = g_string_new(NULL);
    g_autofree char *here = g_get_current_dir();
    g_string_append_printf(text, "command: %s\n", command_table[options->command].name);
    for (const Option *option = option_table; option->name; option++) {
        g_autofree char *value =
            option_applies(option, options->command) && !option->unsaved ? option_get(options, option) : NULL;
        if (!value)
            continue;
        g_autofree char *resolved = paths_resolve(option, value, here), *clean = g_utf8_make_valid(resolved, -1);
        // A JSON string is a YAML string.
        g_autoptr(json_t) string = json_string(clean);
        g_autofree char *quoted = json_dumps(string, JSON_ENCODE_ANY);
        g_string_append_printf(text, "%s: %s\n", option->name, option->kind < OPTION_TEXT ? value : quoted);
    }
    return g_string_free(text, FALSE);
}
