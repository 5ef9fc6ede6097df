#pragma once

#include "kernels/cpu/tuned/simd.h"

// The ops that multiply tiles.
#define DECLARE_PRODUCTS(name)                                                                                         \
    Weights name(pack)(Device * device, const Matrix *parts, int part_count, NumberType type);                         \
    Weights name(pack_groups)(Device * device, const Matrix *parts, int part_count, NumberType type, int groups);      \
    Weights name(transpose)(Device * device, const Weights *weights);                                                  \
    void name(matmul)(Device * device, Matrix out, Matrix in, const Weights *weights, const float *bias,               \
                      bool accumulate);                                                                                \
    void name(attention)(Device * device, const Attention *call);                                                      \
    void name(attention_backward)(Device * device, const Attention *call, const AttentionGradients *gradients)

DECLARE_PRODUCTS(OF_PATH);

#ifdef PAIRS
// Pairs serve bf16 only; the plain AVX-512 path takes the other types.
#define OF_AVX512(name) name##_avx512
DECLARE_PRODUCTS(OF_AVX512);
void install_delta_avx512(Ops *ops);
void attention_matrix_avx512(Device *device, const AttentionMatrix *call);
#else
void OF_PATH(attention_matrix)(Device *device, const AttentionMatrix *call);
void OF_PATH(install_delta)(Ops *ops);
size_t OF_PATH(delta_backward_bytes)(const DeltaRule *rule, int64_t rows);
void OF_PATH(delta_backward)(Device *device, Matrix in_gradient, Matrix out_gradient, const Delta *call);
#endif

void OF_PATH(packed_attention)(Device *device, const PackedAttention *call);
void OF_PATH(install_codes)(Ops *ops);
void OF_PATH(install_rows)(Ops *ops);
void OF_PATH(install_experts)(Ops *ops);
void OF_PATH(install_logits)(Ops *ops);
