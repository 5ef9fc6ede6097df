#include "model/checkpoint.h"

#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "base/file.h"
#include "base/json.h"
#include "hub/names.h"
#include "model/torch_file.h"

enum { HEADER_BYTES_MAX = 100000000 }; // the format's own limit

typedef struct {
    char *path;
    GBytes *bytes;
    json_t *header;
    const char *data;
    GHashTable *copies; // of a PyTorch file: GBytes by header entry, for the strided tensors in use
} Shard;

struct Checkpoint {
    char *folder;
    GPtrArray *shards;
    GHashTable *shard_of; // by tensor name, which the shard's header owns
    GString *stamp;
};

static void shard_free(void *pointer) {
    Shard *shard = pointer;
    g_free(shard->path);
    g_bytes_unref(shard->bytes);
    json_decref(shard->header);
    g_clear_pointer(&shard->copies, g_hash_table_unref);
    g_free(shard);
}

static bool read_offsets(json_t *entry, json_int_t *begin, json_int_t *end) {
    return json_unpack(entry, "{s:[II!]}", "data_offsets", begin, end) == 0 && 0 <= *begin && *begin <= *end;
}

static bool read_torch_header(Shard *shard, uint64_t *data_bytes, GError **error) {
    g_auto(TorchFile) file = {0};
    g_autoptr(GError) cause = NULL;
    if (!torch_file_read(&file, shard->bytes, &cause))
        return fail_input(error, "cannot read %s: %s", shard->path, cause->message);
    shard->header = json_incref(file.tensors);
    shard->data = g_bytes_get_data(shard->bytes, NULL);
    shard->copies = g_hash_table_new_full(NULL, NULL, NULL, (GDestroyNotify)g_bytes_unref);
    *data_bytes = g_bytes_get_size(shard->bytes);
    return true;
}

static bool read_header(Shard *shard, uint64_t *data_bytes, GError **error) {
    size_t size;
    const char *bytes = g_bytes_get_data(shard->bytes, &size);
    const char *pointer_file = HUB_LFS_POINTER;
    if (size > strlen(pointer_file) && memcmp(bytes, pointer_file, strlen(pointer_file)) == 0)
        return fail_input(error, "%s is a Git LFS pointer, not the weights; run `git lfs pull`", shard->path);
    if (!g_str_has_suffix(shard->path, ".safetensors"))
        return read_torch_header(shard, data_bytes, error);
    uint64_t header_bytes = 0;
    if (size >= sizeof header_bytes)
        memcpy(&header_bytes, bytes, sizeof header_bytes);
    header_bytes = GUINT64_FROM_LE(header_bytes);
    if (header_bytes > HEADER_BYTES_MAX)
        return fail_input(error, "%s is not a safetensors file", shard->path);
    if (size < sizeof header_bytes + header_bytes)
        return fail_input(error, "%s is truncated: it ends inside its header, after %zu bytes", shard->path, size);
    json_error_t cause = {.text = "not an object"};
    shard->header = json_parse(bytes + sizeof header_bytes, header_bytes, JSON_REJECT_DUPLICATES, &cause);
    if (!json_is_object(shard->header))
        return fail_input(error, "%s has a damaged safetensors header: %s", shard->path, cause.text);
    json_object_del(shard->header, "__metadata__");
    shard->data = bytes + sizeof header_bytes + header_bytes;
    *data_bytes = size - sizeof header_bytes - header_bytes;
    return true;
}

