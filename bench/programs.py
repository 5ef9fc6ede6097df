"""How each program is started and timed."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

NO_SETTINGS: Mapping[str, str] = MappingProxyType({})
# Without these instructions, bf16 is the peers' slowest type instead of their fastest.
HAS_BF16 = bool(re.search(r"\b(avx512_|amx_|)bf16\b", Path("/proc/cpuinfo").read_text()))
TORCH_TYPE, GGUF_TYPE, IK_CACHE = ("bfloat16", "BF16", "bf16") if HAS_BF16 else ("float32", "F32", "f16")


class Failure(Exception):
    """A program did not do its work."""


@dataclass(order=True)
class Timing:
    work: float  # the seconds that are compared
    process: float
    cpu: float  # of the process, over all threads
    peak_gib: float
    result: str = ""
    output: str = field(default="", repr=False)

    def find(self, pattern: str) -> float:
        found = re.search(pattern, self.output)
        if not found:
            raise Failure(f"{self.output}\nThis output lacks {pattern}")
        return float(found[1])


Programs = dict[str, Callable[[], Timing]]


@dataclass(frozen=True)
class Engine:
    """A build of llama.cpp or of its fork, with the settings that were fastest for it."""

    name: str
    folder: Path
    cache: str
    bench_flags: str
    perplexity_flags: str
    rotation_flags: str  # for a q4_0 cache
    after_prompt: str  # llama-bench's flags for decoding


def run(*command: object, settings: Mapping[str, str] = NO_SETTINGS) -> Timing:
    with tempfile.TemporaryFile("w+", errors="replace") as file:
        started = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, env={**os.environ, **settings})
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        file.seek(0)
        output = file.read()
    if process.returncode:
        raise Failure(f"{output}\nThis failed: {' '.join(map(str, command))}")
    return Timing(seconds, seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20, output=output)


class Bench:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.program: Path = options.program
        self.text: Path = options.text
        self.threads: int = options.threads
        self.tokenizers_python: Path | None = options.tokenizers_python
        self.scratch = scratch
        self.out = scratch / "out"
        self.model = self.fetch(options.model)
        engines = [
            Engine(
                "ik_llama.cpp",
                options.ik_llama_cpp,
                IK_CACHE,
                "-w 0 -rtr 1",
                "-rtr",
                "-khad -vhad",
                "-n 0 -gp {0},{1}",
            ),
            Engine("llama.cpp", options.llama_cpp, "f16", "--no-warmup", "", "", "-d {0} -n {1}"),
        ]
        self.engines = [engine for engine in engines if engine.folder]

    def fetch(self, model: str) -> Path:
        return Path(run(self.program, "fetch", "--model", model).output.splitlines()[-1])

    def kvcal(self, *words: object, ranks: int = 1, threads: int = 0, **settings: str) -> Timing:
        """A job on the CPU. Its folder is `out`, until the next."""
        shutil.rmtree(self.out, ignore_errors=True)
        launcher = ["mpirun", "--allow-run-as-root", "-np", ranks] if ranks > 1 else []
        how = ["--device", "cpu", "--threads", threads or max(1, self.threads // ranks)]
        out = [] if words[0] == "generate" else ["--out", self.out]
        return run(*launcher, self.program, *words, *how, *out, settings=settings)

    def summary(self) -> Any:
        return json.loads((self.out / "summary.json").read_text())

    def phase_seconds(self, name: str) -> float:
        """Of the last job, with any part that ran again in f32."""
        return sum(map(float, re.findall(rf"{name}.*: rank 0 ran \d+ in (\S+) s", (self.out / "run.log").read_text())))

    def prepared(self, name: str, *words: object) -> Path:
        """The folder of a job that rows need, and that is not timed."""
        folder = self.scratch / name
        if not folder.exists():
            self.kvcal(*words)
            self.out.rename(folder)
        return folder

    def pytorch(self, work: str, settings: Mapping[str, str] = NO_SETTINGS, **job: object) -> Timing:
        settings = {"OMP_NUM_THREADS": str(self.threads), "HF_HUB_DISABLE_PROGRESS_BARS": "1", **settings}
        report = self.scratch / "peer.json"
        usual = {"model": self.model, "text": self.text, "scratch": self.scratch, "dtype": TORCH_TYPE}
        arguments = json.dumps(usual | job, default=str)
        timing = run(sys.executable, Path(__file__).with_name("peers.py"), work, arguments, report, settings=settings)
        return replace(timing, **json.loads(report.read_text()))

    def llama(
        self, engine: Engine, tool: str, model: Path, cache: str, *words: object, weights: str = GGUF_TYPE
    ) -> Timing:
        job = ["--model", model, "--formats", weights, "--context", 16, "--spans", 1, "--max-tokens", 1]
        file = self.prepared(f"{model.name}-{weights}", "weights", *job) / f"{weights}.gguf"
        how = ["-t", self.threads, "-fa", 1, "-ctk", cache, "-ctv", cache]
        return run(engine.folder / f"llama-{tool}", "-m", file, *how, *words)

    def llama_bench(self, engine: Engine, model: Path, flags: str, tokens: int, weights: str = GGUF_TYPE) -> Timing:
        """Its work leaves out loading, and any prompt before decoding."""
        timing = self.llama(
            engine, "bench", model, engine.cache, *f"{engine.bench_flags} {flags} -o json".split(), weights=weights
        )
        return replace(timing, work=tokens / timing.find(r'"avg_ts": ([\d.]+)'))

    def llama_kl(self, engine: Engine, model: Path, length: int, spans: int) -> Timing:
        """One process saves the reference's logits, and another compares those under a q4_0 cache."""
        base = self.scratch / "base.kld"
        job = ["-f", self.text, "-c", length, "--chunks", spans, "--no-warmup", "--kl-divergence-base", base]
        job += engine.perplexity_flags.split()
        first = self.llama(engine, "perplexity", model, engine.cache, *job)
        second = self.llama(
            engine, "perplexity", model, "q4_0", *job, "--kl-divergence", *engine.rotation_flags.split()
        )
        base.unlink()
        seconds = first.process + second.process
        # llama.cpp can end before its log has.
        perplexity = re.search(r"Final estimate: PPL.* = +([\d.]+) \+", first.output)
        kl = re.search(r"Mean +KLD: +([\d.]+)", second.output)
        result = scores(float(perplexity[1]), float(kl[1])) if perplexity and kl else ""
        return Timing(seconds, seconds, first.cpu + second.cpu, max(first.peak_gib, second.peak_gib), result)

    def each_engine(self, time_it: Callable[..., Timing], *arguments: object) -> Programs:
        return {engine.name: partial(time_it, engine, *arguments) for engine in self.engines}


def scores(perplexity: float, kl: float) -> str:
    return f"perplexity {perplexity:.2f}, KL {kl:.3g}"
