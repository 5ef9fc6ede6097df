#pragma once

#include "kernels/cpu/cpu.h"

void plain_install(Ops *ops);
void plain_install_backward(Ops *ops);
void plain_install_delta(Ops *ops);
void plain_install_experts(Ops *ops);
void plain_install_packed(Ops *ops);
void plain_attention_matrix(Device *device, const AttentionMatrix *call);
void plain_quantize(Device *device, const Quantize *call);

double plain_dot(Matrix a, int64_t a_row, Matrix b, int64_t b_row);
