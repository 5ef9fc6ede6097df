"""Published checkpoints against transformers. They are downloaded on first use."""

import oracle
import pytest
import tiny_models
import torch
from test_calibrate_mse import TEXT, sensitivity
from test_families import logits_kl
from tokenizers import Tokenizer

SMOLLM, PYTHIA = "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-160m"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

pytestmark = pytest.mark.release_only


def fetch(kvcal, name):
    folder = kvcal.output("fetch", "--model", name).strip()
    return folder, Tokenizer.from_file(f"{folder}/tokenizer.json")


@pytest.mark.parametrize("name", [SMOLLM, PYTHIA, GRANITE])
def test_logits(kvcal, name):
    folder, tokenizer = fetch(kvcal, name)
    assert logits_kl(kvcal, folder, tokenizer.encode(TEXT).ids[:256]).mean() < 1e-6


@pytest.mark.parametrize("name", [SMOLLM, PYTHIA])
def test_sensitivity_and_verified_kl(kvcal, tmp_path, name):
    folder, tokenizer = fetch(kvcal, name)
    (tmp_path / "fit.txt").write_text(TEXT[20000:])
    # Many windows, as the codes of each first token are one draw: one window's KL moves by a tenth with the last bits.
    spans = ["--context", 32, "--spans", 24]
    result = kvcal.job("--model", name, "--fit-text", "fit.txt", "--sensitivity", "mse", "--rows", 12, *spans)
    model = oracle.load(folder)
    expected = oracle.head_mse(model, oracle.rows(tokenizer, TEXT[20000:], 12)).sum(2)
    assert sensitivity(result) == pytest.approx(expected, rel=0.01)
    windows = oracle.windows(tokenizer.encode(tiny_models.SAMPLE.read_text()).ids, 24, 64)
    kl = oracle.scores(model, windows, 32, oracle.uniform("mm4"))[0]
    assert result.arms["mm4"]["mean_kl"] == pytest.approx(kl.mean(), rel=0.1)


def test_greedy_text(kvcal):
    folder, tokenizer = fetch(kvcal, SMOLLM)
    prompt = (
        "<|im_start|>user\nWhat is the capital of Japan? Answer in Japanese too.<|im_end|>\n<|im_start|>assistant\n"
    )
    ids = tokenizer.encode(prompt).ids
    drawn = oracle.load(folder).generate(torch.tensor([ids]), max_new_tokens=40, do_sample=False)[0, len(ids) :]
    job = ["--model", folder, "--prompt", prompt, "--max-tokens", 40, "--temperature", 0, "--precision", "f32"]
    assert kvcal.output("generate", *job) == tokenizer.decode(drawn.tolist()) + "\n"
