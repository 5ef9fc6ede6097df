"""The `weights` command. transformers, with weights that something else has rounded, is the truth."""

import re
import shutil

import luna
import numpy as np
import oracle
import pytest
import tiny_models
import torch
from program import SMALL, SMALL_WINDOW, Program, assert_same_folder, can_unshare
from safetensors.torch import save_file
from test_bad_input import edit_config
from test_families import MODELS
from test_gguf import GGML_FORMATS, tensors_of, values_of
from test_resume import stop
from test_weights import FP8, encode_fp8
from transformers import AutoModelForCausalLM

TOKENS = 12
JOB = ["weights", *SMALL, "--max-tokens", TOKENS]
CONTEXT = SMALL[1]
END_TOKENS = list(range(300, 316))


def end_some_texts_early(model):
    model.lm_head.weight[END_TOKENS] *= 1.4


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    shape = {"hidden_size": 256, "intermediate_size": 96, "num_hidden_layers": 2, "eos_token_id": END_TOKENS}
    return tiny_models.save(tmp_path_factory.mktemp("models") / "qwen", "qwen2", edit=end_some_texts_early, **shape)


@pytest.fixture(scope="module")
def compared(build, qwen, tmp_path_factory):
    formats = ",".join([*GGML_FORMATS, "int4_g32"]).lower()
    program = Program(build, tmp_path_factory.mktemp("compared"))
    return program.job(*JOB, "--model", qwen, "--formats", formats, "--temperature", 0)


def from_file(qwen, result, name):
    model = AutoModelForCausalLM.from_pretrained(qwen, gguf_file=str(result.folder / f"{name}.gguf"), dtype="float32")
    return model.eval()


@torch.no_grad()
def check_figures(result, name, reference, rounded):
    ids = torch.tensor(result.datasets["scores/tokens"]).long()
    exact, logits = (model(ids[:, :-1]).logits[:, CONTEXT:].double() for model in (reference, rounded))
    arm, log_p = result.arms[name], logits.log_softmax(-1)
    kl = oracle.kl(exact.log_softmax(-1), log_p)
    stored = result.datasets["scores/kl"][list(result.arms).index(name)]
    np.testing.assert_allclose(stored, kl, rtol=0.01, atol=2e-6)
    assert arm["kl_low"] <= arm["mean_kl"] <= arm["kl_high"]
    assert arm["ppl"] == pytest.approx(float(log_p.gather(2, ids[:, CONTEXT + 1 :, None]).mean().neg().exp()), rel=1e-4)
    assert arm["top1"] == pytest.approx(float((exact.argmax(-1) == logits.argmax(-1)).double().mean()))
    centred = [each - each.mean(-1, keepdim=True) for each in (exact, logits)]
    for key, pair in {"raw_cosine": (exact, logits), "cosine": centred}.items():
        assert arm[key] == pytest.approx(float(torch.cosine_similarity(*pair, -1).mean()), abs=2e-6)


def greedy(model, prompt, ends=()):
    ids = tiny_models.tokenizer().encode(prompt).ids
    start = len(ids)
    with torch.no_grad():
        while (
            len(ids) < start + TOKENS and (token := int(model(torch.tensor([ids])).logits[0, -1].argmax())) not in ends
        ):
            ids.append(token)
    return ids[start:]


@pytest.mark.parametrize("name", ["F32", "F16", "Q8_0", "Q5_K_M", "Q4_K_M"])
def test_figures_are_those_of_the_exported_bytes(qwen, compared, name):
    check_figures(compared, name, oracle.load(qwen), from_file(qwen, compared, name))
    tensors = tensors_of(compared.folder / f"{name}.gguf").values()
    arm, parameters = compared.arms[name], sum(values_of(tensor).size for tensor in tensors)
    assert arm["bytes"] == sum(tensor.n_bytes for tensor in tensors)
    assert arm["bits"] == pytest.approx(8 * arm["bytes"] / parameters)
    assert compared.json("summary")["parameters"] == parameters


