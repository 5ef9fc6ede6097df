"""The manual's commands and Python examples run, on tiny models from a mock hub, and its links and paths hold."""

import json
import os
import re
import shlex
import shutil
from contextlib import chdir

import luna
import pytest
import test_encoder_decoder
import tiny_models
import torch
from conftest import ROOT
from hub_server import Hub, wikitext_archive
from program import MPIRUN, run, write_script
from transformers import AutoModelForCausalLM

pytestmark = pytest.mark.release_only

PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("[dr]*/README.md")])
}

# A command that matches is not run, for the reason given.
NOT_RUN = {
    r"\./bootstrap\.sh": "it starts this suite; test_bootstrap.py runs it on stand-ins",
    r"^(conda|module|(sudo )?apt-get) ": "it changes the machine, or needs a cluster",
    r"^pip install|build-library|pkg-config|PKG_CONFIG_PATH": "it compiles the library again, as test_library.py does",
    r"^cpack ": "test_install.py makes both packages",
    r"^nvcc ": "it needs the CUDA toolkit",
    r"^llama-": "it needs llama.cpp; test_engines.py and test_gguf.py run that",
    r"bench/|-m bench |^perf |tool-": "a benchmark",
    r"tests/|pytest": "a test",
    r"^export HF_HOME": "it names a folder of the reader's",
    r"selftest": "test_devices.py runs it on every device",
    r"\[COMMAND\]": "a synopsis",
}

# The program, with a job's sizes cut down: a later flag overrides an earlier one, and a job file.
SHRUNK = """#!/usr/bin/env bash
command=calibrate arguments=()
[[ ${1:-} != *.yaml ]] || command=$(sed -n 's/^command: //p' "$1")
[[ ${1:--} == -* || $1 == *.yaml ]] || command=$1
while (($#)); do
    case $1 in
    --span-ends) shift ;;
    --layers | --heads) arguments+=("$1" 0) && shift ;;
    --length) arguments+=("$1" 500) && shift ;;
    --fit-spans) arguments+=("$1" 3) && shift ;;
    *) arguments+=("$1") ;;
    esac
    shift
done
! grep -qs ^length: -- "${arguments[@]:0:2}" /dev/null || arguments+=(--length 500)
! grep -qs ^fit-spans: -- "${arguments[@]:0:2}" /dev/null || arguments+=(--fit-spans 3)
case $command in
calibrate) arguments+=(--context 400 --scored 40 --spans 1) ;;
evaluate) arguments+=(--context 64 --scored 40 --spans 1) ;;
weights) arguments+=(--context 64 --spans 1 --max-tokens 4) ;;
esac
exec "$PROGRAM" "${arguments[@]}"
"""
# test_slurm.py has the real ones.
LAUNCHERS = {
    "mpirun": f'shift 2; exec {shlex.join([shutil.which("mpirun") or "mpirun", *MPIRUN[1:]])} -np 2 "$@"',
    "sbatch": 'while [ "${1#--}" != "$1" ]; do shift; done\n'
    'SCRIPT=$1 SLURM_SUBMIT_DIR=$PWD SLURM_JOB_ID=1 KVCAL=kvcal-mpi exec "$@"',
    "squeue": 'echo "$SCRIPT"',
    "srun": 'shift 2; exec "$@"',
}
# Folders that a page takes for granted.
EARLIER_PLANS = r"results/calibrate-\S+-1a2b3c4d|my-plan"

BLOCK = re.compile(
    r"^```(?P<language>\w*)\n(?P<fenced>(?:.*\n)*?)```$"
    r"|(?<=\n\n)(?P<indented>(?:    .*\n)+)"
    r"|`(?P<inline>kvcal-mpi [^`]+)`",
    re.MULTILINE,
)


def steps(page):
    """(language, text) of each command and example, in order."""
    for block in BLOCK.finditer(PAGES[page]):
        if block["language"] == "python":
            yield "python", block["fenced"]
        elif block["language"] in (None, "", "sh"):
            lines = (block["fenced"] or block["indented"] or block["inline"]).replace("\\\n", "").splitlines()
            yield from (("sh", line.strip()) for line in lines)


def is_run(language, text):
    return language == "python" or not any(re.search(pattern, text) for pattern in NOT_RUN)


