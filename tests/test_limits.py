"""Files made to exhaust a parser are refused within 1 GiB. tool-fuzz also ends a run after 20 s of CPU time."""

import json
import os
import struct
import subprocess

import fuzz_seeds
import pytest
import tiny_models
import torch
from fuzz_seeds import as_json, character_map, rank_file
from safetensors.torch import load_file, save_file
from test_fuzz import run_target
from test_tokenizer import small_file, split_at
from test_torch_files import nested, saved

# AddressSanitizer reserves terabytes.
pytestmark = pytest.mark.release_only
CAPPED = ["prlimit", f"--data={2**30}"]


def many(item, count):
    return b"[" + (item + b",") * count + b"0]"


def tokenizer_with(**members):
    return as_json(small_file() | members)


def steps(key, step, count):
    return {"type": "Sequence", key: [step] * count}


def replacing(content):
    return {"type": "Replace", "pattern": {"String": "a"}, "content": content}


def added(*contents):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return [flags | {"content": content} for content in contents]


def unigram(tokens):
    return {"type": "Unigram", "unk_id": 0, "vocab": [[token, 0.0] for token in tokens]}


def template(ids, times):
    pieces = [{"SpecialToken": {"id": "s"}}] * times + [{"Sequence": {"id": "A"}}]
    return {"type": "TemplateProcessing", "single": pieces, "special_tokens": {"s": {"ids": ids}}}


def llama(**settings):
    return as_json(tiny_models.SHAPE | {"model_type": "llama"} | settings)


def zip64_claiming(members):
    record = struct.pack("<4s28xQ16x", b"PK\6\6", members)
    return b"PK\3\4" + record + struct.pack("<4s4xQ4x", b"PK\6\7", 4) + b"PK\5\6" + bytes(18)


def sentencepiece_with(pieces):
    return fuzz_seeds.sentencepiece(None)[0] + b"".join(b"\n%c%s" % (len(piece), piece) for piece in pieces)


SPELL = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
GROWS = "more than 32 times as long"
CASES = {
    "header of empty objects": ("safetensors", lambda: b'{"a":%s}' % many(b"{}", 2**23), "more than 2097152 values"),
    "deep header": ("safetensors", lambda: b'{"a":' + b"[" * 10**6, "maximum parsing depth"),
    "huge header": ("safetensors", lambda: struct.pack("<Q", 2**62), "not a safetensors file"),
    "huge name": ("safetensors", lambda: as_json({"n" * 10**7: 0}), "has no valid offsets"),
    "index of empty objects": ("index", lambda: b'{"a":%s}' % many(b"{}", 2**23), "more than 2097152 values"),
    "pickle of empty lists": ("torch", lambda: b"\x80\2" + b"]" * 2**24, "more than 4194304 instructions"),
    "one tensor everywhere": ("torch", lambda: saved([[torch.ones([1] * 16)] * 1000] * 1000), "than 131072 tensors"),
    "one view everywhere": ("torch", lambda: saved([torch.ones(99, 99).T] * 999), "more than 16 times its size"),
    "lists of lists": ("torch", lambda: saved({"n" * 400: nested(30, 2)}), "more than 1048576 entries"),
    "huge directory": ("torch", lambda: zip64_claiming(2**40), "more than 1048576 members"),
    "tokenizer of empty objects": (
        "tokenizer",
        lambda: b"{%s}" % b",".join(b'"%d":%s' % (key, many(b"{}", 2**19)) for key in range(16)),
        "more than 2^21 values",
    ),
    "many merges": ("tokenizer", lambda: b'{"model":{"merges":%s}}' % many(b'" "', 2**24), "more than 2^22 merges"),
    "many tokens": ("tokenizer", lambda: b'{"model":{"vocab":{%s' % (b'"":0,' * 2**23), "only one token's"),
    "far id": ("tokenizer", lambda: b'{"model":{"vocab":{"a":4194304}}}', "below 2^22"),
    "wide sequences": (
        "tokenizer",
        lambda: tokenizer_with(decoder={"type": "Sequence", "decoders": [steps("decoders", 0, 10**6)] + [0] * 10**6}),
        "more than 64 steps",
    ),
    "doubling replacements": (
        "tokenizer",
        lambda: tokenizer_with(normalizer=steps("normalizers", replacing("aa"), 60)),
        GROWS,
    ),
    "long replacements": (
        "tokenizer",
        lambda: tokenizer_with(normalizer=steps("normalizers", replacing("a" * 10**5), 2)),
        GROWS,
    ),
    "long mappings": (
        "tokenizer",
        lambda: tokenizer_with(normalizer=steps("normalizers", character_map("a" * 10**5), 2)),
        GROWS,
    ),
    "doubling spelling": ("tokenizer", lambda: tokenizer_with(pre_tokenizer=steps("pretokenizers", SPELL, 60)), GROWS),
    "doubling decoder": (
        "tokenizer",
        lambda: tokenizer_with(decoder=steps("decoders", replacing("a" * 9), 60)),
        "taken",
    ),
    "long pattern": ("tokenizer", lambda: tokenizer_with(pre_tokenizer=split_at(r"\w" * 10**6)), "than 8192 bytes"),
    "slow pattern": (
        "tokenizer",
        lambda: tokenizer_with(
            added_tokens=[],
            normalizer={"type": "Prepend", "prepend": "a" * 10**5},
            pre_tokenizer=split_at("(?:a|a){1,20}[bc]|."),
        ),
        "it takes too long",
    ),
    "greedy pattern": (
        "tokenizer",
        lambda: tokenizer_with(
            added_tokens=[],
            normalizer={"type": "Prepend", "prepend": "a" * 10**5},
            pre_tokenizer=split_at("(?:a|bc)+d?|" + "(x)" * 2000),
        ),
        "heap limit",
    ),
    "long template": ("tokenizer", lambda: tokenizer_with(post_processor=template([0] * 10**5, 10**4)), "than 256 ids"),
    "long added token": ("tokenizer", lambda: tokenizer_with(added_tokens=added("a" * 1025)), "more than 1024 bytes"),
    "large added tokens": (
        "tokenizer",
        lambda: tokenizer_with(added_tokens=added(*(f"{number:a<1000}" for number in range(9000)))),
        "more than 8 MiB",
    ),
    "long unigram token": ("tokenizer", lambda: tokenizer_with(model=unigram(["a" * 1025])), "more than 1024 bytes"),
    "large unigram tokens": (
        "tokenizer",
        lambda: tokenizer_with(model=unigram(f"{number:a<1000}" for number in range(17000))),
        "reach 16 MiB",
    ),
    "many control pieces": ("sentencepiece", lambda: sentencepiece_with([b"\n\1a\x18\3"] * 2**21), "twice"),
    "score of NaN": ("sentencepiece", lambda: sentencepiece_with([b"\n\1q\x15\0\0\xc0\x7f"]), "has no score"),
    "many long ranks": ("tiktoken", lambda: rank_file([b"%01000d" % n for n in range(9999)]), "too many long tokens"),
    "many cells": (
        "config",
        lambda: llama(num_hidden_layers=1024, num_attention_heads=4096, head_dim=8),
        "more than 65536 cells",
    ),
    "infinite epsilon": ("config", lambda: llama(rms_norm_eps=1e300), "must be from 1e-30 to 1e30"),
    "many arms": ("arms", lambda: b"mm4," * 10**5, "1 to 256 arms"),
    "deep job": ("job", lambda: b"arms: " + b"[" * 10**6, "a value must be"),
    "long job": ("job", lambda: b"#" * (2**20 + 1), "more than 1 MiB"),
    "longest job": ("job", lambda: b"{}".ljust(2**20), "taken"),
}


