"""Every format against a separate statement of its rule, value by value."""

import subprocess

import format_rules
import numpy as np
import oracle
import pytest
import tiny_models
import torch
from test_real_models import SMOLLM, fetch

THREE_BIT_STUDY = ["q4_g32", "q3_g32", "q3_g32_rot", "s3_g32_rot", "d5_rot", "d6_rot", "d5_norot", "d6_norot"]


def round_trip(kvcal, x, arm):
    """What kvcal reads back of keys [head, token, value], and the scales that it fitted on them."""
    heads, tokens, size = x.shape
    x.transpose(0, 1).numpy().tofile(kvcal.folder / "rows")
    command = [kvcal.build / "tool-quantize", "cpu", arm, str(heads), str(size), kvcal.folder / "rows"]
    floats = torch.tensor(np.frombuffer(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout, np.float32))
    return floats[32:].reshape(tokens, heads, size).transpose(0, 1), floats[:32][floats[:32] != 0]


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def mse(stored, x):
    return (stored - x).square().mean().item()


def share_that_differs(found, expected):
    """Of the vectors. Rotations round differently here and there, which moves a value that lies between two codes."""
    return ((found - expected).abs().amax(-1) > 1e-5 * expected.abs().amax(-1)).float().mean()


def check_rule(kvcal, x, name):
    found, magnitudes = round_trip(kvcal, x, name)
    scales, expected_scales = torch.cat([-magnitudes.flip(0), magnitudes]), format_rules.fit(x, name)
    scales = magnitudes if name.startswith("fp8") else scales
    if expected_scales is not None:
        assert torch.allclose(scales, expected_scales, rtol=0.01 if "_rot" in name else 0, atol=0), name
    expected = format_rules.round_trip(x, name, scales)
    assert share_that_differs(found, expected) <= (0.005 if "_rot" in name or name == "int4_head" else 0.0005), name
    assert mse(found, x) == pytest.approx(mse(expected, x), rel=1e-4), name


@pytest.mark.release_only
def test_real_keys_and_values(kvcal):
    folder, tokenizer = fetch(kvcal, SMOLLM)
    ids = tokenizer.encode(tiny_models.SAMPLE.read_text()).ids[:512]
    with torch.no_grad():
        layers = oracle.load(folder).base_model(torch.tensor([ids]), use_cache=True).past_key_values.layers
    for layer in (layers[0], layers[14], layers[29]):
        for name in THREE_BIT_STUDY:
            check_rule(kvcal, layer.keys[0], name)
            check_rule(kvcal, layer.values[0], name)


OTHERS = ["d5", "d6_rot", "s2_g16", "s3_g32_rot", "s8_g64", "q4_g32_rot16", "e4m3", "e5m2", "fp8", "fp8_rot"]
OTHERS += ["int4_g64", "mid2_g32_rot32", "mid8_g32", "kivi2", "kivi4_rot", "q6_0", "q4_0_refit", "iq4_nl", "q3_1_head"]
OTHERS += ["q4_1_head", "int8_head", "fp8_head", "int4_head", "lloyd3_rot", "lloyd4", "mxfp4_g16"]


@pytest.mark.parametrize("name", OTHERS)
def test_heavy_tails(kvcal, name):
    check_rule(kvcal, normal(2, 200, 256 if name == "int4_head" else 192) ** 3, name)


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0"])
def test_ggml_types_equal_the_gguf_package_to_the_bit(kvcal, name):
    x = normal(1, 300, 96) * torch.logspace(-9, 4, 300)[:, None]
    ties = (8 * normal(1, 300, 96)).round() / 2
    rows = torch.cat([x, x.bfloat16().float(), ties, ties.clamp(-4, 4), 0 * x[:, :1], 0 * x[:, :1] - 3], 1)
    assert torch.equal(round_trip(kvcal, rows, name)[0], format_rules.by_gguf(rows, name))


@pytest.mark.parametrize("name", ["e4m3", "e5m2"])
def test_casts_of_every_f16_number(kvcal, name):
    x = torch.arange(-(2**15), 2**15).short().view(torch.float16).float().nan_to_num().reshape(1, -1, 64)
    assert torch.equal(round_trip(kvcal, x, name)[0], format_rules.round_trip(x, name))


@pytest.mark.parametrize(("name", "error"), [("d5", 0.0266), ("d6", 0.0265)])
def test_errors_on_normal_data_are_the_known_ones(kvcal, name, error):
    x = normal(2, 1024, 128)
    assert mse(round_trip(kvcal, x, name)[0], x) == pytest.approx(error, rel=0.02)


def test_the_search_is_near_an_exhaustive_one(kvcal):
    x = normal(1, 256, 64)
    for bits in (2, 3, 4):
        magnitudes = torch.logspace(-1, 1, 2000, base=4) * 2 ** (2 - bits)
        best = format_rules.best_of(x.unflatten(-1, (-1, 32)), torch.cat([-magnitudes, magnitudes]), bits)
        errors = [(round_trip(kvcal, x, f"{kind}{bits}_g32")[0] - x).square().sum(-1) for kind in "sq"]
        assert (errors[0] <= errors[1] * (1 + 1e-5)).all()
        assert errors[0].sum() < 1.01 * (best - x).square().sum()


def test_a_dictionary_of_few_or_no_scales(kvcal):
    x = torch.tensor([0.0, 3.0, -3.0, 8.0]).repeat_interleave(32).repeat(1, 9, 1)
    for vectors in (x, 0 * x):
        assert torch.equal(round_trip(kvcal, vectors, "d6")[0], vectors)
