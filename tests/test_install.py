"""`cmake --install` and the packages, used from outside the checkout."""

import os
import re
import shutil

import pytest
from conftest import ROOT
from hub_server import Hub
from program import SMALL_PLAN, Program, assert_same_folder, run

pytestmark = pytest.mark.release_only


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}


@pytest.fixture(scope="module")
def default_job(llama, tmp_path_factory):
    """Runs it with the program in a given folder."""
    with Hub() as hub:
        hub.publish("HuggingFaceTB/SmolLM2-135M-Instruct", llama)
        env = hub.environment(tmp_path_factory.mktemp("home"))
        yield lambda programs: Program(programs, tmp_path_factory.mktemp("work")).job(*SMALL_PLAN, env=env)


@pytest.fixture(scope="module")
def expected(default_job, build):
    return default_job(build)


def test_the_installed_program_runs_the_default_job(default_job, installed, expected):
    assert_same_folder(default_job(installed / "bin"), expected)


def test_no_library_comes_from_the_build_or_the_working_folder(installed, build):
    for binary in [
        build / "kvcal-mpi",
        *build.glob("libkvcal.so"),
        *build.glob("libkvcal-cuda.so"),
        installed / "bin/kvcal-mpi",
    ]:
        for path in re.findall(r"PATH.*\[(.*)\]", run("readelf", "--dynamic", binary)):
            assert all(entry.startswith("/") and not entry.startswith(str(build)) for entry in path.split(":")), binary


def test_the_text_jobs_scripts_and_manual_are_installed(installed):
    shared = installed / "share/kvcal"
    for folder in ("data", "jobs", "slurm", "docs", "examples"):
        assert files_in(shared / folder) == files_in(ROOT / folder)
    assert all(os.access(script, os.X_OK) for script in (shared / "slurm").iterdir())
    assert "KL" in run(installed / "bin/kvcal-mpi", "show", shared / "results/examples/calibrate")


def test_the_manual_page_has_all_of_the_help(installed):
    if not shutil.which("groff"):
        pytest.skip("groff is not installed")
    page = installed / "share/man/man1/kvcal-mpi.1"
    assert run("sh", "-c", 'groff -man -ww -z "$0" 2>&1', page) == ""
    text = " ".join(run("groff", "-man", "-Tascii", "-P-cbou", "-rLL=999n", page).split())
    usage = run(installed / "bin/kvcal-mpi", "--help")
    labels = re.findall(r"^  (\S+)", usage, re.MULTILINE)
    assert {"selftest", "--bits"} < set(labels) and all(f" {label} " in text for label in labels)
    assert "--sinks N first tokens that stay in 16 bits For calibrate, fetch. Default: 4." in text


def test_the_installed_program_finds_the_installed_cuda_plugin(installed, build, tmp_path):
    """The emulator takes the plug-in's place."""
    prefix = shutil.copytree(installed, tmp_path / "usr", symlinks=True)
    (library,) = prefix.rglob("libkvcal.so")
    plugin = library.parent / "kvcal/libkvcal-cuda.so"
    assert plugin.exists() == (build / "libkvcal-cuda.so").exists()
    plugin.unlink(missing_ok=True)
    kvcal = Program(prefix / "bin", tmp_path)
    assert "this build has no CUDA plug-in" in kvcal.refusal("selftest", "--device", "cuda", code=1)
    plugin.parent.mkdir(exist_ok=True)
    plugin.symlink_to(build / "libkvcal-cuda-emulated.so")
    too_old = {"KVCAL_EMULATED_SM": "70"}
    assert "sm_70" in kvcal.refusal("selftest", "--device", "cuda", code=1, env=too_old)


def pack(generator, build, folder):
    run("cpack", "-G", generator, "--config", build / "CPackConfig.cmake", "-B", folder)
    (package,) = folder.glob("kvcal*")
    return package


def test_the_archive_runs_wherever_it_is_unpacked(default_job, installed, build, expected, tmp_path):
    (prefix := tmp_path / "my programs").mkdir()
    run("tar", "--extract", "--strip-components=1", "--file", pack("TGZ", build, tmp_path), cwd=prefix)
    assert files_in(prefix) == files_in(installed)
    assert_same_folder(default_job(prefix / "bin"), expected)


def test_the_debian_package_names_its_needs_and_runs(default_job, installed, build, expected, tmp_path):
    if not shutil.which("dpkg-shlibdeps") or not shutil.which("file"):
        pytest.skip("a Debian package needs dpkg-dev and file")
    if not re.search(r"libmpi\.so\S* => (/usr)?/lib/", run("ldd", build / "kvcal-mpi")):
        pytest.skip("this build does not use the system's MPI")
    package = pack("DEB", build, tmp_path)
    needs = run("dpkg-deb", "--field", package, "Depends")
    assert all(name in needs for name in ("libhdf5-openmpi", "openmpi-bin", "libglib2.0", "ca-certificates"))
    run("dpkg-deb", "--extract", package, tmp_path / "root")
    assert files_in(tmp_path / "root/usr") == files_in(installed)
    assert_same_folder(default_job(tmp_path / "root/usr/bin"), expected)
