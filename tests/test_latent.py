"""Latent attention, whose cells are a rotary key and the parts of a latent. test_families.py, test_gradient.py and
test_extract.py compare its logits, gradients, fitted formats and matrices."""

import json
import re
import shutil

import format_rules
import h5py
import numpy as np
import oracle
import pytest
import tiny_models
import torch
from program import SMALL, SMALL_MSE, SMALL_PLAN, SMALL_WINDOW
from safetensors.torch import load_file
from test_bad_input import edit_config
from test_devices import AVX512, needs_x86
from test_families import logits, some_ids
from test_gradient import format_index

LAYERS, PARTS = 3, 8
ENTRIES = ["rotary_key", *(f"latent_{part}" for part in range(PARTS))]
IDS = tiny_models.tokenizer().encode(tiny_models.SAMPLE.read_text()).ids
# Rounding then flips no choice of experts.
EVERY_EXPERT = {"n_routed_experts": 2}


@pytest.fixture(scope="module")
def lite(tmp_path_factory):
    return tiny_models.save(tmp_path_factory.mktemp("models") / "lite", **tiny_models.DEEPSEEK_LITE | EVERY_EXPERT)


@pytest.fixture(scope="module")
def grouped(tmp_path_factory):
    return tiny_models.save(tmp_path_factory.mktemp("models") / "grouped", **tiny_models.DEEPSEEK)


def as_published(folder, tmp_path, scales, **settings):
    """A copy whose config.json has the older spelling of RoPE, and no head_dim."""
    folder = shutil.copytree(folder, tmp_path / "published", dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    config = {key: config[key] for key in config.keys() - {"rope_parameters", "head_dim", "qk_head_dim", "mlp_bias"}}
    scaling = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 64, "beta_fast": 32, "beta_slow": 1}
    config |= {"rope_theta": 10000, "rope_scaling": scaling | scales, "moe_layer_freq": 1, "scoring_func": "softmax"}
    (folder / "config.json").write_text(json.dumps(config | settings))
    return folder


def cells_of(stored):
    """From [layer, part, side, ...] to [layer, cell, ...], in the order of ENTRIES."""
    return np.concatenate([stored[:, :1, 0], stored[:, :, 1]], 1)


def map_values(result, name):
    found = result.json(name)
    assert list(found) == ["0", "1", "2"] and all(sorted(layer) == sorted(ENTRIES) for layer in found.values())
    return [[layer[entry] for entry in ENTRIES] for layer in found.values()]


def test_tensors_have_their_published_names(grouped):
    names = {name.removeprefix("model.layers.1.") for name in load_file(grouped / "model.safetensors")}
    assert {"mlp.experts.5.up_proj.weight", "mlp.shared_experts.up_proj.weight", "self_attn.q_b_proj.weight"} <= names


# DeepSeek's code gives an absent mscale the value 1, and mscale_all_dim 0; transformers then overlooks both.
@pytest.mark.parametrize("scales", [{"mscale_all_dim": 0.5}, {"mscale": 0.7}, {}], ids=str)
@torch.no_grad()
def test_absent_yarn_scales_are_as_in_the_published_code(kvcal, grouped, tmp_path, scales):
    model = oracle.load(as_published(grouped, tmp_path, {"mscale": 1, "mscale_all_dim": 1e-12} | scales))
    expected = model(torch.tensor([some_ids(100)])).logits[0]
    assert (logits(kvcal, as_published(grouped, tmp_path, scales), some_ids(100)) - expected).abs().max() < 2e-3


@torch.no_grad()
def test_renormalized_scores_are_not_scaled_as_in_the_published_code(kvcal, grouped, tmp_path):
    folder = as_published(grouped, tmp_path, {}, norm_topk_prob=True)
    model = oracle.load(folder)
    for layer in model.model.layers[1:]:
        layer.mlp.gate.register_forward_hook(lambda _, __, out: (out[0], out[1] / out[1].sum(-1, True), out[2]))
    expected = model(torch.tensor([some_ids(100)])).logits[0]
    assert (logits(kvcal, folder, some_ids(100)) - expected).abs().max() < 2e-3


