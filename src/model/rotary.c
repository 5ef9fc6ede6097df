// Frequencies and angles are rounded to f32 where transformers rounds them: at position 100,000 that rounding moves
// an angle by 0.004, and the models were trained with it.
#include "model/rotary.h"

enum { BETA_FAST = 32, BETA_SLOW = 1 };

static const char ORIGINAL_LENGTH[] = "original_max_position_embeddings";

// A share of 1 keeps the frequency; 0 divides it by the factor.
static float blend(float frequency, float kept_share, float factor) {
    kept_share = clamp(kept_share, 0, 1);
    return frequency / factor * (1 - kept_share) + frequency * kept_share;
}

static void scale_linear(Rotary *rotary, Settings parameters) {
    double factor = rotary->factor = settings_number(parameters, "factor", REQUIRED);
    rotary->scaling = ROTARY_LINEAR;
    for (int i = 0; i < rotary->size / 2; i++)
        rotary->frequencies[i] /= (float)factor;
    rotary->longest = (int64_t)fmin((double)rotary->longest * factor, INT32_MAX);
}

static void scale_llama3(Rotary *rotary, Settings parameters) {
    rotary->scaling = ROTARY_LLAMA3;
    float factor = settings_number(parameters, "factor", REQUIRED);
    float low = settings_number(parameters, "low_freq_factor", REQUIRED);
    float high = settings_number(parameters, "high_freq_factor", REQUIRED);
    float original = settings_number(parameters, ORIGINAL_LENGTH, (double)rotary->longest);
    for (int i = 0; i < rotary->size / 2; i++) {
        float turns = original / (2 * (float)M_PI / rotary->frequencies[i]);
        rotary->frequencies[i] = blend(rotary->frequencies[i], (turns - low) / (high - low), factor);
    }
}

double rotary_yarn_amplitude(double factor, double weight) {
    return factor <= 1 ? 1 : 0.1 * weight * log(factor) + 1;
}

static void scale_yarn(Rotary *rotary, Settings parameters) {
    double original = settings_number(parameters, ORIGINAL_LENGTH, (double)rotary->longest);
    double factor = settings_number(parameters, "factor", (double)rotary->longest / original);
    // The pairs that turn beta times over the original length bound the ramp.
    double per_log = rotary->size / (2 * log(rotary->theta));
    double fast = settings_number(parameters, "beta_fast", BETA_FAST),
           slow = settings_number(parameters, "beta_slow", BETA_SLOW);
    double low = per_log * log(original / (2 * M_PI * fast));
    double high = per_log * log(original / (2 * M_PI * slow));
    bool whole = settings_switch(parameters, "truncate", true);
    rotary->scaling = ROTARY_YARN;
    rotary->factor = factor;
    rotary->original_length = (int)fmin(original, INT32_MAX);
    rotary->has_own_ramp = fast != BETA_FAST || slow != BETA_SLOW || !whole;
    low = fmax(whole ? floor(low) : low, 0);
    high = fmin(whole ? ceil(high) : high, rotary->size - 1);
    for (int i = 0; i < rotary->size / 2; i++)
        rotary->frequencies[i] =
            blend(rotary->frequencies[i], 1 - (float)((i - low) / (high == low ? 0.001 : high - low)), (float)factor);

    double weight = json_number_value(json_object_get(parameters.object, "mscale"));
    double divisor_weight = json_number_value(json_object_get(parameters.object, "mscale_all_dim"));
    double amplitude = weight != 0 && divisor_weight != 0
                           ? rotary_yarn_amplitude(factor, weight) / rotary_yarn_amplitude(factor, divisor_weight)
                           : rotary_yarn_amplitude(factor, 1);
    rotary->amplitude = settings_number(parameters, "attention_factor", amplitude);
    rotary->longest = MAX(rotary->longest, (int64_t)fmin(original * factor, INT32_MAX));
}

static const char *scaling_kind(Settings parameters) {
    return json_member_text(parameters.object, "rope_type", json_member_text(parameters.object, "type", "default"));
}

float rotary_unscaled_frequency(const Rotary *rotary, int pair) {
    return 1 / powf((float)rotary->theta, (float)(2 * pair) / (float)rotary->size);
}

void rotary_read(Rotary *rotary, Settings parameters, int head_size, int max_positions) {
    double theta = settings_number(parameters, "rope_theta", REQUIRED);
    double size = floor(head_size * settings_number(parameters, "partial_rotary_factor", 1));
    if (*parameters.error)
        return;
    if (size < 2 || size > head_size || fmod(size, 2) != 0) {
        error_set(parameters.error, EXIT_BAD_INPUT, "RoPE cannot turn %g of a head's %d values", size, head_size);
        return;
    }
    *rotary = (Rotary){.size = (int)size, .amplitude = 1, .longest = max_positions, .theta = theta};
    for (int i = 0; i < rotary->size / 2; i++)
        rotary->frequencies[i] = rotary_unscaled_frequency(rotary, i);

    const char *kind = scaling_kind(parameters);
    if (g_str_equal(kind, "linear"))
        scale_linear(rotary, parameters);
    else if (g_str_equal(kind, "llama3"))
        scale_llama3(rotary, parameters);
    else if (g_str_equal(kind, "yarn"))
        scale_yarn(rotary, parameters);
    else if (!g_str_equal(kind, "default"))
        error_set(parameters.error, EXIT_BAD_INPUT, "RoPE scaling \"%s\" is not supported; linear, llama3 and yarn are",
                  kind);
}

static double read_weight(Settings parameters, const char *key, double otherwise) {
    json_t *value = json_object_get(parameters.object, key);
    if (json_is_number(value) && json_number_value(value) == 0)
        return 0;
    return settings_has(parameters, key) ? settings_number(parameters, key, REQUIRED) : otherwise;
}

float rotary_use_deepseek_scales(Rotary *rotary, Settings parameters) {
    if (*parameters.error || g_str_equal(scaling_kind(parameters), "default"))
        return 1;
    double factor = settings_number(parameters, "factor", REQUIRED);
    double weight = read_weight(parameters, "mscale", 1);
    double of_all = rotary_yarn_amplitude(factor, read_weight(parameters, "mscale_all_dim", 0));
    if (g_str_equal(scaling_kind(parameters), "yarn"))
        rotary->amplitude = (float)(rotary_yarn_amplitude(factor, weight) / of_all);
    return (float)(of_all * of_all);
}

void rotary_fill_table(const Rotary *rotary, Matrix table) {
    int half = rotary->size / 2;
#pragma omp parallel for
    for (int64_t position = 0; position < table.rows; position++) {
        float *row = matrix_at(table, position, 0);
        for (int i = 0; i < half; i++) {
            float angle = (float)position * rotary->frequencies[i];
            row[i] = cosf(angle) * rotary->amplitude;
            row[half + i] = sinf(angle) * rotary->amplitude;
        }
    }
}
