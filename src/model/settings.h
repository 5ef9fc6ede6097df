// Reads values from a JSON object. The first missing or wrong one is kept as the error, so that a run of reads needs
// one check at its end. A null counts as missing.
#pragma once

#include <math.h>

#include "base/json.h"

typedef struct {
    json_t *object;
    GError **error; // not NULL
} Settings;

#define REQUIRED NAN

bool settings_has(Settings settings, const char *key);

// Above zero.
double settings_number(Settings settings, const char *key, double otherwise);

int settings_count(Settings settings, const char *key, double otherwise, int lowest, int highest);
bool settings_switch(Settings settings, const char *key, bool otherwise);

// Refuses a value that is not in `supported`, a JSON array.
void settings_require_one_of(Settings settings, const char *key, json_t *supported);

// `names` is JSON or NULL. Each of its keys takes the value at the path that it gives, if there is one; "a.b" is b in
// the object a. Gives the keys with their paths, for the second function to put into the error.
json_t *settings_rename(Settings settings, const char *names);
void settings_name_as_in_file(Settings settings, json_t *renamed);

bool json_list_has(json_t *list, json_t *value);
