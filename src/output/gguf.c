#include "output/gguf.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "model/rounded_model.h"

enum { VERSION = 3, ALIGNMENT = 32 };
enum { KIND_U32 = 4, KIND_I32 = 5, KIND_F32 = 6, KIND_BOOL = 7, KIND_STRING = 8, KIND_ARRAY = 9 };

static_assert(G_BYTE_ORDER == G_LITTLE_ENDIAN);

#define PUT(out, type, value) g_string_append_len(out, (const char *)&(type){(type)(value)}, sizeof(type))

static void put_text(GString *out, const char *text, size_t size) {
    PUT(out, uint64_t, size);
    g_string_append_len(out, text, (gssize)size);
}

// llama.cpp wants its single integers unsigned, and those of lists signed.
static int kind_of(const json_t *value, int of_integers) {
    return json_is_integer(value)   ? of_integers
           : json_is_real(value)    ? KIND_F32
           : json_is_boolean(value) ? KIND_BOOL
           : json_is_array(value)   ? KIND_ARRAY
                                    : KIND_STRING;
}

static void put_value(GString *out, const json_t *value) {
    if (json_is_integer(value))
        PUT(out, int32_t, json_integer_value(value));
    else if (json_is_real(value))
        PUT(out, float, json_real_value(value));
    else if (json_is_boolean(value))
        PUT(out, uint8_t, json_is_true(value));
    else if (json_is_string(value))
        put_text(out, json_string_value(value), json_string_length(value));
    else {
        PUT(out, uint32_t, kind_of(json_array_get(value, 0), KIND_I32));
        PUT(out, uint64_t, json_array_size(value));
        for (size_t i = 0; i < json_array_size(value); i++)
            put_value(out, json_array_get(value, i));
    }
}

static int64_t tensor_bytes(const GgufTensor *tensor) {
    Matrix shape = tensor->module.weights;
    return (int64_t)weight_codes_bytes(tensor->module.codes.type, shape.rows * shape.cols);
}

static GString *header_new(json_t *keys, const GArray *tensors, int64_t *file_bytes) {
    GString *out = g_string_new("GGUF");
    PUT(out, uint32_t, VERSION);
    PUT(out, uint64_t, tensors->len);
    PUT(out, uint64_t, json_object_size(keys));
    const char *key;
    json_t *value;
    json_object_foreach(keys, key, value) {
        put_text(out, key, strlen(key));
        PUT(out, uint32_t, kind_of(value, KIND_U32));
        put_value(out, value);
    }
    int64_t offset = 0;
    for (guint i = 0; i < tensors->len; i++) {
        const GgufTensor *tensor = &g_array_index(tensors, GgufTensor, i);
        put_text(out, tensor->name, strlen(tensor->name));
        PUT(out, uint32_t, tensor->is_vector ? 1 : 2);
        PUT(out, uint64_t, tensor->module.weights.cols);
        if (!tensor->is_vector)
            PUT(out, uint64_t, tensor->module.weights.rows);
        PUT(out, uint32_t, weight_types[tensor->module.codes.type].ggml_number);
        PUT(out, uint64_t, offset);
        offset += round_up(tensor_bytes(tensor), ALIGNMENT);
    }
    while (out->len % ALIGNMENT)
        g_string_append_c(out, 0);
    *file_bytes = (int64_t)out->len + offset;
    return out;
}

int64_t gguf_size(json_t *keys, const GArray *tensors) {
    int64_t bytes;
    g_string_free(header_new(keys, tensors, &bytes), TRUE);
    return bytes;
}

static int64_t source_row(const GgufTensor *tensor, int64_t row, int64_t rows) {
    int64_t roles = tensor->module.roles, run = tensor->module.role_rows, size = tensor->head_size;
    if (roles) {
        int64_t role = row / (rows / roles), within = row % (rows / roles);
        return (within / run * roles + role) * run + within % run;
    }
    return size ? row - row % size + row % size / 2 + row % 2 * (size / 2) : row;
}

// A row is whole blocks, so rows can move after they are encoded.
static bool write_tensor(FILE *file, const GgufTensor *tensor) {
    const Module *module = &tensor->module;
    g_autofree uint8_t *fresh = module->codes.bytes ? NULL : module_encode(module);
    const uint8_t *bytes = module->codes.bytes ? module->codes.bytes : fresh, zeros[ALIGNMENT] = {0};
    int64_t size = tensor_bytes(tensor), rows = tensor->is_vector ? module->weights.cols : module->weights.rows;
    int64_t pieces = module->roles || tensor->head_size ? rows : 1;
    for (int64_t piece = 0; piece < pieces; piece++)
        // NOLINTNEXTLINE(clang-analyzer-unix.StdCLibraryFunctions): module_encode gives memory
        if (fwrite(bytes + source_row(tensor, piece, rows) * (size / pieces), size / pieces, 1, file) != 1)
            return false;
    file_start_writeback(fileno(file));
    return size % ALIGNMENT == 0 || fwrite(zeros, ALIGNMENT - size % ALIGNMENT, 1, file) == 1;
}

bool gguf_write(const char *path, json_t *keys, const GArray *tensors, GError **error) {
    int64_t bytes;
    g_autoptr(GString) header = header_new(keys, tensors, &bytes);
    FILE *file = fopen(path, "wbe");
    bool done = file && fwrite(header->str, header->len, 1, file) == 1;
    for (guint i = 0; done && i < tensors->len; i++)
        done = write_tensor(file, &g_array_index(tensors, GgufTensor, i));
    done = done && fflush(file) == 0 && fsync(fileno(file)) == 0;
    int cause = errno;
    if (file && fclose(file) != 0 && done)
        cause = errno;
    else if (done)
        return true;
    unlink(path);
    return fail_run(error, "cannot write %s: %s", path, g_strerror(cause));
}
