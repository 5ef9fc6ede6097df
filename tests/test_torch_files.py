"""PyTorch's checkpoints, against torch.save."""

import argparse
import base64
import io
import json
import pickle
import random
import subprocess
import zipfile

import pytest
import tiny_models
import torch
from program import SMALL
from safetensors.torch import load_file
from tokenizers import Tokenizer

TYPES = {
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F64": torch.float64,
    "I64": torch.int64,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn,
}


def saved(content, **options):
    file = io.BytesIO()
    torch.save(content, file, **options)
    return file.getvalue()


def repacked(archive, method=zipfile.ZIP_STORED, **replaced):
    """As another zip program would write it, with no alignment. `replaced` is by the members' stems."""
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(archive)) as old, zipfile.ZipFile(file, "w", method) as new:
        for name in old.namelist():
            new.writestr(name, replaced.get(name.split("/", 1)[1].removesuffix(".pkl"), old.read(name)))
        new.comment = b"repacked"
    return file.getvalue()


@pytest.fixture
def read(build, tmp_path):
    def read_files(*contents):
        for number, content in enumerate(contents):
            (tmp_path / str(number)).write_bytes(content)
        command = [build / "tool-checkpoint", *map(str, range(len(contents)))]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=120)
        assert (done.returncode, done.stderr) == (0, b"")
        lines = done.stdout.decode().split("\n")[:-1]
        assert len(lines) == len(contents) and all(lines)
        return [json.loads(line) if line.startswith("{") else line for line in lines]

    return read_files


def views():
    torch.manual_seed(0)
    base = torch.randn(4, 6, 5)
    return {name: (base[0] * 9).to(dtype) for name, dtype in TYPES.items()} | {
        "base": base,
        "rows": base[1:3],
        "scalar": base[1, 2, 3],
        "empty": base[:, :0],
        "one row": base[2, :, :1].T.contiguous(),
        "parameter": torch.nn.Parameter(base[3]),
        "strided transposed": base.half()[1].T,
        "strided columns": base[:, 1:5],
        "strided permuted": base.permute(2, 0, 1)[::2],
        "strided repeated": base[0, 0].expand(3, 5),
    }


def check_tensors(found, expected):
    assert list(found) == list(expected)
    for name, tensor in expected.items():
        dense = tensor.detach().flatten().contiguous().clone().view(torch.uint8).numpy().tobytes()
        assert (TYPES[found[name]["dtype"]], found[name]["shape"]) == (tensor.dtype, list(tensor.shape))
        assert base64.b64decode(found[name]["bytes"]) == dense, name


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_types_and_views(read, protocol):
    (found,) = read(saved(views(), pickle_protocol=protocol))
    check_tensors(found["tensors"], views())
    copied = [name for name, tensor in found["tensors"].items() if "strides" in tensor]
    assert copied == [name for name in views() if name.startswith("strided")]


@pytest.mark.parametrize("zip64", [False, True])
def test_other_zip_writers(read, monkeypatch, zip64):
    if zip64:
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 0)
    archive = repacked(saved(views()))
    assert (b"PK\6\6" in archive) == zip64
    check_tensors(read(archive)[0]["tensors"], views())


def training_checkpoint():
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    config = {"name": "é", "tied": True, "none": None, "size": torch.Size([7]), "seed": -(2**40), "hash": 2**80}
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": -7, "loss": 1e999, "c": config}


def test_a_training_checkpoint(read):
    content = training_checkpoint()
    (found,) = read(saved(content))
    moment = content["optimizer"]["state"][1]["exp_avg"]
    expected = {"model.weight": content["model"]["weight"], "optimizer.state.1.exp_avg": moment}
    check_tensors({name: found["tensors"][name] for name in expected}, expected)
    values = {"step": -7, "loss": None, "optimizer.param_groups.0.betas.1": 0.999, "c.name": "é", "c.tied": True}
    values |= {"c.none": None, "c.size.0": 7, "c.seed": -(2**40), "c.hash": 2.0**80}
    assert {name: found["values"][name] for name in values} == values


class Call:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def nested(depth, width=1):
    value = 0
    for _ in range(depth):
        value = [value] * width
    return value


