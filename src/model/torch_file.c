#include "model/torch_file.h"

#include <string.h>

#include "model/pickle.h"
#include "model/zip_directory.h"

enum { MAX_DEPTH = 32, MAX_ENTRIES = 1 << 20, MAX_TENSORS = 1 << 17, MAX_NAME_BYTES = 512, MAX_DIMENSIONS = 16 };
enum { MAX_COPIED_FILES = 16 }; // views that are not dense get copied, and any number can share a storage

#define PICKLE_MEMBER "data.pkl"
#define UNTYPED_STORAGE "torch.storage.UntypedStorage"
#define TENSOR "torch._utils._rebuild_tensor_v2"       // (storage, offset, shape, strides, ...)
#define TYPED_TENSOR "torch._utils._rebuild_tensor_v3" // the same on an untyped storage; the seventh is the type
#define PARAMETER "torch._utils._rebuild_parameter"    // (tensor, ...)
#define STATEFUL_PARAMETER "torch._utils._rebuild_parameter_with_state"

typedef struct {
    const char *name, *dtype, *storage; // in safetensors, and as globals
    int bytes;
} Type;

static const Type types[] = {
    {"F32", "torch.float32", "torch.FloatStorage", 4},
    {"BF16", "torch.bfloat16", "torch.BFloat16Storage", 2},
    {"F16", "torch.float16", "torch.HalfStorage", 2},
    {"F64", "torch.float64", "torch.DoubleStorage", 8},
    {"I64", "torch.int64", "torch.LongStorage", 8},
    {"I32", "torch.int32", "torch.IntStorage", 4},
    {"I16", "torch.int16", "torch.ShortStorage", 2},
    {"I8", "torch.int8", "torch.CharStorage", 1},
    {"U8", "torch.uint8", "torch.ByteStorage", 1},
    {"BOOL", "torch.bool", "torch.BoolStorage", 1},
    {"C64", "torch.complex64", "torch.ComplexFloatStorage", 8},
    {"F8_E4M3", "torch.float8_e4m3fn", NULL, 1},
    {"F8_E5M2", "torch.float8_e5m2", NULL, 1},
};

static const Type *find_type(const char *global) {
    for (const Type *type = types; type < types + G_N_ELEMENTS(types); type++)
        if (g_str_equal(global, type->dtype) || g_strcmp0(global, type->storage) == 0)
            return type;
    return NULL;
}

static bool is_known(const char *global) {
    const char *const others[] = {UNTYPED_STORAGE,    TENSOR,       TYPED_TENSOR, PARAMETER,
                                  STATEFUL_PARAMETER, "torch.Size", NULL};
    return find_type(global) || g_strv_contains(others, global);
}

typedef struct {
    TorchFile *file;
    GBytes *bytes;
    GHashTable *members;
    const char *folder; // of all members, with its slash
    GString *name;
    int entries;
    size_t copied_bytes;
    GError **error;
} Reader;

static const ZipMember *find_member(const Reader *reader, const char *start, const char *rest) {
    g_autofree char *name = g_strdup_printf("%s%s%.*s", reader->folder, start, MAX_NAME_BYTES, rest);
    return g_hash_table_lookup(reader->members, name);
}

static const char *member_bytes(const Reader *reader, const ZipMember *member) {
    return (const char *)g_bytes_get_data(reader->bytes, NULL) + member->offset;
}

static bool check_plain(const Reader *reader, const ZipMember *member) {
    return member->is_plain ||
           fail_input(reader->error, "it was compressed after torch.save wrote it; load it and save it again");
}

// A count of values, which must fit in `limit` bytes.
static bool read_bytes(uint64_t *bytes, const PickleValue *count, uint64_t each, uint64_t limit) {
    return count && count->integer >= 0 && g_uint64_checked_mul(bytes, count->integer, each) && *bytes <= limit;
}