class Reader:
    """Has the checkout, a hub with a tiny model under every name, and the files that the pages speak of."""

    def __init__(self, hub, build, folder):
        self.build, self.programs = build, folder / "bin"
        shape = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64, "head_dim": 64}
        self.model = tiny_models.save(folder / "model", num_attention_heads=2, num_key_value_heads=1, **shape)
        self.latest = folder / "latest.pt"
        torch.save(luna.state_dict(luna.save_twin(folder / "twin")), self.latest)
        jobs = "".join(job.read_text() for job in ROOT.glob("jobs/*.yaml"))
        for name in re.findall(r"(?:model:?|tokenizer:) (\w[\w-]*/[\w.@-]+)", jobs + "".join(PAGES.values())):
            repository, *commit = name.split("@")
            hub.publish(repository, self.model, *commit)
        granite = tiny_models.save(folder / "granite", **tiny_models.GRANITE, num_hidden_layers=6)
        hub.publish("ibm-granite/granite-3.1-1b-a400m-instruct", granite)
        hub.publish(
            "google/switch-base-8",
            test_encoder_decoder.save(folder / "switch", **test_encoder_decoder.MODELS["switch"]),
        )
        hub.publish("datasets/ggml-org/ci", wikitext_archive(tiny_models.SAMPLE.read_text()))
        for name, text in (LAUNCHERS | {"kvcal-mpi": SHRUNK}).items():
            write_script(self.programs / name, text)
        self.env = hub.environment(folder / "home") | {
            "PATH": f"{self.programs}:{os.environ['PATH']}",
            "PROGRAM": str(build / "kvcal-mpi"),
            "CUDA_VISIBLE_DEVICES": "",
        }
        self.plan = folder / "plan"
        self.type(f"kvcal-mpi --out {self.plan} && kvcal-mpi fetch {ROOT}/jobs/mistral-7b.yaml", folder)

    def type(self, command, folder):
        run("bash", "-ec", command, cwd=folder, env=self.env | {"HOME": str(folder)})

    def furnish(self, folder, page):
        (folder / "results").mkdir()
        (folder / "build").mkdir()
        links = {name: ROOT / name for name in ("jobs", "slurm", "include", "examples", "results/examples")}
        links |= {"my-model": self.model, "MODEL": self.model, "latest.pt": self.latest}
        links |= {
            "build/kvcal-mpi": self.programs / "kvcal-mpi",
            "build/cmake_install.cmake": self.build / "cmake_install.cmake",
        }
        links |= dict.fromkeys(re.findall(EARLIER_PLANS, PAGES[page].replace('"', " ")), self.plan)
        for name, target in links.items():
            (folder / name).symlink_to(target)
        text = tiny_models.SAMPLE.read_text()
        names = set(re.findall(r"[\w/*.]+\.(?:txt|raw|jsonl)\b|TEXT", " ".join(step for _, step in steps(page))))
        for number, name in enumerate(sorted(names)):
            path, part = folder / name.replace("*", "one"), text[number * 10000 :][:10000]
            path.parent.mkdir(exist_ok=True)
            path.write_text(json.dumps({"text": part}) if path.suffix == ".jsonl" else part)
        (folder / "FILE").write_text("Once upon a time\n")


@pytest.fixture(scope="module")
def reader(build, tmp_path_factory):
    with Hub() as hub:
        yield Reader(hub, build, tmp_path_factory.mktemp("reader"))


@pytest.mark.parametrize("page", [page for page in PAGES if any(is_run(*step) for step in steps(page))])
def test_a_pages_commands_and_examples_run(reader, page, tmp_path, monkeypatch):
    reader.furnish(tmp_path, page)
    monkeypatch.setenv("KVCAL_LIBRARY", str(reader.build / "libkvcal.so"))
    model = AutoModelForCausalLM.from_pretrained(reader.model)
    given = {"model": model, "inputs": {"input_ids": torch.tensor([[0, 5, 6]]), "max_new_tokens": 2}}
    for language, text in filter(lambda step: is_run(*step), steps(page)):
        print(text)
        if language == "sh":
            reader.type(text, tmp_path)
        else:
            with chdir(tmp_path):
                exec(text, given)


def test_every_reason_not_to_run_a_command_is_needed():
    commands = [text for page in PAGES for language, text in steps(page) if language == "sh"]
    assert [pattern for pattern in NOT_RUN if not any(re.search(pattern, text) for text in commands)] == []


def prose(page):
    return re.sub(r"^```\w*\n(.*\n)*?```$|^    .*", "", PAGES[page], flags=re.MULTILINE)


def links(page):
    for target, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (os.path.normpath(os.path.join(os.path.dirname(page), target)) if target else page), anchor


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_and_anchors_exist():
    broken = [
        (page, target, anchor)
        for page in PAGES
        for target, anchor in links(page)
        if not (ROOT / target).exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_files_that_the_manual_names_exist():
    named = re.findall(
        r"(?<![\w/.-])(?:src|kernels|tests|bench|jobs|slurm|examples)/[\w/.*-]*[\w*]",
        "".join(map(PAGES.get, sorted(PAGES.keys() - {"results/README.md"}))),
    )
    assert len(named) > 50 and [name for name in named if not any(ROOT.glob(name))] == []


def test_the_readme_lists_every_page_and_the_studies_every_job():
    assert {page for page in PAGES if page.startswith("docs/")} <= {target for target, _ in links("README.md")}
    assert set(re.findall(r"`(\S+\.yaml)`", PAGES["docs/studies.md"])) == {job.name for job in ROOT.glob("jobs/*")}


def test_the_example_family_is_the_real_one():
    (example,) = re.findall(r"```c\n(.*?)```", PAGES["docs/extending.md"], re.DOTALL)
    assert "".join(example.split()) in "".join((ROOT / "src/model/family.c").read_text().split())
