"""Tiny checkpoints with seeded random weights, saved by transformers in each family's published layout."""

from functools import cache
from pathlib import Path

import arctic  # noqa: F401
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

SAMPLE = Path(__file__).resolve().parent.parent / "data" / "sample.txt"
VOCABULARY = 1603  # more than one tile of the output projection, and no multiple of anything
BOS = 0
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 200,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
}

# Settings for `save`. The hybrid has a cache in layers 1 and 3, and a DeltaNet before, between and after them.
HYBRID_CACHED_LAYERS = [1, 3]
HYBRID = {
    "family": "qwen3_5_text",
    "num_hidden_layers": 5,
    "full_attention_interval": 2,
    "head_dim": 64,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
GEMMA = {
    "family": "gemma3_text",
    "head_dim": 64,
    "query_pre_attn_scalar": 48,
    "sliding_window": 24,
    "sliding_window_pattern": 2,
}
# Six experts are no multiple of anything, and a token takes two or three.
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2}
LOCAL_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 72}
QWEN_EXPERTS = EXPERTS | {"moe_intermediate_size": 56}
MIXTRAL = LOCAL_EXPERTS | {"family": "mixtral"}
OLMOE = EXPERTS | {"family": "olmoe", "num_experts_per_tok": 3, "intermediate_size": 72, "clip_qkv": 2.5}
GRANITE = LOCAL_EXPERTS | {
    "family": "granitemoe",
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.22,
    "logits_scaling": 0.6,
    "rms_norm_eps": 0.01,
}
QWEN_MOE = QWEN_EXPERTS | {"family": "qwen2_moe", "shared_expert_intermediate_size": 104}
HYBRID_MOE = HYBRID | QWEN_MOE | {"family": "qwen3_5_moe_text", "stacked": True}
DBRX = {
    "family": "dbrx",
    "d_model": 128,
    "attn_config": {"kv_n_heads": 2, "clip_qkv": 2.5, "rope_theta": 5e5},
    "ffn_config": {"ffn_hidden_size": 72, "moe_num_experts": 6, "moe_top_k": 2},
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e5},
}
ARCTIC = LOCAL_EXPERTS | {"family": "arctic", "moe_layer_frequency": 1, "parallel_attn_mlp_res": True}
# The first has a query LoRA, groups of experts, and no size twice. The second has the published sizes of a head.
DEEPSEEK_YARN = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
DEEPSEEK_LITE = {
    "family": "deepseek_v2",
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": None,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 56,
    "first_k_dense_replace": 1,
    "max_position_embeddings": 2560,
    "rope_parameters": DEEPSEEK_YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
}
DEEPSEEK = DEEPSEEK_LITE | {
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 216,
    "kv_lora_rank": 96,
    "qk_rope_head_dim": 32,
    "qk_nope_head_dim": 16,
    "v_head_dim": 40,
    "topk_method": "group_limited_greedy",
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 1.5,
    "rms_norm_eps": 0.01,
    "rope_parameters": DEEPSEEK_YARN | {"mscale": 1.0, "mscale_all_dim": 0.5},
}
VISION = {
    "qwen3_5": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 128},
    "qwen3_5_moe": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 128},
    "gemma3": {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2},
}


@cache
def tokenizer():
    """Byte-level BPE that puts BOS first."""
    result = Tokenizer(models.BPE())
    result.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    result.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=["<s>"], initial_alphabet=alphabet, show_progress=False
    )
    result.train([str(SAMPLE)], trainer)
    result.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return result


def build(family, multimodal, settings):
    if not multimodal:
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    whole = family.removesuffix("_text")
    tied = {key: settings[key] for key in settings.keys() & {"tie_word_embeddings"}}
    config = AutoConfig.for_model(whole, text_config=settings, vision_config=VISION[whole], **tied)
    return AutoModelForImageTextToText.from_config(config)


@torch.no_grad()
def draw_weights(model):
    """Large enough that attention is peaked, and no norm or bias is a no-op."""
    norms_add_one = model.config.model_type.startswith(("qwen3_5", "gemma3"))
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.uniform_(-6, 1)  # heads that remember from one token to hundreds
        elif weight.ndim == 1:
            is_factor = name.endswith("linear_attn.norm.weight" if norms_add_one else "weight")
            weight.normal_(float(is_factor), 0.2)
        elif ".experts." in name:
            weight.normal_(0.0, 1.4 * weight.shape[-1] ** -0.5)
        else:
            weight.normal_(0.0, 1.4 * weight[0].numel() ** -0.5)


def stack_experts(path):
    tensors = load_file(path)
    for name in [name for name in tensors if name.endswith("mlp.gate.weight")]:
        prefix, experts = name.removesuffix("gate.weight") + "experts", range(len(tensors[name]))
        gate, up, down = (
            torch.stack([tensors.pop(f"{prefix}.{expert}.{role}_proj.weight") for expert in experts])
            for role in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], 1), f"{prefix}.down_proj": down}
    save_file(tensors, path)


def save(
    folder,
    family="llama",
    dtype=torch.bfloat16,
    shard_size="1GB",
    edit=None,
    multimodal=False,
    stacked=False,
    **settings,
):
    """`edit(model)` may change the weights before they are saved. `stacked` puts a layer's experts in two tensors."""
    grouped = {} if family == "gpt_neox" else {"num_key_value_heads": 2}
    torch.manual_seed(0)
    model = build(family, multimodal, SHAPE | grouped | settings)
    draw_weights(model)
    if edit:
        with torch.no_grad():
            edit(model)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    if stacked:
        stack_experts(folder / "model.safetensors")
    tokenizer().save(str(folder / "tokenizer.json"))
    return folder
