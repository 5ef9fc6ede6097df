"""CPU ranks on one node hold one copy of the weights."""

import os
import re
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import tiny_models
from program import SMALL, SMALL_PLAN

MAPPING = re.compile(r"^\S+ \S+ \S+ \S+ (\d+) +/memfd:kvcal-weights.*?^Rss: +(\d+).*?^Pss: +(\d+)", re.M | re.S)


def plan_of(result):
    return result.json("summary")["memory_plans"]["f32"]


def test_the_plan_counts_them_once_and_no_number_changes(kvcal, hybrid):
    job = ["--model", hybrid, *SMALL_PLAN, "--precision", "f32", "--formats", "mm4,mm6", "--bits", 8]
    alone, shared = kvcal.job(*job), kvcal.job(*job, ranks=3)
    assert "(all, shared by 3 ranks)" in shared.stderr
    assert plan_of(shared)["weight_bytes"] == pytest.approx(plan_of(alone)["weight_bytes"] / 3, abs=1)
    np.testing.assert_equal(shared.datasets, alone.datasets)


@pytest.mark.release_only
def test_ranks_that_cannot_share_keep_their_own(kvcal, llama):
    job = ["evaluate", "--model", llama, *SMALL, "--precision", "f32", "--arms", "mm3"]
    apart = kvcal.job(*job, ranks=2, prefix=["prlimit", f"--fsize={1 << 30}"])
    assert "Each rank keeps its own weights" in apart.stderr and "(all)" in apart.stderr
    np.testing.assert_equal(apart.datasets, kvcal.job(*job).datasets)


def children(process):
    return [int(word) for path in Path(f"/proc/{process}/task").glob("*/children") for word in path.read_text().split()]


def proportional_bytes(process):
    return int(re.search(r"^Pss: +(\d+)", Path(f"/proc/{process}/smaps_rollup").read_text(), re.M)[1]) << 10


def shared_kib():
    """Of the whole system."""
    return int(re.search(r"^Shmem: +(\d+)", Path("/proc/meminfo").read_text(), re.M)[1])


def await_mappings(ranks, weight_bytes):
    """Once every rank has been through all the weights."""
    for _ in range(600):
        mappings = [MAPPING.search(Path(f"/proc/{rank}/smaps").read_text()) for rank in ranks]
        if all(mapping and int(mapping[2]) << 10 > 0.99 * weight_bytes for mapping in mappings):
            return mappings
        time.sleep(0.1)
    pytest.fail("the ranks never mapped the weights")


@pytest.mark.release_only
def test_four_ranks_take_one_copy_beside_a_small_dev_shm_and_leave_nothing_when_killed(kvcal, tmp_path):
    model = tiny_models.save(tmp_path / "model", num_hidden_layers=16, intermediate_size=16384)
    small = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"',
        "sh",
    ]
    if subprocess.run([*small, "true"]).returncode != 0:
        pytest.skip("mount namespaces are not permitted here")
    job = ["evaluate", "--model", model, "--context", 8, "--scored", 8, "--spans", 1000, "--arms", "mm3"]
    before = shared_kib()
    with kvcal.start(*job, "--precision", "f32", ranks=4, prefix=small) as launcher:
        try:
            plan = next(line for line in launcher.stderr if line.startswith("Memory plan"))
            weight_bytes = 4 * float(re.search(r"([\d.]+).MiB of weights", plan)[1]) * 2**20
            ranks = children(launcher.pid)
            mappings = await_mappings(ranks, weight_bytes)
            total = sum(map(proportional_bytes, ranks))
            during = shared_kib()
            named = [path.name for path in Path(f"/proc/{launcher.pid}/root/dev/shm").iterdir()]
        finally:
            for rank in children(launcher.pid):
                os.kill(rank, signal.SIGKILL)
    assert len(mappings) == 4 and len({mapping[1] for mapping in mappings}) == 1
    for mapping in mappings:
        assert int(mapping[2]) << 10 == pytest.approx(weight_bytes, rel=0.02)
        assert int(mapping[3]) << 10 == pytest.approx(weight_bytes / 4, rel=0.02)
    assert weight_bytes < total < 1.5 * weight_bytes
    assert all(name.startswith(("vader_segment", "sm_segment")) for name in named)  # Open MPI's
    for _ in range(100):
        if shared_kib() < before + weight_bytes / 2048:
            break
        time.sleep(0.1)
    assert shared_kib() < before + weight_bytes / 2048 < during
