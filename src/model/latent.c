#include "model/latent.h"

#include "kernels/math/format.h"

enum { RANK_MAX = 1 << 15 };

static int read_multiple(Settings settings, const char *key, int step, int highest) {
    int size = settings_count(settings, key, REQUIRED, step, highest);
    if (size % step && !*settings.error)
        error_set(settings.error, EXIT_BAD_INPUT, "%s must be a multiple of %d, not %d", key, step, size);
    return size;
}

int latent_read(LatentShape *shape, Settings settings) {
    int size = read_multiple(settings, "qk_rope_head_dim", 8, HEAD_SIZE_MAX - 8);
    shape->parts = read_multiple(settings, "kv_lora_rank", size, RANK_MAX) / size;
    shape->query_rank = settings_has(settings, "q_lora_rank") ? read_multiple(settings, "q_lora_rank", 8, RANK_MAX) : 0;
    shape->plain_size = read_multiple(settings, "qk_nope_head_dim", 8, HEAD_SIZE_MAX - size);
    // Attention pads the values to the keys' size.
    shape->value_size = read_multiple(settings, "v_head_dim", 8, shape->plain_size + size);
    return size;
}
