"""`export`: flags, and the overlay with fp8 scales."""

import json
import shutil

import numpy as np
import oracle
import pytest
import tiny_models
import torch
from compressed_tensors.quantization import QuantizationConfig
from hub_server import Hub
from program import SMALL_MSE
from safetensors.torch import load_file
from test_engines import QUICK, marked
from test_gguf import BRIEF, llama_cpp_log_probabilities
from transformers import AutoModelForCausalLM

JOB = [*QUICK, "--bits", 7]


def files_of(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}


def test_flags_are_those_of_the_recommended_setting(kvcal, swept, tmp_path):
    folder = swept[1].folder
    assert kvcal.output("export", folder, "--engine", "llama.cpp", "--quiet") == "-fa on -ctk q8_0 -ctv q8_0\n"
    assert "predicted KL" in kvcal.output("export", folder, "--engine", "llama.cpp")
    narrow = kvcal.job("allocate", folder, "--engine", "exllamav3", "--bits", 2.5).folder
    assert kvcal.output("export", narrow, "--quiet") == "-cq 2,2\n"
    assert "NOT SAFE" in kvcal.output("export", narrow)
    heads = kvcal.job("allocate", folder, "--engine", "heads", "--bits", 6)
    assert kvcal.job("export", heads.folder).json("bit_allocation") == heads.json("bit_allocation")
    (tmp_path / "bit_allocation.json").write_text("{}")
    assert "holds another allocation" in kvcal.refusal("export", heads.folder, "--out", tmp_path)


@pytest.mark.release_only
def test_llama_cpp_measures_our_kl_with_the_exported_flags(kvcal, swept, llama_cpp):
    file = kvcal.job(*BRIEF, "--formats", "F32", "--model", swept[0]).folder / "F32.gguf"
    allocate = ["allocate", swept[1].folder, "--engine", "llama.cpp", "--any-kernels", "--bits"]
    plans = [kvcal.job(*allocate, bits).folder for bits in (4.5, 6.5, 8.5)]
    arms = ",".join(f"plan:{plan}" for plan in plans)
    ours = kvcal.job("evaluate", "--model", swept[0], "--context", 128, "--precision", "f32", "--arms", arms)

    def theirs(*flags):
        rows = llama_cpp_log_probabilities(llama_cpp, file, ours.datasets["scores/tokens"], *flags)[1]
        return torch.tensor(rows[:, : tiny_models.VOCABULARY]).double().log_softmax(-1)

    exact = theirs("-fa", "off", "-ctk", "f32", "-ctv", "f32")
    for plan in plans:
        kl = oracle.kl(exact, theirs(*kvcal.output("export", plan, "--quiet").split())).mean().item()
        assert kl == pytest.approx(ours.arms[f"plan:{plan}"]["mean_kl"], rel=0.15)


@pytest.mark.parametrize("by_head", [False, True], ids=["by_layer", "by_head"])
def test_the_overlay_passes_the_schema_and_loads_in_transformers(kvcal, swept, by_head):
    model, before = swept[0], files_of(swept[0])
    overlay = kvcal.job("export", swept[1].folder, "--engine", "vllm", *["--head-scales"] * by_head)
    assert files_of(model) == before
    config = overlay.json("config")
    scheme = QuantizationConfig.model_validate(config.pop("quantization_config")).kv_cache_scheme
    assert (scheme.num_bits, scheme.type, scheme.symmetric, scheme.dynamic) == (8, "float", True, False)
    assert scheme.strategy == ("attn_head" if by_head else "tensor")
    assert config == json.loads((model / "config.json").read_text())

    loaded, report = AutoModelForCausalLM.from_pretrained(overlay.folder, output_loading_info=True, dtype=torch.float32)
    assert not any(report.values())
    scales = swept[1].json("summary")["fp8_scales"]["head" if by_head else "layer"]["layers"]
    for layer, expected in zip(loaded.model.layers, scales, strict=True):
        assert layer.self_attn.k_scale.flatten().tolist() == expected["k"]
        assert layer.self_attn.v_scale.flatten().tolist() == expected["v"]
    weights = loaded.state_dict()
    assert all((weights[name] == weight).all() for name, weight in load_file(model / "model.safetensors").items())


