// tool-quantize DEVICE ARM HEADS HEAD_SIZE FILE: reads f32 rows of keys, fits on them the scales that the arm's keys
// need, and writes SCALES_MAX scales and the rows as they are read back to stdout.
#include <stdio.h>
#include <stdlib.h>

#include "analysis/scales.h"
#include "cache/arm_list.h"
#include "kernels/arena.h"
#include "kernels/devices.h"

static void write_round_trip(Device *device, const Arm *arm, Matrix rows) {
    float scales[SCALES_MAX] = {0};
    scales_fit(scales, arm->formats, 1, rows, arm->config->head_size);
    g_auto(Arena) arena = arena_new(device);
    Quantize call = {.in = rows,
                     .formats = arena_upload(&arena, arm->formats, arm->config->kv_heads * sizeof(Format)),
                     .head_size = arm->config->head_size,
                     .scales = arena_upload(&arena, scales, sizeof scales),
                     .keys = true};
    call.in.data = arena_upload(&arena, rows.data, matrix_bytes(rows));
    call.out = call.in;
    device->ops.quantize(device, &call);
    device->ops.download(device, rows.data, call.out.data, matrix_bytes(rows));
    fwrite(scales, sizeof scales, 1, stdout);
    fwrite(rows.data, matrix_bytes(rows), 1, stdout);
}

int main(int argc, char **argv) {
    if (argc != 6)
        return EXIT_BAD_INPUT;
    g_autoptr(GError) error = NULL;
    ModelConfig config = {.kv_heads = atoi(argv[3]), .head_size = atoi(argv[4])};
    config_add_layer(&config, true, 0);
    g_autofree char *data = NULL;
    size_t bytes;
    g_autoptr(GPtrArray) arms =
        g_file_get_contents(argv[5], &data, &bytes, &error) ? arm_list_parse(argv[2], &config, &error) : NULL;
    Device *device = arms ? device_open(argv[1], 0, &error) : NULL;
    if (device) {
        int64_t cols = config.kv_heads * config.head_size;
        write_round_trip(device, arms->pdata[arms->len - 1],
                         matrix_dense(data, TYPE_F32, (int64_t)(bytes / sizeof(float)) / cols, cols));
        device_finish(device, &error);
        device->ops.close(device);
    }
    if (error)
        fprintf(stderr, "%s\n", error->message);
    return error ? EXIT_BAD_INPUT : 0;
}
