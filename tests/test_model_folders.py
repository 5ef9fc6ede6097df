"""What people give as --model by mistake: the error names the cause and the cure. And the token stays secret."""

import json

import pytest
import tiny_models
from hub_server import Fault, Hub
from program import SMALL
from safetensors.torch import load_file, save_file
from test_bad_input import edit_config, replace_by_index

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 2104556\n"


def only(*names):
    def leave(folder):
        for path in folder.iterdir():
            path.unlink()
        for name in names:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).touch()

    return leave


def pointer(name, instead_of=None):
    def replace(folder):
        (folder / (instead_of or name)).unlink()
        (folder / name).write_text(POINTER)

    return replace


def rename_weights(name):
    return lambda folder: (folder / "model.safetensors").rename(folder / name)


def packed(note):
    def pack(folder):
        tensors = load_file(folder / "model.safetensors")
        renamed = {name.replace("_proj.weight", "_proj.qweight"): value.clone() for name, value in tensors.items()}
        save_file(renamed, folder / "packed")
        (folder / "packed").rename(folder / "model.safetensors")
        (folder / note).write_text("{}")

    return pack


MISTAKES = {
    "gguf": (only("m-Q4_K_M.gguf"), "has a GGUF file", "converted from"),
    "gguf and config": (rename_weights("m.gguf"), "has a GGUF file", "converted from"),
    "adapter": (only("adapter_config.json"), "only an adapter", "merge it"),
    "original": (only("params.json", "consolidated.00.pth"), "own format", "transformers' format"),
    "cache": (only("snapshots/abc", "refs/main"), "hub cache", "OWNER/NAME"),
    "parent": (only("final/config.json"), "config.json: No such file", "did you mean its folder final?"),
    "gptq": (lambda m: edit_config(m, quantization_config={"quant_method": "gptq"}), "(gptq)", "bf16"),
    "early gptq": (packed("quantize_config.json"), "quantized (gptq)", "bf16"),
    "early awq": (packed("quant_config.json"), "quantized (awq)", "bf16"),
    "tokenizer pointer": (pointer("tokenizer.json"), "tokenizer.json is a Git LFS pointer", "git lfs pull"),
    "pieces pointer": (pointer("tokenizer.model", "tokenizer.json"), "Git LFS pointer", "git lfs pull"),
    "pickle pointer": (pointer("pytorch_model.bin", "model.safetensors"), "Git LFS pointer", "git lfs pull"),
    "no tokenizer": (lambda m: (m / "tokenizer.json").unlink(), "No such file", "give --tokenizer"),
    "no shard": (lambda m: replace_by_index(m, "b.safetensors"), "lists the shard b.safetensors", "download that"),
    "no index": (rename_weights("model-00001-of-00002.safetensors"), "without their .index.json", "download that"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_folder_that_cannot_be_used(kvcal, own_llama, name):
    damage, cause, cure = MISTAKES[name]
    damage(own_llama)
    line = kvcal.refusal("evaluate", "--model", own_llama, *SMALL)
    assert cause in line and cure in line


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("acme/tiny-GGUF:Q4_K_M", "is a GGUF file"),
        ("./tiny.Q4_0.gguf", "is a GGUF file"),
        ("http://me:secret@localhost/acme/tiny", "write only its OWNER/NAME"),
    ],
)
def test_a_name_that_another_tool_takes(kvcal, name, expected):
    line = kvcal.refusal("evaluate", "--model", name, env={"HF_HUB_OFFLINE": "1"})
    assert expected in line and "secret" not in line


def test_the_token_is_in_no_log_result_or_cache(kvcal, llama, tmp_path):
    token = "hf_notARealToken"
    with Hub() as hub:
        hub.publish("acme/gated", llama)
        hub.gated["acme/gated"] = token
        hub.faults.append(Fault("config.json", status=503, headers={"Retry-After": "0", "X-Error-Message": token}))
        env = hub.environment(tmp_path / "home") | {"HF_TOKEN": token}
        result = kvcal.job("evaluate", "--model", "acme/gated", *SMALL, env=env)
        assert {sent.authorization for sent in hub.requests if sent.at_cdn} == {None}
    assert "trying again" in (result.folder / "run.log").read_text()
    assert token not in result.stdout + result.stderr
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and token.encode() in path.read_bytes()]


def test_bos_that_only_the_tokenizers_settings_ask_for(kvcal, tmp_path):
    bare = json.loads(tiny_models.tokenizer().to_str()) | {"post_processor": None}
    (tmp_path / "text").write_text("It was")

    def ids(tokenizer, **settings):
        with Hub() as hub:
            files = {"tokenizer.json": tokenizer, "tokenizer_config.json": settings | {"model_max_length": int(1e30)}}
            hub.publish("acme/tiny", {name: json.dumps(value).encode() for name, value in files.items()})
            env = hub.environment(tmp_path / f"home{next(kvcal.numbers)}")
            return list(map(int, kvcal.output("tokenize", "--model", "acme/tiny", "--text", "text", env=env).split()))

    expected, bos = tiny_models.tokenizer().encode("It was").ids, {"bos_token": {"content": "<s>"}}
    assert ids(bare, add_bos_token=True, **bos) == expected
    assert ids(bare, add_bos_token=False, **bos) == ids(bare, **bos) == expected[1:]
    assert ids(json.loads(tiny_models.tokenizer().to_str()), add_bos_token=True, **bos) == expected
