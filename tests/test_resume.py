"""A job that is stopped at any point ends with the numbers of one that was not."""

import re
import shutil
from itertools import count, cycle
from signal import SIGINT, SIGKILL, SIGTERM, SIGUSR1

import pytest
import test_encoder_decoder
import tiny_models
from processes import records, wait_for
from program import SMALL, SMALL_MSE, SMALL_PLAN, Result, assert_same_folder, can_unshare

STOPPED = 75
TWO_WINDOWS = [*SMALL_PLAN, "--spans", 1, "--fit-spans", 2]
ARMS = ["evaluate", *SMALL, "--spans", 2, "--fit-length", 256, "--arms", "d5_rot,ref/mm3+recent4"]
EXTRACT = ["extract", "--length", 300, "--npz"]
WEIGHTS = ["weights", *SMALL, "--spans", 2, "--formats", "Q4_0", "--max-tokens", 2]
EXACT = [*TWO_WINDOWS, "--sensitivity", "exact", "--layers", "1-2", "--formats", "mm3,mm5", "--max-kl", 0.05]


def run_in_steps(kvcal, job, step=1, ranks=(None,), env=None):
    """Stops the job again and again, each time after `step` records. Gives the result and the number of stops."""
    folder = kvcal.folder / "stepped"
    for stops, rank_count, signal in zip(range(300), cycle(ranks), cycle([SIGUSR1, SIGTERM, SIGINT])):
        settings = kvcal.fault(step, signal) | (env or {})
        done = kvcal.run(*job, "--out", folder, "--save-every", 0, "--quiet", ranks=rank_count, env=settings)
        if done.returncode == 0:
            assert stops > 0
            return Result(folder), stops
        assert done.returncode == STOPPED, done.stderr
        assert re.fullmatch(rf"kvcal: .*stopped by {signal.name}; the same command resumes the job\n", done.stderr)
    pytest.fail("the job does not get on")


# The least stops count every layer of every pass, so a task that saves only its result would miss them.
@pytest.mark.parametrize(
    ("job", "least_stops"),
    [
        (ARMS, 2 + 2 * 3),
        (SMALL_MSE, 2 + 3 * 3),
        (EXTRACT, 3),
        pytest.param(TWO_WINDOWS, 2 * 5 + 2 * 3, marks=pytest.mark.release_only),
        pytest.param([*TWO_WINDOWS, "--save-samples"], 2 * 5 + 2 * 3, marks=pytest.mark.release_only),
        pytest.param(EXACT, 2 * 5 + 3 * 3, marks=pytest.mark.release_only),
        pytest.param(WEIGHTS, 2 * 2 * 3, marks=pytest.mark.release_only),
    ],
    ids=["evaluate", "mse", "extract", "calibrate", "samples", "exact", "weights"],
)
def test_a_job_can_stop_after_every_layer(kvcal, llama, job, least_stops):
    job = [*job, "--model", llama]
    result, stops = run_in_steps(kvcal, job)
    assert_same_folder(result, kvcal.job(*job))
    assert stops >= least_stops


@pytest.mark.parametrize("family", ["HYBRID_MOE", "DEEPSEEK", "ARCTIC", "GEMMA", "NEOX"])
@pytest.mark.release_only
def test_every_kind_of_layer_resumes(kvcal, tmp_path, family):
    model = tiny_models.save(tmp_path / "model", **getattr(tiny_models, family, {"family": "gpt_neox"}))
    job = ["--model", model, *TWO_WINDOWS, "--formats", "mm3,mm6", "--bits", 7, "--fit-spans", 1, "--recall", 0]
    assert_same_folder(run_in_steps(kvcal, job)[0], kvcal.job(*job))


@pytest.mark.parametrize("job", [ARMS, TWO_WINDOWS, EXTRACT], ids=lambda job: job[0])
@pytest.mark.release_only
def test_any_number_of_ranks_takes_over(kvcal, hybrid, job):
    job = [*job, "--model", hybrid]
    assert_same_folder(run_in_steps(kvcal, job, step=4, ranks=(3, None, 2, None))[0], kvcal.job(*job))


@pytest.mark.any_gpu
def test_a_gpu_resumes(kvcal, llama):
    job = ["--model", llama, *TWO_WINDOWS, "--formats", "mm3,mm6", "--bits", 7, "--recall", 0, "--device", "cuda"]
    result, _ = run_in_steps(kvcal, job, step=7, env=kvcal.gpu)
    assert_same_folder(result, kvcal.job(*job, env=kvcal.gpu))


def test_an_encoder_decoder_resumes_in_either_half(kvcal, tmp_path):
    job = [*EXTRACT, "--model", test_encoder_decoder.save(tmp_path / "model", **test_encoder_decoder.MODELS["switch"])]
    result, stops = run_in_steps(kvcal, job)
    assert_same_folder(result, kvcal.job(*job))
    assert stops == 4 + 2


