"""The rows of the table: some work, and the programs that do it. kvcal comes first."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from bench.operations import Shape
from bench.programs import TORCH_TYPE, Bench, Engine, Programs, Timing, run, scores

PYTHIA, GRANITE = "EleutherAI/pythia-160m", "ibm-granite/granite-3.1-1b-a400m-instruct"
AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
SMOKE_ARMS = "ref,q4_g32,q3_g32,q3_g32_rot,d5_rot,d6_rot,d5_norot,d6_norot"
STEPS = 128


@dataclass
class Row:
    programs: Programs
    operations: int = 0
    is_race: bool = True
    compares_processes: bool = True  # false where they do different things beside the work


def windows(bench: Bench, model: Path, context: int, scored: int, spans: int) -> list[object]:
    return ["--model", model, "--text", bench.text, "--context", context, "--scored", scored, "--spans", spans]


def evaluate(bench: Bench, name: str = "", spans: int = 4, dtype: str = TORCH_TYPE, is_avx2: bool = False) -> Row:
    model, context = bench.fetch(name) if name else bench.model, 1024

    def ours() -> Timing:
        job = ["evaluate", *windows(bench, model, context, context - 1, spans), "--arms", "ref,q4_g32_rot"]
        timing = bench.kvcal(*job, KVCAL_CPU_PATH="avx2") if is_avx2 else bench.kvcal(*job)
        reference, arm = bench.summary()["arms"]
        return replace(timing, result=f"{scores(reference['ppl'], arm['mean_kl'])}, in {bench.summary()['precision']}")

    peer = partial(bench.pytorch, "evaluate", AVX2 if is_avx2 else {}, model=model, dtype=dtype)
    programs: Programs = {"kvcal": ours, f"transformers, {dtype}": partial(peer, context=context, spans=spans)}
    engines = {} if name or is_avx2 else bench.each_engine(bench.llama_kl, model, 2 * context, spans)
    return Row(programs | engines, 2 * spans * Shape.of(model).forward(2 * context - 1, context - 1))


def passes(bench: Bench, model: Path, length: int, count: int) -> Row:
    job = [*windows(bench, model, length - 1, 1, count), "--arms", "ref", "--allow-long"]
    programs: Programs = {
        "kvcal": partial(bench.kvcal, "evaluate", *job),
        "transformers": partial(bench.pytorch, "passes", model=model, context=length, spans=count),
    }
    engines = bench.each_engine(bench.llama_bench, model, f"-p {length} -n 0 -r {count}", length * count)
    return Row(programs | engines, count * Shape.of(model).forward(length, 1))


def generated(bench: Bench, length: int) -> Row:
    model = bench.scratch / "generated"
    if not model.exists():
        bench.pytorch("save_random_model", out=model)
    return passes(bench, model, length, 32768 // length)


def capture(bench: Bench) -> Row:
    context, spans = 1024, 4

    def ours() -> Timing:
        job = windows(bench, bench.model, context, context - 1, 1)
        return replace(bench.kvcal(*job, "--fit-spans", spans, "--recall", 0), work=bench.phase_seconds("capture"))

    programs: Programs = {
        "kvcal": ours,
        "transformers": partial(bench.pytorch, "capture", context=context, spans=spans),
    }
    return Row(programs, spans * Shape.of(bench.model).capture(2 * context - 1, context - 1), compares_processes=False)


def sweep(bench: Bench) -> Row:
    job = ["--model", bench.model, "--fit-text", bench.text, "--sensitivity", "mse", "--rows", 32]

    def ours() -> Timing:
        timing = bench.kvcal(*job, "--spans", 1, "--context", 128)
        errors = json.loads((bench.out / "sensitivity_map.json").read_text())
        return replace(timing, work=bench.phase_seconds("sweep"), result=f"first error {errors['0']['0']['2bit']:.3g}")

    return Row(
        {
            "kvcal": ours,
            "transformers, one pass": partial(bench.pytorch, "sweep"),
            "transformers, a pass for each head and width": partial(bench.pytorch, "sweep_by_heads"),
        },
        compares_processes=False,
    )


def with_rate(time_it: Callable[[], Timing]) -> Timing:
    timing = time_it()
    return replace(timing, result=f"{STEPS / timing.work:.0f} tokens/s")


def decode_ours(bench: Bench, length: int, arm: str) -> Timing:
    ids = bench.scratch / "ids"
    all_ids = run(bench.program, "tokenize", "--model", bench.model, "--text", bench.text).output.split()
    ids.write_text(" ".join(all_ids[:length]))
    job = ["--model", bench.model, "--tokens", ids, "--arm", arm, "--max-tokens", STEPS + 1]
    timing = bench.kvcal("generate", *job, "--temperature", 0, "--allow-long")
    return replace(timing, work=STEPS / timing.find(rf"Decoding: {STEPS} steps in \S+ s, (\S+) tokens/s"))


def decoding_row(programs: Programs) -> Row:
    return Row({name: partial(with_rate, time_it) for name, time_it in programs.items()}, compares_processes=False)


def decode(bench: Bench, length: int) -> Row:
    def engine_steps(engine: Engine) -> Timing:
        flags = "-p 0 -r 1 " + engine.after_prompt.format(length, STEPS)
        return bench.llama_bench(engine, bench.model, flags, STEPS, "BF16")  # half the bytes win on any CPU

    programs: Programs = {
        "kvcal": partial(decode_ours, bench, length, "bf16"),
        "transformers": partial(bench.pytorch, "decode", context=length, steps=STEPS),
    }
    return decoding_row(programs | bench.each_engine(engine_steps))


def small_sweep(bench: Bench, formats: str) -> Path:
    job = [*windows(bench, bench.model, 256, 255, 1), "--fit-spans", 2, "--recall", 0, "--formats", formats]
    return bench.prepared(formats, *job)


def decode_plans(bench: Bench) -> Row:
    arms = {"bf16": "bf16"}
    for formats in ("fit_post", "fit"):
        plan = bench.scratch / f"{formats}-plan"
        run(bench.program, "allocate", small_sweep(bench, formats), "--bits", 4.5, "--length", 8192, "--out", plan)
        arms[f"a `{formats}` plan"] = f"plan:{plan}"
    return decoding_row({f"kvcal, {name}": partial(decode_ours, bench, 8192, arm) for name, arm in arms.items()})


def tokenize(bench: Bench) -> Row:
    def ours() -> Timing:
        timing = run(bench.program, "tokenize", "--model", bench.model, "--text", bench.text)
        return replace(timing, result=f"{len(timing.output.split())} tokens")

    def newest() -> Timing:
        script = Path(__file__).with_name("tokenizer_peer.py")
        timing = run(bench.tokenizers_python, script, bench.model / "tokenizer.json", bench.text)
        return replace(timing, work=timing.find(r"in (\S+) s"), result=timing.output.partition(" in ")[0])

    programs: Programs = {"kvcal": ours, "tokenizers 0.23": partial(bench.pytorch, "tokenize")}
    return Row(programs | ({"tokenizers 1.0": newest} if bench.tokenizers_python else {}), compares_processes=False)


def start_up(bench: Bench) -> Row:
    swept, out = small_sweep(bench, "fit"), ["--force", "--out", bench.scratch / "small"]
    programs: Programs = {
        "`--help`": partial(run, bench.program, "--help"),
        "`show`": partial(run, bench.program, "show", swept),
        "`size`": partial(run, bench.program, "size", "--model", bench.model, *out),
        "`allocate`": partial(run, bench.program, "allocate", swept, "--bits", 3.5, *out),
        "`evaluate`, 256 tokens": partial(bench.kvcal, "evaluate", *windows(bench, bench.model, 128, 127, 1)),
    }
    return Row(programs, is_race=False)


def calibrate(bench: Bench) -> Row:
    def ours(ranks: int, threads: int) -> Timing:
        timing = bench.kvcal("--model", bench.model, "--text", bench.text, ranks=ranks, threads=threads)
        phases = ", ".join(f"{name} {bench.phase_seconds(name):.1f} s" for name in ("capture", "sweep", "spans"))
        return replace(timing, result=phases)

    shapes = {"one rank, all threads": (1, 0), "two ranks": (2, 0), "one rank, one thread": (1, 1)}
    return Row({f"kvcal, {name}": partial(ours, *shape) for name, shape in shapes.items()})


def eight_arms(bench: Bench) -> Row:
    job = [*windows(bench, bench.model, 4096, 512, 1), "--arms", SMOKE_ARMS]

    def ours() -> Timing:
        return replace(bench.kvcal("evaluate", *job), work=bench.phase_seconds("spans"))

    programs: Programs = {"kvcal": ours, "transformers": partial(bench.pytorch, "eight_arms", context=4096)}
    return Row(programs, 8 * Shape.of(bench.model).forward(4608, 512))


def extract(bench: Bench) -> Row:
    model, length = bench.fetch(GRANITE), 2048

    def ours() -> Timing:
        timing = bench.kvcal("extract", "--model", model, "--text", bench.text, "--length", length, "--npz")
        return replace(timing, result=f"{sum(file.stat().st_size for file in bench.out.glob('*.npz')) >> 20} MiB")

    return Row({"kvcal": ours, "transformers": partial(bench.pytorch, "extract", model=model, context=length)})


def weights(bench: Bench) -> Row:
    model, prompts = bench.fetch(PYTHIA), bench.scratch / "prompts.txt"
    prompts.write_text("Once upon a time\nThe capital of France is\ndef fibonacci(n):\n")
    job = ["--model", model, "--prompts", prompts, "--formats", "F16,Q8_0,int4_g32", "--spans", 1, "--skip-gguf"]
    peer = partial(bench.pytorch, "weights", model=model, dtype="float32", out=bench.out)
    return Row({"kvcal": partial(bench.kvcal, "weights", *job), "transformers": peer})


def delta_rule(bench: Bench, op: str) -> Row:
    def ours() -> Timing:
        timing = run(bench.program.with_name("tool-op_speed"), "cpu", op, 2048, 32, 16, 128)
        return replace(timing, work=float(timing.output))

    peer = partial(bench.pytorch, "delta_rule", context=2048, backward=op != "delta")
    return Row({"kvcal": ours, "transformers": peer}, compares_processes=False)


ROWS: dict[str, Callable[[Bench], Row]] = {
    "evaluate": evaluate,
    "pass": lambda bench: passes(bench, bench.model, 8192, 1),
    "capture": capture,
    "sweep": sweep,
    "decode": partial(decode, length=64),
    "tokenize": tokenize,
    "start-up": start_up,
    "avx2": partial(evaluate, spans=1, dtype="float32", is_avx2=True),
    "pythia": partial(evaluate, name=PYTHIA, spans=2, dtype="float32"),
    "granite": partial(evaluate, name=GRANITE, spans=2),
    **{f"head128-{length}": partial(generated, length=length) for length in (256, 4096, 32768)},
    "calibrate": calibrate,
}
EXTRA_ROWS: dict[str, Callable[[Bench], Row]] = {
    "decode-8192": partial(decode, length=8192),
    "decode-plans": decode_plans,
    "eight-arms": eight_arms,
    "extract": extract,
    "weights": weights,
    "delta": partial(delta_rule, op="delta"),
    "delta-backward": partial(delta_rule, op="delta_backward"),
}
