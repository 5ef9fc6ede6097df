"""Exported files against llama.cpp, which loads, tokenizes and quantizes them, and against the gguf package."""

import json
import os
import subprocess

import gguf
import luna
import numpy as np
import pytest
import sentencepiece
import tiny_models
import torch
from hub_server import Hub
from safetensors.torch import load_file
from test_bad_input import edit_config
from test_families import LLAMA3, MODELS, YARN
from test_tokenizer import STYLES, byte_level, pre
from test_tokenizer_files import RUNS, trained

BRIEF = ["weights", "--context", 8, "--spans", 1, "--max-tokens", 1]
GGML_FORMATS = ["F16", "BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0"]
# Rows of 256 and 96 values: whole super blocks, and only small blocks.
WIDE = {"hidden_size": 256, "head_dim": 24, "intermediate_size": 96, "dtype": torch.float32}
# llama.cpp leaves out NFC, and reads a file up to a NUL.
TEXT = (
    tiny_models.SAMPLE.read_text()[:6000]
    + "I'LL pay 12345.678€ for HTTPServer's 日本語…\n\n \t x\t// y/\n"
    + " ".join(RUNS)
)


def run(program, *arguments):
    patient = {"OMP_WAIT_POLICY": "passive", "KMP_BLOCKTIME": "0", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, env=os.environ | patient, timeout=300)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(), done.stderr.decode(errors="replace")


