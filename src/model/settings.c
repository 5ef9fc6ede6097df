#include "model/settings.h"

#include <string.h>

bool settings_has(Settings settings, const char *key) {
    json_t *value = json_object_get(settings.object, key);
    return value && !json_is_null(value);
}

static void refuse(Settings settings, const char *key, const char *wanted) {
    if (*settings.error)
        return;
    g_autofree char *found = json_dumps(json_object_get(settings.object, key), JSON_ENCODE_ANY);
    error_set(settings.error, EXIT_BAD_INPUT, "%s is %.60s, but must be %s", key, found ? found : "missing", wanted);
}

static double number_or(Settings settings, const char *key, double otherwise) {
    json_t *value = json_object_get(settings.object, key);
    return !settings_has(settings, key) ? otherwise : json_is_number(value) ? json_number_value(value) : NAN;
}

double settings_number(Settings settings, const char *key, double otherwise) {
    double value = number_or(settings, key, otherwise);
    if (value >= 1e-30 && value <= 1e30) // so that a float holds it and its inverse
        return value;
    refuse(settings, key, value > 0 ? "from 1e-30 to 1e30" : "a number above 0");
    return 1;
}

int settings_count(Settings settings, const char *key, double otherwise, int lowest, int highest) {
    double value = number_or(settings, key, otherwise);
    if (value >= lowest && value <= highest && value == floor(value))
        return (int)value;
    g_autofree char *wanted = g_strdup_printf("a whole number from %d to %d", lowest, highest);
    refuse(settings, key, wanted);
    return lowest;
}

bool settings_switch(Settings settings, const char *key, bool otherwise) {
    if (!key || !settings_has(settings, key))
        return otherwise;
    json_t *value = json_object_get(settings.object, key);
    if (!json_is_boolean(value))
        refuse(settings, key, "true or false");
    return json_is_true(value);
}

void settings_require_one_of(Settings settings, const char *key, json_t *supported) {
    if (!settings_has(settings, key) || json_list_has(supported, json_object_get(settings.object, key)))
        return;
    g_autofree char *first = json_dumps(json_array_get(supported, 0), JSON_ENCODE_ANY);
    g_autofree char *wanted = g_strdup_printf("%s; kvcal supports nothing else", first ? first : "null");
    refuse(settings, key, wanted);
}

json_t *settings_rename(Settings settings, const char *names) {
    g_autoptr(json_t) all = names ? json_loads(names, 0, NULL) : NULL;
    json_t *renamed = json_object(), *path;
    const char *key;
    json_object_foreach(all, key, path) {
        g_auto(GStrv) steps = g_strsplit(json_string_value(path), ".", -1);
        json_t *value = settings.object;
        for (char **step = steps; *step; step++)
            value = json_object_get(value, *step);
        if (value || !json_object_get(settings.object, key))
            json_object_set(renamed, key, path);
        if (value)
            json_object_set(settings.object, key, value);
    }
    return renamed;
}

void settings_name_as_in_file(Settings settings, json_t *renamed) {
    char **message = &(*settings.error)->message;
    g_autofree char *key = g_strndup(*message, strcspn(*message, " "));
    const char *path = json_string_value(json_object_get(renamed, key));
    if (!path)
        return;
    g_autofree char *usual = *message;
    *message = g_strconcat(path, usual + strlen(key), NULL);
}

bool json_list_has(json_t *list, json_t *value) {
    for (size_t i = 0; i < json_array_size(list); i++)
        if (json_equal(json_array_get(list, i), value))
            return true;
    return false;
}
