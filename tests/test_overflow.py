"""Gemma 3's activations outgrow f16. On a GPU, --precision auto keeps its promise wherever they do."""

import pytest
import tiny_models
from program import SMALL, SMALL_PLAN, SMALL_WINDOW
from test_devices import assert_promise

pytestmark = pytest.mark.release_only

IDS = tiny_models.tokenizer().encode(tiny_models.SAMPLE.read_text()).ids
LATE_TOKENS = sorted(set(IDS[SMALL_WINDOW : 8 * SMALL_WINDOW]) - set(IDS[:SMALL_WINDOW]))[::8]


def in_the_residual(model):
    for layer in model.model.layers:
        layer.mlp.down_proj.weight *= 2**16
        for norm in (layer.post_attention_layernorm, layer.post_feedforward_layernorm):
            norm.weight.add_(1).mul_(2**16)


def inside_an_mlp(model):
    model.model.layers[1].mlp.up_proj.weight *= 2**16


def after_the_first_window(model):
    """Only some tokens have a first channel, which the first MLP blows up."""
    embedding, layer = model.model.embed_tokens.weight, model.model.layers[0]
    embedding[:, 0] = 0
    embedding[LATE_TOKENS, 0] = 1
    layer.post_attention_layernorm.weight[0] = -1
    layer.mlp.up_proj.weight[:, 0] = 2**15


@pytest.mark.parametrize(
    ("edit", "precision"), [(in_the_residual, "f16"), (inside_an_mlp, "bf16"), (after_the_first_window, "f32")]
)
@pytest.mark.any_gpu
def test_evaluate(kvcal, tmp_path, edit, precision):
    folder = tiny_models.save(tmp_path / "model", **tiny_models.GEMMA, edit=edit)
    job = ["evaluate", "--model", folder, *SMALL, "--arms", "mm3"]
    result = kvcal.job(*job, "--device", "cuda", env=kvcal.gpu)
    assert result.arms["mm3"]["precision"] == precision
    assert_promise(result, kvcal.job(*job, "--precision", "f32"))


@pytest.mark.parametrize("edit", [in_the_residual, inside_an_mlp, after_the_first_window])
@pytest.mark.any_gpu
def test_prices(kvcal, tmp_path, edit):
    folder = tiny_models.save(tmp_path / "model", **tiny_models.GEMMA, edit=edit)
    job = [
        "--model",
        folder,
        *SMALL_PLAN,
        "--spans",
        1,
        "--fit-spans",
        2,
        "--recall",
        0,
        "--formats",
        "mm3",
        "--bits",
        6,
    ]
    fast = kvcal.job(*job, "--device", "cuda", env=kvcal.gpu)
    exact = kvcal.job(*job, "--precision", "f32")
    prices = [result.datasets["sweep/kl"].sum((0, 1, 2)) for result in (fast, exact)]
    assert prices[0] == pytest.approx(prices[1], rel=0.1)
