"""--weights against bitsandbytes, and FP8 checkpoints against their decoded twins. Equal weights give equal logits."""

import shutil
import sys

import pytest
import tiny_models
import torch
from program import SMALL
from safetensors.torch import load_file, save_file
from test_bad_input import edit_config
from test_families import MODELS, logits, some_ids
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, FineGrainedFP8Config

with pytest.MonkeyPatch.context() as patch:
    patch.setitem(sys.modules, "kernels", None)  # or the import looks for code on the hub
    import bitsandbytes

IDS = some_ids(24)


def save_rounded(twin, folder, double):
    """The model as transformers loads it in 4 bits, as a plain checkpoint."""
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=double)
    packed = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")
    plain = AutoModelForCausalLM.from_pretrained(folder)
    for name, module in packed.named_modules():
        if isinstance(module, bitsandbytes.nn.Linear4bit):
            weight = bitsandbytes.functional.dequantize_4bit(module.weight.data, module.weight.quant_state)
            plain.get_submodule(name).weight.data = weight
    plain.save_pretrained(twin)
    shutil.copy(folder / "tokenizer.json", twin)
    return twin


@pytest.fixture
def same_on_all_devices(monkeypatch):
    """Double quantization takes a mean, whose last bit depends on the order of its sum. And bitsandbytes' CPU kernel
    finds the scales' levels in a coarse table, where its CUDA kernel and its path for f64 take the nearest."""
    blockwise, mean = torch.ops.bitsandbytes.quantize_blockwise.default, torch.Tensor.mean
    monkeypatch.setattr(
        torch.ops.bitsandbytes.quantize_blockwise, "default", lambda x, *more: blockwise(x.double(), *more)
    )
    monkeypatch.setattr(torch.Tensor, "mean", lambda x: mean(x.double()).float())


@pytest.mark.usefixtures("same_on_all_devices")
@pytest.mark.parametrize("weights", ["nf4", "nf4_double"])
@pytest.mark.parametrize("name", ["llama", "llama-fp32-sharded-tied", "neox", "qwen3.5-multimodal", "gemma3"])
def test_nf4_equals_bitsandbytes(kvcal, tmp_path, name, weights):
    folder = tiny_models.save(tmp_path / name, **MODELS[name])
    twin = save_rounded(tmp_path / "twin", folder, weights == "nf4_double")
    assert torch.equal(logits(kvcal, folder, IDS, weights=weights), logits(kvcal, twin, IDS))


@pytest.mark.parametrize("name", ["olmoe", "qwen1.5-moe", "dbrx", "arctic"])
def test_nf4_rounds_the_same_modules_of_a_mixture_as_transformers(kvcal, tmp_path, name):
    folder = tiny_models.save(tmp_path / name, **MODELS[name])
    twin = save_rounded(tmp_path / "twin", folder, False)
    assert torch.equal(logits(kvcal, folder, IDS, weights="nf4"), logits(kvcal, twin, IDS))


def test_nf4_rounds_all_of_deepseeks_linear_modules(kvcal, tmp_path):
    folder = tiny_models.save(tmp_path / "model", **tiny_models.DEEPSEEK)
    twin, tensors = shutil.copytree(folder, tmp_path / "twin"), load_file(folder / "model.safetensors")
    for name in [name for name in tensors if "_proj" in name]:
        packed = bitsandbytes.functional.quantize_4bit(tensors[name], quant_type="nf4")
        tensors[name] = bitsandbytes.functional.dequantize_4bit(*packed)
    save_file(tensors, twin / "model.safetensors")
    assert torch.equal(logits(kvcal, folder, IDS, weights="nf4"), logits(kvcal, twin, IDS))


def test_blocks_of_zeros_and_short_last_blocks(kvcal, tmp_path):
    def prune(model):
        model.model.layers[0].mlp.down_proj.weight[:2] = 0

    folder = tiny_models.save(tmp_path / "model", **tiny_models.HYBRID, hidden_size=72, edit=prune)
    twin = save_rounded(tmp_path / "twin", folder, False)
    assert torch.equal(logits(kvcal, folder, IDS, weights="nf4"), logits(kvcal, twin, IDS))


def test_weights_are_part_of_the_job(kvcal, llama, tmp_path):
    job = ["evaluate", "--model", llama, *SMALL, "--arms", "mm3"]
    result = kvcal.job(*job, "--weights", "nf4", ranks=2)
    assert result.arms == kvcal.job(*job, "--model", save_rounded(tmp_path / "twin", llama, False)).arms
    assert result.arms == kvcal.job(result.folder / "job.yaml").arms
    for weights in ("native", "nf4", "nf4_double"):
        kvcal.output(*job, "--weights", weights)
    assert len(list((tmp_path / "results").iterdir())) == 3
    assert "must be native|nf4|nf4_double" in kvcal.refusal(*job, "--weights", "fp4")


