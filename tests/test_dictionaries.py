"""Formats whose scales are fitted on text that is not scored."""

import format_rules
import numpy as np
import oracle
import pytest
import tiny_models
import torch
from program import SMALL, SMALL_WINDOW
from safetensors.torch import load_file

TEXT = tiny_models.SAMPLE.read_text()
ARMS = ["d5_rot", "d6_rot", "d5_norot", "d6_norot", "fp8"]


def saved(result):
    return load_file(result.folder / "dictionaries.safetensors")


@torch.no_grad()
def fitted(model, ids, name):
    layers = model.base_model(torch.tensor([[tiny_models.BOS, *ids[1:]]]), use_cache=True).past_key_values.layers
    return {
        f"{name.removesuffix('_norot')}.layers.{number}.{side}": format_rules.fit(x, name)
        for number, layer in enumerate(layers)
        for side, x in zip("kv", (layer.keys, layer.values), strict=True)
    }


def assert_close(found, expected):
    """A scale on the edge between two f16 values may fall either way, and k-means then ends a little elsewhere."""
    errors = torch.cat([(found[key] / expected[key] - 1).abs() for key in expected])
    assert (errors < 1e-5).float().mean() > 0.8
    assert errors.max() < 0.02


def test_dictionaries_and_scores_match_transformers(kvcal, llama):
    job = ["evaluate", "--model", llama, *SMALL, "--precision", "f32", "--fit-length", 600, "--arms"]
    result = kvcal.job(*job, ",".join([*ARMS, "s3_g32_rot"]))
    model, ids, found = oracle.load(llama), tiny_models.tokenizer().encode(TEXT).ids, saved(result)
    expected = {}
    for name in ARMS:
        expected |= fitted(model, ids[3 * SMALL_WINDOW :][:600], name)
    assert found.keys() == expected.keys()
    assert_close(found, expected)

    windows = oracle.windows(ids, 3, SMALL_WINDOW, tiny_models.BOS)
    for index, name in enumerate([*ARMS, "s3_g32_rot"], 1):
        kl = oracle.scores(model, windows, 48, format_rules.cache_of([name] * 2, scales=found))[0]
        assert np.median(abs(result.datasets["scores/kl"][index] - kl)) < 0.01 * kl.mean(), name
    assert [result.arms[name]["bits"] for name in ARMS] == pytest.approx([3.15625, 3.1875] * 2 + [8], abs=0.002)
    assert [result.arms[name]["fixed_bytes"] for name in ARMS] == [3 * 2 * 64, 3 * 2 * 128] * 2 + [3 * 2 * 4]


def test_a_dictionary_depends_on_neither_company_nor_ranks(kvcal, llama):
    job = ["evaluate", "--model", llama, *SMALL, "--arms"]
    alone = kvcal.job(*job, "ref/d6_rot", "--threads", 1)
    among = kvcal.job(*job, "d5_rot,d6,ref/d6_rot,mm4", "--threads", 2, ranks=2)
    assert len(saved(alone)) == 3
    assert all(torch.equal(scales, saved(among)[key]) for key, scales in saved(alone).items())
    assert alone.json("summary")["fit_tokens"] == 2048
    assert "not 8192, as the model was trained for no more" in alone.stderr


def test_the_fit_text_is_never_scored(kvcal, llama, tmp_path):
    model, ids = oracle.load(llama), tiny_models.tokenizer().encode(TEXT).ids
    job = ["evaluate", "--model", llama, "--context", 48, "--scored", 40, "--precision", "f32", "--arms", "d5"]
    between = kvcal.job(*job, "--fit-length", 300, "--span-ends", "900,200,400")
    assert_close(saved(between), fitted(model, ids[400:700], "d5"))

    (tmp_path / "other").write_text(TEXT[9000:11000])
    other = kvcal.job(*job, "--fit-text", "other")
    assert_close(saved(other), fitted(model, tiny_models.tokenizer().encode(TEXT[9000:11000]).ids, "d5"))

    for ends in ("89", "1000", "2040,9000"):
        assert "is also in the scored windows" in kvcal.refusal(*job, "--fit-text", "builtin", "--span-ends", ends)


def test_text_to_fit_on_is_needed_only_by_such_arms(kvcal, llama, tmp_path):
    (tmp_path / "ids").write_text(" ".join(map(str, range(3 * SMALL_WINDOW + 7))))
    job = ["evaluate", "--model", llama, *SMALL, "--tokens", "ids", "--arms"]
    assert not (kvcal.job(*job, "s3_g32").folder / "dictionaries.safetensors").exists()
    assert "to fit d5_rot on: 256 tokens needed, 7 found outside the scored windows" in kvcal.refusal(*job, "d5_rot")
    assert "a plan cannot have d6" in kvcal.refusal("--model", llama, "--formats", "mm4,d6")