@pytest.mark.release_only
def test_arms_round_the_rotary_key_and_the_latent(kvcal, lite):
    # Each arm's formats, sinks and recent window, and the bytes of a token's 64 + 512 values outside those.
    arms = {
        "mm3": (["mm3"] * 2, 0, 0, 9 * 28),
        "q4_g32_rot/ref": (["q4_g32_rot", "ref"], 0, 0, 36 + 1024),
        "ref/mm2+sinks2+recent5": (["ref", "mm2"], 2, 5, 128 + 8 * 20),
        "mm2/mm4+recent9": (["mm2", "mm4"], 0, 9, 20 + 8 * 36),
        "kivi2": (["kivi2"] * 2, 0, 32, None),
        "d6_rot": (["d6_rot"] * 2, 0, 0, None),
        "fp8": (["fp8"] * 2, 0, 0, 576),
        "llama.cpp:q4_0": (["q4_0"] * 2, 0, 0, 18 * 18),
        "vllm:fp8": (["e4m3"] * 2, 0, 0, 576),
    }
    job = ["evaluate", "--model", lite, *SMALL, "--precision", "f32", "--fit-length", 300, "--arms"]
    result = kvcal.job(*job, ",".join([*arms, "vllm:int8_per_token_head", "exllamav3:4"]))
    assert list(result.arms) == ["ref", *arms]
    assert "kvcal does not simulate vllm's int8_per_token_head for latent attention" in result.stdout
    assert (result.arms["ref"]["bits"], result.arms["ref"]["bytes"]) == (16, LAYERS * SMALL_WINDOW * 576 * 2)
    model, stored = oracle.load(lite), result.datasets
    scales = load_file(result.folder / "dictionaries.safetensors")
    for index, (name, (formats, sinks, recent, token_bytes)) in enumerate(arms.items(), 1):
        cache = format_rules.cache_of(formats, sinks, scales)
        kl = oracle.scores(model, stored["scores/tokens"].tolist(), 48, cache, recent)[0]
        assert np.median(abs(stored["scores/kl"][index] - kl)) < 0.01 * kl.mean(), name
        if token_bytes:
            held = (sinks + recent) * 1152 + (SMALL_WINDOW - sinks - recent) * token_bytes
            assert result.arms[name]["bytes"] == LAYERS * held, name
            assert result.arms[name]["bits"] == pytest.approx(8 * held / (SMALL_WINDOW * 576)), name
    assert result.arms["d6_rot"]["fixed_bytes"] == LAYERS * 2 * 128

    def check_scale(x, layer, side):
        assert scales[f"fp8.layers.{layer}.{'kv'[side]}"] == pytest.approx(format_rules.fit(x, "fp8"), rel=1e-4)
        return x, x

    with torch.no_grad():
        oracle.logits_with_cache(model, [tiny_models.BOS, *IDS[3 * SMALL_WINDOW :][1:300]], check_scale)
    assert "one type for both the rotary key and the latent" in kvcal.refusal(*job, "llama.cpp:q8_0/q4_0")


def test_calibrate_allocate_and_show(kvcal, lite, llama):
    result = kvcal.job("--model", lite, *SMALL_PLAN, "--fit-spans", 12, "--bits", 5.4, ranks=2)
    plan, rival = result.arms["plan"], result.arms["q4_g32_rot+sinks2+recent5"]
    assert plan["bits"] <= rival["bits"] and plan["mean_kl"] < rival["mean_kl"]
    assert "a rotary key of 64 and a latent of 512" in result.stderr

    saved, stored = result.json("plan"), result.datasets
    bits = [[int(name[3]) for name in layer["k"] + layer["v"]] for layer in saved["layers"]]
    assert (saved["head_size"], saved["latent_parts"], result.json("summary")["latent_parts"]) == (64, PARTS, PARTS)
    assert bits == cells_of(stored["plan/bits"]).tolist() == map_values(result, "bit_allocation")
    assert bits == [list(map(int, row.split())) for row in re.findall(r"^ +\d((?: +\d){9})$", result.stdout, re.M)]
    assert plan["bytes"] == sum(7 * 128 + (SMALL_WINDOW - 7) * (8 * width + 2) for width in np.ravel(bits))
    assert len(re.findall(r"%  layer \d (rotary key|latent part \d)$", result.stdout, re.M)) == 5
    assert (stored["plan/bits"][:, 1:, 0] == 0).all() and np.isnan(stored["sweep/kl"][:, 1:, 0]).all()
    assert (cells_of(stored["sweep/kl"]) > 0).all()
    with h5py.File(result.folder / "results.h5") as file:
        assert [dimension.label for dimension in file["plan/bits"].dims] == ["layer", "part", "side"]

    assert kvcal.output("show", result.folder) in result.stdout
    again = kvcal.job("allocate", result.folder, "--bits", 5.4)
    for name in ("plan.json", "plan.safetensors", "bit_allocation.json", "sensitivity_map.json"):
        assert (again.folder / name).read_bytes() == (result.folder / name).read_bytes()
    refusal = kvcal.refusal("evaluate", "--model", llama, *SMALL, "--arms", f"plan:{result.folder}")
    assert "the plan caches a latent of 512 values, the model of 0" in refusal


