#include "output/npz_report.h"

#include <math.h>
#include <stdio.h>

#include "base/file.h"
#include "output/npz_folder.h"
#include "output/npz_reader.h"

enum { SHOWN_IDS = 20, CORNER = 5, PIECE = 1 << 14 };

static char *existing_path(const char *folder, const char *name) {
    g_autofree char *path = g_build_filename(folder, name, NULL);
    return g_file_test(path, G_FILE_TEST_EXISTS) ? g_steal_pointer(&path) : NULL;
}

static bool describe_array(GString *text, NpzReader *reader, const char *key, GError **error) {
    if (!npz_reader_start(reader, key, error))
        return false;
    g_string_append_printf(text, "  %s: shape (", reader->key);
    for (int i = 0; i < reader->dimensions; i++)
        g_string_append_printf(text, "%s%" G_GINT64_FORMAT, i ? ", " : "", reader->shape[i]);
    g_string_append_printf(text, "%s), %s%d\n", reader->dimensions == 1 ? "," : "", reader->is_real ? "float" : "int",
                           8 * reader->value_bytes);
    return true;
}

static bool describe_tokens(GString *text, NpzReader *reader, GError **error) {
    double ids[SHOWN_IDS] = {0};
    if (!describe_array(text, reader, "input_ids", error) ||
        !npz_reader_take(reader, ids, MIN(SHOWN_IDS, reader->count), error))
        return false;
    g_string_append(text, "  first ids:");
    for (int i = 0; i < MIN(SHOWN_IDS, reader->count); i++)
        g_string_append_printf(text, " %.0f", ids[i]);
    g_string_append_c(text, '\n');
    return true;
}

static void describe_corner(GString *text, double corner[CORNER][CORNER], int64_t rows, int64_t cols) {
    g_string_append(text, "  its first rows and columns:\n");
    for (int row = 0; row < MIN(CORNER, rows); row++) {
        g_string_append(text, " ");
        for (int col = 0; col < MIN(CORNER, cols); col++)
            g_string_append_printf(text, " %10.6f", corner[row][col]);
        g_string_append_c(text, '\n');
    }
}

// Of the first layer.
static bool describe_matrices(GString *text, NpzReader *reader, GError **error) {
    if (reader->array_count == 0)
        return true;
    if (!describe_array(text, reader, NULL, error))
        return false;
    if (reader->dimensions < 2 || reader->count == 0)
        return true;
    int64_t rows = reader->shape[reader->dimensions - 2], cols = reader->shape[reader->dimensions - 1];
    double lowest = INFINITY, highest = -INFINITY, sum = 0, corner[CORNER][CORNER] = {0};
    g_autofree double *values = g_new(double, PIECE);
    for (int64_t first = 0; first < reader->count; first += PIECE) {
        int64_t count = MIN(PIECE, reader->count - first);
        if (!npz_reader_take(reader, values, count, error))
            return false;
        for (int64_t i = 0; i < count; i++) {
            lowest = MIN(lowest, values[i]);
            highest = MAX(highest, values[i]);
            sum += values[i];
        }
        for (int64_t at = first; at < MIN(first + count, CORNER * cols); at++)
            if (at % cols < CORNER)
                corner[at / cols][at % cols] = values[at - first];
    }
    g_string_append_printf(text, "  min %.6f, max %.6f, mean %.6f\n", lowest, highest, sum / (double)reader->count);
    describe_corner(text, corner, rows, cols);
    return npz_reader_end(reader, error);
}

static const struct {
    const char *name;
    bool (*describe)(GString *text, NpzReader *reader, GError **error);
} archives[] = {{TOKENS_NPZ, describe_tokens}, {ATTENTION_NPZ, describe_matrices}, {ROUTER_NPZ, describe_matrices}};

bool npz_report_has_files(const char *folder) {
    bool found = false;
    for (size_t i = 0; i < G_N_ELEMENTS(archives); i++) {
        g_autofree char *path = existing_path(folder, archives[i].name);
        found |= path != NULL;
    }
    return found;
}

bool npz_report_print(const char *folder, GError **error) {
    g_autoptr(GString) text = g_string_new(NULL);
    g_autofree char *metadata_path = existing_path(folder, NPZ_METADATA);
    g_autoptr(GBytes) metadata = metadata_path ? file_read_at_most(metadata_path, 64, error) : NULL;
    if (metadata_path && !metadata)
        return false;
    g_string_append(text, metadata ? g_bytes_get_data(metadata, NULL) : NPZ_METADATA ": not found\n");
    for (size_t i = 0; i < G_N_ELEMENTS(archives); i++) {
        g_autofree char *path = existing_path(folder, archives[i].name);
        g_auto(NpzReader) reader = {0};
        g_string_append_printf(text, "\n%s: %s", archives[i].name, path ? "" : "not found\n");
        if (!path)
            continue;
        if (!npz_reader_open(&reader, path, error))
            return false;
        g_string_append_printf(text, "%" G_GINT64_FORMAT " arrays, %.2f MiB, compressed %.2fx from %.2f MiB\n",
                               reader.array_count, reader.file_bytes / 0x1p20, reader.plain_bytes / reader.file_bytes,
                               reader.plain_bytes / 0x1p20);
        if (!archives[i].describe(text, &reader, error))
            return false;
    }
    fputs(text->str, stdout);
    return true;
}
