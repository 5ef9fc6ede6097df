"""bootstrap.sh on pretend machines, whose PATH holds only stand-ins that log their calls."""

import os
import re
import shutil
import subprocess

import pytest
from conftest import ROOT
from program import run, write_script

pytestmark = pytest.mark.release_only

# Without its own look into /usr/sbin, and with a user's number that a test can choose.
SCRIPT = (ROOT / "bootstrap.sh").read_text().replace("/usr/sbin", "/absent").replace("EUID", "PRETEND_UID")
SCRIPT = SCRIPT.replace("/etc/debian_version", "/absent")


class Machine:
    """It has a compiler, a site's MPI and HDF5 without pkg-config files, and every other library."""

    def __init__(self, folder):
        self.folder, self.programs = folder, folder / "site/bin"
        write_script(folder / "checkout/bootstrap.sh", SCRIPT)
        write_script(folder / "checkout/build/kvcal-mpi", 'printf "[%s]" "$@"')
        self.add("cc", "make", "cmake", "mpicc", "h5pcc", "apt-get")
        self.add("sudo", then='case $1 in -*) exit "${SUDO_REFUSES:-0}";; esac; "$@"')
        knows = 'case " $LACKS hdf5 hdf5-openmpi " in *" $2 "*) exit 1;; esac'
        write_script(self.programs / "pkg-config", f'{knows}\n[ "$1" = --exists ] || echo {folder}')
        for name in ("bash", "dirname", "env", "grep", "mkdir", "nproc", "rm"):
            (self.programs / name).symlink_to(shutil.which(name))
        # These are programs, which no pkg-config knows.
        self.lacks = "cc make cmake mpicc"

    def add(self, *names, then=""):
        for name in names:
            write_script(self.programs / name, f'echo {name} "$@" >>"{self.folder}/calls"\n{then}')

    def remove(self, *names):
        for name in names:
            (self.programs / name).unlink()

    def bootstrap(self, *arguments, lacks="", uid=1000, **env):
        (self.folder / "calls").write_text("")
        env |= {"PATH": str(self.programs), "PRETEND_UID": str(uid), "LACKS": f"{self.lacks} {lacks}"}
        command = [self.folder / "checkout/bootstrap.sh", *(arguments or ["build"])]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        self.calls = (self.folder / "calls").read_text().splitlines()
        self.called = {call.split()[0] for call in self.calls}
        return done


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_a_sites_modules_are_used_without_asking(machine):
    (machine.folder / "lapacke.h").touch()  # in OpenBLAS's folder
    done = machine.bootstrap("run", "--text", "my text", lacks="lapacke")
    assert (done.returncode, done.stdout, done.stderr) == (0, "[--text][my text]", "")
    assert machine.called == {"cmake"}


@pytest.mark.parametrize(("header", "code"), [("#define H5_HAVE_PARALLEL 1", 0), ("/* #undef H5_HAVE_PARALLEL */", 1)])
def test_a_module_may_give_only_the_root_of_a_parallel_hdf5(machine, tmp_path, header, code):
    machine.remove("h5pcc")
    (tmp_path / "hdf5/include").mkdir(parents=True)
    (tmp_path / "hdf5/include/H5pubconf.h").write_text(header)
    assert machine.bootstrap(HDF5_ROOT=str(tmp_path / "hdf5")).returncode == code


@pytest.mark.parametrize("uid", [0, 1000])
def test_only_what_is_missing_is_installed(machine, uid):
    assert machine.bootstrap(lacks="jansson libzip", uid=uid).returncode == 0
    assert "apt-get install -qq --no-install-recommends libjansson-dev libzip-dev" in machine.calls
    assert ("sudo" in machine.called) == (uid != 0)


def test_an_openblas_without_lapacke_is_not_enough(machine):
    assert machine.bootstrap(lacks="lapacke").returncode == 0
    assert "apt-get install -qq --no-install-recommends liblapacke-dev libopenblas0-pthread" in machine.calls


