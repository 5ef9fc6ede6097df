#include "kernels/cuda/gpu.cuh"
#include "kernels/experts.h"

Weights gpu_pack_groups(Device *device, const Matrix *host_parts, int part_count, NumberType type, int groups) {
    return weights_cut_rows(gpu_pack(device, host_parts, part_count, type), groups);
}

void gpu_matmul_groups(Device *device, Matrix out, Matrix in, const Weights *weights, const int32_t *host_starts) {
    matmul_each_group(device, out, in, weights, host_starts);
}
