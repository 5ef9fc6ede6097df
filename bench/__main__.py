"""Times kvcal's commands beside their peers, in turn and on the same cores, and prints Markdown."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from bench.programs import Bench, Failure, Timing
from bench.rows import EXTRA_ROWS, ROWS, Row

ROOT = Path(__file__).resolve().parent.parent
COLUMNS = ["Row", "Program", "Work, s", "Ratio", "Process, s", "Ratio", "CPU, s", "Peak GiB", "Of the peak", "Result"]


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"by default {', '.join(ROWS)}; also {', '.join(EXTRA_ROWS)}")
    parser.add_argument("--program", type=Path, default=ROOT / "build/kvcal-mpi")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="of rows that name no other")
    parser.add_argument("--text", type=Path, required=True, help="WikiText-2's wiki.test.raw, or another long text")
    parser.add_argument("--llama-cpp", type=Path, help="the folder of its llama-perplexity and llama-bench")
    parser.add_argument("--ik-llama-cpp", type=Path, help="the same for ik_llama.cpp")
    parser.add_argument("--tokenizers-python", type=Path, help="a Python that has tokenizers 1.0")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=1, help="each program's fastest counts")
    parser.add_argument("--peak", type=float, help="GFLOP/s of matrix products; by default it is measured")
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in ROWS | EXTRA_ROWS]:
        parser.error(f"there is no row {unknown[0]}")
    return options


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def print_cells(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def print_row(name: str, row: Row, best: list[Timing], peak: float) -> None:
    first = best[0]
    for program, timing in zip(row.programs, best, strict=True):
        is_compared = row.is_race and timing is not first
        print_cells(
            f"`{name}`" if timing is first else "",
            program,
            figure(timing.work),
            figure(timing.work / first.work) if is_compared else "",
            figure(timing.process),
            figure(timing.process / first.process) if is_compared and row.compares_processes else "",
            figure(timing.cpu),
            f"{timing.peak_gib:.2f}",
            f"{row.operations / timing.work / 1e9 / peak:.0%}" if row.operations else "",
            timing.result,
        )


def time_row(bench: Bench, name: str, rounds: int, peak: float) -> bool:
    try:
        row = (ROWS | EXTRA_ROWS)[name](bench)
        timings = [[time_it() for time_it in row.programs.values()] for _ in range(rounds)]
    except Failure as failure:
        print(f"{failure}\nThe row {name} is left out.", file=sys.stderr)
        return False
    print_row(name, row, [min(each) for each in zip(*timings, strict=True)], peak)
    return True


def main() -> None:
    options = read_options()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(options, Path(scratch))
        peak = options.peak or float(bench.pytorch("peak").result)
        print(f"Threads: {options.threads}. Matrix products peak at {peak:.0f} GFLOP/s.\n")
        print_cells(*COLUMNS)
        print("|---" * len(COLUMNS) + "|")
        timed = [time_row(bench, name, options.rounds, peak) for name in options.rows or ROWS]
    sys.exit(0 if all(timed) else 1)


if __name__ == "__main__":
    main()