// NULL if it reaches outside its storage, or repeats values until it is larger than the whole file.
static json_t *describe_view(const Reader *reader, const PickleValue *call, const Type *type,
                             const ZipMember *storage) {
    const PickleValue *sizes = pickle_item(call, 2, PICKLE_LIST), *steps = pickle_item(call, 3, PICKLE_LIST);
    uint64_t first, bytes = type->bytes, reach = type->bytes;
    if (!sizes || !steps || sizes->items->len > MAX_DIMENSIONS ||
        !read_bytes(&first, pickle_item(call, 1, PICKLE_INTEGER), type->bytes, storage->size))
        return NULL;
    json_int_t begin = storage->offset + first;
    bool in_place = begin % type->bytes == 0;
    g_autoptr(json_t) shape = json_array(), strides = json_array();
    for (guint i = sizes->items->len; i--;) {
        const PickleValue *size = pickle_item(sizes, i, PICKLE_INTEGER);
        uint64_t stride, span, dense_stride = bytes;
        if (!read_bytes(&stride, pickle_item(steps, i, PICKLE_INTEGER), type->bytes, INT64_MAX) ||
            !read_bytes(&bytes, size, dense_stride, INT64_MAX) ||
            !g_uint64_checked_mul(&span, MAX(size->integer - 1, 0), stride) ||
            !g_uint64_checked_add(&reach, reach, span))
            return NULL;
        in_place &= size->integer == 1 || stride == dense_stride;
        json_array_insert_new(shape, 0, json_integer(size->integer));
        json_array_insert_new(strides, 0, json_integer(stride));
    }
    if (bytes && (reach > storage->size - first || bytes > g_bytes_get_size(reader->bytes)))
        return NULL;
    return json_pack("{ss sO s[II] sO*}", "dtype", type->name, "shape", shape, "data_offsets", begin,
                     begin + (json_int_t)bytes, "strides", in_place || !bytes ? NULL : strides);
}

static json_int_t member_at(json_t *tensor, const char *key, size_t index) {
    return json_integer_value(json_array_get(json_object_get(tensor, key), index));
}

static json_int_t dense_bytes(json_t *tensor) {
    return member_at(tensor, "data_offsets", 1) - member_at(tensor, "data_offsets", 0);
}

static bool add_tensor(Reader *reader, const PickleValue *call) {
    const PickleValue *id = pickle_item(call, 0, PICKLE_EXTERNAL); // ("storage", type, key, device, size)
    const PickleValue *key = pickle_item(id, 2, PICKLE_TEXT), *global = pickle_item(id, 1, PICKLE_GLOBAL);
    if (g_str_equal(call->text, TYPED_TENSOR))
        global = pickle_item(call, 6, PICKLE_GLOBAL);
    const Type *type = global ? find_type(global->text) : NULL;
    const ZipMember *storage = key ? find_member(reader, "data/", key->text) : NULL;
    if (storage && !check_plain(reader, storage))
        return false;
    if (json_object_size(reader->file->tensors) == MAX_TENSORS)
        return fail_input(reader->error, "it has more than %d tensors", MAX_TENSORS);
    g_autoptr(json_t) tensor = type && storage ? describe_view(reader, call, type, storage) : NULL;
    if (!tensor)
        return fail_input(reader->error, "tensor %s is damaged: no storage holds it", reader->name->str);
    if (json_object_get(reader->file->tensors, reader->name->str))
        return fail_input(reader->error, "two tensors have the name %s", reader->name->str);
    reader->copied_bytes += json_object_get(tensor, "strides") ? dense_bytes(tensor) : 0;
    if (reader->copied_bytes > MAX_COPIED_FILES * g_bytes_get_size(reader->bytes))
        return fail_input(reader->error, "its views would take more than %d times its size; save contiguous tensors",
                          MAX_COPIED_FILES);
    return json_object_set(reader->file->tensors, reader->name->str, tensor) == 0;
}

static json_t *plain_value(const PickleValue *value) {
    return value->kind == PICKLE_BOOLEAN   ? json_boolean(value->integer)
           : value->kind == PICKLE_INTEGER ? json_integer(value->integer)
           : value->kind == PICKLE_REAL    ? json_figure(value->real)
           : value->kind == PICKLE_TEXT && strnlen(value->text, MAX_NAME_BYTES) < MAX_NAME_BYTES
               ? json_string(value->text)
               : json_null();
}

static bool add_value(Reader *reader, const PickleValue *value, int depth);

// A key that is no string or integer is replaced by its place.
static bool add_items(Reader *reader, const PickleValue *container, int depth) {
    size_t start = reader->name->len;
    guint width = container->kind == PICKLE_DICT ? 2 : 1;
    for (guint i = 0; i < container->items->len; i += width) {
        const PickleValue *key = container->items->pdata[i];
        g_string_append(reader->name, start ? "." : "");
        if (width == 2 && key->kind == PICKLE_TEXT)
            g_string_append(reader->name, key->text);
        else
            g_string_append_printf(reader->name, "%" G_GINT64_FORMAT,
                                   width == 2 && key->kind == PICKLE_INTEGER ? key->integer : (int64_t)i / width);
        for (char *at = reader->name->str + start; *at; at++) // names appear in errors, which are one line
            *at = g_ascii_iscntrl(*at) ? '?' : *at;
        if (!add_value(reader, container->items->pdata[i + width - 1], depth + 1))
            return false;
        g_string_truncate(reader->name, start);
    }
    return true;
}

