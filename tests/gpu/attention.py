"""TFLOP/s of causal attention, beside the back ends of PyTorch's scaled_dot_product_attention."""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

# Rows, heads, KV heads and the head size.
SHAPES = {
    "llama-3-8b": [(2048, 32, 8, 128), (16384, 32, 8, 128), (16384, 32, 8, 64), (16384, 16, 4, 256)],
    "tiny": [(40, 2, 1, 32)],
}
BACK_ENDS = {"FlashAttention-2": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
ROUNDS, CALLS = 7, 4  # as in tools/op_speed.c


def kvcal_seconds(shape: tuple[int, ...]) -> float:
    tool = Path(sys.argv[-1]).with_name("tool-op_speed")
    return float(subprocess.check_output([*sys.argv[1:-1], tool, "cuda", "attention", *map(str, shape)]))


def torch_seconds(rows: int, heads: int, kv_heads: int, size: int) -> float:
    operands = [
        torch.randn(1, rows, count, size, dtype=torch.float16, device="cuda").transpose(1, 2)
        for count in (heads, kv_heads, kv_heads)
    ]
    seconds = []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(CALLS):
            torch.nn.functional.scaled_dot_product_attention(*operands, is_causal=True, enable_gqa=True)
        torch.cuda.synchronize()
        seconds.append((time.perf_counter() - started) / CALLS)
    return statistics.median(seconds)


for shape in SHAPES[os.environ.get("KVCAL_TIMING_SHAPE", "llama-3-8b")]:
    times = {"kvcal": kvcal_seconds(shape)}
    for name, back_end in BACK_ENDS.items() if torch.cuda.is_available() else []:
        with sdpa_kernel(back_end), contextlib.suppress(RuntimeError):  # it has no kernel for this shape or GPU
            times[name] = torch_seconds(*shape)
    rows, heads, kv_heads, size = shape
    rates = ", ".join(f"{name} {2e-12 * rows**2 * heads * size / seconds:.3g}" for name, seconds in times.items())
    print(f"{rows:6} rows, {heads} heads of {size} on {kv_heads}: {rates} TFLOP/s")