@pytest.mark.parametrize("job", [ARMS, EXTRACT], ids=lambda job: job[0])
@pytest.mark.release_only
def test_a_kill_while_results_replace_others_loses_nothing(kvcal, llama, tmp_path, job):
    job = [*job, "--model", llama]
    whole, other = kvcal.job(*job), kvcal.job("--model", llama, *SMALL_MSE)
    for after in count(1):
        folder = shutil.copytree(other.folder, tmp_path / f"killed{after}")
        done = kvcal.run(*job, "--out", folder, "--force", env=kvcal.fault(after, SIGKILL))
        if done.returncode == 0:
            break
        if (folder / "run.journal/staged").exists():
            assert "finished before" in kvcal.job(*job, out=folder).stderr
            assert_same_folder(Result(folder), whole)
        else:
            assert Result(folder).arms == other.arms
    assert after > 4


def stop(kvcal, job, after, save_every=0):
    done = kvcal.run(*job, "--out", "out", "--save-every", save_every, env=kvcal.fault(after, SIGTERM))
    assert done.returncode == STOPPED, done.stderr
    return kvcal.folder / "out"


@pytest.mark.parametrize(
    ("job", "after"), [(ARMS, 14), (TWO_WINDOWS, 14), (EXTRACT, 2)], ids=["evaluate", "calibrate", "extract"]
)
@pytest.mark.release_only
def test_damaged_work_is_done_again(kvcal, llama, tmp_path, job, after):
    job = [*job, "--model", llama]
    whole, stopped = kvcal.job(*job), stop(kvcal, job, after)
    for number, path in enumerate([*records(stopped), *stopped.glob("*.partial")]):
        folder, content = shutil.copytree(stopped, tmp_path / f"damaged{number}"), bytearray(path.read_bytes())
        content[len(content) // 3] ^= 0x40
        is_cut = number % 2 or path.suffix == ".partial"
        (folder / path.relative_to(stopped)).write_bytes(content[: len(content) // 2] if is_cut else content)
        assert_same_folder(kvcal.job(*job, out=folder), whole)


def test_finished_work_is_not_done_again(kvcal, llama):
    job, sweep, arms = ["--model", llama, *SMALL_PLAN, "--precision", "f32"], 1, 4
    said = kvcal.job(*job, out=stop(kvcal, job, sweep + 2 * arms, save_every=120)).stderr
    assert "sweep: from the journal" in said and "2 of 3 from the journal" in said and "capture" not in said


def test_other_options_model_text_or_device_are_refused(kvcal, own_llama, tmp_path):
    text = shutil.copy(tiny_models.SAMPLE, tmp_path / "text.txt")
    job = ["evaluate", "--model", own_llama, "--text", text, *SMALL]
    folder = stop(kvcal, job, 4)
    before = {path: path.read_bytes() for path in records(folder)}
    assert "unfinished work" in kvcal.refusal(*job, "--out", folder, "--arms", "mm4")
    assert "from cpu (" in kvcal.refusal(*job, "--out", folder, env={"KVCAL_CPU_PATH": "portable"})
    text.write_text("Now different. " + text.read_text())
    assert "unfinished work" in kvcal.refusal(*job, "--out", folder)
    shutil.copy(tiny_models.SAMPLE, text)
    tiny_models.save(own_llama, edit=lambda model: model.model.norm.weight.mul_(2))
    assert "unfinished work" in kvcal.refusal(*job, "--out", folder)
    assert {path: path.read_bytes() for path in records(folder)} == before
    assert_same_folder(kvcal.job(*job, "--force", out=folder), kvcal.job(*job))


def test_force_keeps_the_jobs_own_work(kvcal, llama):
    job = ["evaluate", "--model", llama, *SMALL, "--precision", "f32", "--force"]
    assert "1 of 3 from the journal" in kvcal.job(*job, out=stop(kvcal, job, 3, save_every=120)).stderr


@pytest.mark.parametrize("sees_flock", [True, pytest.param(False, marks=pytest.mark.release_only)])
def test_a_running_job_keeps_others_out_and_a_dead_one_does_not(kvcal, llama, tmp_path, sees_flock):
    job, folder = ["evaluate", "--model", llama, *SMALL], tmp_path / "out"
    holder = kvcal.start(*job, "--out", folder, env=kvcal.fault(1, -1))
    try:
        wait_for(lambda: records(folder))
        elsewhere = {}
        if not sees_flock:  # as on another node, with locks that hold only within one
            if not can_unshare("--uts"):
                pytest.skip("another host name needs a namespace")
            (folder / "run.log").unlink()
            elsewhere = {"prefix": ["unshare", "--uts", "sh", "-c", 'hostname other; exec "$@"', "sh"]}
        assert "another job is writing" in kvcal.refusal(*job, "--out", folder, **elsewhere)
    finally:
        holder.kill()
        holder.communicate()
    assert_same_folder(kvcal.job(*job, out=folder, **elsewhere), kvcal.job(*job))