static bool add_value(Reader *reader, const PickleValue *value, int depth) {
    if (depth > MAX_DEPTH)
        return fail_input(reader->error, "its containers are nested more than %d deep", MAX_DEPTH);
    if (++reader->entries > MAX_ENTRIES)
        return fail_input(reader->error, "its containers hold more than %d entries", MAX_ENTRIES);
    if (reader->name->len > MAX_NAME_BYTES)
        return fail_input(reader->error, "it has a name of more than %d bytes", MAX_NAME_BYTES);
    if (value->kind == PICKLE_LIST || value->kind == PICKLE_DICT)
        return add_items(reader, value, depth);
    if (value->kind != PICKLE_CALL)
        return json_object_set_new(reader->file->values, reader->name->str, plain_value(value)) == 0;
    if (g_str_equal(value->text, TENSOR) || g_str_equal(value->text, TYPED_TENSOR))
        return add_tensor(reader, value);
    // A parameter or a size stands for its first argument.
    return !value->items->len || add_value(reader, value->items->pdata[0], depth + 1);
}

static char *find_folder(GHashTable *members) {
    GHashTableIter cursor;
    g_hash_table_iter_init(&cursor, members);
    for (void *name; g_hash_table_iter_next(&cursor, &name, NULL);) {
        const char *slash = strchr(name, '/');
        if (slash && g_str_equal(slash + 1, PICKLE_MEMBER))
            return g_strndup(name, slash + 1 - (char *)name);
    }
    return NULL;
}

// It starts with a pickle of this number.
static bool is_before_zip(GBytes *bytes) {
    const char magic[] = "\x8A\x0A\x6C\xFC\x9C\x46\xF9\x20\x6A\xA8\x50\x19";
    size_t size = MIN(g_bytes_get_size(bytes), 32);
    return size && memmem(g_bytes_get_data(bytes, NULL), size, magic, strlen(magic));
}

bool torch_file_read(TorchFile *file, GBytes *bytes, GError **error) {
    *file = (TorchFile){json_object(), json_object()};
    if (is_before_zip(bytes))
        return fail_input(error, "it has the format of PyTorch before 1.6; load it and save it again with a later one");
    if (!zip_has_signature(bytes))
        return fail_input(error, "it was not written by torch.save");
    g_autoptr(GHashTable) members = zip_directory_read(bytes, error);
    if (!members)
        return false;
    g_autofree char *folder = find_folder(members);
    if (!folder)
        return fail_input(error, "it is a zip archive without " PICKLE_MEMBER ", so torch.save did not write it");
    g_autoptr(GString) name = g_string_new(NULL);
    Reader reader = {file, bytes, members, folder, name, .error = error};
    const ZipMember *program = find_member(&reader, PICKLE_MEMBER, ""), *order = find_member(&reader, "byteorder", "");
    if (order && order->size == strlen("big") && memcmp(member_bytes(&reader, order), "big", order->size) == 0)
        return fail_input(error, "its tensors are big-endian; load it and save it again on this machine");
    g_auto(Pickle) pickle = {0};
    return check_plain(&reader, program) &&
           pickle_read(&pickle, member_bytes(&reader, program), program->size, is_known, error) &&
           add_value(&reader, pickle.root, 0);
}

void torch_file_clear(TorchFile *file) {
    g_clear_pointer(&file->tensors, json_decref);
    g_clear_pointer(&file->values, json_decref);
}

GBytes *torch_file_gather(GBytes *bytes, json_t *tensor) {
    int64_t begin = member_at(tensor, "data_offsets", 0), size = dense_bytes(tensor);
    int64_t shape[MAX_DIMENSIONS], strides[MAX_DIMENSIONS], run = size;
    int count = json_array_size(json_object_get(tensor, "shape"));
    for (int i = 0; i < count; i++) {
        shape[i] = member_at(tensor, "shape", i);
        strides[i] = member_at(tensor, "strides", i);
        run /= shape[i];
    }
    while (count && strides[count - 1] == run)
        run *= shape[--count];
    const char *first = (const char *)g_bytes_get_data(bytes, NULL) + begin;
    char *dense = g_malloc(size);
#pragma omp parallel for
    for (int64_t index = 0; index < size / run; index++) {
        const char *from = first;
        for (int64_t i = count - 1, rest = index; i >= 0; rest /= shape[i--])
            from += rest % shape[i] * strides[i];
        memcpy(dense + index * run, from, run);
    }
    return g_bytes_new_take(dense, size);
}
