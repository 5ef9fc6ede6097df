"""Times transformers' chunked gated delta rule on the CPU, in f32, at Qwen3.5-4B's shape: delta_peer.py ROWS

It leaves out the convolution and the gated norm, which kvcal's op includes.
"""

import sys
import time

import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

KEY_HEADS, VALUE_HEADS, SIZE, ROUNDS = 16, 32, 128, 3


def best_seconds(rows: int, backward: bool) -> float:
    vectors = [torch.randn(1, rows, heads, SIZE) for heads in (KEY_HEADS, KEY_HEADS, VALUE_HEADS)]
    log_decays, strengths = -0.1 * torch.rand(1, rows, VALUE_HEADS), torch.rand(1, rows, VALUE_HEADS)
    inputs = [tensor.requires_grad_(backward) for tensor in (*vectors, log_decays, strengths)]
    given = torch.randn(1, rows, VALUE_HEADS, SIZE)
    seconds = []
    for _ in range(ROUNDS):
        started = time.perf_counter()
        reads, _ = torch_chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True)
        if backward:
            torch.autograd.grad(reads, inputs, given)
        seconds.append(time.perf_counter() - started)
    return min(seconds)


if __name__ == "__main__":
    torch.manual_seed(0)
    print(f"forward {best_seconds(int(sys.argv[1]), False):.3f} s", flush=True)
    print(f"forward and backward {best_seconds(int(sys.argv[1]), True):.3f} s")
