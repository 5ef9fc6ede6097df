"""Runs kvcal-mpi as a user would."""

import json
import os
import re
import subprocess
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import h5py
import numpy as np

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "pml", "ob1", "--mca", "btl", "^tcp"]
MPIRUN += ["--mca", "orte_execute_quiet", "1"]
# Open MPI 5 has no such switch, and adds these after a failure.
LAUNCHER_NOTICE = re.compile(r"(?s:-{70,}\nprterun detected .*?\n-{70,}\n)|\[\S+\] PMIX ERROR: PMIX_ERR_UNREACH .*\n")
# tests/gpu-check names the plug-in when it runs the tests that are marked any_gpu.
REAL_GPU = os.environ.get("KVCAL_TEST_PLUGIN") and {
    "KVCAL_CUDA_PLUGIN": os.environ["KVCAL_TEST_PLUGIN"],
    "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0"),
}
SMALL = ["--context", 48, "--scored", 40, "--spans", 3]
SMALL_WINDOW = 89
SMALL_MSE = ["--sensitivity", "mse", *SMALL]
SMALL_PLAN = ["--sinks", 2, "--recent", 5, *SMALL]


def run(*command, **how):
    """The output of any program that must succeed."""
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, **how)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def write_script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text if text.startswith("#!") else f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def build_plugin(path, *edits):
    """Compiles examples/plugin.c, after replacing each (old, new) in it."""
    root = Path(__file__).resolve().parent.parent
    source = (root / "examples" / "plugin.c").read_text()
    for old, new in edits:
        assert old in source
        source = source.replace(old, new)
    flags = ["-O2", "-shared", "-fPIC", *([] if edits else ["-Wall", "-Wextra", "-Werror"])]
    subprocess.run(
        ["cc", *flags, f"-I{root}/include", "-xc", "-", "-o", path, "-lm"], input=source.encode(), check=True
    )
    return path


def read_datasets(folder):
    found = {}

    def keep(path, item):
        if isinstance(item, h5py.Dataset):
            found[path] = item[()]

    with h5py.File(folder / "results.h5") as file:
        file.visititems(keep)
    return found


@dataclass
class Result:
    folder: Path
    stdout: str = ""
    stderr: str = ""

    def json(self, name):
        return json.loads((self.folder / f"{name}.json").read_text())

    @property
    def arms(self):
        return {arm["arm"]: arm for arm in self.json("summary")["arms"]}

    @property
    def rows(self):
        return [json.loads(line) for line in (self.folder / "results.jsonl").read_text().splitlines()]

    @property
    def datasets(self):
        return read_datasets(self.folder)


def assert_same_numbers(result, expected):
    np.testing.assert_equal(result.datasets, expected.datasets)
    assert result.arms == expected.arms


def assert_same_folder(result, expected):
    """All but what tells the time or the ranks."""
    assert sorted(os.listdir(result.folder)) == sorted(os.listdir(expected.folder))
    np.testing.assert_equal(result.datasets, expected.datasets)
    circumstances = dict.fromkeys(["seconds", "ranks", "memory_plans", "matrix_bytes"])
    assert result.json("summary") | circumstances == expected.json("summary") | circumstances
    for path in expected.folder.iterdir():
        if path.suffix in (".npz", ".safetensors", ".gguf", ".yaml") or path.name == "plan.json":
            assert (result.folder / path.name).read_bytes() == path.read_bytes(), path.name


def can_unshare(kind):
    return subprocess.run(["unshare", kind, "true"], capture_output=True).returncode == 0


class Program:
    def __init__(self, build, folder):
        self.build, self.folder, self.numbers = build, folder, count()
        self.emulated_gpu = {"KVCAL_CUDA_PLUGIN": str(build / "libkvcal-cuda-emulated.so")}
        self.gpu = REAL_GPU or self.emulated_gpu

    def invocation(self, arguments, ranks=None, env=None, name="kvcal-mpi", prefix=()):
        launcher = [*MPIRUN, "-np", ranks] if ranks else []
        if ranks == 1:
            launcher.remove("--oversubscribe")  # with which Open MPI 5 binds nothing
        return {
            "args": [str(word) for word in (*prefix, *launcher, self.build / name, *arguments)],
            "cwd": self.folder,
            "env": os.environ | {"CUDA_VISIBLE_DEVICES": ""} | (env or {}),
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "text": True,
        }

    def run(self, *arguments, **how):
        done = subprocess.run(**self.invocation(arguments, **how), timeout=600)
        done.stderr = LAUNCHER_NOTICE.sub("", done.stderr)
        return done

    def start(self, *arguments, **how):
        return subprocess.Popen(**self.invocation(arguments, **how))

    def fault(self, after, signal):
        """Settings under which each rank sends itself the signal once it has saved that many records or files."""
        library = str(self.build / "libfaults.so")
        return {"LD_PRELOAD": library, "FAULT_AFTER": str(after), "FAULT_SIGNAL": str(int(signal))}

    def output(self, *arguments, **how):
        done = self.run(*arguments, **how)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def job(self, *arguments, out=None, **how):
        folder = out or self.folder / f"out{next(self.numbers)}"
        done = self.run(*arguments, "--out", folder, **how)
        assert done.returncode == 0, done.stderr
        return Result(folder, done.stdout, done.stderr)

    def refusal(self, *arguments, code=2, **how):
        """The one line of a run that must fail."""
        done = self.run(*arguments, "--quiet", **how)
        assert done.returncode == code, done.stderr
        assert done.stdout == ""
        (line,) = done.stderr.splitlines()
        assert line.startswith("kvcal: ")
        return line
