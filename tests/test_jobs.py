"""Flags, job files, and jobs that name the hub."""

import re

import pytest
import tiny_models
from conftest import ROOT
from hub_server import Hub, wikitext_archive
from program import SMALL, SMALL_MSE


def test_flags_override_a_job_whose_paths_start_from_its_folder(kvcal, own_llama, tmp_path):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs" / "text.txt").write_text(tiny_models.SAMPLE.read_text())
    job = "# mine\ncommand: evaluate\nmodel: ../model\ntext: text.txt\narms: [mm3, mm5]\nspans: 1\ncontext: 48\n"
    (tmp_path / "jobs" / "a.yaml").write_bytes((job + "allow_long: True\n").replace("\n", "\r\n").encode("utf-8-sig"))
    from_job = kvcal.job("jobs/a.yaml", "--spans=3", "--scored", 40)
    assert from_job.arms == kvcal.job("evaluate", "--model", own_llama, *SMALL, "--arms", "mm3,mm5").arms


def test_a_flag_replaces_the_option_that_it_stands_in_for(kvcal, llama, tmp_path):
    (tmp_path / "a.yaml").write_text("rows: 5\n")
    assert kvcal.job("a.yaml", "--model", llama, *SMALL_MSE, "--fit-spans", 2).json("summary")["fit_samples"] == 2


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["calibrat"], 'unknown command "calibrat" (did you mean "calibrate"?)'),
        (["--precision", "fp32"], 'did you mean "f32"?'),
        (["--bist", "4"], 'did you mean "bits"?'),
        (["-model", "a/b"], "with two dashes, as --model"),
        (["evaluate", "--arms", "mm3", "mm4"], 'unexpected argument "mm4"; put commas in a list'),
        (["evaluate", "--seed", "1"], "--seed has no effect on evaluate"),
        (["evaluate", "--scratch", "."], "evaluate takes no --scratch"),
        (["absent.yaml"], "cannot read absent.yaml"),
        (["--arms", "mm4"], "calibrate takes no --arms"),
        (["--spans", "0"], "a whole number from 1"),
        (["--spans", "99999999999999999999"], "a whole number from 1"),
        (["--bits", "4,5"], "a number from 0 up"),
        (["--max-kl", "nan"], "a number from 0 up"),
        (["--model", "--force"], "--model needs a value"),
        (["--device", "gpu"], "auto|cpu|cuda"),
        (["--rows", "3", "--fit-spans", "3"], "not both"),
        (["-x"], 'unknown option "-x"'),
        (["show"], "needs a result folder"),
        (["evaluate", "a.yaml", "b.yaml"], 'unexpected argument "b.yaml"'),
    ],
)
def test_bad_usage(kvcal, arguments, expected):
    assert expected in kvcal.refusal(*arguments)


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        ("spans: 1\ncontxt: 5\n", 'line 2: unknown option "contxt" (did you mean "context"?)'),
        ("spans: 1\nspans: 2\n", "line 2: spans is given twice"),
        ("\n\nspans: many\n", 'line 3: --spans is "many"'),
        ("model: 'open\n", "not valid YAML"),
        ("arms: " + "[" * 100_000, "a word, a number or a list"),
        ("- model\n", "one list of `option: value` lines"),
        ("spans: 1\n---\nspans: 2\n", "line 2: a second YAML document"),
        ("fit-spans: 1\nfit_spans: 2\n", "line 2: fit_spans is given twice"),
        ("model: [a/b, c/d]\n", "model takes one value, not a list"),
        ("out: ~\n", "out needs a value"),
        ("fit-text: null\n", "fit-text needs a value"),
        ('text: "a\\0b"\n', "text holds a NUL"),
        ("comand: evaluate\n", 'did you mean "command"?'),
        ("command: evalaute\n", 'did you mean "evaluate"?'),
        ("command: train\n", '"train" is not a command'),
        ("command: evaluate\nthreshold: 1\n", "evaluate takes no --threshold"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_job_files(kvcal, tmp_path, job, expected):
    (tmp_path / "a.yaml").write_text(job)
    assert expected in kvcal.refusal("a.yaml")


@pytest.mark.parametrize(
    ("flags", "meant"),
    [
        (["evaluate", "--arms", "q4g32_rot"], "q4_g32_rot"),
        (["evaluate", "--arms", "Q8_0"], "q8_0"),
        (["evaluate", "--arms", "mm4/kiwi2"], "kivi2"),
        (["evaluate", "--arms", "llamacpp:q4_0"], "llama.cpp"),
        (["evaluate", "--arms", "llama.cpp:iq4nl"], "iq4_nl"),
        (["evaluate", "--arms", "mm9"], None),
        (["calibrate", "--engine", "vlmm"], "vllm"),
        (["calibrate", "--engine", "ollama"], None),
        (["calibrate", "--formats", "fit4post"], "fit4_post"),
        (["weights", "--formats", "Q4KM"], "Q4_K_M"),
    ],
    ids=str,
)
def test_a_misspelt_name_gets_the_one_that_is_near(kvcal, llama, flags, meant):
    line = kvcal.refusal(*flags, "--model", llama, *SMALL)
    assert re.findall(r'did you mean "(.*?)"', line) == ([meant] if meant else [])


def test_a_flag_that_is_replaced_says_so(kvcal, llama):
    done = kvcal.run("tokenize", "--model", "absent", "--model", llama)
    assert (done.returncode, done.stderr) == (0, f"--model is given more than once; the last, {llama}, counts.\n")


def test_every_flag_is_in_the_manual(kvcal):
    flags = set(re.findall(r"^  (--[a-z-]+)", kvcal.output("--help"), re.MULTILINE))
    assert "--threshold" in flags and "--threshold" not in kvcal.output("evaluate", "--help")
    assert flags == set(re.findall(r"`(--[a-z-]+)", (ROOT / "docs" / "commands.md").read_text()))


@pytest.fixture
def hub(llama):
    with Hub() as server:
        server.publish("datasets/ggml-org/ci", wikitext_archive(tiny_models.SAMPLE.read_text()))
        server.commit = server.publish("mistralai/Mistral-7B-Instruct-v0.3", llama)
        yield server


def test_one_rank_downloads_each_file_once(kvcal, hub, tmp_path):
    result = kvcal.job(ROOT / "jobs" / "head-mse.yaml", *SMALL, ranks=3, env=hub.environment(tmp_path / "home"))
    assert sorted(hub.downloads()) == ["config.json", "model.safetensors", "tokenizer.json", "wikitext-2-raw-v1.zip"]
    assert result.json("summary")["fit_samples"] == 32
    assert f'model: "mistralai/Mistral-7B-Instruct-v0.3@{hub.commit}"' in (result.folder / "job.yaml").read_text()


def test_extract_joins_wikitext_as_rows(kvcal, hub, llama, tmp_path):
    job = ["extract", "--model", llama, "--text", "wikitext-2:test", "--length", 600, "--layers", 0, "--heads", 0]
    rows = tiny_models.SAMPLE.read_text().splitlines(keepends=True)
    expected = tiny_models.tokenizer().encode(" ".join(row for row in rows if row.strip())).ids[:600]
    assert kvcal.job(*job, env=hub.environment(tmp_path / "home")).datasets["tokens"].tolist() == expected


# test_luna.py runs the job whose model is one file.
@pytest.mark.parametrize(
    "job", sorted({*ROOT.glob("jobs/*.yaml")} - {ROOT / "jobs/luna.yaml"}), ids=lambda path: path.name
)
@pytest.mark.release_only
def test_shipped_jobs_run_offline_after_fetch(kvcal, hub, llama, tmp_path, job):
    env, model = hub.environment(tmp_path / "home"), re.search("^model: (.*)", job.read_text(), re.MULTILINE)[1]
    model, *revision = model.split("@")
    commit = hub.publish(model, llama, *revision)
    assert kvcal.output("fetch", job, env=env).strip().endswith(commit)
    hub.close()
    if "command: size" in job.read_text():
        assert kvcal.job(job, env=env | {"HF_HUB_OFFLINE": "1"}).json("size")["revision"] == commit
        return
    if "command: extract" in job.read_text():
        offline = kvcal.job(job, "--length", 200, env=env | {"HF_HUB_OFFLINE": "1"})
        assert f"model_id: {model}\n" in (offline.folder / "metadata.txt").read_text()
        assert offline.datasets["attention/weights"].shape == (3, 4, 200, 200)
        return
    small = ["--context", 200, "--scored", 40, "--spans", 1]
    arm, flags = ("d6_rot", []) if "command: evaluate" in job.read_text() else ("plan", ["--length", 400])
    offline = kvcal.job(job, *small, *flags, env=env | {"HF_HUB_OFFLINE": "1"})
    assert offline.json("summary")["model"] == model and offline.arms[arm]["mean_kl"] > 0
