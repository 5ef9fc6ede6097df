"""tests/gpu-check, with the emulated plug-in, on what looks like a node without MPI, HDF5 or a network."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT

SCRIPT = ROOT / "tests/gpu-check"
RUNTIME = re.compile(r"lib(c|m|resolv|gcc_s|stdc\+\+)\.so")
# Python and the shell's tools need some of the other packed libraries themselves.
ABSENT = re.compile(r"lib(mpi|open-|mca_|hdf5|hwloc|event|glib|jansson|yaml|zip|utf8proc|curl)")
HIDE_THEN_RUN = """
while [ "$1" != -- ]; do
    if [ -d "$1" ]; then mount -t tmpfs none "$1"; else mount --bind /dev/null "$1"; fi || exit
    shift
done
shift
ip link set lo up
exec "$@"
"""


pytestmark = pytest.mark.release_only


def run(*command, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)


def libraries(program, **variables):
    return [Path(path) for path in re.findall(r"=> (/\S+)", run("ldd", program, **variables).stdout)]


@pytest.fixture(scope="module")
def pack(build, tmp_path_factory):
    made = tmp_path_factory.mktemp("pack") / "made"
    done = run(SCRIPT, "pack", build, KVCAL_PACK=made, KVCAL_CUDA_PLUGIN=build / "libkvcal-cuda-emulated.so")
    if ") 4." not in run("mpirun", "--version").stdout:
        assert "only Open MPI 4 can be packed" in done.stderr
        pytest.skip("only Open MPI 4 can be packed")
    assert done.returncode == 0, done.stderr
    return made.rename(made.with_name("moved"))


@pytest.fixture(scope="module")
def bare_node(build):
    """The words that run a command there."""
    unshare = ["unshare", "--map-root-user", "--mount", "--net"]
    if run(*unshare, "mount", "-t", "tmpfs", "none", build).returncode != 0:
        pytest.skip("mount namespaces are not permitted here")
    folders = re.findall(r"path:(?:pkglibdir|pkgdatadir):(.*)", run("ompi_info", "--parsable", "--path", "all").stdout)
    files = [path for path in libraries(build / "kvcal-mpi") if ABSENT.match(path.name)]
    return [*unshare, "sh", "-c", HIDE_THEN_RUN, "sh", *files, *set(folders), "--"]


def test_pack_is_small_and_complete(pack):
    assert sum(path.stat().st_size for path in pack.rglob("*") if path.parent != pack / "lib") < 55 << 20
    assert run(SCRIPT, "exec", "--version", KVCAL_PACK=pack).returncode == 0
    found = libraries(pack / "bin/kvcal-mpi", LD_LIBRARY_PATH=pack / "lib")
    assert any(path.name.startswith("libmpi") for path in found)
    assert [path for path in found if (path.parent == pack / "lib") == bool(RUNTIME.match(path.name))] == []


def test_runs_where_the_build_cannot(build, pack, bare_node, tmp_path):
    assert "error while loading shared libraries" in run(*bare_node, build / "kvcal-mpi", "--version").stderr
    variables = {"KVCAL_PACK": pack, "OUT": tmp_path, "PYTHON": sys.executable, "KVCAL_TIMING_SHAPE": "tiny"}
    done = run(
        *bare_node, SCRIPT, "run", **variables, KVCAL_EMULATED_GPUS=2, KVCAL_JOB_FAMILIES="qwen3", GOMP_SPINCOUNT=3000
    )  # also for PyTorch
    assert done.returncode == 0, done.stdout + done.stderr
    verdicts = dict(line.split(maxsplit=1) for line in (tmp_path / "summary.txt").read_text().splitlines())
    assert verdicts == dict.fromkeys(
        ["selftest", "jobs", "streaming", "nccl", "attention", "timing"], "passed"
    ) | dict.fromkeys(["suite", "memcheck", "racecheck", "synccheck"], "SKIPPED: the plug-in is emulated")
    assert re.search(r"kvcal [\d.]+ s, transformers [\d.]+ s", (tmp_path / "timing.log").read_text())


def test_reports_failed_and_skipped_steps(pack, tmp_path):
    done = run(SCRIPT, "run", "selftest", "jobs", KVCAL_PACK=pack, OUT=tmp_path, PYTHON="false", KVCAL_EMULATED_SM=75)
    assert done.returncode == 1
    assert "emulated GPU 0 is sm_75" in done.stdout
    assert (tmp_path / "summary.txt").read_text().splitlines() == [
        "selftest   FAILED: exit status 1",
        "jobs       SKIPPED: false lacks torch or transformers",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "usage"),
        (["run", "speed"], 'no step "speed"'),
        (["run"], "holds no program"),
        (["pack", "."], "build first"),
    ],
)
def test_refuses_bad_usage(arguments, message, tmp_path):
    done = run(SCRIPT, *arguments, KVCAL_PACK=tmp_path)
    assert done.returncode == 2
    assert message in done.stderr
