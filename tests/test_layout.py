"""The direction of includes, whose order is that of the table in docs/architecture.md."""

import re
from graphlib import TopologicalSorter

from conftest import ROOT

TOP_DOWN = re.findall(r"^\| `([\w/]+)/` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
SOURCES = {
    str(path.relative_to(ROOT)): path.read_text()
    for folder in ("src", "kernels", "include")
    for path in (ROOT / folder).rglob("*")
    if path.suffix in (".c", ".h", ".cu", ".cuh")
}
NAMED = {source: re.findall(r'^\s*#\s*include\s*["<]([^">]+)', text, re.MULTILINE) for source, text in SOURCES.items()}
INCLUDED = {
    source: [path for name in names for path in (name, f"src/{name}") if path in SOURCES]
    for source, names in NAMED.items()
}


def folder_of(source):
    return next((folder for folder in TOP_DOWN if source.startswith(f"{folder}/")), None)


def test_the_table_has_every_folder():
    assert {folder_of(source) or source for source in SOURCES} == {*TOP_DOWN, "src/main.c", "src/manual_page.c"}


def test_our_headers_are_named_by_their_whole_path():
    """Or the other tests would not see them."""
    for source, text in SOURCES.items():
        assert len(re.findall(r"^\s*#\s*include\s*[^<\s]", text, re.MULTILINE)) == len(INCLUDED[source]), source


def test_folders_include_only_those_below():
    upwards = [
        (source, header)
        for source, headers in INCLUDED.items()
        for header in headers
        if folder_of(source) and TOP_DOWN.index(folder_of(header)) < TOP_DOWN.index(folder_of(source))
    ]
    assert upwards == []


def test_back_ends_do_not_know_each_other_and_the_maths_knows_none():
    for source, headers in INCLUDED.items():
        for header in headers:
            if header.startswith("kernels/cuda/"):
                assert source.startswith("kernels/cuda/"), source
            if source.startswith("kernels/cuda/"):
                assert not header.startswith(("kernels/cpu/", "kernels/check/")), source
            if source.startswith("kernels/math/"):
                assert header.startswith(("kernels/math/", "src/base/", "include/")), source


def test_every_header_is_used_and_none_includes_itself():
    used = {header for headers in INCLUDED.values() for header in headers}
    assert {source for source in SOURCES if source.endswith("h")} == used
    TopologicalSorter(INCLUDED).prepare()


def test_mpi_stays_in_cluster_and_the_hdf5_writer():
    def has_mpi(source):
        return {"mpi.h", "hdf5.h"} & {*NAMED[source]} or any(map(has_mpi, INCLUDED[source]))

    outside = [source for source in SOURCES if folder_of(source) != "src/cluster" and has_mpi(source)]
    assert outside == ["src/output/results_file.c"]
