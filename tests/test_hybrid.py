"""A model with a cache in only some layers: they keep their numbers, and every command measures them alone."""

import json
import re

import numpy as np
import oracle
import pytest
import tiny_models
from program import SMALL, SMALL_MSE, SMALL_PLAN, SMALL_WINDOW
from test_gradient import format_index
from tiny_models import HYBRID_CACHED_LAYERS as CACHED

IDS = tiny_models.tokenizer().encode(tiny_models.SAMPLE.read_text()).ids


def write_ids(kvcal, count=3 * SMALL_WINDOW):
    path = kvcal.folder / "random.txt"
    np.savetxt(path, np.random.default_rng(0).integers(tiny_models.VOCABULARY, size=count), "%d")
    return path


def assert_layers_keep_their_numbers(result):
    assert result.datasets["layers"].tolist() == CACHED
    assert result.datasets["plan/bits"].shape == (len(CACHED), 2, 2)
    assert [entry["layer"] for entry in result.json("plan")["layers"]] == CACHED
    assert [head["layer"] for head in result.json("summary")["heads"]][::2] == CACHED
    for name in ("sensitivity_map", "bit_allocation"):
        assert [int(layer) for layer in result.json(name)] == CACHED
    assert [int(layer) for layer in re.findall(r"^ +(\d+)  +\d", result.stdout, re.MULTILINE)] == CACHED
    assert {int(layer) for layer in re.findall(r"layer (\d+) head", result.stdout)} <= set(CACHED)


def test_calibrate_allocate_and_show(kvcal, hybrid):
    result = kvcal.job("--model", hybrid, *SMALL_PLAN, ranks=2)
    assert_layers_keep_their_numbers(result)
    assert result.arms["ref"]["bytes"] == len(CACHED) * 2 * 2 * 64 * 2 * SMALL_WINDOW
    assert kvcal.output("show", result.folder) in result.stdout
    again = kvcal.job("allocate", result.folder)
    assert_layers_keep_their_numbers(again)
    for name in ("plan.json", "plan.safetensors"):
        assert (again.folder / name).read_bytes() == (result.folder / name).read_bytes()


def test_squared_errors_of_samples_that_share_a_batch(kvcal, hybrid):
    result = kvcal.job(
        "--model",
        hybrid,
        *SMALL_MSE,
        "--fit-text",
        "builtin",
        "--rows",
        6,
        "--precision",
        "f32",
        "--tokens",
        write_ids(kvcal),
    )
    assert_layers_keep_their_numbers(result)
    rows = oracle.rows(tiny_models.tokenizer(), tiny_models.SAMPLE.read_text(), 6)
    assert result.datasets["sweep/mse"] == pytest.approx(oracle.head_mse(oracle.load(hybrid), rows), rel=0.01)


@pytest.mark.parametrize("layers", [4, 5], ids=["attention last", "DeltaNet last"])
@pytest.mark.release_only
def test_scored_rows_that_start_inside_a_chunk(kvcal, tmp_path, layers):
    folder = tiny_models.save(tmp_path / "model", **tiny_models.HYBRID | {"num_hidden_layers": layers})
    job = ["evaluate", "--model", folder, "--context", 700, "--scored", 600, "--spans", 1, "--precision", "f32"]
    stored = kvcal.job(*job, "--arms", "mm3").datasets
    model, windows = oracle.load(folder), stored["scores/tokens"].tolist()
    nll = oracle.scores(model, windows, 700, oracle.uniform("ref"))[1]
    assert stored["scores/nll"][0] == pytest.approx(nll, abs=1e-3)
    kl = oracle.scores(model, windows, 700, oracle.uniform("mm3"))[0]
    assert stored["scores/kl"][1].mean() == pytest.approx(kl.mean(), rel=0.02)


def test_exact_sweep_takes_true_layer_numbers(kvcal, hybrid):
    job = ["--model", hybrid, *SMALL_PLAN, "--formats", "mm3", "--bits", 6, "--recall", 0, "--fit-spans", 2]
    job += ["--sensitivity", "exact", "--layers"]
    stored = kvcal.job(*job, "2-4").datasets
    np.testing.assert_equal(stored["sweep/kl"][0], stored["sweep/kl_gradient"][0])
    third_split = oracle.windows(IDS, 6, SMALL_WINDOW, tiny_models.BOS)[5:]
    cache = oracle.cache_of(lambda layer, side, head: "mm3" if (layer, head, side) == (3, 1, 0) else "ref", 2)
    kl = oracle.scores(oracle.load(hybrid), third_split, 48, cache, 5)[0].mean()
    assert stored["sweep/kl"][1, 1, 0, format_index(stored, "mm3")] == pytest.approx(kl, rel=0.02)
    assert "only these layers have a KV cache: 1,3" in kvcal.refusal(*job, "1,2")


def test_a_plan_for_other_layers_is_refused(kvcal, hybrid, tmp_path):
    kinds = ["full_attention", "linear_attention", "linear_attention", "full_attention", "linear_attention"]
    other = tiny_models.save(tmp_path / "other", **tiny_models.HYBRID, layer_types=kinds)
    plan = kvcal.job("--model", other, *SMALL_MSE).folder
    assert "lacks layer 1" in kvcal.refusal("evaluate", "--model", hybrid, *SMALL, "--arms", f"plan:{plan}")


@pytest.mark.release_only
def test_memory_is_linear_in_the_context(kvcal, hybrid):
    def peak(context):
        job = ["evaluate", "--model", hybrid, "--tokens", write_ids(kvcal, 5000), "--spans", 1, "--allow-long"]
        folder = kvcal.job(*job, "--arms", "mm3", "--precision", "f32", "--context", context, "--scored", 16).folder
        return json.loads((folder / "results.jsonl").read_text().splitlines()[0])["peak_gib"]

    small, middle, large = peak(1024), peak(2048), peak(4096)
    assert large - middle == pytest.approx(2 * (middle - small), rel=1e-3)
