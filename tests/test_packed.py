"""The packed cache against the simulated one, and decoding through it against `evaluate` and transformers."""

import json
import os
import subprocess
from itertools import cycle

import numpy as np
import oracle
import pytest
import tiny_models
import torch
from safetensors.torch import save_file
from test_families import MODELS, some_ids

WIDTHS = range(2, 9)
FORMATS = [
    *["f32", "f16", "bf16", "e4m3", "e5m2", "fp8", "d5", "d6_rot", "kivi2", "kivi3_rot", "kivi4"],
    *(
        name.replace("B", str(bits))
        for name in ("mmB", "qB_g32", "sB_g16_rot", "intB_g64", "midB_g32")
        for bits in WIDTHS
    ),
    *["q3_g1", "q4_0", "q5_0", "q6_0", "q8_0", "q4_1", "q5_1", "iq4_nl_rot32", "q4_0_refit", "q3_1_head", "q4_1_head"],
    *["int8_head", "fp8_head", "int4_head", "int4_head_rot", "lloyd3_rot", "lloyd4", "mxfp4_g16", "mxfp4_g64"],
]
FITTED = [f"fit{bits}{place}" for bits in (1, 5, 2, 6, 3, 7, 4, 8) for place in ("", "_post")]
SPARED = ["", "+sinks3+recent35", "+sinks37"]
# Its first layer slides, and its second does not.
SLIDING = tiny_models.GEMMA | {"sliding_window": 75}


@pytest.fixture(scope="module")
def sliding(tmp_path_factory):
    return tiny_models.save(tmp_path_factory.mktemp("models") / "sliding", **SLIDING)


def write_plan(folder, model, formats, sinks=2, recent=5):
    """The formats take turns, with tables that mix all of a vector's values."""
    config = json.loads((model / "config.json").read_text())
    size = config.get("qk_rope_head_dim") or config["head_dim"]
    parts = config.get("kv_lora_rank", 0) // size
    heads = {"k": 1, "v": parts} if parts else dict.fromkeys("kv", config["num_key_value_heads"])
    kinds = config.get("layer_types") or [""] * config["num_hidden_layers"]
    names, layers, tables = cycle(formats), [], {}
    torch.manual_seed(0)
    for layer in (layer for layer, kind in enumerate(kinds) if kind != "linear_attention"):
        layers.append({"layer": layer} | {side: [next(names) for _ in range(heads[side])] for side in heads})
        for cell in (f"layers.{layer}.{side}.{head}" for side in heads for head in range(heads[side])):
            forward = (torch.linalg.qr(torch.randn(size, size)).Q * (0.7 + torch.rand(size))).contiguous()
            tables[f"{cell}.centre"] = 0.3 * torch.randn(size)
            tables |= {f"{cell}.forward": forward, f"{cell}.inverse": forward.inverse().contiguous()}
    folder.mkdir()
    plan = {"format_version": 1, "head_size": size, "sinks": sinks, "recent": recent, "layers": layers}
    (folder / "plan.json").write_text(json.dumps(plan | ({"latent_parts": parts} if parts else {})))
    save_file(tables, folder / "plan.safetensors")
    return f"plan:{folder}"


def run_tool(kvcal, name, device, model, ids, arms, *rest):
    tokens = kvcal.folder / "ids.txt"
    tokens.write_text(" ".join(map(str, ids)))
    command = [kvcal.build / f"tool-{name}", device, model, tokens, ",".join(arms), *map(str, rest)]
    return subprocess.run(command, env=os.environ | kvcal.gpu, check=True, stdout=subprocess.PIPE).stdout


def assert_unpacks_exactly(kvcal, device, model, arms, length):
    lines = run_tool(kvcal, "unpack", device, model, some_ids(length), arms).splitlines()
    for arm, line in zip(arms, lines, strict=True):
        compared, differing, held, reported = map(int, line.split())
        assert compared > 100 * length, arm
        assert (differing, held) == (0, reported), arm


def decode(kvcal, model, ids, arms, prefilled, device="cpu", precision="f32"):
    """Log-probabilities [ref and each arm, step, token]."""
    raw = run_tool(kvcal, "decode", device, model, ids, arms, precision, prefilled)
    logits = np.frombuffer(raw, np.float32).reshape(-1, len(ids) - prefilled, tiny_models.VOCABULARY)
    return torch.tensor(logits).double().log_softmax(-1)


