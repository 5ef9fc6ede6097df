"""The usual way to dump attention: transformers' eager attention, then numpy.savez_compressed.

    extract_peer.py MODEL RESULT_FOLDER OUT_FOLDER [--dtype bfloat16]

It reads the tokens of a folder that `kvcal-mpi extract --npz` wrote, and afterwards compares its arrays with those.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import numpy.typing as npt
import torch
from transformers import AutoModelForCausalLM

ATTENTION, ROUTING = "attention_matrices_multihead.npz", "routing_matrices.npz"
Arrays = dict[str, npt.NDArray[np.float16]]


def run_model(name: str, ids: npt.NDArray[np.int64], dtype: str) -> dict[str, Arrays]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation="eager")
    outputs = model(torch.from_numpy(ids)[None], output_attentions=True, output_router_logits=True, use_cache=False)
    layers = {ATTENTION: outputs.attentions, ROUTING: getattr(outputs, "router_logits", None)}
    return {
        file: {f"layer_{i}": matrix.squeeze(0).half().numpy() for i, matrix in enumerate(matrices)}
        for file, matrices in layers.items()
        if matrices
    }


def compare(arrays: Arrays, path: Path) -> None:
    largest, apart, count = 0.0, 0, 0
    with np.load(path) as stored:
        assert stored.files == list(arrays)
        for key, array in arrays.items():
            theirs, ours = torch.from_numpy(array), torch.from_numpy(stored[key])
            assert (theirs.shape, theirs.dtype) == (ours.shape, ours.dtype)
            largest = max(largest, float((theirs - ours).abs().max()))
            apart += int(((theirs.view(torch.int16) - ours.view(torch.int16)).abs() > 1).count_nonzero())
            count += int(theirs.count_nonzero())
    print(f"  largest difference {largest:.2g}; {apart / count:.4%} of nonzero values are over one fp16 step apart")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("result", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--dtype", default="bfloat16")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    arguments.out.mkdir(parents=True, exist_ok=True)

    def say_time(phase: str) -> None:
        print(f"{phase}: {time.monotonic() - wall:.1f} s, {time.process_time() - cpu:.1f} CPU s", flush=True)

    wall, cpu = time.monotonic(), time.process_time()
    files = run_model(arguments.model, np.load(arguments.result / "tokenized_input.npz")["input_ids"], arguments.dtype)
    say_time("loading and the forward pass")
    for file, arrays in files.items():
        np.savez_compressed(arguments.out / file, allow_pickle=False, **arrays)
    say_time("with saving")
    for file, arrays in files.items():
        theirs, ours = (arguments.out / file).stat().st_size, (arguments.result / file).stat().st_size
        print(f"{file}: {theirs / 2**20:.1f} MiB; kvcal's is {ours / 2**20:.1f} MiB, {ours / theirs - 1:+.1%}")
        compare(arrays, arguments.result / file)


if __name__ == "__main__":
    main()