def keys_of(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def values_of(tensor):
    return gguf.dequantize(tensor.data, tensor.tensor_type)


def llama_cpp_log_probabilities(llama_cpp, path, windows, *more):
    """The tokens, and [scored token, vocabulary]. They come from its file: under load it loses log lines."""
    (spans, length), saved = windows.shape, path.with_suffix(".logits")
    flags = ["-c", length, "-b", length, "--chunks", spans, "-t", 1, "--no-warmup", "--save-all-logits", saved]
    run(llama_cpp / "llama-perplexity", "-m", path, "-f", tiny_models.SAMPLE, "-fit", "off", *flags, *more)
    tokens = np.fromfile(saved, np.int32, windows.size, offset=20).reshape(windows.shape)
    rows = np.fromfile(saved, np.uint16, offset=20 + tokens.nbytes).reshape(tokens[:, length // 2 + 1 :].size, -1)
    step, lowest = rows[:, :4].copy().view(np.float32).T[..., None]
    return tokens, step * rows[:, 4:] + lowest


def llama_cpp_scores(llama_cpp, path, windows):
    """The tokens, and the perplexity."""
    tokens, rows = llama_cpp_log_probabilities(llama_cpp, path, windows)
    return tokens, np.exp(-rows[range(len(rows)), tokens[:, windows.shape[1] // 2 + 1 :].flatten()].mean())


def check_perplexities(kvcal, llama_cpp, *model):
    result = kvcal.job(*BRIEF, "--context", 64, "--spans", 3, "--formats", "Q4_K_M", "--model", *model)
    windows = result.datasets["scores/tokens"]
    for arm in result.arms.values():
        assert (result.folder / arm["file"]).stat().st_size == arm["file_bytes"]
        tokens, perplexity = llama_cpp_scores(llama_cpp, result.folder / arm["file"], windows)
        assert np.array_equal(tokens[:, 1:], windows[:, 1:])
        assert perplexity == pytest.approx(arm["ppl"], rel=0.01)


SHORT_YARN = YARN | {"original_max_position_embeddings": 64}
EXPORTED = {
    "llama-biases-head-80": MODELS["llama-biases-head-80"],
    "llama3-rope-tied": MODELS["llama3-rope"] | {"tie_word_embeddings": True, "hidden_size": 256},
    "mistral-linear-rope": MODELS["mistral"] | MODELS["linear-rope"],
    "qwen2-yarn": {"family": "qwen2", "rope_parameters": SHORT_YARN},
    "qwen3-yarn-amplitude": MODELS["qwen3"] | {"rope_parameters": SHORT_YARN | {"attention_factor": 0.7}},
    "neox": MODELS["neox"],
}


@pytest.mark.parametrize("name", EXPORTED)
@pytest.mark.release_only
def test_llama_cpp_gets_the_reported_perplexity(kvcal, llama_cpp, tmp_path, name):
    check_perplexities(kvcal, llama_cpp, tiny_models.save(tmp_path / name, **EXPORTED[name]))


@pytest.mark.release_only
def test_llama_cpp_runs_luna(kvcal, llama_cpp, tmp_path):
    twin = luna.save_twin(tmp_path / "twin", width=256)
    torch.save(luna.state_dict(twin), tmp_path / "latest.pt")
    check_perplexities(kvcal, llama_cpp, "latest.pt", "--tokenizer", twin)


def add_awkward_rows(model):
    for weight in (model.model.embed_tokens.weight, model.model.layers[0].self_attn.v_proj.weight):
        weight[1], weight[2], weight[3] = 0, 0.01, -0.01
        weight[4], weight[5], weight[6, ::97] = weight[4].abs(), weight[5] * 1e-6, 3
        weight[7] = (weight[7] * 64).round() / 64


TALL = {"num_hidden_layers": 80, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 32}
MIXES = {
    "rows-of-200": ({}, ["Q4_K_M", "Q6_K"]),
    "every-type": (WIDE | {"num_hidden_layers": 9, "edit": add_awkward_rows}, GGML_FORMATS),
    "tied-narrow": ({"tie_word_embeddings": True, "intermediate_size": 256}, ["Q4_K_M", "Q4_0"]),
    "fused": ({"family": "gpt_neox", "hidden_size": 256}, ["Q4_K_M"]),
    "shaped-as-70b": (WIDE | TALL, ["Q4_K_M"]),
}


@pytest.mark.parametrize("name", MIXES)
@pytest.mark.release_only
def test_types_and_values_are_llama_quantizes(kvcal, llama_cpp, tmp_path, name):
    settings, formats = MIXES[name]
    result = kvcal.job(*BRIEF, "--model", tiny_models.save(tmp_path / name, **settings), "--formats", ",".join(formats))
    for each in formats:
        run(llama_cpp / "llama-quantize", result.folder / "F32.gguf", tmp_path / "theirs.gguf", each, 1)
        ours, theirs = (gguf.GGUFReader(path) for path in (result.folder / f"{each}.gguf", tmp_path / "theirs.gguf"))
        assert ours.fields["general.file_type"].contents() == theirs.fields["general.file_type"].contents()
        assert result.arms[each]["bytes"] == sum(tensor.n_bytes for tensor in theirs.tensors)
        expected = {tensor.name: tensor for tensor in theirs.tensors}
        for tensor in ours.tensors:
            assert tensor.tensor_type == expected[tensor.name].tensor_type, (each, tensor.name)
            assert np.array_equal(values_of(tensor), values_of(expected[tensor.name])), (each, tensor.name)


@pytest.mark.release_only
def test_eight_experts_have_llama_quantizes_size(kvcal, llama_cpp, tmp_path):
    """kvcal does not export a mixture, so the test writes its shapes."""
    shape = {"hidden_size": 256, "intermediate_size": 256, "num_local_experts": 8, "num_hidden_layers": 2}
    folder = tiny_models.save(tmp_path / "mixtral", **tiny_models.MIXTRAL | shape)
    writer, names = gguf.GGUFWriter(tmp_path / "F32.gguf", "llama"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    counts = {"block_count": 2, "context_length": 64, "embedding_length": 256, "attention.head_count": 4}
    for key, count in (counts | {"expert_count": 8, "expert_used_count": 2}).items():
        writer.add_uint32(f"llama.{key}", count)
    writer.add_layer_norm_rms_eps(1e-5)
    for name, tensor in load_file(folder / "model.safetensors").items():
        if ".experts." not in name or ".experts.0." in name:
            values = torch.stack([tensor] * 8) if ".experts." in name else tensor
            known = name.replace("model.", "").replace("block_sparse_moe.experts.0", "feed_forward.experts")
            writer.add_tensor(names.get_name(known if values.ndim == 3 else name, [".weight"]), values.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    run(llama_cpp / "llama-quantize", tmp_path / "F32.gguf", tmp_path / "theirs.gguf", "Q4_K_M", 1)
    ours = kvcal.job(*BRIEF, "--model", folder, "--formats", "Q4_K_M").arms["Q4_K_M"]
    assert ours["bytes"] == sum(tensor.n_bytes for tensor in tensors_of(tmp_path / "theirs.gguf").values())


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """A model with rows for any of the tokenizers, and to spare."""
    shape = {"vocab_size": 3100, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    return tiny_models.save(tmp_path_factory.mktemp("roomy"), **shape)


def export_tokenizer(kvcal, model, path):
    return kvcal.job(*BRIEF, "--model", model, "--tokenizer", path, "--formats", "F32")


def llama_cpp_ids(llama_cpp, result, text):
    (result.folder / "text").write_text(text)
    flags = ["-f", result.folder / "text", "--ids", "--no-escape", "--log-disable"]
    return json.loads(run(llama_cpp / "llama-tokenize", "-m", result.folder / "F32.gguf", *flags)[0])


TOKENIZERS = {name: STYLES[name] for name in ["llama3", "qwen", "tekken", "dbrx", "mistral-normalizer"]} | {
    "gpt-2": lambda: byte_level(pre_tokenizer=pre.ByteLevel(False)),
    "smollm": lambda: byte_level(pre_tokenizer=pre.Sequence([pre.Digits(True), pre.ByteLevel(False)])),
}


@pytest.mark.parametrize("name", TOKENIZERS)
@pytest.mark.release_only
def test_llama_cpp_tokenizes_alike(kvcal, llama_cpp, roomy, tmp_path, name):
    tokenizer = TOKENIZERS[name]()
    tokenizer.add_tokens([] if name.startswith("mistral") else ["<think>", "    "])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    text = TEXT + "a</s>b<think>c"
    result = export_tokenizer(kvcal, roomy, "tokenizer.json")
    assert llama_cpp_ids(llama_cpp, result, text) == tokenizer.encode(text).ids


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"add_dummy_prefix": False}, marks=pytest.mark.release_only)], ids=str
)
def test_llama_cpp_tokenizes_as_sentencepiece(kvcal, llama_cpp, roomy, tmp_path, options):
    (tmp_path / "tokenizer.model").write_bytes(trained(**options))
    result = export_tokenizer(kvcal, roomy, "tokenizer.model")
    oracle = sentencepiece.SentencePieceProcessor(model_proto=trained(**options))
    assert llama_cpp_ids(llama_cpp, result, TEXT) == oracle.encode(TEXT, add_bos=True)
    kinds = gguf.TokenType
    types = keys_of(result.folder / "F32.gguf")["tokenizer.ggml.token_type"]
    assert types[:4] + types[1499:1501] == [kinds.UNKNOWN, *[kinds.CONTROL] * 2, kinds.BYTE, kinds.NORMAL, kinds.UNUSED]


def test_the_chat_template_and_end_token_come_from_the_hub(kvcal, own_llama, tmp_path):
    last = tiny_models.tokenizer().id_to_token(7)
    templates = [{"name": "default", "template": "{{ a }}"}, {"name": "tool_use", "template": "{{ b }}"}]
    settings = {"eos_token": {"content": last}, "chat_template": templates}
    (own_llama / "tokenizer_config.json").write_text(json.dumps(settings))
    with Hub() as hub:
        hub.publish("acme/listed", own_llama)
        (own_llama / "chat_template.jinja").write_text("{{ é }}\n")
        hub.publish("acme/apart", own_llama)
        listed, apart = (
            kvcal.job(*BRIEF, "--model", name, "--formats", "F32", env=hub.environment(tmp_path / "home")).folder
            for name in ("acme/listed", "acme/apart")
        )
    keys = keys_of(listed / "F32.gguf")
    assert [keys["tokenizer.chat_template"], keys["tokenizer.chat_template.tool_use"]] == ["{{ a }}", "{{ b }}"]
    assert (keys["tokenizer.ggml.eos_token_id"], keys["general.name"]) == (7, "listed")
    assert keys_of(apart / "F32.gguf")["tokenizer.chat_template"] == "{{ é }}\n"


@pytest.mark.release_only
def test_a_sliding_window_limits_the_context(kvcal, own_llama):
    edit_config(own_llama, model_type="mistral", sliding_window=24)
    result = kvcal.job(*BRIEF, "--model", own_llama, "--formats", "F32")
    assert keys_of(result.folder / "F32.gguf")["llama.context_length"] == 24


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"hidden_act": "relu"}, "llama.cpp's llama does not have this activation"),
        ({"rope_parameters": YARN | {"beta_fast": 16}}, "YaRN with its own beta_fast"),
        ({"family": "qwen3", "attention_bias": True}, "a bias on attention's output"),
        ({"family": "qwen2", "head_dim": 16}, "heads that do not add up to the width"),
        ({"family": "qwen2", "rope_parameters": {"rope_type": "llama3", **LLAMA3}}, "llama3's RoPE scaling"),
        (tiny_models.GEMMA, "but not gemma3_text"),
    ],
)
@pytest.mark.release_only
def test_what_llama_cpp_would_run_wrongly_is_compared_but_not_written(kvcal, tmp_path, settings, reason):
    result = kvcal.job(*BRIEF, "--model", tiny_models.save(tmp_path / "model", **settings), "--formats", "Q8_0")
    assert reason in result.stdout and reason in result.json("summary")["no_gguf"]
    assert result.arms["Q8_0"]["mean_kl"] > 0 and not list(result.folder.glob("*.gguf*"))


def test_an_unknown_way_to_cut_words_is_not_written(kvcal, roomy, tmp_path):
    STYLES["deepseek"]().save(str(tmp_path / "tokenizer.json"))
    assert "cuts words as this one does" in export_tokenizer(kvcal, roomy, "tokenizer.json").json("summary")["no_gguf"]