@pytest.mark.parametrize(
    "spared", [pytest.param(text, marks=[] if "recent" in text else pytest.mark.release_only) for text in SPARED]
)
def test_every_format_unpacks_to_the_simulated_values_from_the_reported_bytes(kvcal, sliding, spared):
    plans = [write_plan(kvcal.folder / f"plan{i}", sliding, FITTED[i:], 0, 0) for i in (0, 6, 8, 14)]
    assert_unpacks_exactly(kvcal, "cpu", sliding, [arm + spared for arm in FORMATS + plans], 190)


@pytest.mark.any_gpu
def test_a_gpu_unpacks_them_too(kvcal, sliding):
    plan = write_plan(kvcal.folder / "plan", sliding, [*FITTED[2:7], "mxfp4_g64", "mm3"])
    assert_unpacks_exactly(kvcal, "cuda", sliding, [plan, "kivi3_rot/d5+sinks3"], 125)


def test_a_latent_and_an_odd_head_size_unpack_too(kvcal, tmp_path):
    for name, settings in {"latent": tiny_models.DEEPSEEK, "odd": {"head_dim": 24}}.items():
        model = tiny_models.save(tmp_path / name, **settings)
        plan = write_plan(tmp_path / f"plan-{name}", model, FITTED[2:])
        assert_unpacks_exactly(kvcal, "cpu", model, [plan, "kivi3/mm3_rot", "q5_g8+recent1"], 150)


SANITIZED = ("qwen2-window", "qwen3.5-moe", "deepseek")
ON_GPU = ("neox", "gemma3", *SANITIZED[1:])


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in SANITIZED else pytest.mark.release_only)
        for name in MODELS
        if "rope" not in name
    ],
)
@torch.no_grad()
@pytest.mark.any_gpu
def test_decoding_gives_the_logits_of_transformers(kvcal, tmp_path, name):
    model, ids = tiny_models.save(tmp_path / name, **MODELS[name]), some_ids(70)
    expected = oracle.load(model)(torch.tensor([ids])).logits[0].double().log_softmax(-1)
    assert oracle.kl(expected[9:], decode(kvcal, model, ids, ["ref"], 9)[0]).max() < 1e-6
    if name in ON_GPU:
        assert oracle.kl(expected[25:28], decode(kvcal, model, ids[:28], ["ref"], 25, "cuda")[0]).max() < 1e-6


@pytest.mark.release_only
@pytest.mark.parametrize(
    "settings",
    [
        SLIDING,
        MODELS["yarn-rope"] | {"head_dim": 64},
        tiny_models.HYBRID,
        tiny_models.DEEPSEEK | {"first_k_dense_replace": 3},
    ],
    ids=["sliding", "yarn", "hybrid", "latent"],
)
def test_decoding_has_the_kl_that_evaluate_reports(kvcal, tmp_path, settings):
    model, ids = tiny_models.save(tmp_path / "model", **settings), some_ids(131)
    arms = [
        write_plan(tmp_path / "before", model, ["fit4", "fit6", "fit3", "q4_0", "fit5"]),
        write_plan(tmp_path / "after", model, ["fit5_post", "fit3_post", "fit7_post", "fit4_post", "fit6_post"]),
        *["q4_g32_rot+sinks4+recent8", "kivi3", "int4_head/lloyd3", "llama.cpp:q4_0"],
    ]
    (tmp_path / "window").write_text(" ".join(map(str, ids)))
    job = ["--tokens", tmp_path / "window", "--context", 10, "--scored", 120, "--spans", 1, "--precision", "f32"]
    result = kvcal.job("evaluate", "--model", model, *job, "--arms", ",".join(arms))
    fed = result.datasets["scores/tokens"][0, :-1].tolist()
    for precision in ("f32", "bf16"):
        reference, *others = decode(kvcal, model, fed, arms, 10, precision=precision)
        for arm, other in zip(arms, others, strict=True):
            assert oracle.kl(reference, other).mean() == pytest.approx(
                result.arms[arm]["mean_kl"], rel=0.1 if precision == "f32" else 0.25
            ), (arm, precision)
