// cuBLASLt is column-major, so it sees every matrix transposed, and computes out^T = (weights^T)^T in^T. A view
// holds weights^T, which needs no transposing.
#include "kernels/cuda/gpu.cuh"

// All that every view has. Plans assume no more, so that a result's bits never depend on an address.
constexpr uint32_t ALIGNMENT = 16;

static bool create_layout(Gpu &gpu, cublasLtMatrixLayout_t &layout, Matrix matrix) {
    cudaDataType_t type = matrix.type == TYPE_F32 ? CUDA_R_32F : matrix.type == TYPE_F16 ? CUDA_R_16F : CUDA_R_16BF;
    return CHECKED(gpu, cublasLtMatrixLayoutCreate, &layout, type, matrix.cols, matrix.rows, matrix.stride);
}

template <typename T>
static bool set_attribute(Gpu &gpu, MatmulPlan &plan, cublasLtMatmulDescAttributes_t attribute, T value) {
    return CHECKED(gpu, cublasLtMatmulDescSetAttribute, plan.operation, attribute, &value, sizeof value);
}

// CUBLAS_COMPUTE_32F, unlike its FAST forms, keeps f32 operands from being cut to TF32.
static bool create_operation(Gpu &gpu, MatmulPlan &plan, bool is_view, bool with_bias) {
    return CHECKED(gpu, cublasLtMatmulDescCreate, &plan.operation, CUBLAS_COMPUTE_32F, CUDA_R_32F) &&
           set_attribute<int32_t>(gpu, plan, CUBLASLT_MATMUL_DESC_TRANSA, is_view ? CUBLAS_OP_N : CUBLAS_OP_T) &&
           (!with_bias ||
            (set_attribute<uint32_t>(gpu, plan, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS) &&
             set_attribute(gpu, plan, CUBLASLT_MATMUL_DESC_BIAS_POINTER, (char *)gpu.scratch + ALIGNMENT)));
}

static void choose_algorithm(Gpu &gpu, MatmulPlan &plan) {
    cublasLtMatmulPreference_t preference;
    if (!CHECKED(gpu, cublasLtMatmulPreferenceCreate, &preference))
        return;
    auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
        CHECKED(gpu, cublasLtMatmulPreferenceSetAttribute, preference, attribute, &value, sizeof value);
    };
    set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, (uint64_t)WORKSPACE_BYTES);
    // A sum that is split must be joined in f32, in a step of its own.
    set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, (uint32_t)CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    for (auto operand : {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                         CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES})
        set(operand, ALIGNMENT);
    cublasLtMatmulHeuristicResult_t best = {};
    int found = 0;
    CHECKED(gpu, cublasLtMatmulAlgoGetHeuristic, gpu.blas, plan.operation, plan.weights, plan.in, plan.out, plan.out,
            preference, 1, &best, &found);
    gpu_require(gpu, found > 0, "matmul", "cuBLASLt has no algorithm for this shape");
    plan.algorithm = best.algo;
    cublasLtMatmulPreferenceDestroy(preference);
}

void matmul_plan_destroy(const MatmulPlan &plan) {
    if (plan.operation)
        cublasLtMatmulDescDestroy(plan.operation);
    for (cublasLtMatrixLayout_t layout : {plan.weights, plan.in, plan.out})
        if (layout)
            cublasLtMatrixLayoutDestroy(layout);
}

// cuBLASLt wants it aligned and in the output's type.
static const void *prepare_bias(Gpu &gpu, const float *bias, Matrix out) {
    if (out.type == TYPE_F32 && (uintptr_t)bias % ALIGNMENT == 0)
        return bias;
    Matrix copy = matrix_dense(gpu.scratch, out.type, 1, out.cols);
    if (gpu_require(gpu, matrix_bytes(copy) <= STAGE_BYTES, "matmul", "the bias is too long"))
        gpu_convert(&gpu, copy, matrix_dense(const_cast<float *>(bias), TYPE_F32, 1, out.cols));
    return copy.data;
}

static void multiply(Gpu &gpu, Matrix out, Matrix in, Matrix weights, bool is_view, const float *bias,
                     bool accumulate) {
    if (out.rows == 0 || out.cols == 0)
        return;
    auto [entry, is_new] = gpu.plans.try_emplace(
        {out.type, out.rows, out.cols, out.stride, in.type, in.cols, in.stride, is_view, bias != nullptr});
    MatmulPlan &plan = entry->second;
    if (is_new && create_operation(gpu, plan, is_view, bias) && create_layout(gpu, plan.weights, weights) &&
        create_layout(gpu, plan.in, in) && create_layout(gpu, plan.out, out))
        choose_algorithm(gpu, plan);
    if (bias && !gpu.failure[0])
        set_attribute(gpu, plan, CUBLASLT_MATMUL_DESC_BIAS_POINTER, prepare_bias(gpu, bias, out));
    float alpha = 1, beta = accumulate;
    if (!gpu.failure[0])
        CHECKED(gpu, cublasLtMatmul, gpu.blas, plan.operation, &alpha, weights.data, plan.weights, in.data, plan.in,
                &beta, out.data, plan.out, out.data, plan.out, &plan.algorithm, gpu.workspace, WORKSPACE_BYTES,
                gpu.stream);
}

void gpu_matmul(Device *device, Matrix out, Matrix in, const Weights *weights, const float *bias, bool accumulate) {
    Gpu &gpu = gpu_enter(device);
    if (weights->is_view)
        return multiply(gpu, out, in, matrix_dense(weights->data, weights->type, weights->inputs, weights->outputs),
                        true, bias, accumulate);
    Matrix all = matrix_dense(weights->data, weights->type, weights->outputs, weights->inputs);
    auto multiply_part = [&](int64_t first, int64_t count) {
        multiply(gpu, matrix_cols(out, first, count), in, matrix_rows(all, first, count), false,
                 bias ? bias + first : nullptr, accumulate);
    };
    // The fastest kernels need a multiple of 8 outputs, so the last few go alone.
    int64_t odd = all.rows % 8;
    multiply_part(0, all.rows - odd);
    multiply_part(all.rows - odd, odd);
}

Weights gpu_transpose(Device *device, const Weights *weights) {
    gpu_require(gpu_enter(device), !weights->is_view, "transpose", "the weights are already a transpose");
    return {weights->data, weights->type,   weights->inputs,     weights->outputs,
            true,          weights->groups, weights->group_bytes};
}