def test_squared_errors_decide_each_cell_alone(kvcal, lite):
    rows = oracle.rows(tiny_models.tokenizer(), tiny_models.SAMPLE.read_text(), 4)
    expected = oracle.head_mse(oracle.load(lite), rows)
    at_4_bits = cells_of(expected)[..., 1]
    threshold = np.sort(at_4_bits, None)[12:14].mean()
    np.savetxt(kvcal.folder / "ids", some_ids(3 * SMALL_WINDOW), "%d")
    job = ["--model", lite, *SMALL_MSE, "--fit-text", "builtin", "--rows", 4, "--tokens", "ids"]
    result = kvcal.job(*job, "--precision", "f32", "--threshold", threshold)
    assert result.datasets["sweep/mse"] == pytest.approx(expected, rel=0.01, nan_ok=True)
    found = np.array([[cell["4bit"] for cell in layer] for layer in map_values(result, "sensitivity_map")])
    assert found == pytest.approx(at_4_bits, rel=0.01)
    assert map_values(result, "bit_allocation") == np.where(found < threshold, 4, 8).tolist()
    assert f"Cells by width: {(found < threshold).sum()} at 4 bits" in result.stdout


@pytest.mark.release_only
def test_exact_sweep_measures_each_cell(kvcal, lite):
    job = ["--model", lite, *SMALL_PLAN, "--formats", "mm3", "--bits", 6, "--recall", 0, "--fit-spans", 2]
    stored = kvcal.job(*job, "--sensitivity", "exact", "--layers", 1).datasets
    third_split, model = oracle.windows(IDS, 6, SMALL_WINDOW, tiny_models.BOS)[5:], oracle.load(lite)
    for cell in [(1, 0, 0), (1, 0, 1), (1, 7, 1)]:
        cache = oracle.cache_of(lambda layer, side, head, cell=cell: "mm3" if (layer, head, side) == cell else "ref", 2)
        kl = oracle.scores(model, third_split, 48, cache, 5)[0].mean()
        assert stored["sweep/kl"][cell][format_index(stored, "mm3")] == pytest.approx(kl, rel=0.02)


@pytest.mark.release_only
def test_scored_rows_that_start_inside_a_chunk(kvcal, lite):
    job = ["evaluate", "--model", lite, "--context", 700, "--scored", 600, "--spans", 1, "--precision", "f32"]
    stored = kvcal.job(*job, "--arms", "mm3+recent9").datasets
    kl = oracle.scores(oracle.load(lite), stored["scores/tokens"].tolist(), 700, oracle.uniform("mm3"), 9)[0]
    assert stored["scores/kl"][1].mean() == pytest.approx(kl.mean(), rel=0.02)


@pytest.mark.parametrize("device", ["cuda", pytest.param("cpu", marks=needs_x86)])
@pytest.mark.release_only
@pytest.mark.any_gpu
def test_16_bit_operands_agree_with_f32(kvcal, tmp_path, device):
    settings = tiny_models.DEEPSEEK_LITE | EVERY_EXPERT | {"q_lora_rank": 72, "num_hidden_layers": 2}
    job = ["--model", tiny_models.save(tmp_path / "model", **settings), "--context", 20, "--scored", 17, "--recent", 5]
    job += ["--recall", 0, "--spans", 1, "--fit-spans", 1, "--formats", "mm3", "--bits", 16, "--save-samples"]
    exact = kvcal.job(*job, "--precision", "f32")
    how, precision = ({"env": kvcal.gpu}, "f16") if device == "cuda" else (AVX512, "bf16")
    fast = kvcal.job(*job, "--device", device, "--precision", precision, **how)
    wanted, got = (
        np.take_along_axis(stored["samples/gradients"], np.argsort(stored["samples/positions"], -1)[..., None], -2)
        for stored in (exact.datasets, fast.datasets)
    )
    assert np.linalg.norm(wanted - got) < {"f16": 0.01, "bf16": 0.1}[precision] * np.linalg.norm(wanted)
    assert fast.arms["plan"]["mean_kl"] == pytest.approx(exact.arms["plan"]["mean_kl"], rel=0.25)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"kv_lora_rank": 80}, "kv_lora_rank must be a multiple of 32, not 80"),
        ({"kv_lora_rank": 64}, "kv_a_proj_with_mqa.weight has shape [128, 128], but config.json implies [96, 128]"),
        ({"qk_rope_head_dim": 0}, "qk_rope_head_dim is 0"),
        ({"qk_nope_head_dim": 232}, "qk_nope_head_dim is 232, but must be a whole number from 8 to 224"),
        ({"v_head_dim": 56}, "v_head_dim is 56, but must be a whole number from 8 to 48"),
        ({"q_lora_rank": None}, "no tensor model.layers.0.self_attn.q_proj.weight"),
        ({"attention_bias": True}, "attention_bias is true"),
        ({"topk_method": "noaux_tc"}, 'topk_method is "noaux_tc"'),
        ({"scoring_func": "sigmoid"}, 'scoring_func is "sigmoid"'),
        ({"moe_layer_freq": 2}, "moe_layer_freq is 2"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "mscale": "1"}}, 'mscale is "1"'),
    ],
)
def test_settings_that_would_run_wrongly_are_refused(kvcal, grouped, tmp_path, settings, expected):
    folder = shutil.copytree(grouped, tmp_path / "model")
    edit_config(folder, **settings)
    assert expected in kvcal.refusal("evaluate", "--model", folder, *SMALL)
