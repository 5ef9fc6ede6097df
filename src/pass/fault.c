#include "pass/fault.h"

#include "pass/block.h"

static Fault inspect(const Pass *pass, Matrix residual, int layer) {
    g_autofree float *values = g_new0(float, pass->chunk_rows *residual.cols);
    for (int64_t first = 0; first < pass->rows; first += pass->chunk_rows) {
        Matrix chunk = pass_chunk(pass, residual, first);
        pass->device->ops.download(pass->device, values, chunk.data, matrix_bytes(chunk));
        for (int64_t i = 0; i < chunk.rows * chunk.cols; i++)
            if (!isfinite(values[i]))
                return (Fault){layer, first + i / chunk.cols};
    }
    return (Fault){FAULT_NONE, 0};
}

bool fault_find(Fault *fault, Engine *engine, Batch batch, const Arm *arm, GError **error) {
    g_auto(Pass) pass = pass_start(engine, batch, false);
    DeviceArm loaded = storage_add_arm(&pass, arm);
    Matrix residual = pass_new_residual(&pass);
    if (!pass_check(&pass, error))
        return false;
    pass_embed(&pass, residual);
    *fault = inspect(&pass, residual, FAULT_IN_EMBEDDING);
    for (int layer = 0; layer < pass.config->layers && fault->layer == FAULT_NONE; layer++) {
        const LayerWeights *weights = engine_layer(engine, layer, false, error);
        if (!weights)
            return false;
        block_project(&pass, weights, residual);
        block_finish(&pass, weights, loaded, residual, 0);
        *fault = inspect(&pass, residual, layer);
    }
    return device_finish(pass.device, error);
}