def test_a_bare_debian_gets_its_own_mpi_and_hdf5(machine):
    machine.remove("mpicc", "h5pcc")
    assert machine.bootstrap().returncode == 0
    assert "apt-get install -qq --no-install-recommends libopenmpi-dev libhdf5-openmpi-dev" in machine.calls


def test_debians_hdf5_is_not_mixed_with_a_sites_mpi(machine):
    machine.remove("h5pcc")
    done = machine.bootstrap(uid=0)
    assert done.returncode == 1 and "HDF5 must be built with the MPI in use" in done.stderr
    assert machine.calls == []


@pytest.mark.parametrize("obstacle", ["no sudo", "no right", "no apt", "conda"])
def test_where_apt_cannot_help_it_names_what_is_missing_and_the_way_without_root(machine, obstacle):
    machine.remove(*{"no sudo": ["sudo"], "no apt": ["apt-get"]}.get(obstacle, []))
    env = {"no right": {"SUDO_REFUSES": "1"}, "conda": {"CONDA_PREFIX": str(machine.programs.parent)}}
    done = machine.bootstrap(lacks="jansson", **env.get(obstacle, {}))
    assert done.returncode == 1 and "libjansson-dev" in done.stderr and "environment.yml" in done.stderr
    assert machine.called == ({"sudo"} if obstacle == "no right" else set())


def test_a_conda_environment_without_a_compiler_does_not_stop_apt(machine, tmp_path):
    assert machine.bootstrap(lacks="jansson", CONDA_PREFIX=str(tmp_path / "base")).returncode == 0
    assert "apt-get" in machine.called


def test_in_conda_the_tests_run_without_apt_and_say_what_they_leave_out(machine, tmp_path):
    checkout = tmp_path / "checkout"
    machine.add("c++", "git", "mpirun", "python3", "cmp", "lint", "run")
    (checkout / "tests").symlink_to(machine.programs)
    done = machine.bootstrap("test", lacks="chromium chromium-browser", CONDA_PREFIX=str(machine.programs.parent))
    assert done.returncode == 0, done.stderr
    assert "skipped without chromium" in done.stderr and "the linters are skipped" in done.stderr
    assert machine.called == {"python3", "cmp", "cmake", "run"}
    assert machine.bootstrap("test").returncode == 0 and machine.calls[-2:] == ["lint", "run"]


def test_loading_another_mpi_configures_afresh(machine, tmp_path):
    cache = tmp_path / "checkout/build/CMakeCache.txt"
    machine.bootstrap()
    cache.touch()
    assert machine.bootstrap().returncode == 0 and cache.exists()
    machine.programs = machine.programs.rename(machine.programs.with_name("newer"))
    assert machine.bootstrap().returncode == 0 and not cache.exists()


def test_cmake_takes_the_hdf5_of_the_path_and_refuses_a_serial_one(tmp_path):
    site = tmp_path / "site"
    write_script(site / "bin/h5pcc", f"case $1 in -show) echo cc -I{site}/include -L{site}/lib -lhdf5;; esac")
    (site / "include").mkdir()
    (site / "lib").mkdir()
    (site / "include/hdf5.h").touch()
    (site / "include/H5pubconf.h").write_text('#define H5_VERSION "1.14.6"\n')
    (site / "lib/libhdf5.so").touch()
    # A conda environment's prefix would come before the PATH.
    env = os.environ | {"PATH": f"{site}/bin:{os.environ['PATH']}", "CMAKE_PREFIX_PATH": ""}
    command = ["cmake", "-S", ROOT, "-B", tmp_path / "build", "-DKVCAL_CUDA=OFF"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode != 0 and "built without MPI" in " ".join(done.stderr.split())

    (site / "include/H5pubconf.h").write_text('#define H5_VERSION "1.14.6"\n#define H5_HAVE_PARALLEL 1\n')
    run(*command, env=env)
    assert re.search(
        rf"-isystem {site}/include .*results_file\.c", (tmp_path / "build/compile_commands.json").read_text()
    )
