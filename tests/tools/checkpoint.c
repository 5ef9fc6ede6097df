// tool-checkpoint FILE...: a line for each file of torch.save, with its error or with JSON. That holds its values, and
// each tensor's type, shape and dense bytes in Base64.
#include <stdio.h>

#include "base/file.h"
#include "model/torch_file.h"

static bool print_file(const char *path, GError **error) {
    g_autoptr(GBytes) bytes = file_map(path, error);
    g_auto(TorchFile) file = {0};
    if (!bytes || !torch_file_read(&file, bytes, error))
        return false;
    const char *name;
    json_t *tensor;
    json_object_foreach(file.tensors, name, tensor) {
        json_int_t begin, end;
        json_unpack(tensor, "{s[II]}", "data_offsets", &begin, &end);
        g_autoptr(GBytes) dense = json_object_get(tensor, "strides")
                                      ? torch_file_gather(bytes, tensor)
                                      : g_bytes_new_from_bytes(bytes, begin, end - begin);
        g_autofree char *text = g_base64_encode(g_bytes_get_data(dense, NULL), g_bytes_get_size(dense));
        json_object_set_new(tensor, "bytes", json_string(text));
    }
    g_autoptr(json_t) all = json_pack("{sO sO}", "tensors", file.tensors, "values", file.values);
    return json_dumpf(all, stdout, JSON_ENSURE_ASCII) == 0;
}

int main(int count, char **paths) {
    for (int i = 1; i < count; i++) {
        g_autoptr(GError) error = NULL;
        print_file(paths[i], &error);
        puts(error ? error->message : "");
    }
    return 0;
}
