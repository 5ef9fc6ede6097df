"""The backward pass against autograd, and prices and fitted formats against their definitions."""

import re

import numpy as np
import oracle
import oracle_gradient
import pytest
import tiny_models
import torch
from conftest import ROOT
from program import SMALL, SMALL_PLAN
from test_families import MODELS, YARN

FAMILIES = ["llama", "llama-biases-head-80", "yarn-rope", "mistral-window", "qwen3", "neox", "neox-sequential"]
FAMILIES += ["qwen3.5", "gemma3", "olmoe", "granite-moe", "qwen1.5-moe", "dbrx", "arctic"]
FAMILIES += ["mixtral", "qwen3-moe", "qwen3.5-moe"]
FAMILIES += ["deepseek", "deepseek-lite"]
CAPTURE = ["--fit-spans", 1, "--spans", 1, "--save-samples", "--formats", "mm3", "--bits", 16, "--precision", "f32"]


def format_index(stored, name):
    return [found.decode() for found in stored["sweep/formats"]].index(name)


def assert_gradients_match(result, folder, context, sinks, recent):
    stored = result.datasets
    x, far, every = oracle_gradient.capture(
        oracle.load(folder), stored["samples/tokens"][0].tolist(), 0, context, recent
    )
    for cell in np.ndindex(x.shape[:3]):
        positions = stored["samples/positions"][cell]
        held = positions[positions >= 0]
        if x[cell].isnan().all():  # latent attention has one key
            assert held.size == 0
            continue
        gradients = np.zeros(far.shape[3:])
        gradients[held] = stored["samples/gradients"][cell][: len(held)]
        expected = far[cell].numpy()
        assert held.min() >= sinks
        assert np.linalg.norm(gradients[sinks:] - expected[sinks:]) < 2e-4 * np.linalg.norm(expected[sinks:]), cell
        assert stored["samples/vectors"][cell][: len(held)] == pytest.approx(x[cell][held].numpy(), abs=1e-3)

    error = oracle.round_trip(x, "mm3") - x
    for path, gradient, first in (("sweep/kl", far, sinks), ("sweep/kl_all_reads", every, 0)):
        price = (gradient * error).sum(-1)[..., first:].square().sum(-1) / 2
        assert stored[path][..., format_index(stored, "mm3")] == pytest.approx(price.numpy(), rel=0.03, nan_ok=True)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.release_only
@pytest.mark.any_gpu
def test_gradients_match_autograd(kvcal, tmp_path, name):
    folder = tiny_models.save(tmp_path / name, **MODELS[name])
    job = ["--model", folder, *CAPTURE, "--sinks", 2, "--recent", 7]
    assert_gradients_match(kvcal.job(*job, "--context", 300, "--scored", 260), folder, 300, 2, 7)
    on_gpu = kvcal.job(*job, "--context", 20, "--scored", 17, "--recall", 0, "--device", "cuda", env=kvcal.gpu)
    assert_gradients_match(on_gpu, folder, 20, 2, 7)


@pytest.mark.parametrize("name", ["llama", "qwen3", "qwen3.5", "gemma3", "deepseek"])
def test_little_memory_changes_no_number(kvcal, tmp_path, name):
    job = ["--model", tiny_models.save(tmp_path / name, **MODELS[name]), *SMALL_PLAN]
    job += ["--precision", "f32", "--context", 600, "--spans", 1, "--fit-spans", 2]
    roomy = kvcal.job(*job)
    plan = roomy.json("summary")["memory_plans"]["f32"]
    job += ["--rank-memory", plan["weight_bytes"] + plan["activation_bytes"]]
    (tmp_path / "scratch").mkdir()
    for flags in ([], ["--scratch", "scratch"]):
        np.testing.assert_equal(kvcal.job(*job, *flags).datasets, roomy.datasets)
    assert list((tmp_path / "scratch").iterdir()) == []
    assert "layer inputs in absent" in kvcal.refusal(*job, "--scratch", "absent", code=1)


@pytest.mark.parametrize(
    ("settings", "formats"),
    [
        ({}, "fit"),
        ({"rope_parameters": YARN}, "fit3"),
        ({"family": "gpt_neox"}, "fit2,fit5_post,q4_g32,mm8"),
        (tiny_models.HYBRID, "fit3"),
        (tiny_models.GEMMA, "fit3"),
        # All layers are dense: other codes would flip other choices of experts.
        (tiny_models.DEEPSEEK | {"first_k_dense_replace": 3}, "fit3"),
    ],
    ids=["llama", "yarn", "mixed", "hybrid", "gemma", "latent"],
)
@pytest.mark.release_only
def test_a_plan_measures_as_its_files_say(kvcal, tmp_path, settings, formats):
    folder = tiny_models.save(tmp_path / "model", **settings)
    result = kvcal.job("--model", folder, *SMALL_PLAN, "--spans", 40, "--formats", formats, "--bits", 5.5)
    model, plan = oracle.load(folder), result.json("plan")
    with torch.no_grad():
        cache = oracle_gradient.plan_cache(model, result.folder, plan)
        kl = oracle.scores(model, result.datasets["scores/tokens"].tolist(), 48, cache, plan["recent"])[0]
    # The oracle's search is exact and kvcal's is nearly so, so some codes differ. One token can then
    # be a quarter of 8 spans' KL, so there are many.
    assert result.arms["plan"]["mean_kl"] == pytest.approx(kl.mean(), rel=0.15)

    saved = f"plan:{result.folder}"
    again = kvcal.job("evaluate", "--model", folder, *SMALL, "--spans", 40, "--arms", saved).arms[saved]
    assert [again[key] for key in ("mean_kl", "bits")] == [result.arms["plan"][key] for key in ("mean_kl", "bits")]


