"""Times `kvcal-mpi generate` under some arms, alternating, after a prompt of each length; and the same in its peers.

Every run is greedy. A figure is the median of the rounds, in tokens a second of decoding alone.
"""

import argparse
import json
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any


def run(*command: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run([str(word) for word in command], capture_output=True, text=True, check=True)


def kvcal(options: argparse.Namespace, arm: str, ids: list[str]) -> float:
    with tempfile.NamedTemporaryFile("w") as file:
        print(*ids, file=file, flush=True)
        job = ["--model", options.model, "--tokens", file.name, "--arm", arm, "--max-tokens", options.steps + 1]
        how = ["--precision", options.precision, "--threads", options.threads, "--temperature", 0, "--allow-long"]
        said = run(options.program, "generate", *job, *how).stderr
    found = re.search(rf"Decoding: {options.steps} steps in \S+ s, (\S+) tokens/s", said)
    assert found, f"the text ended early:\n{said}"
    return float(found[1])


def llama_cpp(options: argparse.Namespace, cache: str, ids: list[str]) -> float:
    job = ["-m", options.gguf, "-p", 0, "-n", options.steps, "-d", len(ids), "-ctk", cache, "-ctv", cache]
    (result,) = json.loads(
        run(options.llama_bench, *job, "-fa", 1, "-t", options.threads, "-r", 1, "-o", "json").stdout
    )
    return float(result["avg_ts"])


def transformers_peer(options: argparse.Namespace) -> Callable[[list[str]], float]:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    dtype = {"bf16": torch.bfloat16, "f32": torch.float32}[options.precision]
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)

    def decode(ids: list[str]) -> float:
        state = model(torch.tensor([[int(token) for token in ids]]), logits_to_keep=1)
        started = time.perf_counter()
        for _ in range(options.steps):
            state = model(state.logits.argmax(-1), past_key_values=state.past_key_values)
        return float(options.steps / (time.perf_counter() - started))

    return decode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default=Path(__file__).resolve().parent.parent / "build/kvcal-mpi")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", default="builtin")
    parser.add_argument("--arms", nargs="+", default=["bf16"])
    parser.add_argument("--lengths", type=int, nargs="+", default=[64, 8192])
    parser.add_argument("--steps", type=int, default=128)
    parser.add_argument("--precision", choices=["bf16", "f32"], default="bf16")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--transformers", action="store_true")
    parser.add_argument("--gguf", help="the same model, for llama.cpp")
    parser.add_argument("--llama-bench", default="llama-bench")
    parser.add_argument("--llama-caches", nargs="+", default=["f16"])
    options = parser.parse_args()

    ids = run(options.program, "tokenize", "--model", options.model, "--text", options.text).stdout.split()
    assert len(ids) >= max(options.lengths), f"the text has only {len(ids)} tokens"
    runners: dict[str, Callable[[list[str]], float]] = {arm: partial(kvcal, options, arm) for arm in options.arms}
    if options.gguf:
        runners |= {f"llama.cpp, {cache}": partial(llama_cpp, options, cache) for cache in options.llama_caches}
    if options.transformers:
        runners["transformers"] = transformers_peer(options)
    for length in options.lengths:
        rounds = [[runner(ids[:length]) for runner in runners.values()] for _ in range(options.rounds)]
        for name, rates in zip(runners, zip(*rounds, strict=True), strict=True):
            print(
                f"{length:6} {statistics.median(rates):7.1f} ({min(rates):.1f} to {max(rates):.1f})  {name}", flush=True
            )


if __name__ == "__main__":
    main()
