"""A result folder is repeated, printed again, and never lost."""

import os

import pytest
import tiny_models
from program import SMALL, SMALL_PLAN, Result, can_unshare


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "run.log"}


def test_a_finished_job_prints_its_result_again(kvcal, llama, tmp_path):
    first = kvcal.output("--model", llama, *SMALL_PLAN)
    (folder,) = (tmp_path / "results").iterdir()
    assert folder.name.startswith("calibrate-tiny-llama-")
    before = contents(folder)
    files = "bit_allocation.json job.yaml plan.json plan.safetensors report.html results.h5 sensitivity_map.json"
    files += " summary.json"
    assert sorted(before) == files.split()
    assert kvcal.output("--model", llama, *SMALL_PLAN, "--threads", 1, ranks=2) == first
    assert kvcal.output(folder / "job.yaml") == first
    assert first.startswith(kvcal.output("show", folder))
    assert contents(folder) == before


def test_the_saved_job_repeats_the_run_or_says_what_changed(kvcal, llama, tmp_path):
    text = tmp_path / 'a "text": #1.txt'
    text.write_text(tiny_models.SAMPLE.read_text())
    first = kvcal.job("evaluate", "--model", os.path.relpath(llama, tmp_path), *SMALL, "--text", text.name)
    assert kvcal.job(first.folder / "job.yaml").arms == first.arms
    text.write_text("Now different. " + text.read_text())
    assert "have changed" in kvcal.refusal(first.folder / "job.yaml")


def test_a_retrained_model_is_not_mistaken_for_the_old_one(kvcal, own_llama):
    def retrain(model):
        model.model.norm.weight *= 2

    before = kvcal.output("evaluate", "--model", own_llama, *SMALL).splitlines()
    tiny_models.save(own_llama, edit=retrain)
    after = kvcal.output("evaluate", "--model", own_llama, *SMALL).splitlines()
    assert before[-1] != after[-1] and before[1:-1] != after[1:-1]


def test_only_force_overwrites(kvcal, llama):
    folder = kvcal.job("--model", llama, *SMALL_PLAN).folder
    before, other = contents(folder), ["evaluate", "--model", llama, *SMALL]
    assert "pass --force" in kvcal.refusal(*other, "--out", folder)
    assert contents(folder) == before
    kvcal.job(*other, "--force", out=folder)
    assert sorted(contents(folder)) == ["job.yaml", "report.html", "results.h5", "results.jsonl", "summary.json"]


def test_a_users_own_job_file_is_not_overwritten(kvcal, llama, tmp_path):
    (tmp_path / "job.yaml").write_text("spans: 2\n")
    assert "holds the job.yaml" in kvcal.refusal("job.yaml", "--model", llama, "--out", ".")
    assert (tmp_path / "job.yaml").read_text() == "spans: 2\n"


@pytest.mark.parametrize("ranks", [None, 4])
@pytest.mark.release_only
def test_a_disk_without_room_for_the_results_loses_nothing(kvcal, llama, tmp_path, ranks):
    if not can_unshare("--mount"):
        pytest.skip("a small disk needs a mount namespace")
    earlier = kvcal.job("evaluate", "--model", llama, *SMALL).folder
    (tmp_path / "disk").mkdir()
    script = f'mount -t tmpfs -o size=560k none disk; cp {earlier}/* disk; "$@"; code=$?; cp -r disk after; exit $code'
    job = ["evaluate", "--model", llama, "--context", 400, "--spans", 16, "--precision", "f32", "--force"]
    done = kvcal.run(*job, "--out", "disk", ranks=ranks, prefix=["unshare", "-m", "sh", "-c", script, "sh"])
    assert done.returncode == 1
    assert "results.h5" in done.stderr and "KL from ref" in done.stdout
    after = tmp_path / "after"
    assert all((after / name).read_bytes() == content for name, content in contents(earlier).items())
    assert Result(after).arms == Result(earlier).arms
    assert "16 of 16 from the journal" in kvcal.job(*job, out=after).stderr
