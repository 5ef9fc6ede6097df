"""`size`: known figures for Qwen2.5-0.5B's shape, and the tensors of transformers' own caches."""

import json

import hub_server
import oracle
import pytest
import tiny_models
import torch
from conftest import ROOT
from program import SMALL, SMALL_PLAN, SMALL_WINDOW

QWEN = "Qwen/Qwen2.5-0.5B-Instruct"
REVISION = "7ae557604adf67be50417f59c2c2f167def9a775"
QWEN_CONFIG = {
    "model_type": "qwen2",
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "sliding_window": 32768,
    "max_window_layers": 21,
    "use_sliding_window": False,
}


def model_of(folder, **changes):
    (folder / "config.json").write_text(json.dumps(QWEN_CONFIG | changes))
    return folder


def has(found, **expected):
    return {key: found[key] for key in expected} == expected


def test_the_shipped_job_fetches_only_the_configuration(kvcal, tmp_path):
    with hub_server.Hub() as hub:
        hub.publish(QWEN, {"config.json": json.dumps(QWEN_CONFIG).encode(), "model.safetensors": b"x"}, REVISION)
        result = kvcal.job(ROOT / "jobs" / "cache-size.yaml", env=hub.environment(tmp_path / "home"))
        assert hub.downloads() == ["config.json"]
    size = result.json("size")
    assert has(size, model=QWEN, revision=REVISION)
    assert has(size["config"], layers=24, kv_heads=2, head_dim=64, fp16_bytes_per_token=12288)
    assert has(size["projection_only"], batch=8, tokens=32768, fp16_cache_bytes=3221225472)
    packing = size["packing"]
    assert has(packing, original_bytes=4194304, packed_bytes=524288, scale_bytes=65536, persistent_bytes=589824)
    assert has(packing, dequantized_bytes=4194304, bits=4.5)
    assert 0.499 < packing["max_error_in_scales"] < 0.500001
    assert packing["mse"] == pytest.approx(0.0116, rel=0.02)
    shapes = [(1, 128, 1572864), (1, 512, 6291456), (2, 512, 12582912)]
    for row, (batch, tokens, held) in zip(size["cache"], shapes, strict=True):
        assert has(row, batch=batch, tokens=tokens, tensor_bytes=held, first_key_shape=[batch, 2, tokens, 64])
        assert row["arm_bytes"]["q4_g32_rot"] == held * 4.5 / 16
    assert "3221225472" in result.stdout
    assert result.stdout.startswith(kvcal.output("show", result.folder))


@pytest.mark.parametrize(
    "settings",
    [{}, {"family": "qwen3", "head_dim": 48}, tiny_models.GEMMA, tiny_models.DEEPSEEK, tiny_models.HYBRID],
    ids=["plain", "own head size", "sliding", "latent", "linear"],
)
@pytest.mark.release_only
def test_bytes_are_those_of_transformers_caches(kvcal, tmp_path, settings):
    folder = tiny_models.save(tmp_path / "model", **settings)
    size = kvcal.job("size", "--model", folder, "--batch", 3, "--length", 100).json("size")
    model = oracle.load(folder)

    @torch.no_grad()
    def held(batch, tokens):
        """What the last token reads, in 16 bits, and the states in 32."""
        values = states = 0
        for layer in model.base_model(torch.full((batch, tokens), 42), use_cache=True).past_key_values.layers:
            if hasattr(layer, "conv_states"):
                # transformers keeps one input more than the next convolution reads.
                states += layer.recurrent_states[0].numel() + layer.conv_states[0][..., 1:].numel()
            else:
                # Between two steps it has dropped the oldest token of a window.
                values += sum(
                    side[:, :, 0].numel() * (side.shape[2] + layer.is_sliding) for side in (layer.keys, layer.values)
                )
        return 2 * values, 4 * states

    projection = size["projection_only"]
    assert (projection["fp16_cache_bytes"], projection["state_bytes"]) == held(3, 100)
    assert size["arms"][0]["total_bytes"] == sum(held(3, 100))
    assert [row["tensor_bytes"] for row in size["cache"]] == [held(1, 128)[0], held(1, 512)[0], held(2, 512)[0]]


def test_buffers_have_the_projected_bytes(kvcal, tmp_path, plugin):
    arms = "fit3+sinks4+recent32,fit4_post,d5,fp8,kivi2,llama.cpp:q8_0/q4_0,mm3+recent7,f32,square4,q4_g128"
    model = model_of(tmp_path, use_sliding_window=True, sliding_window=200)
    result = kvcal.job(
        "size", "--model", model, "--arms", arms, "--batch", 2, "--length", 512, "--plugin", plugin, ranks=2
    )
    measured = result.json("size")["cache"][2]["arm_bytes"]
    assert measured == {name: arm["total_bytes"] - arm["fixed_bytes"] for name, arm in result.arms.items()}
    assert list(measured) == ["ref", *arms.split(",")[:-1]]
    assert "q4_g128 is not available" in result.stdout
    assert result.arms["fit4_post"]["bytes"] == (21 * 512 + 3 * 200) * 4 * (32 + 2)
    assert result.arms["fit4_post"]["fixed_bytes"] == 24 * 4 * 4 * (2 * 64 * 64 + 64)
    assert result.datasets["arms/total_bytes"].tolist() == [arm["total_bytes"] for arm in result.arms.values()]


@pytest.mark.release_only
def test_a_plan_has_the_bytes_that_calibrate_gave(kvcal, llama):
    plan = kvcal.job("calibrate", "--model", llama, *SMALL_PLAN)
    arm = f"plan:{plan.folder}"
    found = kvcal.job("size", "--model", llama, "--arms", arm, "--length", SMALL_WINDOW).arms[arm]
    assert has(found, **{key: plan.arms["plan"][key] for key in ("bits", "bytes", "fixed_bytes")})


def test_a_changed_configuration_is_another_job(kvcal, tmp_path):
    job = ["size", "--model", model_of(tmp_path), "--length", 1]
    first = kvcal.job(*job)
    assert "finished before" in kvcal.job(*job, out=first.folder).stderr
    model_of(tmp_path, num_hidden_layers=2)
    assert "--force" in kvcal.refusal(*job, "--out", first.folder)


def test_bad_input(kvcal, tmp_path):
    model = model_of(tmp_path, head_dim=256)
    assert "more than 8 EiB" in kvcal.refusal("size", "--model", model, "--batch", 1 << 24, "--length", 1 << 24)
    assert "--batch" in kvcal.refusal("size", "--model", model, "--batch", 0)
    assert "unknown format" in kvcal.refusal("size", "--model", model, "--arms", "int4")
    assert "size takes no --context" in kvcal.refusal("size", "--model", model, *SMALL[:2])
    assert "trained for only 32768" in kvcal.job("size", "--model", model, "--length", 32769).stdout