def test_texts_are_those_of_the_exported_bytes(qwen, compared):
    model, entries = from_file(qwen, compared, "Q4_0"), compared.json("summary")["generations"]
    rows = compared.datasets["generations/tokens"][list(compared.arms).index("Q4_0")]
    lengths = set()
    for entry, row, first in zip(entries, rows, compared.datasets["generations/tokens"][0], strict=False):
        expected, output = greedy(model, entry["prompt"], END_TOKENS), entry["outputs"]["Q4_0"]
        assert row.tolist() == expected + [-1] * (TOKENS - len(expected))
        assert output["text"] == tiny_models.tokenizer().decode(expected, skip_special_tokens=False)
        assert output["same"] == np.array_equal(row, first)
        assert output["shared_tokens"] == np.cumprod((row == first) & (row >= 0)).sum()
        lengths.add(output["tokens"])
    assert len(entries) == 15 and min(lengths) < TOKENS == max(lengths)


def int4(weight):
    blocks = torch.nn.functional.pad(weight.flatten(), (0, -weight.numel() % 32)).view(-1, 32)
    step = (blocks.abs().amax(1, keepdim=True) / 7).clamp(min=1e-8)
    return (((blocks / step + 8).round() - 8) * step).flatten()[: weight.numel()].view_as(weight)


@pytest.mark.parametrize(
    "name",
    ["dbrx", *(pytest.param(name, marks=pytest.mark.release_only) for name in ["gemma3", "qwen3.5-moe", "deepseek"])],
)
def test_int4_rounds_every_matrix_of_any_family(kvcal, tmp_path, name):
    folder = tiny_models.save(tmp_path / name, **MODELS[name] | {"multimodal": False, "eos_token_id": None})
    (tmp_path / "prompts").write_text("Once upon a time\r\n\n \nIt was\nSo the story went on, and on\n")
    flags = ["--formats", "int4_g32", "--prompts", "prompts", "--temperature", 0, "--skip-gguf"]
    result, rounded = kvcal.job(*JOB, "--model", folder, *flags), oracle.load(folder)
    for key, weight in rounded.named_parameters():
        if key.endswith("mlp.w2"):
            weight.data = int4(weight.data.view(6, -1, 128).mT.contiguous()).mT.reshape(-1, 128)
        elif weight.ndim > 1 and not re.search(r"conv1d|router|gate\.weight", key):
            weight.data = int4(weight.data)
    check_figures(result, "int4_g32", oracle.load(folder), rounded)
    assert result.json("summary")["parameters"] == rounded.num_parameters()
    entries = result.json("summary")["generations"]
    assert [entry["prompt"] for entry in entries] == ["Once upon a time", "It was", "So the story went on, and on"]
    assert result.datasets["generations/tokens"][1, :3].tolist() == [greedy(rounded, e["prompt"]) for e in entries]
    assert not list(result.folder.glob("*.gguf*")) and "no_gguf" not in result.json("summary")


@pytest.mark.release_only
def test_every_format_gets_the_same_draws(kvcal, llama):
    """The checkpoint is bf16, so BF16 is the same model."""
    job = [*JOB, "--model", llama, "--formats", "BF16,Q8_0", "--skip-gguf"]
    result, reseeded = kvcal.job(*job), kvcal.job(*job, "--seed", 1)
    tokens = result.datasets["generations/tokens"]
    assert np.array_equal(tokens[0], tokens[1])
    assert result.arms["BF16"]["same_generations"] == 15
    first_agree = (tokens[0, :, 0] == tokens[2, :, 0]).mean()
    assert first_agree > 0.5 > (tokens[0, :15, 0] == reseeded.datasets["generations/tokens"][0, :15, 0]).mean()


def parrot(tmp_path, word):
    """A model that says this and nothing else."""
    tokenizer = tiny_models.Tokenizer.from_str(tiny_models.tokenizer().to_str())
    tokenizer.add_tokens([word])

    def edit(model):
        model.gpt_neox.final_layer_norm.weight.zero_()
        model.gpt_neox.final_layer_norm.bias.fill_(1)
        model.get_output_embeddings().weight[tokenizer.token_to_id(word)] = 1

    folder = tiny_models.save(tmp_path / "model", "gpt_neox", edit=edit, vocab_size=tiny_models.VOCABULARY + 1)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.release_only
