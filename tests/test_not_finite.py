"""A run whose activations are not finite stops, and names the first layer that made them."""

import pytest
import tiny_models
import torch
from program import SMALL, SMALL_MSE, SMALL_PLAN, SMALL_WINDOW

EVALUATE = ["evaluate", *SMALL]


def with_nan(folder, name, **settings):
    def plant(model):
        model.get_parameter(name).view(-1)[5] = torch.nan

    return tiny_models.save(folder, edit=plant, **settings)


@pytest.mark.parametrize(
    "job",
    [SMALL_PLAN, SMALL_MSE, EVALUATE, [*EVALUATE, "--arms", "d5"], [*EVALUATE, "--precision", "bf16"]],
    ids=["gradient", "mse", "evaluate", "dictionary", "bf16"],
)
def test_a_nan_in_the_weights_gives_no_result(kvcal, tmp_path, job):
    folder = with_nan(tmp_path / "model", "model.layers.1.mlp.up_proj.weight")
    line = kvcal.refusal(*job, "--model", folder, "--out", "out", code=1)
    assert line.startswith("kvcal: layer 1 is the first whose output is not finite in ")
    assert not (tmp_path / "out" / "summary.json").exists()


@pytest.mark.parametrize(
    ("name", "maker"),
    [
        ("model.layers.2.linear_attn.in_proj_qkv.weight", "layer 2"),
        ("model.layers.3.self_attn.v_proj.weight", "layer 3"),
        ("lm_head.weight", "the output projection"),
    ],
)
def test_each_kind_of_layer_is_named(kvcal, tmp_path, name, maker):
    folder = with_nan(tmp_path / "model", name, **tiny_models.HYBRID)
    assert f"kvcal: {maker} is the first" in kvcal.refusal(*EVALUATE, "--model", folder, code=1)


@pytest.mark.parametrize("ranks", [None, 5])
def test_a_fault_that_only_a_late_token_meets(kvcal, tmp_path, ranks):
    def plant(model):
        model.model.embed_tokens.weight[7] = torch.inf

    ids = [9] * 3 * SMALL_WINDOW
    ids[2 * SMALL_WINDOW + 60] = 7
    (tmp_path / "ids").write_text(" ".join(map(str, ids)))
    job = [*EVALUATE, "--model", tiny_models.save(tmp_path / "model", edit=plant), "--tokens", "ids"]
    assert "the embedding is the first whose output is not finite in f32, from position 60 with the cache of ref" in (
        kvcal.refusal(*job, code=1, ranks=ranks)
    )
