#include "model/fp8.h"

#include "kernels/math/numbers.h"
#include "model/settings.h"

#define OTHER_CHECKPOINT "use the model's bf16, fp16, fp32 or FP8 checkpoint"

static bool read_block(BlockShape *block, json_t *owner, const char *key, GError **error) {
    json_t *shape = json_object_get(owner, key);
    json_int_t rows, cols;
    if (!shape || json_is_null(shape))
        return true;
    if (json_unpack(shape, "[II!]", &rows, &cols) != 0 || MIN(rows, cols) < 1 || MAX(rows, cols) > INT32_MAX)
        return fail_input(error, "quantization_config: %s must be two whole numbers above 0", key);
    *block = (BlockShape){rows, cols};
    return true;
}

static bool read_compressed_tensors(BlockShape *block, json_t *quantization, GError **error) {
    static const char *const strategies[] = {"tensor", "channel", "block", NULL};
    if (json_object_size(json_object_get(quantization, "transform_config")))
        return fail_input(error, "the weights are rotated (compressed-tensors' transform_config); " OTHER_CHECKPOINT);
    const char *name;
    json_t *group;
    json_object_foreach(json_object_get(quantization, "config_groups"), name, group) {
        json_t *weights = json_object_get(group, "weights");
        const char *type = json_member_text(weights, "type", "int");
        const char *strategy = json_member_text(weights, "strategy", "tensor");
        int bits = json_member_count(weights, "num_bits");
        if (json_is_object(weights) &&
            (!g_str_equal(type, "float") || bits != 8 || !g_strv_contains(strategies, strategy)))
            return fail_input(error, "the weights are quantized (compressed-tensors, %s%d by %s); " OTHER_CHECKPOINT,
                              type, bits, strategy);
        if (!read_block(block, weights, "block_structure", error))
            return false;
    }
    return true;
}

bool fp8_read_config(BlockShape *block, json_t *quantization, GError **error) {
    const char *method = json_member_text(quantization, "quant_method", "unnamed");
    *block = (BlockShape){128, 128};
    if (!quantization || json_is_null(quantization) || g_str_equal(method, "fbgemm_fp8"))
        return true;
    if (g_str_equal(method, "fp8"))
        return read_block(block, quantization, "weight_block_size", error);
    if (g_str_equal(method, "compressed-tensors"))
        return read_compressed_tensors(block, quantization, error);
    return fail_input(error, "the weights are quantized (%s); " OTHER_CHECKPOINT, method);
}

static const char CODE_TYPE[] = "F8_E4M3";

bool fp8_is_used(const Checkpoint *checkpoint, const char *name) {
    return checkpoint_has_type(checkpoint, name, CODE_TYPE);
}

bool fp8_find(Fp8Weights *weights, const Checkpoint *checkpoint, const char *name, int64_t rows, int64_t cols,
              BlockShape block, GError **error) {
    // Both are factors, whatever the second's name says.
    g_autofree char *plain = g_strconcat(name, "_scale", NULL), *inverse = g_strconcat(name, "_scale_inv", NULL);
    const char *scales = checkpoint_has(checkpoint, inverse) ? inverse : plain;
    if (!checkpoint_has(checkpoint, scales))
        return fail_input(error, "tensor %s has type %s, but there is neither %s nor %s", name, CODE_TYPE, plain,
                          inverse);
    g_autoptr(json_t) whole = json_pack("[[] [i] [ii]]", 1, 1, 1);
    g_autoptr(json_t) by_row = json_pack("[oo]", checkpoint_shape(0, rows), checkpoint_shape(rows, 1));
    json_t *found = checkpoint_shape_of(checkpoint, scales);
    bool is_whole = json_list_has(whole, found), is_by_row = json_list_has(by_row, found);
    weights->block = is_whole ? (BlockShape){rows, cols} : is_by_row ? (BlockShape){1, cols} : block;
    g_autoptr(json_t) shape = is_whole || is_by_row
                                  ? json_incref(found)
                                  : checkpoint_shape(divide_up(rows, block.rows), divide_up(cols, block.cols));
    return checkpoint_bytes(checkpoint, &weights->codes, name, rows, cols, error) &&
           checkpoint_shaped_tensor(checkpoint, &weights->scales, scales, shape, error);
}

// Its bits, moved to f16's places, give 2^-8 of its value. E4M3 has no infinity, and one NaN of each sign.
static float e4m3_value(int code) {
    return (code & 0x7F) == 0x7F ? NAN : 256 * f16_to_float((uint16_t)((code & 0x80) << 8 | (code & 0x7F) << 7));
}

void fp8_decode(Matrix out, const Fp8Weights *weights) {
    float values[256];
    for (int code = 0; code < 256; code++)
        values[code] = e4m3_value(code);
    BlockShape block = weights->block;
    int64_t blocks_a_row = divide_up(out.cols, block.cols);
#pragma omp parallel for firstprivate(out)
    for (int64_t row = 0; row < out.rows; row++) {
        const uint8_t *codes = weights->codes + row * out.cols;
        for (int64_t first = 0, index = row / block.rows * blocks_a_row; first < out.cols; first += block.cols) {
            float scale = number_load(weights->scales.data, weights->scales.type, index++);
            for (int64_t col = first, end = MIN(first + block.cols, out.cols); col < end; col++)
                matrix_set(out, row, col, values[codes[col]] * scale);
        }
    }
}