def test_checks_look_for_their_answers(kvcal, tmp_path):
    folder = parrot(tmp_path, " late")
    result = kvcal.job(*JOB, "--model", folder, "--formats", "F32", "--skip-gguf", "--max-tokens", 52)
    outputs = {check["skill"]: check["outputs"]["F32"] for check in result.json("summary")["checks"]}
    assert [skill for skill, output in outputs.items() if output.get("passed")] == ["vocabulary"]
    assert outputs["fluency"] == {"text": " late" * 50, "tokens": 50, "shared_tokens": 50, "same": True}
    assert re.search(r"^F32 .* 15/15 +1/5$", result.stdout, re.M)


@pytest.mark.release_only
def test_the_recommendation_is_the_smallest_file_within_the_limit(kvcal, qwen, compared):
    arms = compared.arms
    assert arms["Q4_0"]["bytes"] < arms["Q4_K_M"]["bytes"] and arms["Q4_0"]["kl_high"] > arms["Q4_K_M"]["kl_high"]
    between = (arms["Q4_K_M"]["mean_kl"] + arms["Q4_K_M"]["kl_high"]) / 2
    for limit, expected in [(0, "F32"), (between, "Q8_0"), (arms["Q4_K_M"]["kl_high"] * 1.001, "Q4_K_M"), (9, "Q4_0")]:
        flags = ["--formats", "Q8_0,int4_g32,Q4_0,Q4_K_M", "--max-kl", limit, "--skip-gguf", "--max-tokens", 1]
        result = kvcal.job(*JOB, "--model", qwen, *flags)
        assert result.json("summary")["recommendation"]["arm"] == expected
        assert f"Recommended: {expected}," in result.stdout


@pytest.mark.release_only
def test_ranks_change_nothing(kvcal, compared):
    again = kvcal.job(compared.folder / "job.yaml", ranks=3)
    assert sorted(path.stem for path in again.folder.glob("*.gguf")) == sorted(["F32", *GGML_FORMATS])
    assert_same_folder(again, compared)


@pytest.mark.release_only
def test_a_stopped_job_keeps_its_formats_and_replaces_a_lost_file(kvcal, llama):
    job = [*JOB, "--model", llama, "--spans", 1, "--formats", "Q8_0,Q4_0", "--max-tokens", 2]
    folder = stop(kvcal, job, after=1 + 2 * 2, save_every=120)
    assert sorted(path.name for path in folder.glob("*.gguf*")) == ["F32.gguf.partial", "Q8_0.gguf.partial"]
    (folder / "F32.gguf.partial").unlink()
    written = (folder / "Q8_0.gguf.partial").stat().st_mtime_ns
    assert_same_folder(kvcal.job(*job, out=folder, ranks=2), kvcal.job(*job))
    assert (folder / "Q8_0.gguf").stat().st_mtime_ns == written


@pytest.mark.release_only
def test_an_fp8_checkpoint_equals_its_decoded_twin(kvcal, own_llama, tmp_path):
    twin = shutil.copytree(own_llama, tmp_path / "twin/model")
    save_file(encode_fp8(own_llama, *FP8["blocks"]), twin / "model.safetensors")
    first, second = (
        kvcal.job(*JOB, "--model", each, "--formats", "Q4_0", "--max-tokens", 1) for each in (own_llama, twin)
    )
    assert first.arms == second.arms
    for name in ("F32.gguf", "Q4_0.gguf"):
        assert (first.folder / name).read_bytes() == (second.folder / name).read_bytes()


@pytest.mark.release_only
@pytest.mark.any_gpu
def test_a_gpu_and_little_memory_agree(kvcal, llama):
    job = [*JOB, "--model", llama, "--formats", "Q4_0", "--spans", 1, "--max-tokens", 2, "--skip-gguf"]
    usual, short = kvcal.job(*job), kvcal.job(*job, "--rank-memory", "1900kB")
    assert not short.json("summary")["memory_plans"]["f32"]["resident"]
    np.testing.assert_equal(short.datasets, usual.datasets)
    (kvcal.folder / "one").write_text("It was")
    on_gpu = kvcal.job(*job, "--prompts", "one", "--device", "cuda", env=kvcal.gpu)
    for key in ("mean_kl", "ppl", "cosine"):
        assert on_gpu.arms["Q4_0"][key] == pytest.approx(usual.arms["Q4_0"][key], rel=1e-4)


