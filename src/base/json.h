// Jansson with kvcal's errors and automatic cleanup.
#pragma once

#include <jansson.h>

#include "base/error.h"

G_DEFINE_AUTOPTR_CLEANUP_FUNC(json_t, json_decref)

// Jansson's tree takes up to 80 times the bytes of its text, so a limit on those would not protect the memory.
enum { JSON_VALUES_MAX = 1 << 21, JSON_FILE_MIB_MAX = 64 };

// Of the array or object that the text starts with, at all depths, and counting each empty one twice.
size_t json_count_values(const char *text, size_t size);

// json_loadb, for text from outside.
json_t *json_parse(const char *text, size_t size, size_t flags, json_error_t *cause);

// The file must hold an object.
json_t *json_file_read(const char *path, GError **error);

// The same with every number as a real, for files whose whole numbers can exceed 64 bits.
json_t *json_file_read_reals(const char *path, GError **error);

// Indented, with a final newline.
char *json_file_text(const json_t *value);

// Null for what JSON cannot hold.
json_t *json_figure(double value);

// NaN, and 0, if the member is missing or of another type.
double json_member_number(const json_t *object, const char *key);
int json_member_count(const json_t *object, const char *key);

// The member if it is a string, else `fallback`.
const char *json_member_text(const json_t *object, const char *key, const char *fallback);
