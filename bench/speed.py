"""Times kvcal beside transformers, alternating, on the same cores.

evaluate: `--arms ref,q4_g32_rot`. kvcal's work is its whole process.
capture: the forward and backward pass of `calibrate`. kvcal's work is that phase, with loading, pricing and sampling.
smoke: eight arms on windows of `--context` + 512. kvcal's work is scoring the spans, and its process also fits the
    dictionaries. The peer fills a cache in steps, and neither quantizes nor fits.
The peer's work always leaves out Python's imports and loading the model.
"""

import argparse
import json
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
SMOKE_ARMS = "ref,q4_g32,q3_g32,q3_g32_rot,d5_rot,d6_rot,d5_norot,d6_norot"


@dataclass(order=True)
class Timing:
    process_seconds: float
    work_seconds: float
    peak_gib: float
    ppl: float = math.nan
    mean_kl: float = math.nan


def run(*command: object) -> tuple[float, float, bytes]:
    """Seconds, peak GiB and stdout of a whole process."""
    started = time.perf_counter()
    with subprocess.Popen([str(word) for word in command], stdout=subprocess.PIPE) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command[0]} failed")
    return time.perf_counter() - started, usage.ru_maxrss / 2**20, output


def phase_seconds(folder: str, name: str) -> float:
    """With any part that ran again in f32."""
    return sum(map(float, re.findall(rf"{name}.*: rank 0 ran \d+ in (\S+) s", Path(folder, "run.log").read_text())))


def time_kvcal(job: argparse.Namespace) -> Timing:
    with tempfile.TemporaryDirectory() as out:
        flags = [
            "--model",
            job.model,
            "--text",
            job.text,
            "--context",
            job.context,
            "--device",
            "cpu",
            "--quiet",
            "--out",
            out,
        ]
        if job.work == "capture":
            seconds, peak, _ = run(job.program, *flags, "--spans", 1, "--fit-spans", job.spans, "--recall", 0)
            return Timing(seconds, phase_seconds(out, "capture"), peak)
        arms = ["--scored", 512, "--arms", SMOKE_ARMS] if job.work == "smoke" else ["--arms", "ref,q4_g32_rot"]
        seconds, peak, _ = run(job.program, "evaluate", *flags, "--spans", job.spans, *arms)
        reference, arm = json.loads(Path(out, "summary.json").read_text())["arms"][:2]
        work = phase_seconds(out, "spans") if job.work == "smoke" else seconds
    return Timing(seconds, work, peak, reference["ppl"], arm["mean_kl"])


def time_peer(job: argparse.Namespace, dtype: str) -> Timing:
    seconds, peak, output = run(
        sys.executable, HERE / "peer.py", job.work, job.model, job.text, dtype, job.context, job.spans
    )
    figures = json.loads(output)
    return Timing(seconds, figures.pop("seconds"), peak, **figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", choices=["evaluate", "capture", "smoke"])
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--context", type=int, default=1024, help="at most 4097")
    parser.add_argument("--spans", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3, help="the fastest counts")
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"])
    parser.add_argument("--program", default=HERE.parent / "build" / "kvcal-mpi")
    job = parser.parse_args()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    job.model = run(job.program, "fetch", "--model", job.model)[2].decode().strip()
    rounds = [[time_kvcal(job), *(time_peer(job, dtype) for dtype in job.dtypes)] for _ in range(job.rounds)]
    best = [min(timings) for timings in zip(*rounds, strict=True)]
    print("| Program | Process, s | Work, s | Work / kvcal's | Peak GiB | Perplexity | Mean KL |\n" + "|---" * 7 + "|")
    for name, timing in zip(["kvcal", *(f"transformers, {dtype}" for dtype in job.dtypes)], best, strict=True):
        print(
            f"| {name} | {timing.process_seconds:.1f} | {timing.work_seconds:.1f} "
            f"| {timing.work_seconds / best[0].work_seconds:.2f} | {timing.peak_gib:.2f} "
            f"| {timing.ppl:.3f} | {timing.mean_kl:.4f} |"
        )


if __name__ == "__main__":
    main()