@pytest.mark.release_only
def test_control_characters_do_not_reach_the_terminal(kvcal, tmp_path):
    result = kvcal.job(*JOB, "--model", parrot(tmp_path, "a\0\x1b[2J\nb"), "--formats", "F32", "--max-tokens", 1)
    assert result.json("summary")["generations"][0]["outputs"]["F32"]["text"] == "a\ufffd\x1b[2J\nb"
    assert " a\ufffd\\x1b[2J\\nb\n" in result.stdout


def test_show_prints_it_again(kvcal, compared):
    assert compared.stdout.startswith(kvcal.output("show", compared.folder))


@pytest.mark.release_only
def test_force_leaves_no_file_of_the_earlier_job(kvcal, qwen, compared, tmp_path):
    folder = shutil.copytree(compared.folder, tmp_path / "copy")
    kvcal.job(*JOB, "--model", qwen, "--formats", "Q8_0", "--max-tokens", 1, "--force", out=folder)
    assert sorted(path.name for path in folder.glob("*.gguf*")) == ["F32.gguf", "Q8_0.gguf"]


@pytest.mark.release_only
def test_lunas_step_and_tokens_are_reported(kvcal, tmp_path):
    twin = luna.save_twin(tmp_path / "twin")
    job = [*JOB, "--tokenizer", twin, "--formats", "F32", "--skip-gguf"]
    torch.save({"model": luna.state_dict(twin), "step": 1234, "tokens_seen": 4_500_000_000}, tmp_path / "latest.pt")
    torch.save(luna.state_dict(twin), tmp_path / "final.pt")
    parameters = oracle.load(twin).num_parameters()
    assert (
        f"\n{parameters} parameters, at step 1234, after 4500000000 tokens\n"
        in kvcal.job(*job, "--model", "latest.pt").stdout
    )
    assert kvcal.job(*job, "--model", "final.pt").json("summary")["step"] is None


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--formats", "Q8_0,q3_g32"], '--formats has "q3_g32", but the formats of weights are F32, F16'),
        (["--precision", "bf16"], "weights takes no --precision"),
        (["--weights", "nf4"], "weights takes no --weights"),
        (["--prompts", "absent"], "cannot read absent"),
        (["--prompts", "blank"], "blank has no prompts"),
        (["--prompts", "long"], "prompt 2 and its continuation need"),
        (["--context", 90], "lower --context, or"),
    ],
)
def test_bad_input(kvcal, own_llama, tmp_path, flags, expected):
    edit_config(own_llama, max_position_embeddings=SMALL_WINDOW)
    (tmp_path / "blank").write_text(" \n\n")
    (tmp_path / "long").write_text("short\n" + "and so on " * 40)
    assert expected in kvcal.refusal(*JOB, "--model", own_llama, *flags)


@pytest.mark.parametrize(("value", "expected"), [(1e5, "with weights in F16"), (float("nan"), "layer 1")])
def test_logits_that_are_not_finite_name_their_cause(kvcal, tmp_path, value, expected):
    folder = tiny_models.save(
        tmp_path / "model", edit=lambda model: model.model.layers[1].mlp.up_proj.weight[0].fill_(value)
    )
    assert expected in kvcal.run(*JOB, "--model", folder, "--out", "out").stderr
    assert not list((tmp_path / "out").glob("*.gguf"))


@pytest.mark.release_only
def test_a_small_disk_is_refused_before_the_work(kvcal, llama, tmp_path):
    if not can_unshare("-m"):
        pytest.skip("a small disk needs a mount namespace")
    (tmp_path / "disk").mkdir()
    prefix = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs -o size=1m none disk; "$@"', "sh"]
    assert "the GGUF files need" in kvcal.refusal(*JOB, "--model", llama, "--out", "disk", prefix=prefix)
