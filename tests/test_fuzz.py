"""Seeded mutants of valid files, for every parser. fuzz/targets.c says what must hold for each."""

import os
import subprocess

import pytest
from fuzz_seeds import SEEDS

MUTANTS = int(os.environ.get("KVCAL_FUZZ_MUTANTS", 1000))


def run_target(build, folder, target, inputs, mutants=0, prefix=()):
    """A line for each input, "taken" or its error, and the number of mutants that were taken."""
    (folder / "seeds").mkdir(exist_ok=True)
    paths = [folder / "seeds" / str(number) for number in range(len(inputs))]
    for path, content in zip(paths, inputs, strict=True):
        path.write_bytes(content)
    done = subprocess.run(
        [*prefix, build / "tool-fuzz", str(mutants), os.environ.get("KVCAL_FUZZ_SEED", "0"), *paths],
        cwd=folder,
        env=os.environ | {"FUZZ_TARGET": target, "OMP_NUM_THREADS": "1", "ASAN_OPTIONS": "max_allocation_size_mb=1024"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        errors="replace",
    )
    assert done.returncode == 0, f"{done.stderr[-6000:]}\nThe input is in {folder}"
    *lines, taken, _ = done.stderr.split("\n")
    return lines, int(taken)


@pytest.mark.parametrize("target", SEEDS)
def test_mutants_are_read_or_refused(build, tmp_path, target):
    seeds = SEEDS[target](tmp_path)
    lines, taken = run_target(build, tmp_path, target, seeds, MUTANTS)
    assert lines == ["taken"] * len(seeds)
    assert MUTANTS / 100 < taken < MUTANTS  # they neither all stop at the first check nor all pass
