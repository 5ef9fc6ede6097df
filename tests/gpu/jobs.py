"""Tiny whole jobs on the GPU, in each precision, against the same jobs on the CPU in f32."""

import json
import os
import sys
import tempfile
from pathlib import Path

import tiny_models
import torch
from runs import kvcal, write_tokens

MODELS = {
    "mistral": {"sliding_window": 100},
    "qwen3": {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128},
    "gpt_neox": {"num_attention_heads": 2},
}
FAMILIES = os.environ.get("KVCAL_JOB_FAMILIES", " ".join(MODELS)).split()
WINDOWS = {"context": 60, "scored": 99, "spans": 1}
ARMS = "ref,q4_g32_rot,mm3+sinks4+recent32"
# Relative. Rounding flips a few codes, which moves what a format costs more than it moves the plain model.
PERPLEXITY_BOUNDS = {"f32": 1e-4, "f16": 2e-3, "bf16": 1e-2}
COST_BOUNDS = {"f32": 0.02, "f16": 0.1, "bf16": 0.2}
# Each device fits its own plan on one short window, so the widths and every code may differ.
PLAN_FACTOR = 2


def measure(folder: Path, device: str, precision: str) -> tuple[float, list[float], float]:
    """The plain model's perplexity, the costs (arms' KL, heads' squared errors, prices), and a plan's KL."""
    flags = WINDOWS | {"device": device, "precision": precision}
    summary = json.loads((kvcal("evaluate", folder, arms=ARMS, **flags) / "summary.json").read_text())
    if not summary["device"].startswith(device):
        sys.exit(f"asked for {device}, but the job ran on {summary['device']}")
    layers = json.loads(
        (kvcal("calibrate", folder, fit_spans=1, sensitivity="mse", **flags) / "sensitivity_map.json").read_text()
    )
    errors = [error for heads in layers.values() for head in heads.values() for error in head.values()]
    # A fitted plan takes the backward pass, and every op that transforms a head.
    plan = json.loads((kvcal("calibrate", folder, fit_spans=1, recent=8, bits=6, **flags) / "summary.json").read_text())
    errors += [arm["predicted_kl"] for arm in plan["arms"][2:]]
    reference, *arms = summary["arms"]
    return reference["ppl"], [arm["mean_kl"] for arm in arms] + errors, plan["arms"][1]["mean_kl"]


def compare(family: str, folder: Path) -> bool:
    tiny_models.save(folder, family, num_hidden_layers=2, **MODELS[family])
    write_tokens(folder, tiny_models.VOCABULARY, 400)
    cpu_perplexity, cpu_costs, cpu_plan_kl = measure(folder, "cpu", "f32")
    verdicts = []
    for precision in PERPLEXITY_BOUNDS:
        perplexity, costs, plan_kl = measure(folder, "cuda", precision)
        perplexity_error = abs(perplexity / cpu_perplexity - 1)
        cost_error = (torch.tensor(costs) / torch.tensor(cpu_costs) - 1).abs().max().item()
        close = perplexity_error <= PERPLEXITY_BOUNDS[precision] and cost_error <= COST_BOUNDS[precision]
        verdicts.append(close and 1 / PLAN_FACTOR < plan_kl / cpu_plan_kl < PLAN_FACTOR)
        verdict = "ok" if verdicts[-1] else "FAILED"
        print(f"{family:9}{precision:5} perplexity off by {perplexity_error:.1e}, costs by {cost_error:.1e}  {verdict}")
    return all(verdicts)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        verdicts = [compare(family, Path(scratch) / family) for family in FAMILIES]
    sys.exit(not all(verdicts))
