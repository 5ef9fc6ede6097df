"""Result folders as earlier versions wrote them. stored/version-1/ is a calibration of `model`, and never changes."""

import json
import shutil

import numpy as np
import pytest
import tiny_models
import torch
from conftest import ROOT
from program import Result
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM

STORED = Result(ROOT / "tests/stored/version-1")
SHAPE = {"num_hidden_layers": 2, "hidden_size": 64, "head_dim": 32, "num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_models.save(tmp_path_factory.mktemp("stored") / "tiny", **SHAPE)


def test_show_prints_every_arm(kvcal):
    lines = [line.split() for line in kvcal.output("show", STORED.folder).splitlines()]
    for name, arm in STORED.arms.items():
        assert [name, f"{arm['bits']:.2f}", f"{arm['mean_kl']:.3g}"] in [line[:3] for line in lines]


def test_allocate_finds_its_plan_its_tables_and_the_engines_settings_again(kvcal):
    again = kvcal.job("allocate", STORED.folder, "--bits", STORED.json("summary")["budget"]["bits"])
    for name in ("plan", "bit_allocation", "sensitivity_map"):
        assert again.json(name) | {"format_version": 1} == STORED.json(name) | {"format_version": 1}
    np.testing.assert_equal(*(load_file(result.folder / "plan.safetensors") for result in (again, STORED)))
    assert again.arms["plan"]["predicted_kl"] == pytest.approx(STORED.arms["plan"]["predicted_kl"])
    now, then = (
        {
            row["setting"]: row["predicted_kl"]
            for engine in result.json("summary")["engines"]
            for row in engine["settings"]
        }
        for result in (again, STORED)
    )
    shared = now.keys() & then.keys()
    assert len(shared) > 10 and {name: now[name] for name in shared} == pytest.approx(
        {name: then[name] for name in shared}
    )


def test_export_gives_its_flags_and_scales(kvcal, model, tmp_path):
    summary = STORED.json("summary")
    (engine,) = [engine for engine in summary["engines"] if engine["engine"] == "llama.cpp"]
    (flags,) = [row["flags"] for row in engine["settings"] if row.get("recommended")]
    assert kvcal.output("export", STORED.folder, "--engine", "llama.cpp", "--quiet").strip() == flags
    kvcal.output("export", STORED.folder, "--engine", "vllm", "--model", model, "--out", "overlay")
    scales = load_file(tmp_path / "overlay/kv-scales.safetensors")
    for layer in summary["fp8_scales"]["layer"]["layers"]:
        assert scales[f"model.layers.{layer['layer']}.self_attn.k_scale"] == layer["k"][0]


def test_its_plan_still_has_its_size_and_kl(kvcal, model, tmp_path):
    windows, arm = STORED.datasets["scores/tokens"], f"plan:{STORED.folder}"
    (tmp_path / "ids").write_text(" ".join(map(str, windows.flat)))
    scored = STORED.arms["plan"]["scored"]
    job = ["--model", model, "--tokens", "ids", "--spans", len(windows), "--precision", "f32", "--arms", arm]
    now = kvcal.job("evaluate", *job, "--context", windows.shape[1] - scored - 1, "--scored", scored).arms[arm]
    assert now["bytes"] == STORED.arms["plan"]["bytes"]
    assert now["mean_kl"] == pytest.approx(STORED.arms["plan"]["mean_kl"], rel=0.1)


@pytest.fixture
def newer(tmp_path):
    folder = shutil.copytree(STORED.folder, tmp_path / "newer")
    for name in ("summary", "plan"):
        (folder / f"{name}.json").write_text(json.dumps(STORED.json(name) | {"format_version": 2}))
    return folder


REFUSAL = "has format version 2, and this kvcal reads up to 1; upgrade kvcal"


def test_every_reader_refuses_a_newer_version_by_name(kvcal, model, newer):
    for command in (["show"], ["allocate"], ["export", "--engine", "llama.cpp"]):
        assert f"{newer}/summary.json {REFUSAL}" in kvcal.refusal(*command, newer)
    for command in (["evaluate", "--arms"], ["size", "--arms"], ["generate", "--prompt", "A", "--arm"]):
        assert f"{newer}/plan.json {REFUSAL}" in kvcal.refusal(*command, f"plan:{newer}", "--model", model)


@pytest.mark.release_only
def test_libkvcal_opens_version_1_and_refuses_a_newer_one(build, model, newer, monkeypatch):
    monkeypatch.setenv("KVCAL_LIBRARY", str(build / "libkvcal.so"))
    import kvcal

    loaded = AutoModelForCausalLM.from_pretrained(model)
    cache = kvcal.Cache(loaded, f"plan:{STORED.folder}")
    with torch.no_grad():
        loaded(torch.arange(20)[None], cache=cache)
    assert cache.nbytes > 0
    with pytest.raises(ValueError, match=REFUSAL):
        kvcal.Cache(loaded, f"plan:{newer}")
