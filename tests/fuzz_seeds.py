"""Small valid inputs for each target of tool-fuzz. A function may also put what its target needs into `folder`."""

import base64
import io
import json
import struct
import zipfile

import numpy as np
import test_encoder_decoder
import test_families
import test_tokenizer
import test_tokenizer_files
import tiny_models
import torch
from conftest import ROOT
from safetensors.torch import save, save_file
from test_torch_files import repacked, saved, training_checkpoint
from tokenizers import AddedToken, Regex, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as pre
from transformers import AutoConfig


def as_json(value):
    return json.dumps(value).encode()


def safetensors(folder):
    tensors = {
        "a": torch.ones(3, 8),
        "b": torch.ones(5).bfloat16(),
        "c": torch.ones(2, 2, 2).half(),
        "d": torch.ones(0),
    }
    whole = save(tensors, {"format": "pt"})
    return [whole, whole[8 : 8 + struct.unpack_from("<Q", whole)[0]]]


def index(folder):
    """As in the hub's cache, a shard is a link to a blob. The link `up` leads out of the model's folder."""
    (folder / "model" / "inner").mkdir(parents=True)
    for name in ("blob", "outside.safetensors", "model/inner/b.safetensors"):
        save_file({name: torch.ones(2)}, folder / name)
    (folder / "model" / "a.safetensors").symlink_to("../blob")
    (folder / "model" / "up").symlink_to("..")
    shards = {"blob": "a.safetensors", "again": "a.safetensors", "b": "inner/b.safetensors"}
    lures = ["../outside.safetensors", "up/outside.safetensors", "inner/../../outside.safetensors"]
    return [as_json({"metadata": lures, "weight_map": shards})]


def torch_files(folder):
    stored = torch.arange(96.0)
    views = {"dense": stored.view(8, 12), "turned": stored.view(4, 4, 6).permute(2, 0, 1), "one": stored[5]}
    views |= {"repeated": stored[:3].expand(4, 3), "none": stored[:0], "more": [torch.nn.Parameter(stored[::2]), 1.5]}
    luna = dict.fromkeys(["wte.weight", "blocks.0.mlp.fc.weight"], stored[:64].view(8, 8))
    luna |= {"blocks.0.attn.rotary.cos_cached": stored.view(48, 2), "step": 7}
    archives = [saved(views), saved(views, pickle_protocol=4), saved(luna)]
    pickles = [zipfile.ZipFile(io.BytesIO(archive)).read("archive/data.pkl") for archive in archives]
    return [*pickles, archives[0], repacked(saved(training_checkpoint() | {"f8": stored.to(torch.float8_e4m3fn)}))]


def character_map(replacement):
    """A trie in which "a" has that replacement."""
    units = [0] * 128
    units[0], units[1 ^ 97], units[1 ^ 97 ^ 2] = 1 << 10, 2 << 10 | 0x100 | 97, 1 << 31
    table = struct.pack("<129I", 4 * len(units), *units) + replacement.encode() + b"\0"
    return {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()}


def tokenizer(folder):
    words = pre.Split(Regex(test_tokenizer.LLAMA3_WORDS), "merged_with_next")
    byte_level = test_tokenizer.assemble(
        models.BPE({"a": 0, "Ġ": 1, "aa": 2, "Ġaa": 3, "t": 4}, [("a", "a"), ("Ġ", "aa")], ignore_merges=True),
        normalizer=normalizers.Sequence(
            [normalizers.NFKC(), normalizers.Strip(), normalizers.Replace(Regex(" +"), " ")]
        ),
        pre_tokenizer=pre.Sequence([pre.Digits(True), words, pre.ByteLevel()]),
        decoder=decoders.ByteLevel(),
        post_processor=processors.RobertaProcessing(("aa", 2), ("t", 4)),
    )
    byte_level.add_tokens([AddedToken("<new>", lstrip=True, rstrip=True), AddedToken("the", single_word=True)])
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "aa", "▁a", "<0x49>", "<0xE8>", "é"]
    unigram = test_tokenizer.assemble(
        models.Unigram([(piece, -1.25 * rank) for rank, piece in enumerate(pieces)], 0, True),
        pre_tokenizer=pre.Sequence([pre.WhitespaceSplit(), pre.Metaspace(prepend_scheme="first")]),
        decoder=decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback(), decoders.Fuse()]),
        post_processor=test_tokenizer.template("$A </s>"),
    )
    mapped = json.loads(unigram.to_str()) | {"normalizer": character_map("é")}
    return [as_json(test_tokenizer.small_file()), byte_level.to_str().encode(), as_json(mapped)]


