"""The memory plan, and what runs really take."""

import re
import sys

import numpy as np
import pytest
import tiny_models
import torch
from program import SMALL_PLAN

ARMS = ["--arms", "mm3,q4_g32_rot+recent8,ref/mm2,q3_g32"]
# Without huge pages, which add 10 to 20 MiB of untouched heap by chance.
PEAK_KIB = """import ctypes, resource, subprocess, sys
PR_SET_THP_DISABLE = 41
ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def plan_of(result):
    return result.json("summary")["memory_plans"]["f32"]


def peak_of(result):
    return max(row["peak_gib"] for row in result.rows) * 2**30


def write_ids(path, count, vocabulary):
    path.write_text(" ".join(map(str, np.random.default_rng(0).integers(vocabulary, size=count))))
    return path


@pytest.mark.parametrize("settings", [{}, tiny_models.HYBRID], ids=["llama", "hybrid"])
def test_less_memory_changes_the_plan_and_no_number(kvcal, tmp_path, settings):
    model = tiny_models.save(tmp_path / "model", **settings, intermediate_size=512)
    job = ["evaluate", "--model", model, "--context", 1500, "--scored", 40, "--spans", 1, "--precision", "f32", *ARMS]
    roomy = kvcal.job(*job)
    assert re.search(r"Memory plan in f32, .* \(all\), .* \(5 of 5 arms together, chunks of \d+ rows\)", roomy.stderr)
    assert roomy.stderr.index("Memory plan") < roomy.stderr.index("spans")
    plans, result = [plan_of(roomy)], roomy
    while plans[-1]["chunk_rows"] > 64:
        memory = plans[-1]["weight_bytes"] + plans[-1]["activation_bytes"]
        assert peak_of(result) == pytest.approx(memory, rel=0.03)
        done = kvcal.run(*job, "--rank-memory", memory, "--out", "less", "--force")
        if done.returncode != 0:
            assert "even one layer and one arm at a time" in done.stderr
            break
        result = type(roomy)(tmp_path / "less")
        assert peak_of(result) <= memory
        np.testing.assert_equal(result.datasets, roomy.datasets)
        plans.append(plan_of(result))
    ways = {(plan["resident"], plan["reads_ahead"]) for plan in plans if plan["arms_together"] < 5}
    assert ways == {(True, True), (False, True), (False, False)}
    assert plans[-1]["chunk_rows"] < plans[0]["chunk_rows"]


@pytest.mark.parametrize("command", [["evaluate"], ["calibrate", "--length", 2000]], ids=["evaluate", "calibrate"])
def test_what_cannot_fit_is_refused_before_any_pass(kvcal, llama, tmp_path, command):
    context = ["--context", 1959] if command == ["evaluate"] else []
    line = kvcal.refusal(*command, "--model", llama, *SMALL_PLAN[4:], *context, "--rank-memory", "3MiB", "--out", "out")
    assert re.search(r"windows of 2000 tokens do not fit in \w+: .* a rank has 3.0.MiB", line)
    assert "task" not in (tmp_path / "out" / "run.log").read_text()


def test_the_plan_fits_a_small_gpu(kvcal, llama):
    job = ["evaluate", "--model", llama, "--context", 300, "--scored", 200, "--spans", 1, "--device", "cuda"]
    job += ["--arms", "mm3", "--precision", "f16"]
    roomy = kvcal.job(*job, env=kvcal.emulated_gpu)
    # The device's own buffers take 48 MiB.
    small = kvcal.job(*job, env=kvcal.emulated_gpu | {"KVCAL_EMULATED_MIB": "58"})
    assert small.json("summary")["memory_plans"]["f16"]["chunk_rows"] < 200
    np.testing.assert_equal(small.datasets, roomy.datasets)


def test_auto_refuses_at_once_what_it_could_not_measure_again_in_f32(kvcal, llama):
    job = ["evaluate", "--model", llama, "--context", 2000, "--scored", 8, "--spans", 1, "--device", "cuda"]
    refusal = kvcal.refusal(*job, "--rank-memory", "1MiB", env=kvcal.emulated_gpu)
    weights_kib, activations_mib = map(
        float, re.search(r"in f16: .* ([\d.]+).KiB of .* ([\d.]+).MiB of act", refusal).groups()
    )
    line = kvcal.refusal(
        *job, "--rank-memory", f"{1.1 * (weights_kib / 1024 + activations_mib)}MiB", env=kvcal.emulated_gpu
    )
    assert "do not fit in f32" in line and line.endswith("pass --precision f16")


def resident_bytes(kvcal, tmp_path, model, vocabulary, context, scored):
    """Of the whole process, as the kernel counts them, and the result."""
    ids = write_ids(tmp_path / "ids", context + scored + 1, vocabulary)
    job = ["evaluate", "--model", model, "--tokens", ids, "--context", context, "--scored", scored, "--spans", 1]
    result = kvcal.job(*job, "--arms", "mm4", "--precision", "f32", prefix=[sys.executable, "-c", PEAK_KIB])
    return int(result.stdout.split()[-1]) << 10, result


NARROW = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "max_position_embeddings": 1 << 17}


@pytest.mark.release_only
def test_memory_grows_linearly_with_context(kvcal, tmp_path):
    model = tiny_models.save(tmp_path / "model", **NARROW | {"hidden_size": 128})
    runs = [resident_bytes(kvcal, tmp_path, model, 1000, context, 64) for context in (16384, 32768, 65536)]
    (short, middle, long), peaks = [run[0] for run in runs], [peak_of(run[1]) for run in runs]
    assert long - middle == pytest.approx(2 * (middle - short), rel=0.1)
    assert long - short == pytest.approx(peaks[2] - peaks[0], rel=0.2)


@pytest.mark.release_only
def test_logits_of_2_to_the_32_values_take_no_memory(kvcal, tmp_path):
    beyond_weights, scored = [], 1 << 14
    for vocabulary in (1 << 11, 1 << 18):
        folder = tiny_models.save(tmp_path / f"model{vocabulary}", **NARROW, vocab_size=vocabulary)
        resident, result = resident_bytes(kvcal, tmp_path, folder, vocabulary, 1, scored)
        beyond_weights.append(resident - plan_of(result)["weight_bytes"])
    assert scored * vocabulary == 2**32
    assert abs(beyond_weights[1] - beyond_weights[0]) < 16 << 20

    # The last rows lie past any 32-bit offset into the logits.
    model = tiny_models.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    window = torch.tensor(result.datasets["scores/tokens"]).long()
    with torch.no_grad():
        logits = model(window[:, :-1], logits_to_keep=32).logits[0]
    expected = torch.nn.functional.cross_entropy(logits, window[0, -32:], reduction="none")
    np.testing.assert_allclose(result.datasets["scores/nll"][0, 0, -32:], expected, atol=2e-3)
