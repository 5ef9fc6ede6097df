#include "cache/tensor_file.h"

#include <string.h>

#include "model/checkpoint.h"

TensorFile tensor_file_new(void) {
    return (TensorFile){json_object(), g_string_new(NULL)};
}

void tensor_file_add(TensorFile *file, const char *name, Matrix values) {
    if (json_object_get(file->header, name))
        return;
    json_int_t begin = (json_int_t)file->data->len;
    g_string_append_len(file->data, values.data, (gssize)matrix_bytes(values));
    json_object_set_new(file->header, name,
                        json_pack("{ss so s[II]}", "dtype", "F32", "shape",
                                  checkpoint_shape(values.rows == 1 ? 0 : values.rows, values.cols), "data_offsets",
                                  begin, (json_int_t)file->data->len));
}

GBytes *tensor_file_finish(TensorFile *file) {
    g_autoptr(json_t) header = g_steal_pointer(&file->header);
    g_autoptr(GString) data = g_steal_pointer(&file->data);
    g_autofree char *text = json_dumps(header, JSON_COMPACT);
    uint64_t size = round_up((int64_t)strlen(text), 8), stored_size = GUINT64_TO_LE(size);
    GString *bytes = g_string_new_len((const char *)&stored_size, sizeof stored_size);
    g_string_append_printf(bytes, "%-*s", (int)size, text);
    return g_string_free_to_bytes(g_string_append_len(bytes, data->str, (gssize)data->len));
}
