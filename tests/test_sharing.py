"""CPU ranks on one node hold one copy of the weights."""

import os
import re
import signal
from pathlib import Path

import pytest
import tiny_models
from processes import children, wait_for
from program import SMALL, SMALL_PLAN, assert_same_numbers, can_unshare
from test_memory import plan_of

MAPPING = re.compile(r"^\S+ \S+ \S+ \S+ (\d+) +/memfd:kvcal-weights.*?^Rss: +(\d+).*?^Pss: +(\d+)", re.M | re.S)


def test_the_plan_counts_them_once_and_no_number_changes(kvcal, hybrid):
    job = ["--model", hybrid, *SMALL_PLAN, "--precision", "f32", "--formats", "mm4,mm6", "--bits", 8]
    alone, shared = kvcal.job(*job), kvcal.job(*job, ranks=3)
    assert "(all, shared by 3 ranks)" in shared.stderr
    assert plan_of(shared)["weight_bytes"] == pytest.approx(plan_of(alone)["weight_bytes"] / 3, abs=1)
    assert_same_numbers(shared, alone)


@pytest.mark.release_only
def test_ranks_that_cannot_share_keep_their_own(kvcal, llama):
    job = ["evaluate", "--model", llama, *SMALL, "--precision", "f32", "--arms", "mm3"]
    apart = kvcal.job(*job, ranks=2, prefix=["prlimit", f"--fsize={1 << 30}"])
    assert "Each rank keeps its own weights" in apart.stderr and "(all)" in apart.stderr
    assert_same_numbers(apart, kvcal.job(*job))


def proportional_bytes(process):
    return int(re.search(r"^Pss: +(\d+)", Path(f"/proc/{process}/smaps_rollup").read_text(), re.M)[1]) << 10


def shared_bytes():
    """Of the whole system."""
    return int(re.search(r"^Shmem: +(\d+)", Path("/proc/meminfo").read_text(), re.M)[1]) << 10


def mapping_of(process):
    """The weights' inode, and their resident and proportional bytes."""
    found = MAPPING.search(Path(f"/proc/{process}/smaps").read_text())
    return (found[1], int(found[2]) << 10, int(found[3]) << 10) if found else (None, 0, 0)


@pytest.mark.release_only
def test_four_ranks_take_one_copy_beside_a_small_dev_shm_and_leave_nothing_when_killed(kvcal, tmp_path):
    model = tiny_models.save(tmp_path / "model", num_hidden_layers=16, intermediate_size=16384)
    small = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"', "sh"]
    if not can_unshare("--mount"):
        pytest.skip("mount namespaces are not permitted here")
    job = ["evaluate", "--model", model, "--context", 8, "--scored", 8, "--spans", 1000, "--arms", "mm3"]
    before = shared_bytes()
    with kvcal.start(*job, "--precision", "f32", ranks=4, prefix=small) as launcher:
        try:
            plan = next(line for line in launcher.stderr if line.startswith("Memory plan"))
            weight_bytes = 4 * float(re.search(r"([\d.]+).MiB of weights", plan)[1]) * 2**20
            ranks = children(launcher)
            wait_for(lambda: all(mapping_of(rank)[1] > 0.99 * weight_bytes for rank in ranks))
            inodes, _, shares = zip(*map(mapping_of, ranks), strict=True)
            total = sum(map(proportional_bytes, ranks))
            during = shared_bytes()
            named = [path.name for path in Path(f"/proc/{launcher.pid}/root/dev/shm").iterdir()]
        finally:
            for rank in children(launcher):
                os.kill(rank, signal.SIGKILL)
    assert len(set(inodes)) == 1
    assert shares == pytest.approx([weight_bytes / 4] * 4, rel=0.02)
    assert weight_bytes < total < 1.5 * weight_bytes
    assert all(name.startswith(("vader_segment", "sm_segment")) for name in named)  # Open MPI's
    assert during > before + weight_bytes / 2
    wait_for(lambda: shared_bytes() < during - weight_bytes / 2, seconds=20)
