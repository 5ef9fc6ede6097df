"""Ranks with a GPU each, on the emulator and its stand-in for NCCL."""

import re
import subprocess

import pytest
import tiny_models
from program import assert_same_numbers

TINY = ["--context", 20, "--scored", 12, "--spans", 2, "--device", "cuda", "--precision", "f16"]
CALIBRATE = [*TINY, "--fit-spans", 3, "--recall", 0, "--sinks", 1, "--recent", 2, "--bits", 8, "--formats", "fit3,fit6"]
EVALUATE = ["evaluate", *TINY, "--arms", "mm3"]
WEIGHTS_BY_NCCL = r"weights in f16: (\d+) bytes in 3 parts, read by rank 0 and sent through NCCL"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shape = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    return tiny_models.save(tmp_path_factory.mktemp("models") / "model", **tiny_models.MIXTRAL | shape)


def gpus(kvcal, count, **variables):
    return kvcal.emulated_gpu | {"KVCAL_EMULATED_GPUS": str(count)} | variables


def log_of(result):
    return (result.folder / "run.log").read_text()


def test_three_gpus_give_the_numbers_of_one(kvcal, model):
    job = ["--model", model, *CALIBRATE, "--save-samples"]
    alone = kvcal.job(*job, env=gpus(kvcal, 1))
    linked = kvcal.job(*job, ranks=3, env=gpus(kvcal, 3))
    assert_same_numbers(linked, alone)
    sent = int(re.search(WEIGHTS_BY_NCCL, log_of(linked))[1])
    assert sent == linked.json("summary")["memory_plans"]["f16"]["weight_bytes"]
    assert re.search(r"samples: \d+ bytes through NCCL", log_of(linked))


@pytest.mark.release_only
def test_ranks_that_share_a_gpu_use_mpi_and_divide_its_memory(kvcal, model):
    job = ["--model", model, *CALIBRATE]
    shared = kvcal.job(*job, ranks=3, env=gpus(kvcal, 2, KVCAL_EMULATED_MIB="256"))
    assert "since ranks share a GPU" in log_of(shared) and "bytes through MPI" in log_of(shared)
    assert "NCCL" not in log_of(shared)
    assert re.search("of 103.0.MiB a rank", shared.stderr)  # the device's own buffers take just over 48 MiB
    assert_same_numbers(shared, kvcal.job(*job, env=gpus(kvcal, 1)))


@pytest.mark.release_only
def test_jobs_run_where_nccl_does_not(kvcal, model):
    job = [*EVALUATE, "--model", model]
    missing = {"KVCAL_NCCL_LIBRARY": "libabsent.so"}
    alone = kvcal.job(*job, env=gpus(kvcal, 1, **missing))
    assert "NCCL" not in log_of(alone)
    for variables, cause in [(missing, "libabsent.so"), ({"KVCAL_EMULATED_NCCL_FAULT": "join"}, "ncclCommInitRank")]:
        both = kvcal.job(*job, ranks=2, env=gpus(kvcal, 2, **variables))
        assert re.search(rf"NCCL is not used \(.*{cause}", both.stderr)
        assert_same_numbers(both, alone)


def test_the_real_plug_in_does_not_need_nccl_to_load(build):
    if not (build / "libkvcal-cuda.so").exists():
        pytest.skip("this build had no nvcc")
    needed = subprocess.check_output(["readelf", "--dynamic", "--dyn-syms", build / "libkvcal-cuda.so"], text=True)
    assert "libcublasLt" in needed and not re.search(r"(NEEDED|UND).*nccl", needed)


@pytest.mark.release_only
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("broadcast", r"rank 1 on \S+: the weights of layer 0 arrived damaged from rank 0 through NCCL"),
        ("send", r"rank 1 on \S+: samples arrived damaged from rank 0 through NCCL"),
        ("network", r"ncclBroadcast: remote process exited or there was a network error"),
    ],
)
def test_a_fault_on_the_way_ends_the_job(kvcal, model, tmp_path, fault, message):
    env = gpus(kvcal, 2, KVCAL_EMULATED_NCCL_FAULT=fault)
    done = kvcal.run("--model", model, *CALIBRATE, "--out", "out", ranks=2, env=env)
    assert done.returncode == 1
    assert re.search(message, done.stderr), done.stderr
    assert not (tmp_path / "out" / "summary.json").exists()