static bool add_shard(Checkpoint *checkpoint, const char *file, GError **error) {
    Shard *shard = g_new0(Shard, 1);
    g_ptr_array_add(checkpoint->shards, shard);
    shard->path = g_build_filename(checkpoint->folder, file, NULL);
    shard->bytes = file_map(shard->path, error);
    uint64_t found, needed = 0;
    if (!shard->bytes || !read_header(shard, &found, error))
        return false;
    const char *name;
    json_t *entry;
    json_object_foreach(shard->header, name, entry) {
        json_int_t begin, end;
        if (!read_offsets(entry, &begin, &end))
            return fail_input(error, "%s has a damaged header: tensor %s has no valid offsets", shard->path, name);
        if (!g_hash_table_insert(checkpoint->shard_of, (char *)name, shard))
            return fail_input(error, "%s: tensor %s is also in another shard", shard->path, name);
        needed = shard->copies ? 0 : MAX(needed, (uint64_t)end); // torch_file_read has checked its own
    }
    if (found < needed)
        return fail_input(error,
                          "%s is truncated: its tensors need %" G_GUINT64_FORMAT " bytes, found %" G_GUINT64_FORMAT
                          "; download it again",
                          shard->path, needed, found);
    struct stat status = {0};
    stat(shard->path, &status);
    g_string_append_printf(checkpoint->stamp, "%s %jd %jd.%09ld\n", file, (intmax_t)status.st_size,
                           (intmax_t)status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
    return true;
}

// The file itself may be a link, as those of the hub's cache are. No folder on its way may lead outside.
static bool is_inside(const Checkpoint *checkpoint, const char *file) {
    if (!hub_is_inner_path(file))
        return false;
    g_autofree char *path = g_build_filename(checkpoint->folder, file, NULL), *parent = g_path_get_dirname(path);
    return file_lies_in(parent, checkpoint->folder);
}

static bool add_listed_shards(Checkpoint *checkpoint, const char *index_path, GError **error) {
    g_autoptr(json_t) index = json_file_read(index_path, error);
    if (!index)
        return false;
    json_t *map = json_object_get(index, "weight_map"), *entry;
    if (json_object_size(map) == 0)
        return fail_input(error, "%s has no weight_map", index_path);
    g_autoptr(GHashTable) seen = g_hash_table_new(g_str_hash, g_str_equal);
    const char *name;
    json_object_foreach(map, name, entry) {
        const char *file = json_string_value(entry);
        if (file && !g_hash_table_add(seen, (char *)file))
            continue;
        if (!is_inside(checkpoint, file))
            return fail_input(error, "%s: the shard of %s is not a file inside the model's folder", index_path, name);
        if (!add_shard(checkpoint, file, error))
            return false;
    }
    return true;
}

static Checkpoint *checkpoint_new(const char *folder) {
    Checkpoint *checkpoint = g_new(Checkpoint, 1);
    *checkpoint = (Checkpoint){g_strdup(folder), g_ptr_array_new_with_free_func(shard_free),
                               g_hash_table_new(g_str_hash, g_str_equal), g_string_new(NULL)};
    return checkpoint;
}

Checkpoint *checkpoint_open_file(const char *folder, const char *file, GError **error) {
    g_autoptr(Checkpoint) checkpoint = checkpoint_new(folder);
    return add_shard(checkpoint, file, error) ? g_steal_pointer(&checkpoint) : NULL;
}

Checkpoint *checkpoint_open(const char *folder, GError **error) {
    if (g_file_test(folder, G_FILE_TEST_IS_REGULAR))
        return checkpoint_open_file(folder, "", error);
    const char *file = hub_pick_file(folder, hub_weight_files);
    if (!g_str_has_suffix(file, HUB_INDEX_SUFFIX))
        return checkpoint_open_file(folder, file, error);
    g_autofree char *index = g_build_filename(folder, file, NULL);
    g_autoptr(Checkpoint) checkpoint = checkpoint_new(folder);
    return add_listed_shards(checkpoint, index, error) ? g_steal_pointer(&checkpoint) : NULL;
}

void checkpoint_close(Checkpoint *checkpoint) {
    if (!checkpoint)
        return;
    g_free(checkpoint->folder);
    g_hash_table_unref(checkpoint->shard_of);
    g_ptr_array_unref(checkpoint->shards);
    g_string_free(checkpoint->stamp, TRUE);
    g_free(checkpoint);
}

json_t *checkpoint_shards(const Checkpoint *checkpoint) {
    json_t *shards = json_object();
    for (guint i = 0; i < checkpoint->shards->len; i++) {
        const Shard *shard = checkpoint->shards->pdata[i];
        json_object_set(shards, shard->path, shard->header);
    }
    return shards;
}

bool checkpoint_has(const Checkpoint *checkpoint, const char *name) {
    return g_hash_table_contains(checkpoint->shard_of, name);
}

json_t *checkpoint_shape(int64_t rows, int64_t cols) {
    return rows ? json_pack("[II]", (json_int_t)rows, (json_int_t)cols) : json_pack("[I]", (json_int_t)cols);
}

static json_t *entry_of(const Checkpoint *checkpoint, const char *name) {
    const Shard *shard = g_hash_table_lookup(checkpoint->shard_of, name);
    return shard ? json_object_get(shard->header, name) : NULL;
}

bool checkpoint_has_type(const Checkpoint *checkpoint, const char *name, const char *type) {
    return g_ascii_strcasecmp(json_member_text(entry_of(checkpoint, name), "dtype", ""), type) == 0;
}

json_t *checkpoint_shape_of(const Checkpoint *checkpoint, const char *name) {
    return json_object_get(entry_of(checkpoint, name), "shape");
}

static const Shard *find_shard(const Checkpoint *checkpoint, const char *name, GError **error) {
    const Shard *shard = g_hash_table_lookup(checkpoint->shard_of, name);
    if (!shard)
        error_set(error, EXIT_BAD_INPUT, "the checkpoint in %s has no tensor %s", checkpoint->folder, name);
    return shard;
}

static bool locate(const char **data, const Shard *shard, const char *name, json_t *wanted, size_t bytes,
                   GError **error) {
    json_t *entry = json_object_get(shard->header, name), *shape = json_object_get(entry, "shape");
    if (!json_equal(shape, wanted)) {
        g_autofree char *found = json_dumps(shape, 0), *expected = json_dumps(wanted, 0);
        return fail_input(error, "%s: tensor %s has shape %s, but config.json implies %s", shard->path, name,
                          found ? found : "none", expected);
    }
    json_int_t begin = 0, end = 0;
    read_offsets(entry, &begin, &end);
    *data = shard->data + begin;
    if (shard->copies && json_object_get(entry, "strides")) {
        if (!g_hash_table_contains(shard->copies, entry))
            g_hash_table_insert(shard->copies, entry, torch_file_gather(shard->bytes, entry));
        *data = g_bytes_get_data(g_hash_table_lookup(shard->copies, entry), NULL);
    }
    return bytes == (size_t)(end - begin) ||
           fail_input(error, "%s has a damaged header: the size of tensor %s does not fit its shape", shard->path,
                      name);
}

bool checkpoint_shaped_tensor(const Checkpoint *checkpoint, Matrix *view, const char *name, json_t *shape,
                              GError **error) {
    const Shard *shard = find_shard(checkpoint, name, error);
    if (!shard)
        return false;
    NumberType type = TYPE_F32;
    while (type <= TYPE_F16 && !checkpoint_has_type(checkpoint, name, type_name(type)))
        type++;
    if (type > TYPE_F16)
        return fail_input(error, "%s: tensor %s has type %s; kvcal reads it as BF16, F16 or F32", shard->path, name,
                          json_member_text(entry_of(checkpoint, name), "dtype", "missing"));
    int64_t rows = 1, cols = 1;
    for (size_t i = 0, count = json_array_size(shape); i < count; i++)
        *(i == 0 && count > 1 ? &rows : &cols) *= json_integer_value(json_array_get(shape, i));
    const char *data;
    if (!locate(&data, shard, name, shape, rows * cols * type_bytes(type), error))
        return false;
    *view = matrix_dense((char *)data, type, rows, cols);
    return true;
}

bool checkpoint_tensor(const Checkpoint *checkpoint, Matrix *view, const char *name, int64_t rows, int64_t cols,
                       GError **error) {
    g_autoptr(json_t) shape = checkpoint_shape(rows, cols);
    return checkpoint_shaped_tensor(checkpoint, view, name, shape, error);
}

bool checkpoint_bytes(const Checkpoint *checkpoint, const uint8_t **bytes, const char *name, int64_t rows, int64_t cols,
                      GError **error) {
    const Shard *shard = find_shard(checkpoint, name, error);
    g_autoptr(json_t) shape = checkpoint_shape(rows, cols);
    const char *data;
    if (!shard || !locate(&data, shard, name, shape, rows * cols, error))
        return false;
    *bytes = (const uint8_t *)data;
    return true;
}

void checkpoint_let_go(const Checkpoint *checkpoint, const void *data, size_t bytes) {
    enum { REACH = 2 << 20 }; // a fault also maps neighbouring pages, within an aligned stretch of at most so much
    uintptr_t start = (uintptr_t)data;
    for (guint i = 0; bytes && i < checkpoint->shards->len; i++) {
        size_t size;
        char *file = (char *)g_bytes_get_data(((const Shard *)checkpoint->shards->pdata[i])->bytes, &size);
        size_t offset = start - (uintptr_t)file;
        if (offset >= size)
            continue;
        size_t first = offset - MIN(offset, start % REACH), end = offset + (round_up(start + bytes, REACH) - start);
        madvise(file + first, MIN(end, size) - first, MADV_DONTNEED);
    }
}

size_t checkpoint_file_bytes(const Checkpoint *checkpoint) {
    size_t bytes = 0;
    for (guint i = 0; i < checkpoint->shards->len; i++)
        bytes += g_bytes_get_size(((const Shard *)checkpoint->shards->pdata[i])->bytes);
    return bytes;
}

const char *checkpoint_stamp(const Checkpoint *checkpoint) {
    return checkpoint->stamp->str;
}
