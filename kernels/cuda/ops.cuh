// The CUDA back end's ops; kernels/ops.h says what they do.
#pragma once

#include "kernels/ops.h"

extern const Ops gpu_ops;
extern const Link gpu_link;

void *gpu_allocate(Device *device, size_t bytes);
void gpu_release(Device *device, void *memory);
void gpu_download(Device *device, void *host_to, const void *from, size_t bytes);
size_t gpu_free_bytes(Device *device);
uint64_t gpu_checksum(Device *device, const uint64_t *words, int64_t count);
const char *gpu_finish(Device *device);
void gpu_close(Device *device);
void gpu_upload(Device *device, void *to, const void *host_from, size_t bytes);
Weights gpu_pack(Device *device, const Matrix *host_parts, int part_count, NumberType type);
Weights gpu_transpose(Device *device, const Weights *weights);
void gpu_convert(Device *device, Matrix out, Matrix in);
void gpu_matmul(Device *device, Matrix out, Matrix in, const Weights *weights, const float *bias, bool accumulate);
void gpu_norm(Device *device, Matrix out, Matrix in, const Norm *norm);
void gpu_rope(Device *device, Matrix out, Matrix in, const Rope *rope);
void gpu_activate(Device *device, Matrix out, Matrix in, Activation activation);
void gpu_quantize(Device *device, const Quantize *call);
void gpu_attention(Device *device, const Attention *call);
void gpu_attention_matrix(Device *device, const AttentionMatrix *call);
void gpu_score(Device *device, Score *scores, Matrix logits, Matrix reference, const int32_t *targets,
               int32_t first_token);
void gpu_head_dots(Device *device, float *out, Matrix a, Matrix b, int head_size);
void gpu_probe(Device *device, Matrix out, Matrix logits, const uint32_t *keys, float scale);
void gpu_norm_backward(Device *device, Matrix in_gradient, Matrix out_gradient, Matrix in, const Norm *norm,
                       bool accumulate);
void gpu_activate_backward(Device *device, Matrix in_gradient, Matrix out_gradient, Matrix in, Activation activation);
void gpu_attention_backward(Device *device, const Attention *call, const AttentionGradients *gradients);
void gpu_clip(Device *device, Matrix out, Matrix in, float limit, bool backward);
Weights gpu_pack_groups(Device *device, const Matrix *host_parts, int part_count, NumberType type, int groups);
void gpu_matmul_groups(Device *device, Matrix out, Matrix in, const Weights *weights, const int32_t *host_starts);
void gpu_route(Device *device, const Route *call);
void gpu_route_backward(Device *device, Matrix logit_gradients, const float *weight_gradients, const int32_t *places,
                        const Route *call);
void gpu_gather(Device *device, Matrix out, Matrix in, const int32_t *sources);
void gpu_add_rows(Device *device, const RowSum *call);
size_t gpu_delta_work_bytes(Device *device, const DeltaRule *rule, int64_t rows, bool backward);
void gpu_delta(Device *device, const Delta *call);
void gpu_delta_backward(Device *device, Matrix in_gradient, Matrix out_gradient, const Delta *call);
void gpu_packed_append(Device *device, const PackedLayer *layer, Matrix in);
void gpu_packed_read(Device *device, Matrix out, const PackedLayer *layer, int64_t first);
void gpu_packed_attention(Device *device, const PackedAttention *call);
