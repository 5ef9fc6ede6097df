"""Logits against transformers, for every family and checkpoint form."""

import json
import os
import subprocess

import numpy as np
import oracle
import pytest
import tiny_models
import torch
from program import SMALL
from safetensors.torch import load_file, save_file
from test_bad_input import edit_config
from tiny_models import ARCTIC, DBRX, GEMMA, GRANITE, HYBRID, HYBRID_MOE, MIXTRAL, OLMOE, QWEN_EXPERTS, QWEN_MOE

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 1e4}
M_ROPE = {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_interleaved": True, "mrope_section": [3, 3, 2]}
MODELS = {
    "llama": {},
    "llama-fp32-sharded-tied": {"dtype": torch.float32, "shard_size": "300KB", "tie_word_embeddings": True},
    "llama-biases-head-80": {"attention_bias": True, "mlp_bias": True, "head_dim": 80, "dtype": torch.float16},
    "llama3-rope": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}},
    "linear-rope": {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 1e4}},
    "yarn-rope": {"rope_parameters": YARN},
    "yarn-tuned": {"rope_parameters": YARN | {"beta_fast": 16, "mscale": 1, "mscale_all_dim": 0.5, "truncate": False}},
    "mistral-window": {"family": "mistral", "sliding_window": 24},
    "mistral": {"family": "mistral", "sliding_window": None, "num_key_value_heads": 1},
    "qwen2": {"family": "qwen2", "sliding_window": 24, "tie_word_embeddings": True},
    "qwen2-window": {"family": "qwen2", "use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
    "qwen3": {"family": "qwen3", "head_dim": 64},
    "neox": {"family": "gpt_neox", "dtype": torch.float16},
    "neox-sequential": {"family": "gpt_neox", "use_parallel_residual": False, "hidden_act": "gelu_fast"},
    "qwen3.5": HYBRID,
    "qwen3.5-multimodal": HYBRID | {"multimodal": True, "tie_word_embeddings": True, "rope_parameters": M_ROPE},
    "gemma3": GEMMA,
    "gemma3-multimodal": GEMMA | {"multimodal": True, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
}
EXPERT_MODELS = {
    "mixtral": MIXTRAL,
    "olmoe": OLMOE,
    "granite-moe": GRANITE,
    "qwen1.5-moe": QWEN_MOE | {"mlp_only_layers": [1]},
    "qwen3-moe": QWEN_EXPERTS | {"family": "qwen3_moe", "norm_topk_prob": True, "decoder_sparse_step": 2},
    "qwen3.5-moe": HYBRID_MOE | {"multimodal": True},
    "dbrx": DBRX,
    "dbrx-raw-scores": DBRX
    | {"ffn_config": DBRX["ffn_config"] | {"moe_normalize_expert_weights": None}, "dtype": torch.float32},
    "arctic": ARCTIC,
    "arctic-top-1": ARCTIC | {"num_experts_per_tok": 1},
}
MODELS |= EXPERT_MODELS | {"deepseek": tiny_models.DEEPSEEK, "deepseek-lite": tiny_models.DEEPSEEK_LITE}

# Published config.json files spell these as transformers 4 did, or leave them out.
OLDER_CONFIGS = {
    "llama3": ("llama", {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", **LLAMA3}}),
    "linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
    "yarn": ("qwen2", {"rope_theta": 1e6, "rope_scaling": {"type": "yarn", "factor": 4.0}}),
    "window": ("qwen2", {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 2}),
    "neox": ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 500}),
    "defaults": ("mistral", {}),
}


def logits(kvcal, folder, ids, device="cpu", weights="native"):
    tokens = kvcal.folder / "ids.txt"
    tokens.write_text(" ".join(map(str, [*ids, 0])))
    command = [kvcal.build / "tool-logits", device, folder, tokens, weights]
    raw = subprocess.run(command, env=os.environ | kvcal.gpu, check=True, stdout=subprocess.PIPE).stdout
    return torch.tensor(np.frombuffer(raw, np.float32).reshape(len(ids), -1))


@torch.no_grad()
def logits_kl(kvcal, folder, ids, device="cpu"):
    expected = oracle.load(folder)(torch.tensor([ids])).logits[0]
    return oracle.kl(expected.double().log_softmax(-1), logits(kvcal, folder, ids, device).double().log_softmax(-1))


def some_ids(count):
    return np.random.default_rng(0).integers(tiny_models.VOCABULARY, size=count).tolist()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.any_gpu
def test_logits_match_transformers(kvcal, tmp_path, name):
    folder = tiny_models.save(tmp_path / name, **MODELS[name])
    assert logits_kl(kvcal, folder, some_ids(700)).max() < 1e-6
    assert logits_kl(kvcal, folder, some_ids(40), "cuda").max() < 1e-6


@pytest.mark.parametrize("name", OLDER_CONFIGS)
@pytest.mark.release_only
def test_older_configs_mean_the_same_as_to_transformers(kvcal, tmp_path, name):
    family, settings = OLDER_CONFIGS[name]
    path = tiny_models.save(tmp_path / name, family) / "config.json"
    kept = {*tiny_models.SHAPE, "model_type", "num_key_value_heads"}
    path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k in kept} | settings))
    assert logits_kl(kvcal, path.parent, some_ids(300)).max() < 1e-6


