"""Adding arms to a finished run of evaluate."""

import json
import re

import numpy as np
import pytest
import tiny_models
from program import SMALL, SMALL_PLAN, Result


def rows_of(result, arm):
    return [row for row in result.rows if row["arm"] == arm]


def default_job(kvcal, *job):
    done = kvcal.run(*job)
    assert done.returncode == 0, done.stderr
    return Result(kvcal.folder / re.search("Results: (.*)", done.stdout)[1], done.stdout, done.stderr)


@pytest.mark.parametrize("ranks", [None, 2])
def test_an_added_arm_extends_the_folder(kvcal, llama, tmp_path, ranks):
    job = ["evaluate", "--model", llama, *SMALL, "--arms"]
    before = rows_of(kvcal.job(*job, "mm3,d5_rot", out=tmp_path / "out"), "d5_rot")
    # mm8 is near the rounding floor of any 16-bit type.
    extended = kvcal.job(*job, "mm8,d5_rot,d6_norot,mm3", out=tmp_path / "out", ranks=ranks)
    assert "The rows of 3 of 5 arms are taken from" in extended.stderr
    assert rows_of(extended, "d5_rot") == before  # even wall_s, so it did not run again
    fresh = kvcal.job(*job, "mm8,d5_rot,d6_norot,mm3")
    np.testing.assert_equal(extended.datasets, fresh.datasets)
    assert extended.arms == fresh.arms
    for name in ("job.yaml", "dictionaries.safetensors"):
        assert (extended.folder / name).read_bytes() == (fresh.folder / name).read_bytes()


def test_default_folders_lend_rows_and_stay(kvcal, llama):
    job = ["evaluate", "--model", llama, *SMALL, "--arms"]
    first, second = default_job(kvcal, *job, "mm3,mm2"), default_job(kvcal, *job, "mm4")
    both = default_job(kvcal, *job, "mm4,mm3")
    assert len({first.folder, second.folder, both.folder}) == 3
    assert (rows_of(both, "mm3"), rows_of(both, "mm4")) == (rows_of(first, "mm3"), rows_of(second, "mm4"))
    assert "spans:" not in both.stderr
    assert "taken from" not in default_job(kvcal, *job, "mm4,mm3", "--force").stderr

    (first.folder / "results.h5").write_text("damaged")
    again = default_job(kvcal, *job, "mm2")
    assert "No rows are taken" in again.stderr and again.arms["mm2"] == first.arms["mm2"]


def test_rows_of_another_set_up_are_not_taken(kvcal, tmp_path):
    model = tiny_models.save(tmp_path / "model")
    job = ["evaluate", "--model", model, *SMALL, "--arms", "mm3"]
    default_job(kvcal, *job)
    (tmp_path / "text").write_text(tiny_models.SAMPLE.read_text()[5000:])
    default_job(kvcal, *job, "--text", "text")
    (tmp_path / "text").write_text(tiny_models.SAMPLE.read_text()[9000:])
    for change in (["--text", "text"], ["--weights", "nf4"], ["--scored", 30], ["--rope-scaling", "linear:2"]):
        assert "taken from" not in default_job(kvcal, *job, *change).stderr
    tiny_models.save(model, edit=lambda changed: changed.lm_head.weight.mul_(2))
    assert "taken from" not in default_job(kvcal, *job).stderr


def test_nothing_in_a_folder_is_lost(kvcal, llama, tmp_path):
    out = tmp_path / "out"
    kvcal.job("--model", llama, *SMALL_PLAN, out=tmp_path / "plan")
    job = ["evaluate", "--model", llama, *SMALL, "--out", out, "--arms"]
    kvcal.output(*job, "d5,plan:plan")
    stored = {path.name: path.read_bytes() for path in out.iterdir() if path.name != "run.log"}

    assert "also holds the arm plan:plan, which would be lost" in kvcal.refusal(*job, "d5,mm4")
    assert "an arm d5 with another plan or other scales" in kvcal.refusal(*job, "d5,plan:plan", "--fit-length", 300)
    elsewhere = {"KVCAL_CPU_PATH": "plain"}
    assert ", not cpu (plain)" in kvcal.refusal(*job, "d5,plan:plan,mm4", env=elsewhere)
    kvcal.job("--model", llama, *SMALL_PLAN, "--bits", 3.5, "--force", out=tmp_path / "plan")
    assert "an arm plan:plan with another plan" in kvcal.refusal(*job, "d5,plan:plan,mm4")
    assert stored == {name: (out / name).read_bytes() for name in stored}
    assert json.loads(stored["summary.json"])["arm_hashes"].keys() == {"ref", "d5", "plan:plan"}
