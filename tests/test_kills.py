"""Jobs are interrupted at seeded random moments. KVCAL_KILL_TRIALS=50 runs the full set."""

import contextlib
import os
import random
import shutil
import time
from signal import SIGKILL, SIGTERM

import pytest
import tiny_models
from processes import children, wait_for
from program import Program, assert_same_folder, can_unshare

WINDOWS = ["--context", 300, "--spans", 5]
JOBS = [
    ["calibrate", *WINDOWS, "--fit-spans", 6],
    ["evaluate", *WINDOWS, "--arms", "d5_rot,q3_g32,ref/mm3+recent4"],
    ["extract", "--length", 1500, "--npz"],
    [
        "calibrate",
        *WINDOWS,
        "--sensitivity",
        "exact",
        "--formats",
        "mm3,mm5",
        "--fit-spans",
        2,
        "--layers",
        "2-3",
        "--bits",
        5.5,
    ],
    ["calibrate", *WINDOWS, "--sensitivity", "mse", "--fit-spans", 12],
]
MISHAPS = ["one rank is killed", "all are killed", "SIGTERM", "the disk is full"]


@pytest.fixture(scope="module")
def trial_model(tmp_path_factory):
    return tiny_models.save(tmp_path_factory.mktemp("models") / "six-layers", num_hidden_layers=6)


@pytest.fixture(scope="module")
def uninterrupted(build, tmp_path_factory, trial_model):
    kvcal, known = Program(build, tmp_path_factory.mktemp("whole")), {}

    def of(number):
        if number not in known:
            known[number] = kvcal.job(*JOBS[number], "--model", trial_model)
        return known[number]

    return of


def send(pids, signal):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal)


def interrupt(kvcal, job, folder, mishap, delay, draws):
    """False if the job was finished first."""
    ranks = draws.choice([2, 3] if mishap == "one rank is killed" else [None, 2, 3])
    # A killed launcher leaves its files behind.
    leavings = dict.fromkeys(["TMPDIR", "OMPI_MCA_btl_vader_backing_directory"], str(kvcal.folder))
    process = kvcal.start(*job, "--out", folder, ranks=ranks, env=leavings)
    wait_for(lambda: (folder / "run.journal/device").exists() or process.poll() is not None)
    time.sleep(delay)
    workers = children(process) if ranks else [process.pid]
    if mishap == "one rank is killed":
        send(draws.sample(workers, min(1, len(workers))), SIGKILL)
    elif mishap == "all are killed":
        send([*workers, process.pid], SIGKILL)
    else:
        send(workers, SIGTERM)
    _, said = process.communicate(timeout=120)
    assert mishap != "SIGTERM" or process.returncode in (0, 75), said
    return not (folder / "summary.json").exists()


def fill_disk(kvcal, job, folder, size, draws):
    """The disk has room when the job checks it, and shrinks once work has begun."""
    (kvcal.folder / "disk").mkdir(exist_ok=True)
    script = f"""mount -t tmpfs none disk; "$@" & job=$!
        until [ -e disk/run.journal/device ] || [ -e disk/summary.json ]; do sleep 0.002; done; sleep 0.03
        mount -o remount,size=$(($(du -sk disk | cut -f1) + {size // 1024}))k disk
        wait $job; code=$?; cp -r disk {folder}; exit $code"""
    on_small_disk = ["unshare", "--mount", "sh", "-c", script, "sh"]
    done = kvcal.run(*job, "--out", "disk", ranks=draws.choice([None, 2, 4]), prefix=on_small_disk)
    assert done.returncode == 0 or (done.returncode in (1, 2) and "kvcal: " in done.stderr), done.stderr
    return done.returncode != 0


@pytest.mark.parametrize("seed", range(int(os.environ.get("KVCAL_KILL_TRIALS", 8))))
@pytest.mark.release_only
def test_an_interrupted_job_resumes_to_the_same_numbers(kvcal, trial_model, uninterrupted, tmp_path, seed):
    mishap, draws, folder = MISHAPS[seed % len(MISHAPS)], random.Random(seed), tmp_path / "out"
    if mishap == "the disk is full" and not can_unshare("--mount"):
        pytest.skip("a small disk needs a mount namespace")
    whole = uninterrupted(seed % len(JOBS))
    job = [*JOBS[seed % len(JOBS)], "--model", trial_model, "--save-every", draws.choice([0, 0.02, 0.1, 120])]
    size = sum(path.stat().st_size for path in whole.folder.iterdir())
    share = draws.random()
    while not (
        fill_disk(kvcal, job, folder, int(1.5 * share * size), draws)
        if mishap == "the disk is full"
        else interrupt(kvcal, job, folder, mishap, share * whole.json("summary")["seconds"], draws)
    ):
        shutil.rmtree(folder)
        share *= 0.7
    assert_same_folder(kvcal.job(*job, out=folder, ranks=draws.choice([None, 2, 4])), whole)