def test_gemma3_as_published_leans_on_defaults(kvcal, tmp_path):
    folder = tiny_models.save(tmp_path / "model", "gemma3_text", multimodal=True, num_hidden_layers=7)
    text = tiny_models.SHAPE | {"num_hidden_layers": 7, "num_key_value_heads": 2, "sliding_window": 24}
    text["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    config = {"model_type": "gemma3", "text_config": text, "vision_config": tiny_models.VISION["gemma3"]}
    (folder / "config.json").write_text(json.dumps(config))
    assert logits_kl(kvcal, folder, some_ids(100)).max() < 1e-6


def test_qwen3_5_as_published_has_more_keys_and_tensors(kvcal, tmp_path):
    folder = tiny_models.save(tmp_path / "model", **MODELS["qwen3.5-multimodal"])
    expected = logits(kvcal, folder, some_ids(40))
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= {"attn_output_gate": True, "mlp_only_layers": [], "mtp_num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = load_file(folder / "model.safetensors") | {"mtp.layers.0.input_layernorm.weight": torch.ones(128)}
    assert {name.split(".layers.")[0] for name in tensors if ".layers." in name} == {"model.language_model", "mtp"}
    wide = {name: x.float() for name, x in tensors.items() if name.endswith(("A_log", "linear_attn.norm.weight"))}
    save_file(tensors | wide, folder / "model.safetensors")
    assert torch.equal(logits(kvcal, folder, some_ids(40)), expected)


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("qwen3.5", {"layer_types": ["linear_attention"] * 5}, "no layer has full attention"),
        ("qwen3.5", {"layer_types": ["full_attention", "mamba"]}, 'layer 1 has the unsupported type "mamba"'),
        ("qwen3.5", {"layer_types": ["full_attention"]}, "no type for layer 1"),
        ("qwen3.5", {"linear_num_key_heads": 4}, "6 linear value heads cannot share 4 key heads"),
        ("qwen3.5", {"linear_key_head_dim": 256}, "linear_key_head_dim is 256"),
        ("qwen3.5", {"linear_conv_kernel_dim": 3}, "conv1d.weight has shape [240, 1, 4]"),
        ("qwen3.5", {"output_gate_type": "sigmoid"}, 'output_gate_type is "sigmoid"'),
        ("qwen3.5", {"model_type": "qwen3_5"}, "text_config is missing"),
        ("qwen3.5", {"model_type": "qwen3_next"}, 'unknown model family "qwen3_next"'),
        ("gemma3", {"final_logit_softcapping": 30}, "final_logit_softcapping is 30"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention is true"),
    ],
)
def test_variants_that_would_run_wrongly_are_refused(kvcal, tmp_path, name, settings, expected):
    folder = tiny_models.save(tmp_path / "model", **MODELS[name])
    edit_config(folder, **settings)
    assert expected in kvcal.refusal("evaluate", "--model", folder, *SMALL)


@pytest.mark.release_only
def test_rope_scaling_flag_equals_the_configured_scaling(kvcal, llama, tmp_path):
    configured = tiny_models.save(tmp_path / "yarn", rope_parameters={"rope_type": "yarn", "factor": 2.0})
    job = ["evaluate", "--arms", "ref", "--spans", 1, "--context", 2100, "--scored", 16]
    expected = kvcal.job(*job, "--model", configured).arms
    assert kvcal.job(*job, "--model", llama, "--rope-scaling", "yarn:2").arms == expected
    assert kvcal.job(*job, "--model", llama, "--allow-long").arms != expected
    assert "2116 positions, but the model was trained for 2048" in kvcal.refusal(*job, "--model", llama)
