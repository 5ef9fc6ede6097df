"""The usual way to compare weight formats: round a transformers model in place, then sample one prompt at a time.

    weights_peer.py MODEL RESULT_FOLDER [--no-cache]

It repeats the work of a folder that `kvcal-mpi weights --formats F16,Q8_0,int4_g32` wrote: the same windows, prompts
and numbers of tokens. --no-cache runs the whole text again for each token, as a model without a KV cache does.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import h5py
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

HIGHEST_CODES = {"Q8_0": 127, "int4_g32": 7}


def rounded(weight: torch.Tensor, name: str) -> torch.Tensor:
    if name not in HIGHEST_CODES:
        return weight.half().float() if name == "F16" else weight
    blocks = weight.view(-1, 32)
    step = (blocks.abs().amax(1, keepdim=True) / HIGHEST_CODES[name]).clamp(min=1e-8)
    return ((blocks / step).round() * step).view_as(weight)


def sample(model: Any, ids: torch.Tensor, count: int, sampling: dict[str, Any], use_cache: bool) -> None:
    cache = None
    for _ in range(count):
        output = model(ids, past_key_values=cache, use_cache=use_cache, logits_to_keep=int(use_cache))
        likeliest = output.logits[0, -1].topk(sampling["top_k"])
        token = likeliest.indices[(likeliest.values / sampling["temperature"]).softmax(-1).multinomial(1)][None]
        cache, ids = (output.past_key_values, token) if use_cache else (None, torch.cat([ids, token], 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("result", type=Path)
    parser.add_argument("--no-cache", action="store_true")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    summary = json.loads((arguments.result / "summary.json").read_text())
    with h5py.File(arguments.result / "results.h5") as file:
        windows = torch.from_numpy(file["scores/tokens"][()]).long()

    started = time.monotonic()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    originals = {weight: weight.data for weight in model.parameters() if weight.ndim == 2}
    reference = None
    for arm in summary["arms"]:
        for weight, original in originals.items():
            weight.data = rounded(original, arm["arm"])
        log_p = model(windows[:, :-1], logits_to_keep=arm["scored"], use_cache=False).logits.log_softmax(-1)
        reference = log_p if reference is None else reference
        kl = (reference.exp() * (reference - log_p)).sum(-1).mean()
        for entry in summary["generations"] + summary["checks"]:
            ids, count = (
                tokenizer(entry["prompt"], return_tensors="pt").input_ids,
                entry["outputs"][arm["arm"]]["tokens"],
            )
            sample(model, ids, count, summary["sampling"], not arguments.no_cache)
        print(
            f"{arm['arm']}: KL {kl:.3g}, kvcal's {arm['mean_kl']:.3g}; {time.monotonic() - started:.1f} s", flush=True
        )
    print(f"kvcal took {summary['seconds']:.1f} s")


if __name__ == "__main__":
    main()
