"""`generate` as a user runs it."""

import re

import oracle
import pytest
import tiny_models
import torch
from hub_server import Hub
from program import SMALL_PLAN
from test_bad_input import edit_config

PROMPT = "It was the best of"


def greedy_ids(folder, count):
    ids = tiny_models.tokenizer().encode(PROMPT).ids
    return (
        oracle.load(folder).generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)[0, len(ids) :].tolist()
    )


def text_of(ids):
    return (
        tiny_models.tokenizer().decode(ids, skip_special_tokens=False).replace("\r\n", "\n").replace("\r", "\n") + "\n"
    )


def test_greedy_text_is_that_of_transformers_up_to_the_end_token(kvcal, own_llama):
    job = ["generate", "--model", own_llama, "--prompt", PROMPT, "--precision", "f32", "--max-tokens", 60]
    ids = greedy_ids(own_llama, 60)
    assert len(ids) == 60
    assert kvcal.output(*job, "--temperature", 0) == text_of(ids)
    edit_config(own_llama, eos_token_id=[2, ids[20]])
    assert kvcal.output(*job, "--top-k", 1) == text_of(ids[: ids.index(ids[20])])


def test_the_end_tokens_of_generation_config_count_too(kvcal, llama, tmp_path):
    ids = greedy_ids(llama, 12)
    files = {path.name: path.read_bytes() for path in llama.iterdir()}
    job = ["--model", "acme/chat", "--prompt", PROMPT, "--precision", "f32", "--temperature", 0]
    with Hub() as hub:
        hub.publish("acme/chat", files | {"generation_config.json": b'{"eos_token_id": [2, %d]}' % ids[8]})
        env = hub.environment(tmp_path / "home")
        kvcal.output("fetch", *job, env=env)
    assert kvcal.output("generate", *job, env=env | {"HF_HUB_OFFLINE": "1"}) == text_of(ids[: ids.index(ids[8])])


def test_the_memory_plan_counts_the_cache(kvcal, own_llama):
    edit_config(own_llama, eos_token_id=greedy_ids(own_llama, 1))
    job = ["generate", "--model", own_llama, "--prompt", PROMPT, "--precision", "f32", "--temperature", 0]
    job += ["--max-tokens", 100_000, "--allow-long"]
    said = kvcal.run(*job).stderr
    planned, cache = float(re.search(r"([\d.]+).MiB of activations", said)[1]), int(re.search(r"Cache: (\d+)", said)[1])
    assert cache < planned * 2**20 < 1.25 * cache
    assert "lower --max-tokens or take a smaller --arm" in kvcal.refusal(*job, "--rank-memory", "100MiB")
    assert kvcal.run(*job, "--rank-memory", "100MiB", "--arm", "mm4").returncode == 0


def test_draws_follow_from_the_seed(kvcal, hybrid):
    job = [
        "generate",
        "--model",
        hybrid,
        "--prompt",
        PROMPT,
        "--max-tokens",
        12,
        "--arm",
        "d5_rot/fp8",
        "--fit-length",
        256,
    ]
    assert kvcal.output(*job, "--threads", 1) == kvcal.output(*job) != kvcal.output(*job, "--seed", 1)


@pytest.mark.release_only
def test_a_plan_holds_the_bytes_that_calibrate_reports(kvcal, llama):
    result = kvcal.job("--model", llama, *SMALL_PLAN, "--bits", 6)
    plan = result.arms["plan"]
    (kvcal.folder / "ids").write_text("0 " * (plan["length"] - 2))
    job = ["--model", llama, "--tokens", "ids", "--max-tokens", 3, "--arm", f"plan:{result.folder}"]
    said = kvcal.run("generate", *job).stderr
    assert re.search(r"Decoding: 2 steps in \S+ s, \S+ tokens/s", said)
    values = plan["length"] * 3 * 2 * 2 * 32
    assert f"Cache: {round(plan['bits'] * values / 8)} bytes for {plan['length']} tokens" in said
    assert f"{plan['fixed_bytes']} bytes of tables" in said


@pytest.mark.release_only
def test_a_plug_in_decodes_too(kvcal, llama, plugin):
    job = ["generate", "--model", llama, "--prompt", PROMPT, "--max-tokens", 30, "--precision", "f32"]
    rounded = kvcal.run(*job, "--plugin", plugin, "--arm", "square4")
    assert rounded.returncode == 0
    assert "5.000 bits a value" in rounded.stderr


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ([], "needs --prompt"),
        (["--prompt", "a", "--tokens", "ids"], "not both"),
        (["--tokens", "ids"], "token id 99999 is outside"),
        (["--prompt", "a", "--arm", "mm4,mm5"], '--arm: unknown format "mm4,mm5"'),
        (["--prompt", "a", "--arm", "int4_g64"], "groups of 64 do not divide"),
        (["--prompt", "a", "--max-tokens", 2048], "need 2049 positions"),
        (["--prompt", "a", "--fit-text", "builtin"], "has no scales to fit"),
    ],
)
def test_bad_input_is_named(kvcal, llama, flags, reason):
    (kvcal.folder / "ids").write_text("1 99999")
    assert reason in kvcal.refusal("generate", "--model", llama, *flags)
