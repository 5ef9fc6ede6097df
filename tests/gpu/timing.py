"""Seconds per window and arm on a generated model, beside transformers in the same precision.

transformers does less: it quantizes nothing, and computes no KL.
"""

import json
import math
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import tiny_models
import torch
from runs import kvcal, write_tokens
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = ["num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"]
# The sizes, the vocabulary, and the (context, scored) of each timing.
SHAPES = {
    "llama-3-8b": ([32, 4096, 14336, 32, 8], 128256, [(1024, 1023), (14336, 2047), (30720, 2047)]),
    "tiny": ([2, 128, 256, 2, 1], tiny_models.VOCABULARY, [(32, 31)]),
}
SPANS = 4  # the first warms up and loads the weights, and is not counted
PERPLEXITY_BOUND = 0.01


def write_model(folder: Path, device: str, shape: dict[str, int]) -> torch.nn.Module:
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **shape), dtype=torch.float16)
    model.save_pretrained(folder, max_shard_size="4GB")
    tiny_models.tokenizer().save(str(folder / "tokenizer.json"))  # for calibrate's recall text
    return model.eval()


def run_transformers(model: torch.nn.Module, windows: torch.Tensor, scored: int) -> tuple[float, float]:
    """Seconds per window, and the perplexity."""
    seconds, losses = [], []
    for window in windows:
        started = time.perf_counter()
        logits = model(window[None, :-1], logits_to_keep=scored, use_cache=False).logits[0]
        losses.append(torch.nn.functional.cross_entropy(logits.float(), window[-scored:]).item())
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[1:]), math.exp(statistics.mean(losses))


def run_kvcal(folder: Path, context: int, scored: int) -> tuple[float, float]:
    flags = {"device": "cuda", "precision": "f16", "arms": "ref,q4_g32_rot"}
    result = kvcal("evaluate", folder, spans=SPANS, context=context, scored=scored, **flags)
    rows = [json.loads(line) for line in (result / "results.jsonl").read_text().splitlines()]
    seconds = [row["wall_s"] for row in rows if row["arm"] == "ref"]
    return statistics.median(seconds[1:]), json.loads((result / "summary.json").read_text())["arms"][0]["ppl"]


def time_calibrate(folder: Path, context: int, scored: int) -> None:
    result = kvcal("calibrate", folder, device="cuda", context=context, scored=scored, recent=context // 32)
    print(f"calibrate: {json.loads((result / 'summary.json').read_text())['seconds']:.1f} s, of which")
    print(*(line for line in (result / "run.log").read_text().splitlines()[-24:] if " s" in line), sep="\n")


def main(folder: Path, name: str) -> bool:
    sizes, vocabulary, timings = SHAPES[name]
    torch.set_grad_enabled(False)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and name != "tiny":
        sys.exit("PyTorch sees no GPU")
    longest = max(map(sum, timings)) + 1
    shape = dict(zip(SIZES, sizes, strict=True)) | {"vocab_size": vocabulary, "max_position_embeddings": longest}
    model = write_model(folder, device, shape)
    tokens = write_tokens(folder, vocabulary, 2 * SPANS * longest).to(device)
    theirs = [
        run_transformers(model, tokens[: SPANS * (context + scored + 1)].view(SPANS, -1), scored)
        for context, scored in timings
    ]
    del model
    torch.cuda.empty_cache()

    print(f"{name} in f16; transformers on {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}")
    verdicts = []
    for (context, scored), (their_seconds, their_perplexity) in zip(timings, theirs, strict=True):
        seconds, perplexity = run_kvcal(folder, context, scored)
        verdicts.append(abs(perplexity / their_perplexity - 1) <= PERPLEXITY_BOUND)
        print(
            f"{context + scored + 1:6} tokens: kvcal {seconds:.4f} s, transformers {their_seconds:.4f} s; "
            f"perplexity {perplexity:.1f} and {their_perplexity:.1f}  {'ok' if verdicts[-1] else 'FAILED'}"
        )
    time_calibrate(folder, *timings[0])
    return all(verdicts)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(Path(scratch), os.environ.get("KVCAL_TIMING_SHAPE", "llama-3-8b")))
