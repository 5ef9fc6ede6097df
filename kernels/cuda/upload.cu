// Host memory reaches the GPU through two pinned stages: the host fills one while the other is sent.
#include "kernels/cuda/gpu.cuh"

// One core copies more slowly than the bus does.
static void copy_on_host(char *to, const char *from, size_t bytes) {
    constexpr size_t PIECE = 1 << 20;
#pragma omp parallel for num_threads(4) if (bytes > PIECE)
    for (size_t first = 0; first < bytes; first += PIECE)
        memcpy(to + first, from + first, std::min(PIECE, bytes - first));
}

// `host` holds at most STAGE_BYTES, and arrives without the gaps between its rows.
static void send(Gpu &gpu, void *to, const char *host, int64_t rows, size_t row_bytes, size_t stride_bytes) {
    size_t bytes = rows * row_bytes;
    if (gpu.filled_bytes + bytes > STAGE_BYTES) {
        CHECKED(gpu, cudaEventRecord, gpu.filling.sent, gpu.stream);
        std::swap(gpu.filling, gpu.sending);
        CHECKED(gpu, cudaEventSynchronize, gpu.filling.sent);
        gpu.filled_bytes = 0;
    }
    char *pinned = gpu.filling.memory + gpu.filled_bytes;
    gpu.filled_bytes += round_up(bytes, 256);
    if (row_bytes == stride_bytes)
        copy_on_host(pinned, host, bytes);
    else
        for (int64_t row = 0; row < rows; row++)
            memcpy(pinned + row * row_bytes, host + row * stride_bytes, row_bytes);
    CHECKED(gpu, cudaMemcpyAsync, to, pinned, bytes, cudaMemcpyHostToDevice, gpu.stream);
}

void gpu_upload(Device *device, void *to, const void *host_from, size_t bytes) {
    Gpu &gpu = gpu_enter(device);
    for (size_t first = 0; first < bytes; first += STAGE_BYTES)
        send(gpu, (char *)to + first, (const char *)host_from + first, std::min(STAGE_BYTES, bytes - first), 1, 1);
}

static void pack_part(Gpu &gpu, Matrix out, Matrix host) {
    size_t row_bytes = host.cols * type_bytes(host.type), stride_bytes = host.stride * type_bytes(host.type);
    int64_t step = STAGE_BYTES / row_bytes;
    for (int64_t row = 0; row < host.rows && gpu_require(gpu, step > 0, "pack", "a row is too long"); row += step) {
        Matrix rows = matrix_rows(out, row, std::min(step, host.rows - row));
        void *landing = host.type == out.type ? rows.data : gpu.scratch;
        send(gpu, landing, (const char *)matrix_at(host, row, 0), rows.rows, row_bytes, stride_bytes);
        if (landing != rows.data)
            gpu_convert(&gpu, rows, matrix_dense(landing, host.type, rows.rows, rows.cols));
    }
}

Weights gpu_pack(Device *device, const Matrix *host_parts, int part_count, NumberType type) {
    Matrix all = matrix_dense(nullptr, type, 0, host_parts[0].cols);
    for (int i = 0; i < part_count; i++)
        all.rows += host_parts[i].rows;
    all.data = device->ops.allocate(device, matrix_bytes(all));
    for (int64_t i = 0, row = 0; all.data && i < part_count; row += host_parts[i++].rows)
        pack_part(gpu_enter(device), matrix_rows(all, row, host_parts[i].rows), host_parts[i]);
    return {all.data, type, all.rows, all.cols, false, 1, matrix_bytes(all)};
}
