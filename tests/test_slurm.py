"""The batch scripts on a private Slurm of two hosts. All jobs are submitted at once, as most of them wait."""

import re
import shutil
import subprocess
import tempfile

import pytest
from conftest import ROOT
from program import Program, Result, assert_same_folder, can_unshare, write_script

pytestmark = pytest.mark.release_only

# In its first run, a job hangs after FAULT_AFTER records, or before its start.
SLOW_AT_FIRST = """#!/bin/sh
[ -n "$SLURM_RESTART_COUNT" ] && exec build/kvcal-mpi "$@"
[ -n "$FAULT_AFTER" ] || exec sleep 600
LD_PRELOAD=build/libfaults.so exec build/kvcal-mpi "$@"
"""
SUBMISSIONS = """
submit() { name=$1; shift; sbatch --output=$name.log "$@" --out $name >/dev/null; }
cpus="--gres=none --ntasks-per-node=2 --cpus-per-task=1"
submit gpus slurm/calibrate.sh "my job.yaml"
submit hosts $cpus --nodes=2 --job-name=mine slurm/calibrate.sh "my job.yaml"
submit evaluated $cpus --cpus-per-task=2 slurm/evaluate.sh --model "$MODEL" --context 48
submit extracted $cpus --nodes=2 slurm/extract.sh --model "$MODEL" --length 300
(mkdir elsewhere; cd elsewhere; sbatch --output=../installed.log $cpus "$INSTALLED/share/kvcal/slurm/calibrate.sh" \\
    "../my job.yaml" --out ../installed >/dev/null)
submit refused $cpus slurm/calibrate.sh "my job.yaml" --text absent.txt
sbatch --output=mpirun.log $cpus --nodes=2 \\
    --wrap 'mpirun --allow-run-as-root build/kvcal-mpi "my job.yaml" --out mpirun'

export KVCAL=./slow-at-first
late="$cpus --time=2 slurm/calibrate.sh"
FAULT_AFTER=5 FAULT_SIGNAL=0 submit requeued $late "my job.yaml" --save-every 0
FAULT_AFTER=5 FAULT_SIGNAL=-1 KVCAL_GRACE=2 submit overdue $late "my job.yaml" --save-every 0
submit stuck $late "my job.yaml"
FAULT_AFTER=5 FAULT_SIGNAL=0 submit cancelled --job-name=cancelled $cpus slurm/calibrate.sh "my job.yaml" --save-every 0

while [ -n "$(squeue --noheader)" ]; do
    sleep 0.5
    [ "$(ls cancelled/run.journal 2>/dev/null | wc -l)" -lt 8 ] || scancel --name=cancelled
    # Slurm holds a requeued job back for two minutes; within a second, its node would refuse it.
    for job in $(squeue --noheader --format="%i %r" | sed -n 's/ BeginTime//p'); do
        sleep 2
        scontrol update JobId=$job TimeLimit=10 StartTime=now || true
    done
done
scontrol --oneliner show job
"""


class Cluster:
    def __init__(self, kvcal, listing):
        self.kvcal, self.listing = kvcal, listing

    def log(self, name):
        return (self.kvcal.folder / f"{name}.log").read_text()

    def ending(self, name):
        """The job's state, restarts and exit code."""
        (line,) = [line for line in self.listing.splitlines() if f"/{name}.log" in line]
        return " ".join(re.search(r"JobState=(\w+).* Restarts=(\d+).* ExitCode=(\d+)", line).groups())

    def result(self, name, ranks, restarts=0):
        assert self.ending(name) == f"COMPLETED {restarts} 0", self.log(name)
        result = Result(self.kvcal.folder / name)
        assert result.json("summary")["ranks"] == ranks
        return result


@pytest.fixture(scope="module")
def cluster(build, installed, llama, tmp_path_factory):
    if not shutil.which("slurmctld") or not can_unshare("--net"):
        pytest.skip("a private Slurm needs slurm-wlm, munge and root")
    folder = tmp_path_factory.mktemp("submitted")
    (folder / "build").symlink_to(build)
    (folder / "slurm").symlink_to(ROOT / "slurm")
    write_script(folder / "slow-at-first", SLOW_AT_FIRST)
    (folder / "my job.yaml").write_text(
        f"model: {llama}\ncontext: 48\nscored: 40\nspans: 3\ndevice: cpu\nsinks: 2\nrecent: 5\n"
    )
    # Socket paths are limited to 108 bytes.
    with tempfile.TemporaryDirectory(dir="/tmp") as state:
        env = ["env", f"MODEL={llama}", f"INSTALLED={installed}"]
        command = [ROOT / "tests" / "private-slurm", state, *env, "sh", "-ec", SUBMISSIONS]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return Cluster(Program(build, folder), done.stdout)


@pytest.fixture(scope="module")
def alone(cluster):
    return cluster.kvcal.job("my job.yaml")


def test_one_rank_a_gpu(cluster, alone):
    assert_same_folder(cluster.result("gpus", ranks=8), alone)
    assert cluster.log("gpus").count("KL from ref") == 1


@pytest.mark.parametrize("name", ["hosts", "mpirun"])
def test_a_job_runs_across_two_hosts(cluster, alone, name):
    result = cluster.result(name, ranks=4)
    assert_same_folder(result, alone)
    hosts = re.findall(r"1 threads on \d+ cores of (\w+)", (result.folder / "run.log").read_text())
    assert hosts == ["first", "first", "second", "second"]


def test_the_scripts_name_picks_the_command(cluster, llama):
    evaluated = cluster.kvcal.job("evaluate", "--model", llama, "--context", 48)
    assert_same_folder(cluster.result("evaluated", ranks=2), evaluated)
    extracted = cluster.kvcal.job("extract", "--model", llama, "--length", 300)
    assert_same_folder(cluster.result("extracted", ranks=4), extracted)


def test_an_installed_script_finds_its_program_without_the_path(cluster, alone):
    assert_same_folder(cluster.result("installed", ranks=2), alone)


def test_bad_input_ends_the_job(cluster):
    assert cluster.ending("refused") == "FAILED 0 2"
    assert cluster.log("refused").count("cannot read absent.txt") == 1


@pytest.mark.parametrize("name", ["requeued", "overdue"])
def test_the_time_limit_requeues_a_job_and_it_finishes(cluster, alone, name):
    assert_same_folder(cluster.result(name, ranks=2, restarts=1), alone)
    assert re.search(r"requeueing.*Resuming the unfinished job", cluster.log(name), re.S)
    assert ("stopped by SIGUSR1" in cluster.log(name)) == (name == "requeued")


def test_a_run_without_progress_is_not_requeued(cluster):
    assert cluster.ending("stuck") == "FAILED 0 1"
    assert "saved nothing new" in cluster.log("stuck")


def test_a_cancelled_job_saves_and_stays_cancelled(cluster, alone):
    assert cluster.ending("cancelled").startswith("CANCELLED 0")
    assert_same_folder(cluster.kvcal.job("my job.yaml", out=cluster.kvcal.folder / "cancelled"), alone)
    assert list(cluster.kvcal.folder.glob(".kvcal-*")) == []
