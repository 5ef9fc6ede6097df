"""libkvcal and the Python package, installed and used from outside the tree. unit/library.c has the calls."""

import json
import os
import re
import sys

import pytest
from conftest import ROOT
from program import run

pytestmark = pytest.mark.release_only


def check_stands_alone(library):
    assert not re.search("mpi|hdf5|curl|crypto|yaml|lapack", re.sub("=>.*", "", run("ldd", library)))
    declared = re.findall(r"\b(kvcal_\w+)\(", (ROOT / "include" / "kvcal.h").read_text())
    assert sorted(run("nm", "-Dj", "--defined-only", library).split()) == sorted(declared)


def test_a_c_program_builds_against_the_installed_copy(kvcal, installed, hybrid, tmp_path):
    (library,) = installed.rglob("libkvcal.so")
    check_stands_alone(library)
    env = os.environ | {"PKG_CONFIG_PATH": f"{library.parent}/pkgconfig", "LD_LIBRARY_PATH": f"{library.parent}"}
    flags = ["-Wall", "-Wextra", "-Werror", *run("pkg-config", "--cflags", "--libs", "kvcal", env=env).split()]
    run("cc", "-std=c99", "-pedantic", ROOT / "examples" / "attend.c", *flags, "-o", tmp_path / "attend")
    run("c++", "-fsyntax-only", *flags[:3], *(installed / "include").iterdir())

    arm = "q8_0/mm3+sinks2+recent9"
    *layers, held = run(tmp_path / "attend", (hybrid / "config.json").read_text(), arm, env=env).splitlines()
    assert [line.split(":")[0] for line in layers] == ["layer 1", "layer 3"]
    assert held == f"{kvcal.job('size', '--model', hybrid, '--length', 100, '--arms', arm).arms[arm]['bytes']} bytes"


def test_pip_needs_no_mpi_or_hdf5(kvcal, llama, tmp_path):
    """pkg-config sees only what GLib and Jansson need. Nothing is optimized, to save time."""
    visible, wanted = tmp_path / "pkgconfig", ["glib-2.0", "jansson"]
    visible.mkdir()
    for module in wanted:
        (visible / f"{module}.pc").symlink_to(
            f"{run('pkg-config', '--variable=pcfiledir', module).strip()}/{module}.pc"
        )
        required = run("pkg-config", "--print-requires", "--print-requires-private", module).splitlines()
        wanted += {line.split()[0] for line in required} - set(wanted)
    settings = ["cmake.build-type=None", "cmake.define.CMAKE_DISABLE_FIND_PACKAGE_MPI=ON"]
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"]
    env = os.environ | {"PKG_CONFIG_LIBDIR": str(visible), "PKG_CONFIG_PATH": ""}
    run(*pip, *(f"--config-settings={setting}" for setting in settings), "--target", tmp_path / "site", ROOT, env=env)
    check_stands_alone(tmp_path / "site" / "kvcal" / "libkvcal.so")
    assert (tmp_path / "site" / "kvcal" / "py.typed").exists()

    script = f"""
import importlib.metadata, json, kvcal, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("{llama}")
ids = model.generate(torch.tensor([[0, 5, 6]]), past_key_values=kvcal.Cache(model, "q8_0"), max_new_tokens=4)
print(json.dumps([kvcal.__file__, importlib.metadata.version("kvcal"), ids.shape[1]]))
"""
    env = {name: value for name, value in os.environ.items() if name != "KVCAL_LIBRARY"}
    found = json.loads(run(sys.executable, "-c", script, cwd=tmp_path / "site", env=env))
    assert found == [f"{tmp_path}/site/kvcal/__init__.py", kvcal.output("--version").split()[1], 7]
