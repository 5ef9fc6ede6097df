#include "output/npz_reader.h"

#include <stdckdint.h>
#include <string.h>
#include <sys/stat.h>

#include "kernels/math/numbers.h"

bool npz_reader_open(NpzReader *reader, const char *path, GError **error) {
    int code;
    *reader = (NpzReader){.path = g_strdup(path), .archive = zip_open(path, ZIP_RDONLY, &code)};
    if (!reader->archive) {
        zip_error_t cause;
        zip_error_init_with_code(&cause, code);
        error_set(error, EXIT_BAD_INPUT, "cannot read %s: %s", path, zip_error_strerror(&cause));
        zip_error_fini(&cause);
        return false;
    }
    struct stat file;
    reader->file_bytes = stat(path, &file) == 0 ? (double)file.st_size : 0;
    reader->array_count = zip_get_num_entries(reader->archive, 0);
    zip_stat_t member;
    for (int64_t i = 0; i < reader->array_count; i++)
        reader->plain_bytes += zip_stat_index(reader->archive, i, 0, &member) == 0 ? (double)member.size : 0;
    return true;
}

void npz_reader_clear(NpzReader *reader) {
    g_clear_pointer(&reader->member, zip_fclose);
    g_clear_pointer(&reader->archive, zip_discard);
    g_clear_pointer(&reader->key, g_free);
    g_clear_pointer(&reader->path, g_free);
}

static bool fail_damaged(const NpzReader *reader, const char *reason, GError **error) {
    return fail_input(error, "cannot read %s of %s: %s", reader->key, reader->path, reason);
}

static bool read_bytes(NpzReader *reader, void *to, int64_t bytes, GError **error) {
    int64_t got = zip_fread(reader->member, to, bytes);
    return got == bytes || fail_damaged(reader, got < 0 ? zip_file_strerror(reader->member) : "it ends early", error);
}

// The dictionary of numpy.lib.format, whose keys numpy writes in order.
static bool parse_header(NpzReader *reader, const char *header) {
    g_auto(GStrv) parts = g_regex_split_simple(
        "^{'descr': '<(f2|f4|i4|i8)', 'fortran_order': False, 'shape': \\(([0-9, ]*)\\)", header, 0, 0);
    if (g_strv_length(parts) != 4)
        return false;
    reader->is_real = parts[1][0] == 'f';
    reader->value_bytes = parts[1][1] - '0';
    reader->count = 1;
    char *rest = NULL;
    for (char *word = strtok_r(parts[2], ", ", &rest); word; word = strtok_r(NULL, ", ", &rest)) {
        gint64 size;
        if (reader->dimensions == NPZ_DIMENSIONS_MAX ||
            !g_ascii_string_to_signed(word, 10, 0, G_MAXINT32, &size, NULL) ||
            ckd_mul(&reader->count, reader->count, size))
            return false;
        reader->shape[reader->dimensions++] = size;
    }
    return true;
}

bool npz_reader_start(NpzReader *reader, const char *key, GError **error) {
    g_autofree char *name = key ? g_strconcat(key, ".npy", NULL) : g_strdup(zip_get_name(reader->archive, 0, 0));
    if (!name)
        return fail_input(error, "%s holds no arrays", reader->path);
    reader->key = g_strndup(name, strcspn(name, "."));
    reader->member = zip_fopen(reader->archive, name, 0);
    if (!reader->member)
        return fail_damaged(reader, zip_strerror(reader->archive), error);
    uint8_t preamble[10];
    if (!read_bytes(reader, preamble, sizeof preamble, error))
        return false;
    if (memcmp(preamble, "\x93NUMPY\x01", 7) != 0)
        return fail_damaged(reader, "it is no array in version 1 of numpy's format", error);
    int length = preamble[8] | preamble[9] << 8;
    g_autofree char *header = g_malloc0(length + 1);
    return read_bytes(reader, header, length, error) &&
           ((g_str_is_ascii(header) && parse_header(reader, header)) ||
            fail_damaged(reader, "it is no row-major array of float16, float32, int32 or int64", error));
}

bool npz_reader_take(NpzReader *reader, double *values, int64_t count, GError **error) {
    g_autofree void *stored = g_malloc0_n(count, reader->value_bytes);
    if (!read_bytes(reader, stored, count * reader->value_bytes, error))
        return false;
    for (int64_t i = 0; i < count; i++)
        if (reader->is_real)
            values[i] = number_load(stored, reader->value_bytes == 2 ? TYPE_F16 : TYPE_F32, i);
        else
            values[i] = reader->value_bytes == 4 ? ((int32_t *)stored)[i] : (double)((int64_t *)stored)[i];
    return true;
}

bool npz_reader_end(NpzReader *reader, GError **error) {
    int64_t more = zip_fread(reader->member, &(char){0}, 1);
    return more == 0 ||
           fail_damaged(reader, more < 0 ? zip_file_strerror(reader->member) : "it outruns its shape", error);
}
