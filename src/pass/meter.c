#include "pass/meter.h"

enum { DOT_ERROR, DOT_FAR, DOT_ALL, DOT_COUNT };

Meter meter_new(Pass *pass, const Format *formats, int count) {
    int heads = side_heads(pass->config, SIDE_VALUES);
    g_autofree Format *by_head = g_new(Format, count * heads);
    for (int i = 0; i < count * heads; i++)
        by_head[i] = formats[i / heads];
    Meter meter = {.pass = pass,
                   .format_count = count,
                   .formats = arena_upload(&pass->arena, by_head, count * heads * sizeof *by_head),
                   .error = pass_new_side(pass, SIDE_VALUES, TYPE_F32),
                   .dots = arena_matrix(&pass->arena, TYPE_F32, DOT_COUNT, pass->rows * heads)};
    meter.host_dots = arena_on_host(&pass->arena, matrix_bytes(meter.dots));
    return meter;
}

// `sums` is [head][format], from this format on.
static void add_dots(const Meter *meter, Price *sums, Side side, bool priced, int sinks) {
    const Pass *pass = meter->pass;
    const float *dots = meter->host_dots;
    for (int64_t sample = 0; sample < pass->batch.count; sample++) {
        int64_t length = batch_length(pass->batch, sample);
        for (int64_t position = 0; position < length; position++)
            for (int head = 0; head < side_heads(pass->config, side); head++, dots++) {
                Price *sum = &sums[head * meter->format_count];
                sum->mse += *dots / (double)(length * pass->config->head_size);
                double far = priced && position >= sinks ? dots[DOT_FAR * meter->dots.cols] : 0;
                double all = priced ? dots[DOT_ALL * meter->dots.cols] : 0;
                sum->kl += far * far / 2;
                sum->kl_all_reads += all * all / 2;
            }
    }
}

// The sinks go apart from the rest, as in a cache: they would widen the range of a format that spans tokens.
static void fill_errors(const Meter *meter, Matrix error, Side side, int format, int sinks) {
    const Pass *pass = meter->pass;
    const int64_t edges[] = {0, MIN(sinks, pass->rows), pass->rows};
    for (int part = sinks ? 0 : 1; part < 2; part++) {
        int64_t first = edges[part], count = edges[part + 1] - first;
        pass->device->ops.quantize(
            pass->device, &(Quantize){.out = matrix_rows(error, first, count),
                                      .in = matrix_rows(pass->now.exact[side], first, count),
                                      .formats = meter->formats + format * side_heads(pass->config, SIDE_VALUES),
                                      .head_size = pass->config->head_size,
                                      .difference = true,
                                      .start = first,
                                      .keys = side == SIDE_KEYS});
    }
}

void meter_layer(const Meter *meter, Price *sums, int layer, const AttentionGradients *gradients, int sinks) {
    const ModelConfig *config = meter->pass->config;
    Device *device = meter->pass->device;
    Matrix dots = matrix_rows(meter->dots, 0, gradients ? DOT_COUNT : 1);
    for (Side side = 0; side < SIDE_COUNT && config_layer_is_cached(config, layer); side++) {
        Matrix error = pass_side_scratch(meter->pass, meter->error, side), partners[DOT_COUNT] = {error};
        if (gradients) {
            partners[DOT_FAR] = side == SIDE_KEYS ? gradients->far_keys : gradients->far_values;
            partners[DOT_ALL] = side == SIDE_KEYS ? gradients->keys : gradients->values;
        }
        for (int format = 0; format < meter->format_count; format++) {
            fill_errors(meter, error, side, format, sinks);
            for (int dot = 0; dot < dots.rows; dot++)
                device->ops.head_dots(device, matrix_at(dots, dot, 0), error, partners[dot], config->head_size);
            device->ops.download(device, meter->host_dots, dots.data, matrix_bytes(dots));
            add_dots(meter, sums + cell_number(config, (Cell){layer, side, 0}) * meter->format_count + format, side,
                     gradients, sinks);
        }
    }
}

typedef struct {
    Meter meter;
    Price *sums;
} Metering;

static void meter_errors(void *context, int layer) {
    const Metering *metering = context;
    meter_layer(&metering->meter, metering->sums, layer, NULL, 0);
}

bool meter_batch(Price *sums, Engine *engine, Batch batch, const Format *formats, int count, JournalKey key,
                 GError **error) {
    g_auto(Pass) pass = pass_start(engine, batch, false);
    return survey_layers(&pass, meter_errors, &(Metering){meter_new(&pass, formats, count), sums},
                         (Findings){key, sums, sizeof *sums * cell_count(pass.config) * count}, error);
}