@pytest.mark.release_only
def test_prices_predict_the_measured_kl(kvcal, llama):
    job = ["--model", llama, "--context", 200, "--spans", 12, "--fit-spans", 24, "--recent", 8, "--bits", 6]
    arms = kvcal.job(*job).arms
    for name in ("plan", "q4_g32_rot", "q4_g32_rot+sinks4+recent8"):
        assert 1 / 1.5 < arms[name]["predicted_kl"] / arms[name]["mean_kl"] < 1.5, name


def test_fitted_prices_are_not_flattered_by_a_small_sample(kvcal, llama):
    arm = kvcal.job("--model", llama, *SMALL_PLAN, "--fit-spans", 1, "--spans", 16, "--bits", 6).arms["plan"]
    assert arm["predicted_kl"] > arm["mean_kl"] / 1.5


def test_an_idle_head_is_not_priced_at_nothing(kvcal, tmp_path):
    def silence(model):
        model.model.layers[1].self_attn.o_proj.weight[:, :64] = 0

    stored = kvcal.job("--model", tiny_models.save(tmp_path / "model", edit=silence), *SMALL_PLAN).datasets
    assert (stored["sweep/kl"][1, 0, :, format_index(stored, "mm2")] == 0).all()
    kl = stored["sweep/kl"][..., format_index(stored, "fit2")]
    assert kl[1, 0] == pytest.approx(np.median(kl, (0, 1)) / 11, rel=1e-4)


def test_exact_sweep_measures_each_cell(kvcal, llama):
    job = ["--model", llama, *SMALL_PLAN, "--formats", "mm3,fit3", "--bits", 6, "--recall", 0, "--fit-spans", 2]
    stored = kvcal.job(*job, "--sensitivity", "exact", "--layers", "0,2").datasets
    np.testing.assert_equal(stored["sweep/kl_gradient"], kvcal.job(*job).datasets["sweep/kl"])
    np.testing.assert_equal(stored["sweep/kl"][1], stored["sweep/kl_gradient"][1])
    ids = tiny_models.tokenizer().encode(tiny_models.SAMPLE.read_text()).ids
    third_split, model = oracle.windows(ids, 6, 89, tiny_models.BOS)[5:], oracle.load(llama)
    for cell in [(0, 0, 1), (0, 1, 0), (2, 1, 1)]:
        cache = oracle.cache_of(lambda layer, side, head, cell=cell: "mm3" if (layer, head, side) == cell else "ref", 2)
        kl = oracle.scores(model, third_split, 48, cache, 5)[0].mean()
        assert stored["sweep/kl"][cell][format_index(stored, "mm3")] == pytest.approx(kl, rel=0.02)


@pytest.mark.release_only
def test_planted_key_biases_are_named_and_survived(kvcal, tmp_path):
    def plant(model):
        for layer, head in ((0, 1), (2, 0)):
            model.model.layers[layer].self_attn.k_proj.bias[32 * head + 15] = 600

    def calibrate(name, edit):
        folder = tiny_models.save(tmp_path / name, "qwen2", edit=edit, rope_theta=1e6)
        return kvcal.job("--model", folder, "--context", 200, "--recent", 8)

    healthy, planted = calibrate("healthy", None), calibrate("planted", plant)
    assert set(re.findall(r"%  (layer .*)", planted.stdout)[:2]) == {"layer 0 head 1 keys", "layer 2 head 0 keys"}
    assert planted.arms["plan"]["mean_kl"] < 1.5 * healthy.arms["plan"]["mean_kl"]
    assert planted.arms["q4_g32_rot"]["mean_kl"] > 5 * planted.arms["plan"]["mean_kl"]


@pytest.mark.release_only
def test_the_manuals_example_prices_a_quantizer(kvcal, llama, monkeypatch):
    job = ["--model", llama, "--context", 200, "--fit-spans", 8, "--spans", 1, "--save-samples"]
    stored = kvcal.job(*job, out=kvcal.folder / "results" / "mine").datasets
    assert stored["samples/positions"].min() >= 4  # the samples are full, so they are a choice
    monkeypatch.chdir(kvcal.folder)
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs" / "method.md").read_text(), re.DOTALL)[1], names)
    assert names["kl"].sum() == pytest.approx(stored["sweep/kl"][..., format_index(stored, "mm4")].sum(), rel=0.05)


def test_recall_text_asks_for_what_it_said_long_before(kvcal, llama):
    job = ["--model", llama, "--context", 400, "--spans", 1, "--save-samples", "--formats", "mm2"]
    stored = kvcal.job(*job).datasets
    window = stored["recall/scores/tokens"][0].tolist()
    early, late = (tiny_models.tokenizer().decode(part) for part in (window[:450], window[450:-30]))
    values = re.findall(r'(?:"|is |=|and )([0-9a-f]{4,}|[A-Z]{3}-\d{3})\b', late)
    assert window[0] == tiny_models.BOS and len(values) >= 2 and all(value in early for value in values)
    assert window != stored["samples/tokens"][-1].tolist()
    assert window != kvcal.job(*job, "--seed", 1).datasets["recall/scores/tokens"][0].tolist()
