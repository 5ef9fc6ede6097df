"""T5 and Switch Transformers against transformers."""

import shutil

import numpy as np
import oracle
import pytest
import tiny_models
import torch
from safetensors.torch import load_file
from test_bad_input import edit_config
from test_families import logits, some_ids
from test_weights import bitsandbytes
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer, BitsAndBytesConfig

SHAPE = {"vocab_size": tiny_models.VOCABULARY, "d_model": 64, "d_kv": 24, "d_ff": 104, "num_heads": 3}
SWITCH = {"family": "switch_transformers", "num_layers": 4, "num_sparse_encoder_layers": 2}
MODELS = {
    "t5": {"family": "t5", "num_layers": 2},
    "t5-gated-untied": {
        "family": "t5",
        "num_layers": 1,
        "num_decoder_layers": 2,
        "feed_forward_proj": "gated-gelu",
        "tie_word_embeddings": False,
        "relative_attention_num_buckets": 14,
        "relative_attention_max_distance": 27,
    },
    "switch": SWITCH | {"num_decoder_layers": 2, "num_sparse_decoder_layers": 1, "expert_capacity": 6},
    "switch-biased": SWITCH
    | {"num_decoder_layers": 1, "num_sparse_decoder_layers": 1, "num_experts": 3, "router_bias": True},
}


@torch.no_grad()
def save(folder, family, **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, decoder_start_token_id=5, **SHAPE | settings)
    model = AutoModelForSeq2SeqLM.from_config(config)
    if settings.get("tie_word_embeddings") is False:
        model.lm_head.weight = torch.nn.Parameter(model.shared.weight.clone())
    tiny_models.draw_weights(model)
    for name, weight in model.named_parameters():
        if name.endswith(".q.weight"):
            weight *= config.d_kv**-0.5  # attention has no scale of its own
    model.save_pretrained(folder)
    tiny_models.tokenizer().save(str(folder / "tokenizer.json"))
    return folder


@torch.no_grad()
def expected(folder, ids):
    model = AutoModelForSeq2SeqLM.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)
    shifted = torch.tensor([[model.config.decoder_start_token_id, *ids[:-1]]])
    routers = {"output_router_logits": True} if model.config.model_type != "t5" else {}
    return model(torch.tensor([ids]), decoder_input_ids=shifted, output_attentions=True, **routers)


def logits_kl(kvcal, folder, ids, device="cpu"):
    pair = expected(folder, ids).logits[0], logits(kvcal, folder, ids, device)
    return oracle.kl(*(each.double().log_softmax(-1) for each in pair))


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_transformers(kvcal, tmp_path, name):
    folder = save(tmp_path / name, **MODELS[name])
    for length, device in [(531, "cpu"), (1, "cpu"), (37, "cuda")]:
        assert logits_kl(kvcal, folder, some_ids(length), device).max() < 1e-6


@pytest.mark.parametrize("name", ["t5", "switch"])
def test_nf4_equals_bitsandbytes(kvcal, tmp_path, name):
    folder = save(tmp_path / name, **MODELS[name])
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    packed = AutoModelForSeq2SeqLM.from_pretrained(folder, quantization_config=config, device_map="cpu")
    plain = AutoModelForSeq2SeqLM.from_pretrained(folder)
    for path, module in packed.named_modules():
        if isinstance(module, bitsandbytes.nn.Linear4bit):
            weight = bitsandbytes.functional.dequantize_4bit(module.weight.data, module.weight.quant_state)
            plain.get_submodule(path).weight.data = weight
    plain.save_pretrained(tmp_path / "twin")
    ids = some_ids(24)
    assert torch.equal(logits(kvcal, folder, ids, weights="nf4"), logits(kvcal, tmp_path / "twin", ids))
