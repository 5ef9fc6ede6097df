"""A tiny checkpoint in LUNA's layout, and the same weights as transformers' GPT-NeoX."""

import re

import tiny_models
import torch
from safetensors.torch import load_file

HEADS, POSITIONS = 4, 160
NAMES = {
    "gpt_neox.embed_in": "wte",
    "gpt_neox.final_layer_norm": "ln_f",
    "gpt_neox.layers": "blocks",
    "input_layernorm": "ln1",
    "post_attention_layernorm": "ln2",
    "attention.query_key_value": "attn.c_attn",
    "attention.dense": "attn.c_proj",
    "dense_h_to_4h": "fc",
    "dense_4h_to_h": "proj",
}


def save_twin(folder, width=128):
    shape = {"hidden_size": width, "intermediate_size": 4 * width, "max_position_embeddings": POSITIONS}
    return tiny_models.save(
        folder, "gpt_neox", torch.float32, use_parallel_residual=False, tie_word_embeddings=True, **shape
    )


def state_dict(twin):
    state = {}
    for name, tensor in load_file(twin / "model.safetensors").items():
        if "query_key_value" in name:
            tensor = tensor.unflatten(0, (HEADS, 3, -1)).transpose(0, 1).flatten(0, 2)
        state[re.sub("|".join(NAMES), lambda found: NAMES[found[0]], name)] = tensor
    state["lm_head.weight"] = state["wte.weight"]
    turning = state["wte.weight"].shape[1] // HEADS // 4
    frequencies = 1e4 ** -(torch.arange(0, turning, 2) / turning)
    angles = torch.outer(torch.arange(POSITIONS), frequencies).repeat(1, 2)
    for layer in range(tiny_models.SHAPE["num_hidden_layers"]):
        tables = {"inv_freq": frequencies, "cos_cached": angles.cos(), "sin_cached": angles.sin()}
        state |= {f"blocks.{layer}.attn.rotary.{name}": table for name, table in tables.items()}
    return state
