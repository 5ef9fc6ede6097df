"""The Cache class for transformers, against `evaluate` and against transformers' own cache."""

import copy

import oracle
import pytest
import tiny_models
import torch
from program import SMALL, SMALL_PLAN, Program
from transformers import AutoModelForImageTextToText

import kvcal as package

pytestmark = pytest.mark.release_only

MODELS = {
    "llama": {},
    "partial rotary": {"family": "gpt_neox", "num_attention_heads": 2},
    "sliding": tiny_models.GEMMA,
    "linear": tiny_models.HYBRID,
    "latent": tiny_models.DEEPSEEK,
}
PROMPTS = [list(range(10, 45)), [0, 7, 300], list(range(900, 920))]
GREEDY = {
    "max_new_tokens": 12,
    "eos_token_id": None,
    "pad_token_id": 1,
    "output_logits": True,
    "return_dict_in_generate": True,
}


@pytest.fixture(scope="module", autouse=True)
def library(build):
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setenv("KVCAL_LIBRARY", str(build / "libkvcal.so"))
        yield


class Subject:
    def __init__(self, build, folder, settings):
        self.folder, self.kvcal = tiny_models.save(folder / "model", **settings), Program(build, folder)
        self.model = oracle.load(self.folder)
        self.plan = self.calibrate("fit")

    def calibrate(self, formats):
        return f"plan:{self.kvcal.job('calibrate', '--model', self.folder, *SMALL_PLAN, '--formats', formats).folder}"


@pytest.fixture(scope="module", params=MODELS)
def subject(request, build, tmp_path_factory):
    return Subject(build, tmp_path_factory.mktemp("subject"), MODELS[request.param])


@pytest.fixture(scope="module")
def model(llama):
    return oracle.load(llama)


def padded(prompts):
    longest = max(map(len, prompts))
    return {
        "input_ids": torch.tensor([[1] * (longest - len(ids)) + ids for ids in prompts]),
        "attention_mask": torch.tensor([[0] * (longest - len(ids)) + [1] * len(ids) for ids in prompts]),
    }


def stepwise_kl(model, arm, windows, context):
    cache, ids = package.Cache(model, arm), torch.tensor(windows)[:, :-1]
    logits = torch.cat([model(token, cache=cache).logits for token in ids.split(1, 1)], 1)
    reference, found = (x[:, context:].double().log_softmax(-1) for x in (model(ids).logits, logits))
    return oracle.kl(reference, found).mean().item()


def test_token_by_token_kl_is_that_of_evaluate(subject):
    arms = [subject.plan, subject.calibrate("fit_post"), "q4_g32_rot"]
    result = subject.kvcal.job(
        "evaluate", "--model", subject.folder, *SMALL, "--precision", "f32", "--arms", ",".join(arms)
    )
    for arm in arms:
        found = stepwise_kl(subject.model, arm, result.datasets["scores/tokens"], 48)
        assert found == pytest.approx(result.arms[arm]["mean_kl"], rel=0.1), arm


@pytest.mark.parametrize("how", [{}, {"num_beams": 3, "num_return_sequences": 2}, {"prefill_chunk_size": 16}])
def test_an_exact_arm_generates_as_transformers_does(subject, how):
    model, inputs = subject.model, padded(PROMPTS) | GREEDY | how
    expected, found = model.generate(**inputs), model.generate(**inputs, cache=package.Cache(model, "f32"))
    assert torch.equal(found.sequences, expected.sequences)
    assert torch.allclose(torch.stack(found.logits), torch.stack(expected.logits), atol=1e-3)


def test_padding_is_not_stored(subject):
    def first_logits(prompts):
        inputs = padded(prompts) | GREEDY | {"max_new_tokens": 2}
        return subject.model.generate(**inputs, cache=package.Cache(subject.model, subject.plan)).logits[1]

    alone = torch.cat([first_logits([ids]) for ids in PROMPTS])
    exact = subject.model.generate(**padded(PROMPTS) | GREEDY).logits[1]
    assert (first_logits(PROMPTS) - alone).norm() < 0.1 * (exact - alone).norm()


