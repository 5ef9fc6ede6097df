"""T5 and Switch Transformers against transformers."""

import numpy as np
import oracle
import pytest
import tiny_models
import torch
from safetensors.torch import load_file
from test_bad_input import edit_config
from test_extract import ATTENTION, ROUTING, assert_attention_matches, extract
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


def check_matrices(result, outputs):
    datasets = result.datasets
    for stack in "encoder", "decoder", "cross":
        own = {name.removeprefix(f"{stack}/"): values for name, values in datasets.items()}
        assert_attention_matches(own, torch.cat(outputs[f"{stack}_attentions"]).double().numpy())
        routers = outputs.get(f"{stack}_router_logits")
        assert ("router/logits" in own) == bool(routers)
        if routers:
            np.testing.assert_allclose(own["router/logits"], torch.cat(routers), atol=2e-4)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.any_gpu
def test_matrices_match_transformers(kvcal, tmp_path, name):
    folder = save(tmp_path / name, **MODELS[name])
    for length, device in [(300, "cpu"), (37, "cuda")]:
        result = extract(kvcal, folder, some_ids(length), "--device", device, env=kvcal.gpu)
        check_matrices(result, expected(folder, some_ids(length)))


@pytest.mark.release_only
def test_npz_files_ranks_and_choices(kvcal, tmp_path):
    """From pytorch_model.bin, as Switch is published."""
    folder = save(tmp_path / "model", **MODELS["switch"])
    whole = extract(kvcal, folder, some_ids(60)).datasets
    assert whole["encoder/router/load"].max() * 60 > MODELS["switch"]["expert_capacity"]
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    result = extract(kvcal, folder, some_ids(60), "--npz", ranks=3)
    np.testing.assert_equal(result.datasets, whole)
    attention, routing = np.load(result.folder / ATTENTION), np.load(result.folder / ROUTING)
    assert attention.files == [f"encoder_layer_{n}" for n in range(4)] + ["decoder_layer_0", "decoder_layer_1"]
    assert routing.files == ["encoder_layer_0", "encoder_layer_1", "decoder_layer_0"]
    assert np.array_equal(attention["decoder_layer_1"], whole["decoder/attention/weights"][1])
    assert np.array_equal(routing["encoder_layer_1"], whole["encoder/router/logits"][1].astype(np.float16))
    assert "encoder-decoder" in (result.folder / "metadata.txt").read_text()
    assert "cross" in kvcal.output("show", result.folder)
    for layer, stacks in [(0, ["encoder", "decoder", "cross"]), (3, ["encoder"])]:
        part = extract(kvcal, folder, some_ids(60), "--layers", layer, "--heads", 2, "--npz").datasets
        names = [f"{stack}/attention/weights" for stack in stacks]
        assert sorted(name for name in part if name.endswith("weights")) == sorted(names)
        assert all(np.array_equal(part[name][0, 0], whole[name][layer, 2]) for name in names)


@pytest.mark.release_only
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(("precision", "step"), [("bf16", 2**-8), ("f16", 2**-11)])
@pytest.mark.any_gpu
def test_narrow_operands_stay_within_their_rounding(kvcal, tmp_path, device, precision, step):
    folder = save(tmp_path / "model", **MODELS["switch-biased"] | {"num_experts": 1})  # no choice can flip
    flags = ["--precision", precision, "--device", device]
    found = extract(kvcal, folder, some_ids(21), *flags, env=kvcal.gpu).datasets["cross/attention/weights"]
    truth = torch.cat(expected(folder, some_ids(21)).cross_attentions).numpy()
    assert np.linalg.norm(found - truth) < 8 * step * np.linalg.norm(truth)


@pytest.mark.parametrize(
    ("words", "settings", "cause"),
    [
        (["calibrate"], {}, "only extract runs; calibrate needs a decoder-only model"),
        (["evaluate"], {}, "only extract runs; evaluate needs"),
        (["extract"], {}, "trained for 512; lower --length, or pass --allow-long"),
        (["extract", "--rope-scaling", "yarn:2"], {}, "has no RoPE"),
        (["extract", "--length", 9, "--layers", 4], {}, "from 0 to 3"),
        (["extract", "--length", 500, "--rank-memory", "900KiB"], {}, "500 tokens do not fit"),
        (["extract", "--length", 9], {"d_kv": 16}, "SelfAttention.q.weight has shape [72, 64]"),
        (["extract"], {"d_model": 0}, "d_model is 0"),
        (["extract"], {"router_dtype": "bfloat16"}, "router_dtype"),
        (["extract"], {"decoder_start_token_id": 10**5}, "decoder_start_token_id"),
    ],
)
def test_bad_input(kvcal, tmp_path, words, settings, cause):
    folder = save(tmp_path / "model", **MODELS["switch"])
    edit_config(folder, **settings)
    assert cause in kvcal.refusal(*words, "--model", folder)


@pytest.mark.release_only
def test_t5_small(kvcal):
    name, text = "google-t5/t5-small", tiny_models.SAMPLE.read_text()
    ids = AutoTokenizer.from_pretrained(name)(text, max_length=300, truncation=True).input_ids
    result = kvcal.job("extract", "--model", name, "--text", tiny_models.SAMPLE, "--length", 300)
    assert result.datasets["tokens"].tolist() == ids
    check_matrices(result, expected(name, ids))
    assert logits_kl(kvcal, kvcal.output("fetch", "--model", name).strip(), ids).max() < 1e-6