def compressed(strategy, **more):
    weights = {"type": "float", "num_bits": 8, "strategy": strategy} | more
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


WHOLE = 10**6
# The configuration, the scales' name and type, the block that shares one, and their shape if it is no matrix.
FP8 = {
    "blocks": ({"quant_method": "fp8", "weight_block_size": [48, 32]}, "_scale_inv", torch.float32, (48, 32), None),
    "tensor": ({"quant_method": "fp8"}, "_scale", torch.float32, (WHOLE, WHOLE), ()),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, "_scale", torch.float32, (1, WHOLE), None),
    "compressed-tensor": (compressed("tensor"), "_scale", torch.bfloat16, (WHOLE, WHOLE), (1,)),
    "compressed-channel": (compressed("channel"), "_scale", torch.bfloat16, (1, WHOLE), None),
    "compressed-blocks": (compressed("block", block_structure=[16, 64]), "_scale", torch.bfloat16, (16, 64), None),
}


def encode_fp8(folder, config, suffix, scale_type, block, shape):
    """Rewrites the checkpoint, and gives its decoded tensors. As in published ones, the narrowest modules stay."""
    stored = load_file(folder / "model.safetensors")
    decoded = dict(stored)
    for name, weight in decoded.items():
        if ".layers." in name and "proj" in name and len(weight) >= 8:
            rows, cols = (torch.arange(size) // step for size, step in zip(weight.shape, block, strict=True))
            scales = ((1 + torch.rand(rows[-1] + 1, cols[-1] + 1)) * weight.abs().max() / 440).to(scale_type)
            spread = scales[rows][:, cols].float()
            stored[name] = (weight / spread).to(torch.float8_e4m3fn)
            stored[name + suffix] = scales if shape is None else scales.reshape(shape)
            decoded[name] = stored[name].float() * spread
    save_file(stored, folder / "model.safetensors")
    edit_config(folder, quantization_config=config)
    return decoded


@pytest.mark.parametrize("name", FP8)
def test_fp8_equals_its_decoded_twin(kvcal, tmp_path, name):
    folder = tiny_models.save(tmp_path / "model", **MODELS["qwen3.5-multimodal"])
    twin = shutil.copytree(folder, tmp_path / "twin")
    save_file(encode_fp8(folder, *FP8[name]), twin / "model.safetensors")
    for weights in ("native", "nf4"):
        assert torch.equal(logits(kvcal, folder, IDS, weights=weights), logits(kvcal, twin, IDS, weights=weights))


def test_fp8_experts_equal_their_decoded_twins(kvcal, tmp_path):
    folder = tiny_models.save(tmp_path / "model", **MODELS["qwen3-moe"])
    twin = shutil.copytree(folder, tmp_path / "twin")
    save_file(encode_fp8(folder, *FP8["blocks"]), twin / "model.safetensors")
    assert torch.equal(logits(kvcal, folder, IDS), logits(kvcal, twin, IDS))


def test_fp8_blocks_mean_the_same_as_to_transformers(kvcal, tmp_path):
    folder = tiny_models.save(tmp_path / "model", dtype=torch.float32, intermediate_size=256)
    encode_fp8(
        folder, {"quant_method": "fp8", "weight_block_size": [32, 64]}, "_scale_inv", torch.float32, (32, 64), None
    )
    config = FineGrainedFP8Config(dequantize=True, weight_block_size=(32, 64))
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)(torch.tensor([IDS])).logits[
            0
        ]
    assert (logits(kvcal, folder, IDS) - expected).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("config", "suffix", "expected"),
    [
        ({"quant_method": "bitsandbytes"}, "_scale", "quantized (bitsandbytes)"),
        (compressed("group", type="int", num_bits=4), "_scale", "compressed-tensors, int4 by group"),
        (compressed("block") | {"transform_config": {"config_groups": {}}}, "_scale", "the weights are rotated"),
        ({"quant_method": "fp8", "weight_block_size": [0, 32]}, "_scale", "weight_block_size must be two whole"),
        ({"quant_method": "fp8"}, "_scale", "weight_scale has shape [3, 4], but config.json implies [1, 1]"),
        ({"quant_method": "fp8"}, "_step", "there is neither model.layers.0.self_attn.q_proj.weight_scale nor"),
    ],
)
def test_other_quantized_checkpoints_are_refused(kvcal, own_llama, config, suffix, expected):
    encode_fp8(own_llama, config, suffix, torch.float32, (48, 32), None)
    assert expected in kvcal.refusal("evaluate", "--model", own_llama, *SMALL)
