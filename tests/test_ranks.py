import os
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny_models
from processes import children, cpu_seconds, records, wait_for
from program import SMALL, SMALL_MSE, SMALL_PLAN, assert_same_numbers


def tasks_of_ranks(result, phase):
    return [int(n) for n in re.findall(rf"  {phase}: rank \d+ ran (\d+)", (result.folder / "run.log").read_text())]


@pytest.mark.parametrize(
    "command",
    [
        ["calibrate", "--sensitivity", "mse", "--rows", 24],
        ["calibrate", "--fit-spans", 9, "--save-samples"],
        ["evaluate", "--arms", "mm3,q4_g32_rot+recent8"],
    ],
)
@pytest.mark.release_only
def test_ranks_and_threads_do_not_change_a_bit(kvcal, llama, command):
    job = [*command, "--model", llama, "--context", 200, "--spans", 11]
    alone = kvcal.job(*job, "--threads", 3)
    for ranks in (1, 3, 8):
        result = kvcal.job(*job, ranks=ranks)
        assert_same_numbers(result, alone)
        assert result.json("summary")["ranks"] == ranks
        assert result.stdout.count("KL from ref") == 1
        tasks = tasks_of_ranks(result, "spans")
        assert len(tasks) == ranks and sum(tasks) == 11 - 11 % ranks and min(tasks) >= 1
        if command[0] == "calibrate":
            assert result.json("sensitivity_map") == alone.json("sensitivity_map")


@pytest.mark.parametrize(("spans", "ranks"), [(6, 8), (1, 3), (1, 8), (4, 3)])
def test_arms_keep_all_ranks_busy(kvcal, tmp_path, spans, ranks):
    model = tiny_models.save(tmp_path / "model", **tiny_models.HYBRID)
    arms = "q4_g32,q3_g32,q3_g32_rot,d5_rot,d6_rot,ref/mm2,mm8+recent4"
    job = ["evaluate", "--model", model, *SMALL, "--spans", spans, "--fit-length", 256, "--arms", arms]
    result = kvcal.job(*job, ranks=ranks)
    assert tasks_of_ranks(result, "spans, split by arms") == [1] * ranks
    assert_same_numbers(result, kvcal.job(*job))
    assert len(result.rows) == 8 * spans and all(row["wall_s"] > 0 and row["peak_gib"] > 0 for row in result.rows)


@pytest.mark.release_only
def test_32_ranks_give_the_plan_of_one(kvcal, llama):
    job = ["--model", llama, *SMALL_PLAN, "--fit-spans", 40]
    many, one = kvcal.job(*job, ranks=32), kvcal.job(*job)
    assert_same_numbers(many, one)
    assert many.json("plan") == one.json("plan")
    log = (many.folder / "run.log").read_text()
    assert "capture: imbalance" in log
    cells, rows, record_bytes = 12, 32 * 32 + 1, 24 + 2 * 32 * 4
    assert 0.9 < int(re.search(r"samples: (\d+) bytes", log)[1]) / (cells * rows * record_bytes) < 1.01


CORES = len(os.sched_getaffinity(0))
BINDING_POLICIES = [
    "OMPI_MCA_hwloc_base_binding_policy",
    "PRTE_MCA_hwloc_default_binding_policy",
]  # of Open MPI 4 and 5


@pytest.mark.parametrize(
    ("ranks", "env", "expected"),
    [
        (None, {}, [(CORES, CORES)]),
        (1, {}, [(CORES, CORES)]),
        (1, dict.fromkeys(BINDING_POLICIES, "hwthread"), [(1, 1)]),
        (2 * CORES, {}, [(1, CORES)] * 2 * CORES),
        (None, {"SLURM_CPUS_ON_NODE": "1"}, [(1, CORES)]),
    ],
)
def test_ranks_use_the_cores_that_they_are_given(kvcal, llama, ranks, env, expected):
    result = kvcal.job("evaluate", "--model", llama, *SMALL, ranks=ranks, env=env)
    seats = re.findall(r"(\d+) threads on (\d+) cores", (result.folder / "run.log").read_text())
    assert [(int(threads), int(cores)) for threads, cores in seats] == expected


@pytest.mark.release_only
def test_waiting_ranks_sleep(kvcal, llama, tmp_path):
    """Rank 0 is held in its task, so the other three wait: a spinning rank would take a whole core."""
    hold_rank_0 = 'test "$OMPI_COMM_WORLD_RANK" = 0 || unset LD_PRELOAD; exec "$0" "$@"'
    job = ["evaluate", "--model", llama, *SMALL, "--spans", 8, "--precision", "f32", "--out", "out"]
    launcher = kvcal.start(
        "-c", hold_rank_0, kvcal.build / "kvcal-mpi", *job, name="/bin/sh", ranks=4, env=kvcal.fault(1, -1)
    )
    wait_for(lambda: len(records(tmp_path / "out")) == 1 + 7 * 3)
    before = sum(map(cpu_seconds, children(launcher)))
    time.sleep(2)
    used = sum(map(cpu_seconds, children(launcher))) - before
    launcher.terminate()
    launcher.communicate()
    assert used < 0.4


def test_more_ranks_than_tasks(kvcal, llama):
    job = ["--model", llama, "--context", 2, "--spans", 1, "--fit-spans", 1, "--sinks", 0, "--recent", 0]
    assert_same_numbers(kvcal.job(*job, ranks=5), kvcal.job(*job))


def test_exact_sweep_and_tuning_on_three_ranks(kvcal, llama):
    job = ["--model", llama, *SMALL_PLAN, "--sensitivity", "exact", "--layers", "1-2", "--max-kl", 0.05]
    assert_same_numbers(kvcal.job(*job, ranks=3), kvcal.job(*job))


def test_ranks_bind_to_their_own_gpus(kvcal, llama):
    job = ["evaluate", "--model", llama, *SMALL, "--device", "cuda", "--arms", "mm4"]
    env = kvcal.emulated_gpu | {"KVCAL_EMULATED_GPUS": "2"}
    result = kvcal.job(*job, ranks=3, env=env)
    devices = re.findall(r"rank \d: (cuda .*), \d+ threads", (result.folder / "run.log").read_text())
    assert len(devices) == 3 and devices[0] == devices[2] != devices[1]
    assert_same_numbers(result, kvcal.job(*job, env=env))


def test_a_failure_on_one_rank_stops_all(kvcal, llama):
    only_rank_2 = 'test "$OMPI_COMM_WORLD_RANK" = 2 && export KVCAL_CPU_PATH=none; exec "$0" "$@"'
    line = kvcal.refusal(
        "-c", only_rank_2, kvcal.build / "kvcal-mpi", "--model", llama, *SMALL_MSE, name="/bin/sh", ranks=3
    )
    assert re.match(r'kvcal: rank 2 on \S+: KVCAL_CPU_PATH is "none"', line)


def test_lone_processes_do_not_disturb_each_other(kvcal, llama, tmp_path):
    (tmp_path / "temporary").mkdir()

    def run(number):
        job = ["evaluate", "--model", llama, "--context", 8 + 20 * number, "--spans", 1, "--quiet"]
        return kvcal.run(*job, env={"TMPDIR": str(tmp_path / "temporary")})

    with ThreadPoolExecutor() as pool:
        assert [(done.returncode, done.stderr) for done in pool.map(run, range(6))] == [(0, "")] * 6
    assert list((tmp_path / "temporary").iterdir()) == []


def test_commands_for_one_rank_answer_once(kvcal, llama):
    assert kvcal.output("tokenize", "--model", llama, ranks=3) == kvcal.output("tokenize", "--model", llama)
