// Python's pickle format, protocols 2 to 5, read as data. Nothing is imported or called: a call is kept as a record.
#pragma once

#include <stdint.h>

#include "base/error.h"

typedef enum {
    PICKLE_NONE,
    PICKLE_BOOLEAN, // `integer`
    PICKLE_INTEGER,
    PICKLE_REAL, // also an integer beyond 64 bits
    PICKLE_TEXT, // valid UTF-8
    PICKLE_BYTES,
    PICKLE_LIST,     // or tuple
    PICKLE_DICT,     // or OrderedDict; keys and values alternate in `items`
    PICKLE_GLOBAL,   // `text` is MODULE.NAME
    PICKLE_CALL,     // of the global `text`, with `items`
    PICKLE_EXTERNAL, // a persistent id; `items` are its parts
} PickleKind;

// Values may be shared, and a container may hold itself.
typedef struct {
    PickleKind kind;
    int64_t integer;
    double real;
    const char *text;
    GPtrArray *items;
} PickleValue;

typedef struct {
    const PickleValue *root;
    GPtrArray *values; // owns them all
    GStringChunk *texts;
} Pickle;

// A global is refused by name unless `is_known`. Clear the pickle even after a failure.
bool pickle_read(Pickle *pickle, const void *bytes, size_t size, bool (*is_known)(const char *global), GError **error);
void pickle_clear(Pickle *pickle);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Pickle, pickle_clear)

// NULL unless the value, which may be NULL, has such an item.
const PickleValue *pickle_item(const PickleValue *value, guint index, PickleKind kind);
