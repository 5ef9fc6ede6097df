import re

from conftest import ROOT

TOP_DOWN = [
    "commands",
    "job",
    "report",
    "output",
    "cluster",
    "analysis",
    "pass",
    "journal",
    "library",
    "cache",
    "model",
    "text",
    "hub",
    "kernels",
    "base",
]


def includes():
    for path in [*ROOT.glob("src/*/*.[ch]"), *ROOT.glob("kernels/**/*.[ch]*")]:
        folder = "kernels" if path.is_relative_to(ROOT / "kernels") else path.parent.name
        for included in re.findall(r'#include ["<]([^">]+)', path.read_text()):
            yield path, folder, included


def test_folders_include_only_those_below():
    inner = [(path, folder, name.split("/")[0]) for path, folder, name in includes() if name.split("/")[0] in TOP_DOWN]
    assert inner
    assert [path for path, folder, other in inner if TOP_DOWN.index(other) < TOP_DOWN.index(folder)] == []


def test_mpi_stays_in_cluster_and_the_hdf5_writer():
    users = {
        path.name if folder != "cluster" else folder
        for path, folder, name in includes()
        if name in ("mpi.h", "hdf5.h", "cluster/waiting.h")
    }
    assert users == {"cluster", "results_file.c"}