@pytest.mark.parametrize(
    ("settings", "module", "layers"),
    [
        ({"shard_size": "300kB"}, "model.layers.{}.self_attn", [0, 1, 2]),
        ({"family": "gpt_neox"}, "gpt_neox.layers.{}.attention", [0, 1, 2]),
        (tiny_models.HYBRID | {"multimodal": True}, "model.language_model.layers.{}.self_attn", [1, 3]),
    ],
    ids=["sharded", "neox", "hybrid"],
)
@pytest.mark.release_only
def test_scales_have_the_names_that_vllm_maps(kvcal, tmp_path, settings, module, layers):
    """vLLM turns MODULE.k_scale into MODULE.attn.k_scale, and reads only the shards that the index lists."""
    model = tiny_models.save(tmp_path / "model", **settings)
    result = kvcal.job("--model", model, *JOB)
    overlay = kvcal.job("export", result.folder, "--engine", "vllm")
    found = {name: path.name for path in overlay.folder.glob("*.safetensors") for name in load_file(path)}
    assert found == overlay.json("model.safetensors.index")["weight_map"]
    original = {name for path in model.glob("*.safetensors") for name in load_file(path)}
    assert found.keys() ^ original == {f"{module.format(layer)}.{side}_scale" for layer in layers for side in "kv"}
    assert kvcal.job("--model", overlay.folder, *JOB).arms == result.arms
    again = kvcal.job("--model", overlay.folder, *JOB).folder
    assert "has scales for its KV cache already" in kvcal.refusal("export", again, "--engine", "vllm")


def test_scales_save_values_that_a_scale_of_1_clips(kvcal, tmp_path):
    def stretch(model):
        for layer, factor in ((0, 1024), (2, 1 / 1024)):
            model.model.layers[layer].self_attn.v_proj.weight *= factor
            model.model.layers[layer].self_attn.o_proj.weight /= factor

    model = tiny_models.save(tmp_path / "model", edit=stretch)
    job = ["--model", model, *QUICK, "--precision", "f32"]
    result = kvcal.job(*job, "--save-samples", "--engine", "sglang", "--bits", 8)
    cached = {}

    def keep(x, layer, side):
        cached.setdefault((layer, side), []).append(x.detach().abs())
        return x, x

    for ids in result.datasets["samples/tokens"].tolist():
        oracle.logits_with_cache(oracle.load(model), ids[:-1], keep)
    fp8, values = result.json("summary")["fp8_scales"], torch.cat([torch.cat(own) for own in cached.values()])
    assert fp8["none"]["clipped"] == pytest.approx((values > 448).numpy().mean(), rel=1e-3)
    assert fp8["none"]["flushed"] == pytest.approx(
        (values.to(torch.float8_e4m3fn).float() == 0).numpy().mean(), rel=1e-3
    )
    assert fp8["none"]["clipped"] > 0.1 and fp8["layer"]["clipped"] == 0 and fp8["layer"]["flushed"] < 1e-4
    for (layer, side), own in cached.items():
        (scale,) = fp8["layer"]["layers"][layer]["kv"[side]]
        assert np.log2(scale) % 1 == 0 and 112 < torch.cat(own).max() / scale <= 224

    setting = marked(result, "sglang")
    unscaled = kvcal.job("evaluate", *job[:2], *QUICK[4:-2], "--arms", "sglang:fp8_e4m3").arms["sglang:fp8_e4m3"]
    assert setting["needs_scales"] and setting["kl"] < unscaled["mean_kl"] / 5
    told = kvcal.job("export", result.folder).stdout
    assert f"{100 * fp8['none']['clipped']:.3g}%" in told
    assert "Serve it with" in told and told.endswith("--kv-cache-dtype fp8_e4m3\n")


