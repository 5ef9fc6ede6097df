"""Mixtures of experts: published layouts, whole jobs, and what must not change a number. test_families.py and
test_gradient.py compare their logits and gradients."""

import json
import re

import numpy as np
import oracle
import pytest
import tiny_models
import torch
from program import SMALL, SMALL_PLAN
from safetensors.torch import load_file, save_file
from test_bad_input import edit_config
from test_devices import AVX512, needs_x86
from test_families import EXPERT_MODELS, logits, some_ids

# One tensor of the experts in each family's published checkpoints.
PUBLISHED_NAMES = {
    "mixtral": "model.layers.0.block_sparse_moe.experts.5.w3.weight",
    "olmoe": "model.layers.0.mlp.experts.5.up_proj.weight",
    "granite-moe": "model.layers.0.block_sparse_moe.input_linear.weight",
    "qwen1.5-moe": "model.layers.0.mlp.experts.5.up_proj.weight",
    "qwen3-moe": "model.layers.1.mlp.experts.5.up_proj.weight",
    "qwen3.5-moe": "model.language_model.layers.0.mlp.experts.gate_up_proj",
    "dbrx": "transformer.blocks.0.ffn.experts.mlp.v1",
    "arctic": "model.layers.0.block_sparse_moe.experts.5.w3.weight",
}


def save(tmp_path, name, **changes):
    return tiny_models.save(tmp_path / name, **EXPERT_MODELS[name] | changes)


@pytest.mark.parametrize("name", PUBLISHED_NAMES)
@pytest.mark.release_only
def test_calibrate_and_evaluate(kvcal, tmp_path, name):
    folder = save(tmp_path, name)
    assert PUBLISHED_NAMES[name] in load_file(folder / "model.safetensors")
    result = kvcal.job("--model", folder, *SMALL_PLAN, "--bits", 6)
    assert 0 < result.arms["plan"]["mean_kl"] < result.arms["q4_g32_rot"]["mean_kl"]
    scored = kvcal.job("evaluate", "--model", folder, *SMALL, "--arms", "mm3", "--precision", "f32")
    kl = oracle.scores(oracle.load(folder), scored.datasets["scores/tokens"].tolist(), 48, oracle.uniform("mm3"))[0]
    assert scored.arms["mm3"]["mean_kl"] == pytest.approx(kl.mean(), rel=0.02)


@pytest.mark.parametrize("device", ["cuda", pytest.param("cpu", marks=needs_x86)])
@pytest.mark.release_only
@pytest.mark.any_gpu
def test_16_bit_gradients_agree_with_f32(kvcal, tmp_path, device):
    # With every expert chosen, rounding flips no choice.
    job = ["--model", save(tmp_path, "qwen1.5-moe", num_experts=3, num_experts_per_tok=3), "--recall", 0]
    job += ["--context", 20, "--scored", 17, "--recent", 5, "--spans", 1, "--fit-spans", 1]
    job += ["--formats", "mm3", "--bits", 16, "--save-samples"]
    exact = kvcal.job(*job, "--precision", "f32").datasets
    how, precision = ({"env": kvcal.gpu}, "f16") if device == "cuda" else (AVX512, "bf16")
    fast = kvcal.job(*job, "--device", device, "--precision", precision, **how).datasets
    wanted, got = (stored["samples/gradients"] for stored in (exact, fast))
    order = [np.argsort(stored["samples/positions"], -1)[..., None] for stored in (exact, fast)]
    gap = np.take_along_axis(wanted, order[0], -2) - np.take_along_axis(got, order[1], -2)
    assert np.linalg.norm(gap) < {"f16": 0.01, "bf16": 0.05}[precision] * np.linalg.norm(wanted)