def sentencepiece(folder):
    return [test_tokenizer_files.trained(20, byte_fallback=False)]


def rank_file(tokens):
    tokens = [bytes([byte]) for byte in range(256)] + tokens
    return b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))


def tiktoken(folder):
    return [rank_file([b"aa", b" aa", b"aaa", b"th", b"the", b"\xe8\xaa"])]


def config(folder):
    def text_of(shape, family="llama", **settings):
        kept = {key: settings[key] for key in settings.keys() - {"dtype", "shard_size", "multimodal", "stacked"}}
        return json.loads(AutoConfig.for_model(family, **shape | kept).to_json_string())

    shape = tiny_models.SHAPE | {"num_key_value_heads": 2}
    files = [text_of(shape, **settings) for settings in test_families.MODELS.values()]
    files += [text_of(test_encoder_decoder.SHAPE, **settings) for settings in test_encoder_decoder.MODELS.values()]
    fp8 = {"quant_method": "fp8", "weight_block_size": [64, 64]}
    files += [{"model_type": "gemma3", "text_config": text_of(shape, **tiny_models.GEMMA), "quantization_config": fp8}]
    return list(map(as_json, files))


def plan(folder):
    """For the targets' model: layers 0 and 2 have two KV heads of size 64."""
    shapes = {"centre": [64], "forward": [64, 64], "inverse": [64, 64]}
    cells = [f"layers.{layer}.{side}.0" for layer in (0, 2) for side in "kv"]
    tables = {f"{cell}.{part}": torch.ones(shape) for cell in cells for part, shape in shapes.items()}
    save_file(tables, folder / "plan.safetensors")
    layers = [
        {"layer": 0, "k": ["fit4", "q4_g32_rot"], "v": ["mm3", "ref"]},
        {"layer": 2, "k": ["fit2_post", "kivi2"], "v": ["q8_0", "int4_head"]},
    ]
    settings = {"format_version": 1, "head_size": 64, "sinks": 4, "recent": 32, "query_format": "q8_0"}
    return [as_json(settings | {"layers": layers})]


def arms(folder):
    (folder / "plan.json").write_bytes(*plan(folder))
    return [
        b"mm4,q4_g32_rot+sinks4+recent32",
        b"kivi2/s3_g16_rot32+recent40",
        b"mm2,fit4_post,mxfp4_g16",
        b"fit3/d5_norot, fp8",
        b"llama.cpp:q8_0/q4_0+sinks1",
        b"vllm:turboquant_k8v4,exllamav3:5/3",
        b"plan:.+recent64,ref",
    ]


def journal(folder):
    samples = [struct.pack("<ddii16f", 1 + row % 4, 0.5, row % 2, row, *range(16)) for row in range(6)]
    return [struct.pack("<qd16f", 2, 1.5, *range(16)) + b"".join(samples[:count]) for count in (0, 6)]


def npz(folder):
    def written(write, *arrays, **named):
        file = io.BytesIO()
        write(file, *arrays, **named)
        return file.getvalue()

    matrices, ids = np.ones((1, 2, 6, 6), np.float16), np.arange(24)[None]
    archives = [written(write, layer_0=matrices, input_ids=ids) for write in (np.savez, np.savez_compressed)]
    return [*archives, written(np.save, matrices), written(np.save, ids)]


def job(folder):
    return [path.read_bytes() for path in sorted(ROOT.glob("jobs/*.yaml"))] + [b"{arms: [mm4, 'q8_0'], force: true}"]


SEEDS = {
    function.__name__.removesuffix("_files"): function
    for function in (
        safetensors,
        index,
        torch_files,
        tokenizer,
        sentencepiece,
        tiktoken,
        config,
        plan,
        arms,
        journal,
        npz,
        job,
    )
}
