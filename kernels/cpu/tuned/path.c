#include "kernels/cpu/tuned/path.h"

#include <omp.h>

static bool runs_here(void) {
    bool supported = true;
#ifdef X86_INTRINSICS
    supported = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#if LANES == 16
    supported = supported && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#endif
#ifdef PAIRS
    supported = supported && __builtin_cpu_supports("avx512bf16");
#endif
#endif
    return supported;
}

static void install(Device *device) {
    device->ops.pack = OF_PATH(pack);
    device->ops.transpose = OF_PATH(transpose);
    device->ops.matmul = OF_PATH(matmul);
    device->ops.attention = OF_PATH(attention);
    device->ops.attention_backward = OF_PATH(attention_backward);
    device->ops.packed_attention = OF_PATH(packed_attention);
    OF_PATH(install_codes)(&device->ops);
    OF_PATH(install_logits)(&device->ops);
    OF_PATH(install_rows)(&device->ops);
    OF_PATH(install_experts)(&device->ops);
    // Enough rows to share out, but few enough that a chunk's activations stay in the cache.
    device->chunk_rows = CLAMP(128 * omp_get_max_threads(), device->chunk_rows, 4096);
#ifdef PAIRS
    device->fastest_type = TYPE_BF16;
    install_delta_avx512(&device->ops);
    device->ops.attention_matrix = attention_matrix_avx512;
#else
    device->ops.attention_matrix = OF_PATH(attention_matrix);
    OF_PATH(install_delta)(&device->ops);
#endif
}

const CpuPath OF_PATH(path) = {G_STRINGIFY(PATH), runs_here, install};