def test_refusals(read, tmp_path):
    plain, cycle = saved({"w": torch.ones(9)}), []
    cycle.append(cycle)
    cases = [
        (saved({"w": Call(io.open, ("made-by-pickle", "w"))}), "io.open"),
        (saved(argparse.Namespace(), pickle_protocol=4), "needs argparse.Namespace"),
        (saved(torch.nn.Linear(1, 1)), "needs torch.nn.modules.linear.Linear"),
        (saved({1}, pickle_protocol=4), "instruction 0x8F"),
        (saved({}, _use_new_zipfile_serialization=False), "before 1.6"),
        (pickle.dumps({}), "not written by torch.save"),
        (plain.replace(b"data.pkl", b"data.npy"), "without data.pkl"),
        (repacked(plain, zipfile.ZIP_DEFLATED), "compressed"),
        (repacked(plain, byteorder=b"big"), "big-endian"),
        (repacked(plain, **{"data/0": bytes(35)}), "tensor w is damaged"),
        (saved({"w": torch.ones(1).expand(2**40)}), "tensor w is damaged"),
        (saved({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}), "two tensors have the name a.b"),
        (saved(cycle), "32 deep"),
        (saved(nested(33)), "32 deep"),
        (saved({"n" * 513: 0}), "512 bytes"),
        (repacked(plain, data=b"\x80\x02" + b"(" * 2**22), "4194304 instructions"),
    ]
    for line, (_, cause) in zip(read(*(content for content, _ in cases)), cases, strict=True):
        assert cause in line
    assert not (tmp_path / "made-by-pickle").exists()


@pytest.mark.release_only
def test_shared_containers_cannot_multiply_without_bound(read):
    assert "1048576 entries" in read(saved(nested(30, 2)))[0]


def test_damaged_files_never_crash(read):
    whole = saved(views() | training_checkpoint())
    assert all("truncated" in line for line in read(*(whole[:size] for size in range(4, len(whole), 211))))
    program = zipfile.ZipFile(io.BytesIO(whole)).read("archive/data.pkl")
    assert all("damaged" in line for line in read(*(repacked(whole, data=program[:n]) for n in range(0, 400, 7))))
    generator, start = random.Random(0), whole.index(program)
    places = [*range(start, start + len(program)), *range(whole.index(b"PK\1\2"), len(whole))]
    mutants = [bytearray(whole) for _ in range(400)]
    for mutant in mutants:
        for place in generator.choices(places, k=generator.randint(1, 3)):
            mutant[place] = generator.choice([0, 255, generator.choice(program), mutant[place] ^ 1])
    assert {type(result) for result in read(*mutants)} == {str, dict}


@pytest.mark.parametrize("shards", [1, 2])
def test_a_dolly_gives_the_results_of_its_safetensors(kvcal, tmp_path, shards):
    """Dolly is GPT-NeoX in bf16, with its attention masks among the tensors, and three tokens added."""
    folder = tiny_models.save(tmp_path / "dolly", "gpt_neox", vocab_size=tiny_models.VOCABULARY + 3)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["### End", "### Instruction:", "### Response:"])
    tokenizer.save(str(folder / "tokenizer.json"))
    text = "### Instruction:\n" + tiny_models.SAMPLE.read_text()[:4000].replace(". ", ".\n### Response:\n")
    (tmp_path / "text").write_text(text)
    ids = kvcal.output("tokenize", "--model", folder, "--text", "text").split()
    assert list(map(int, ids)) == tokenizer.encode(text).ids
    job = ["evaluate", "--model", folder, "--text", "text", *SMALL, "--arms", "ref,q4_g32"]
    expected = kvcal.job(*job).arms

    tensors = load_file(folder / "model.safetensors")
    tensors = {name: value.T.contiguous().T if "4h.weight" in name else value for name, value in tensors.items()}
    tensors["gpt_neox.layers.0.attention.bias"] = torch.ones(1, 1, 8, 8, dtype=torch.bool).tril()
    tensors["gpt_neox.layers.0.attention.masked_bias"] = torch.tensor(-1e9)
    files = ["pytorch_model.bin"] if shards == 1 else [f"pytorch_model-{n}.bin" for n in range(shards)]
    places = {name: files[number % shards] for number, name in enumerate(tensors)}
    for file in files:
        torch.save({name: tensors[name] for name in tensors if places[name] == file}, folder / file)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "model.safetensors").unlink()
    found = kvcal.job(*job).arms
    assert all(found[arm][key] == expected[arm][key] for arm in expected for key in ("mean_kl", "ppl"))
    (folder / files[-1]).write_bytes((folder / files[-1]).read_bytes()[:-100])
    assert f"{files[-1]}: it is truncated" in kvcal.refusal(*job)
