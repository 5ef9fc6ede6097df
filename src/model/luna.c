#include "model/luna.h"

#include <string.h>

#include "base/file.h"
#include "model/family.h"
#include "model/torch_file.h"

enum { VALUES_A_TURNING_VALUE = 4 };

// 0 if there is no such matrix.
static json_int_t side_of(const TorchFile *file, const char *body, const char *name, size_t side) {
    g_autofree char *full = g_strconcat(body, name, NULL);
    json_t *shape = json_object_get(json_object_get(file->tensors, full), "shape");
    return json_array_size(shape) == 2 ? json_integer_value(json_array_get(shape, side)) : 0;
}

// By the highest number, so that a block that lacks a tensor is an error and not the model's end.
static json_int_t count_layers(const TorchFile *file, const char *body) {
    g_autofree char *start = g_strconcat(body, "blocks.", NULL);
    gint64 last = 0;
    const char *name;
    json_t *tensor;
    json_object_foreach(file->tensors, name, tensor)
        if (g_str_has_prefix(name, start))
            last = MAX(last, g_ascii_strtoll(name + strlen(start), NULL, 10));
    return MIN(last, G_MAXINT32) + 1;
}

// The stored cosines are [trained positions, turning values of a head], and only they tell the number of heads.
static json_t *read_shape(const TorchFile *file, const char *body, GError **error) {
    const char *const needed[] = {"wte.weight", "blocks.0.mlp.fc.weight", "blocks.0.attn.rotary.cos_cached"};
    json_int_t sides[G_N_ELEMENTS(needed)][2];
    for (size_t i = 0; i < G_N_ELEMENTS(needed); i++)
        for (size_t side = 0; side < 2; side++) {
            sides[i][side] = side_of(file, body, needed[i], side);
            if (!sides[i][side]) {
                error_set(error, EXIT_BAD_INPUT,
                          "it has no matrix %s%s, so it is no LUNA checkpoint; name any other model by its folder",
                          body, needed[i]);
                return NULL;
            }
        }
    json_int_t width = sides[0][1], head_size = VALUES_A_TURNING_VALUE * sides[2][1];
    if (width % head_size) {
        error_set(error, EXIT_BAD_INPUT,
                  "its rotary table implies heads of %lld values, which do not fill its width of %lld", head_size,
                  width);
        return NULL;
    }
    return json_pack("{ss sI sI sI sI sI sI}", "model_type", "luna", "vocab_size", sides[0][0], "hidden_size", width,
                     "intermediate_size", sides[1][0], "max_position_embeddings", sides[2][0], "num_attention_heads",
                     width / head_size, "num_hidden_layers", count_layers(file, body));
}

json_t *luna_settings_read(const char *path, GError **error) {
    g_autoptr(GBytes) bytes = file_map(path, error);
    if (!bytes)
        return NULL;
    g_auto(TorchFile) file = {0};
    json_t *settings = NULL;
    if (torch_file_read(&file, bytes, error)) {
        const Layout *first = family_find("luna", NULL)->names.layouts, *layout = first;
        while (layout->body && !side_of(&file, layout->body, "wte.weight", 0))
            layout++;
        settings = read_shape(&file, layout->body ? layout->body : first->body, error);
    }
    if (!settings) {
        g_prefix_error(error, "cannot read %s: ", path);
        return NULL;
    }
    json_object_set(settings, "step", json_object_get(file.values, "step"));
    json_object_set(settings, "tokens_seen", json_object_get(file.values, "tokens_seen"));
    return settings;
}