def test_a_cache_can_be_copied_reset_and_rearranged(model):
    ids, cache = torch.tensor([PROMPTS[0][:20], PROMPTS[2]]), package.Cache(model, "q4_0+recent3")
    model(ids[:, :-1], cache=cache)
    assert cache.nbytes == 2 * 3 * 4 * (16 * 18 + 3 * 64)
    twin = copy.deepcopy(cache)
    expected = model(ids[:, -1:], cache=cache).logits
    twin.batch_repeat_interleave(2)
    twin.batch_select_indices(torch.tensor([3, 0, 1]))
    assert torch.allclose(model(ids[[1, 0, 0], -1:], cache=twin).logits, expected[[1, 0, 0]], atol=0.02)
    cache.reset()
    assert cache.get_seq_length() == cache.nbytes == 0
    assert torch.allclose(model(ids[:1], cache=cache).logits, model(ids[:1]).logits, atol=1e-4)


def test_a_bf16_model_with_sdpa(model):
    narrow, inputs = copy.deepcopy(model).bfloat16(), padded(PROMPTS) | GREEDY
    narrow.set_attn_implementation("sdpa")
    found = narrow.generate(**inputs, cache=package.Cache(narrow, "bf16"))
    assert torch.equal(found.sequences, narrow.generate(**inputs).sequences)


@pytest.mark.parametrize("settings", [tiny_models.HYBRID, tiny_models.GEMMA], ids=["qwen", "gemma"])
def test_a_multimodal_model_takes_only_text(tmp_path, settings):
    folder = tiny_models.save(tmp_path / "model", multimodal=True, **settings)
    model, inputs = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32), padded(PROMPTS)
    found = model.generate(**inputs | GREEDY, cache=package.Cache(model, "f32"))
    assert torch.equal(found.sequences, model.generate(**inputs | GREEDY).sequences)
    with pytest.raises(ValueError, match="only text"):
        model(**inputs, pixel_values=torch.zeros(1), cache=package.Cache(model, "f32"))


def test_a_plugin(kvcal, llama, model, plugin):
    result = kvcal.job(
        "evaluate", "--model", llama, *SMALL, "--precision", "f32", "--plugin", plugin, "--arms", "square4"
    )
    package.load_plugin(plugin)
    found = stepwise_kl(model, "square4", result.datasets["scores/tokens"], 48)
    assert found == pytest.approx(result.arms["square4"]["mean_kl"], rel=0.1)
    with pytest.raises(ValueError, match="has another plug-in already"):
        package.load_plugin(llama / "config.json")


def test_what_would_be_wrong_is_refused(llama, model):
    ids, inputs = torch.tensor([PROMPTS[0]]), padded(PROMPTS)

    def refusal(*steps, using=model):
        cache = package.Cache(model, "q8_0")
        with pytest.raises(ValueError) as raised:
            for step in steps:
                using(**step, cache=cache)
        return str(raised.value)

    assert "pass position_ids" in refusal(inputs)
    assert "count its real tokens from 0" in refusal({"input_ids": ids, "position_ids": ids})
    assert "attention_mask of shape [1, 35]" in refusal({"input_ids": ids, "attention_mask": torch.ones(1, 1, 35, 35)})
    assert "holds 1 sequences, but the batch has 3" in refusal({"input_ids": ids}, {"input_ids": ids.repeat(3, 1)})
    counted = inputs | {"position_ids": inputs["attention_mask"].cumsum(-1) - 1}
    assert "must start with the mask" in refusal(counted, {"input_ids": inputs["input_ids"]})
    assert "made for another model" in refusal({"input_ids": ids}, using=oracle.load(llama))
    with torch.enable_grad():
        assert "no gradient" in refusal({"input_ids": ids})
    with pytest.raises(ValueError, match="cropped"):
        model.generate(ids, cache=package.Cache(model, "q8_0"), prompt_lookup_num_tokens=3, max_new_tokens=4)
    with pytest.raises(NotImplementedError, match="cropped"):
        package.Cache(model, "q8_0").crop(-1)
    with pytest.raises(ValueError, match="cannot read absent/plan.json"):
        package.Cache(model, "plan:absent")


def test_an_interrupted_pass_is_not_continued(model):
    ids, cache = torch.tensor([PROMPTS[1]]), package.Cache(model, "q8_0")
    with model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        model(ids, cache=cache)
    with pytest.raises(ValueError, match="call reset"):
        model(ids, cache=cache)