@pytest.mark.parametrize("name", CASES)
def test_hostile_file(build, tmp_path, name):
    target, content, cause = CASES[name]
    (line,), _ = run_target(build, tmp_path, target, [content()], prefix=CAPPED)
    assert cause in line and len(line) < 10_000


def test_an_index_cannot_point_outside_its_folder(build, tmp_path):
    (valid,) = fuzz_seeds.index(tmp_path)
    lures = [*json.loads(valid)["metadata"], str(tmp_path / "outside.safetensors"), "", "inner/", "a/" * 10**6, 7]
    lines, _ = run_target(build, tmp_path, "index", [valid, *(as_json({"weight_map": {"w": lure}}) for lure in lures)])
    assert lines[0] == "taken" and all("not a file inside the model's folder" in line for line in lines[1:])


def test_plans_with_impossible_numbers(build, tmp_path):
    valid = json.loads(*fuzz_seeds.plan(tmp_path))
    changes = [{"sinks": 2**32}, {"recent": 2**31 - 1}, {"head_size": 2**32 + 64}]
    lines, _ = run_target(build, tmp_path, "plan", [as_json(valid | change) for change in changes])
    assert ["from 0 to 16777216" in line for line in lines] == [True, True, False] and "of size 64" in lines[2]
    tables = load_file(tmp_path / "plan.safetensors")
    save_file(tables | {"layers.2.k.0.centre": torch.full([64], torch.nan)}, tmp_path / "other")
    (tmp_path / "other").replace(tmp_path / "plan.safetensors")
    assert "layers.2.k.0.centre is not finite" in run_target(build, tmp_path, "plan", [as_json(valid)])[0][0]


def test_records_with_a_sound_checksum_and_impossible_content(build, tmp_path):
    _, valid = fuzz_seeds.journal(tmp_path)
    records = [struct.pack("<q", step) + valid[8:] for step in (-1, 4, 2**32 + 1)] + [valid[:-9]]
    assert run_target(build, tmp_path, "journal", records)[0] == ["there is no bookmark"] * 3 + ["taken"]


def endless(path):
    path.symlink_to("/dev/zero")


def huge(path):
    path.touch()
    os.truncate(path, 300 << 20)


@pytest.mark.parametrize(
    ("file", "make", "cause"),
    [
        ("config.json", endless, "more than 64 MiB"),
        ("config.json", huge, "more than 64 MiB"),
        ("tokenizer.json", huge, "over 256 MiB"),
        ("tokenizer.json", os.mkfifo, "must be a file"),
        ("model.safetensors", os.mkfifo, "must be a file"),
    ],
)
def test_files_without_an_end(kvcal, own_llama, file, make, cause):
    (own_llama / file).unlink()
    make(own_llama / file)
    assert cause in kvcal.refusal("evaluate", "--model", own_llama, "--context", 8, "--threads", 1, prefix=CAPPED)


@pytest.mark.parametrize("size", [1, 8192, 8193, 100_000])
def test_a_pipe_is_read_whole(kvcal, llama, tmp_path, size):
    text = ("a b " * size)[:size]
    (tmp_path / "text").write_text(text)
    job = ["tokenize", "--model", llama, "--text"]
    piped = subprocess.run(**kvcal.invocation([*job, "/dev/stdin"]), input=text, check=True)
    assert piped.stdout == kvcal.output(*job, "text")