def test_threads_and_chunks_change_no_number(kvcal, tmp_path):
    job = ["--model", save(tmp_path, "qwen1.5-moe"), *SMALL_PLAN, "--precision", "f32", "--formats", "mm3,mm5"]
    job += ["--context", 700, "--spans", 1, "--fit-spans", 1, "--recall", 0]
    roomy = kvcal.job(*job, "--threads", 2)
    plan = roomy.json("summary")["memory_plans"]["f32"]
    tight = kvcal.job(*job, "--threads", 1, "--rank-memory", plan["activation_bytes"] * 3 // 4)
    assert tight.json("summary")["memory_plans"]["f32"]["chunk_rows"] <= 128
    np.testing.assert_equal(tight.datasets, roomy.datasets)


def test_an_expert_may_get_every_token_or_none(kvcal, tmp_path):
    def blind(model):
        for layer in model.model.layers:
            layer.mlp.gate.weight.zero_()

    folder = save(tmp_path, "mixtral", edit=blind)
    first_two = save(tmp_path / "two", "mixtral", num_local_experts=2)
    tensors = load_file(folder / "model.safetensors")
    kept = {
        name: x[:2] if "gate" in name else x for name, x in tensors.items() if not re.search(r"experts\.[2-5]", name)
    }
    save_file(kept, first_two / "model.safetensors")
    ids = some_ids(600)
    with torch.no_grad():
        expected = oracle.load(first_two)(torch.tensor([ids])).logits[0]
    assert (logits(kvcal, folder, ids) - expected).abs().max() < 1e-3


def test_stacked_experts_equal_separate_ones(kvcal, tmp_path):
    separate, stacked = (save(tmp_path / str(flag), "qwen3.5-moe", stacked=flag) for flag in (False, True))
    assert "model.language_model.layers.0.mlp.experts.5.up_proj.weight" in load_file(separate / "model.safetensors")
    assert torch.equal(logits(kvcal, stacked, some_ids(40)), logits(kvcal, separate, some_ids(40)))


def test_published_configs_spell_keys_differently(kvcal, tmp_path):
    def published_dbrx(config):
        kept = {key: config[key] for key in ("model_type", "d_model", "n_heads", "n_layers", "vocab_size")}
        return kept | {"max_seq_len": 2048, "attn_config": config["attn_config"], "ffn_config": config["ffn_config"]}

    def published_qwen(config):
        return {key: value for key, value in config.items() if key != "num_local_experts"} | {"num_experts": 6}

    for name, respell in (("dbrx", published_dbrx), ("qwen3-moe", published_qwen)):
        path = save(tmp_path, name) / "config.json"
        expected = logits(kvcal, path.parent, some_ids(40))
        path.write_text(json.dumps(respell(json.loads(path.read_text()))))
        assert torch.equal(logits(kvcal, path.parent, some_ids(40)), expected), name


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.any_gpu
def test_a_router_that_is_not_finite_is_named(kvcal, tmp_path, device):
    def spoil(model):
        model.model.layers[1].mlp.gate.weight[3, 0] = torch.nan

    job = ["evaluate", "--model", save(tmp_path, "mixtral", edit=spoil), "--context", 8, "--spans", 1]
    job += ["--arms", "ref", "--precision", "f32", "--device", device]
    assert "layer 1" in kvcal.refusal(*job, code=1, env=kvcal.gpu)


DBRX_EXPERTS = EXPERT_MODELS["dbrx"]["ffn_config"]


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("mixtral", {"num_experts_per_tok": 7}, "num_experts_per_tok is 7, but must be a whole number from 1 to 6"),
        ("mixtral", {"num_local_experts": 0}, "num_local_experts is 0"),
        ("mixtral", {"num_local_experts": 5}, "gate.weight has shape [6, 128], but config.json implies [5, 128]"),
        ("granite-moe", {"intermediate_size": 64}, "input_linear.weight has shape [6, 144, 128]"),
        ("granite-moe", {"residual_multiplier": 0}, "residual_multiplier is 0"),
        ("qwen1.5-moe", {"moe_intermediate_size": 60}, "moe_intermediate_size must be a multiple of 8, not 60"),
        ("qwen1.5-moe", {"mlp_only_layers": []}, "no tensor model.layers.1.mlp.gate.weight"),
        ("qwen1.5-moe", {"use_sliding_window": True}, "use_sliding_window is true"),
        ("dbrx", {"ffn_config": DBRX_EXPERTS | {"moe_top_k": 9}}, "ffn_config.moe_top_k is 9"),
        ("dbrx", {"ffn_config": DBRX_EXPERTS | {"moe_normalize_expert_weights": 2}}, "expert_weights is 2"),
        ("arctic", {"parallel_attn_mlp_res": False}, "parallel_attn_mlp_res is false"),
    ],
)
def test_settings_that_would_run_wrongly_are_refused(kvcal, tmp_path, name, settings, expected):
    folder = save(tmp_path, name)
    edit_config(folder, **settings)
    assert expected in kvcal.refusal("evaluate", "--model", folder, *SMALL)