def test_a_hub_models_overlay_has_all_that_an_engine_reads(kvcal, llama, tmp_path):
    files = {path.name: path.read_bytes() for path in llama.iterdir()} | {"tokenizer_config.json": b"{}"}
    with Hub() as hub:
        hub.publish("acme/tiny", files)
        env = hub.environment(tmp_path / "home")
        result = kvcal.job("--model", "acme/tiny", *JOB, env=env)
        hub.publish("acme/tiny", files | {"generation_config.json": b"later"})
        overlay = kvcal.job("export", result.folder, "--engine", "sglang", env=env).folder
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        assert (overlay / name).read_bytes() == files[name]


def test_an_fp8_checkpoint_keeps_its_configuration(kvcal, own_llama):
    result = kvcal.job("--model", own_llama, *JOB)
    config = json.loads((own_llama / "config.json").read_text())
    for method in ({"quant_method": "fp8"}, {"quant_method": "compressed-tensors", "ignore": ["lm_head"]}):
        (own_llama / "config.json").write_text(json.dumps(config | {"quantization_config": method}))
        written = kvcal.job("export", result.folder, "--engine", "vllm").json("config")["quantization_config"]
        assert bool(written.pop("kv_cache_scheme", None)) == (method["quant_method"] != "fp8")
        assert written == method


def test_an_engine_that_would_drop_the_scales_gets_none(kvcal, tmp_path):
    result = kvcal.job("--model", tiny_models.save(tmp_path / "model", "qwen3", head_dim=32), *JOB)
    told = kvcal.job("export", result.folder, "--engine", "sglang")
    assert "sglang is not known to read fp8 scales for qwen3" in told.stdout and not told.folder.exists()


def test_export_loses_nothing(kvcal, own_llama, swept, tmp_path):
    folder = kvcal.job("--model", own_llama, *JOB).folder
    export = ["export", folder, "--engine", "vllm"]
    (tmp_path / "alias").symlink_to(own_llama)
    for inside in (own_llama, tmp_path / "alias/new/deeper"):
        assert "model's own folder" in kvcal.refusal(*export, "--out", inside, "--force")
    assert "no part of an overlay" in kvcal.refusal(*export, "--out", folder, "--force")
    kvcal.output(*export)
    kvcal.output(*export)
    assert "holds another overlay" in kvcal.refusal(*export, "--head-scales")
    kvcal.output(*export, "--head-scales", "--force")
    (folder / "export-vllm/notes.txt").touch()
    assert "holds notes.txt" in kvcal.refusal(*export, "--force")

    moved = shutil.move(own_llama, tmp_path / "moved")
    assert "say where it is with --model" in kvcal.refusal(*export, "--out", "new")
    assert (kvcal.job(*export, "--model", moved).folder / "tokenizer.json").exists()
    assert "the scales do not fit" in kvcal.refusal(*export, "--model", swept[0], "--out", "new")
    torch.save(load_file(moved / "model.safetensors"), moved / "pytorch_model.bin")
    (moved / "model.safetensors").unlink()
    assert "needs weights in safetensors" in kvcal.refusal(*export, "--model", moved, "--out", "new")
    assert not (tmp_path / "new").exists()


def test_refusals(kvcal, swept, llama):
    export = ["export", swept[1].folder]
    assert "export needs --engine" in kvcal.refusal(*export)
    assert "sglang reads no scales by head" in kvcal.refusal(*export, "--engine", "sglang", "--head-scales")
    assert "takes no --out" in kvcal.refusal(*export, "--engine", "llama.cpp", "--out", "flags")
    unpriced = kvcal.job("--model", llama, *SMALL_MSE).folder
    assert "holds no prices" in kvcal.refusal("export", unpriced, "--engine", "vllm")
