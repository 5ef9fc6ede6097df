"""extract against transformers' eager attention, and its files against h5py and numpy."""

import os
import resource
import subprocess
import zipfile

import h5py
import numpy as np
import oracle
import pytest
import tiny_models
import torch
from program import can_unshare
from test_families import MODELS, some_ids
from test_not_finite import with_nan

ATTENTION, ROUTING, TOKENS = "attention_matrices_multihead.npz", "routing_matrices.npz", "tokenized_input.npz"
SANITIZED = {"mistral-window", "olmoe"}


def extract(kvcal, folder, ids, *flags, **how):
    (kvcal.folder / "ids").write_text(" ".join(map(str, ids)))
    return kvcal.job("extract", "--model", folder, "--tokens", "ids", *flags, **how)


@torch.no_grad()
def expected_matrices(model, ids):
    """Attention [layer, head, query, key], and the router logits [layer, token, expert] or None."""
    outputs = model(torch.tensor([ids]), output_attentions=True, output_router_logits=True)
    attention = torch.cat([layer for layer in outputs.attentions if layer is not None]).double().numpy()
    routers = getattr(outputs, "router_logits", None)
    return attention, torch.stack(routers).numpy() if routers else None


def assert_attention_matches(datasets, expected):
    stored = datasets["attention/weights"]
    assert stored.dtype == np.float16 and stored.shape == expected.shape
    np.testing.assert_allclose(stored, expected, rtol=2**-10, atol=2**-24)  # one step of fp16
    side = datasets["attention/thumbnails"].shape[-1]
    starts = np.arange(side) * stored.shape[-1] // side
    highest = np.maximum.reduceat(np.maximum.reduceat(stored, starts, -1), starts, -2)
    assert np.array_equal(datasets["attention/thumbnails"], highest)
    positions = np.arange(expected.shape[-1])
    figures = {
        "entropy": torch.special.entr(torch.from_numpy(expected)).sum(-1).numpy(),
        "mean_distance": (expected * abs(positions[:, None] - positions)).sum(-1),
        "first_token_mass": expected[..., 0],
    }
    for name, of_queries in figures.items():
        np.testing.assert_allclose(datasets[f"attention/{name}"], of_queries.mean(-1), rtol=1e-4)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in SANITIZED else pytest.mark.release_only) for name in MODELS]
)
@pytest.mark.any_gpu
def test_matrices_match_transformers(kvcal, tmp_path, name):
    folder = tiny_models.save(tmp_path / name, **MODELS[name])
    model = oracle.load(folder)
    for length, device in [(300, "cpu"), (40, "cuda")]:
        datasets = extract(kvcal, folder, some_ids(length), "--device", device, env=kvcal.gpu).datasets
        attention, routers = expected_matrices(model, some_ids(length))
        assert_attention_matches(datasets, attention)
        assert ("router/logits" in datasets) == (routers is not None)
        if routers is not None:
            np.testing.assert_allclose(datasets["router/logits"], routers, atol=2e-4)


def test_routers_in_npz_files_and_their_load(kvcal, tmp_path):
    folder = tiny_models.save(tmp_path / "model", **MODELS["qwen1.5-moe"])
    config = oracle.load(folder).config
    result = extract(kvcal, folder, some_ids(300), "--npz", ranks=2)
    datasets, routing = result.datasets, np.load(result.folder / ROUTING)
    logits = datasets["router/logits"]
    assert datasets["router/layers"].tolist() == [0, 2] and routing.files == ["layer_0", "layer_1"]
    assert routing["layer_0"].dtype == np.float16 and np.array_equal(list(routing.values()), logits.astype(np.float16))
    choices = np.argsort(logits)[..., -config.num_experts_per_tok :]
    load = np.array([np.bincount(layer.ravel(), minlength=config.num_experts) / 300 for layer in choices])
    assert np.array_equal(datasets["router/load"], load)
    assert f"{load[1].max():7.3f}  {load[1].argmax():7}" in result.stdout
    metadata = (result.folder / "metadata.txt").read_text()
    assert f"routing_shape_per_layer: torch.Size([300, {config.num_experts}])" in metadata


def test_a_layer_without_attention_still_has_its_router(kvcal, tmp_path):
    folder = tiny_models.save(tmp_path / "model", **tiny_models.HYBRID_MOE)
    whole = extract(kvcal, folder, some_ids(30)).datasets
    part = extract(kvcal, folder, some_ids(30), "--layers", 2, "--npz")
    assert np.array_equal(part.datasets["router/logits"], whole["router/logits"][2:3])
    assert np.load(part.folder / ATTENTION).files == [] and f"{ATTENTION}: 0 arrays" in kvcal.output(
        "show", part.folder
    )


@pytest.mark.parametrize("window", [None, 300])
@pytest.mark.release_only
def test_row_blocks_on_any_number_of_ranks_give_the_same_values(kvcal, tmp_path, window):
    settings = {"sliding_window": window, "num_hidden_layers": 1, "max_position_embeddings": 4096}
    folder = tiny_models.save(tmp_path / "model", "mistral", num_attention_heads=2, **settings)
    ids = some_ids(2900)
    alone, split = (extract(kvcal, folder, ids, "--npz", ranks=ranks) for ranks in (None, 3))
    datasets = alone.datasets
    assert_attention_matches(datasets, expected_matrices(oracle.load(folder), ids)[0])
    np.testing.assert_equal(split.datasets, datasets)
    assert np.array_equal(np.load(split.folder / ATTENTION)["layer_0"], datasets["attention/weights"][0])
    with h5py.File(split.folder / "results.h5") as file:
        weights = file["attention/weights"]
        assert weights.id.get_num_chunks() == 2 * (1 + 2 + 3 * 10 if window else 12 * 13 // 2)
        assert [dimension.label for dimension in weights.dims] == ["layer", "head", "query", "key"]
        assert (weights.compression, weights.attrs["units"]) == ("gzip", "probability")


def test_layers_and_heads_narrow_it(kvcal, hybrid):
    whole = extract(kvcal, hybrid, some_ids(50)).datasets
    assert whole["attention/layers"].tolist() == tiny_models.HYBRID_CACHED_LAYERS
    part = extract(kvcal, hybrid, some_ids(50), "--layers", "2-4", "--heads", "3,0-1", "--npz")
    assert part.datasets["attention/layers"].tolist() == [3] and part.datasets["attention/heads"].tolist() == [0, 1, 3]
    for name in "weights", "entropy":
        assert np.array_equal(part.datasets[f"attention/{name}"], whole[f"attention/{name}"][1:, [0, 1, 3]])
    assert np.load(part.folder / ATTENTION).files == ["layer_1"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--length", 9, "--heads", 4], '--heads has "4", but takes numbers and ranges from 0 to 3'),
        (["--length", 9, "--layers", 2], "only these layers have a KV cache: 1,3"),
        ([], "needs 5000 positions, but the model was trained for 2048"),
        (["--spans", 1], "extract takes no --spans"),
        (["--text", "/dev/null"], "/dev/null is empty"),
        (["--length", 2000, "--rank-memory", "1MiB"], "2000 tokens do not fit"),
    ],
)
def test_bad_input(kvcal, hybrid, flags, expected):
    assert expected in kvcal.refusal("extract", "--model", hybrid, *flags)


def test_npz_files_of_a_text(kvcal, llama, tmp_path):
    text = "Zwölf 🦉 " + tiny_models.SAMPLE.read_text()
    (tmp_path / "text").write_text(text)
    job = ["extract", "--model", llama, "--text", "text", "--length", 70, "--npz"]
    result = kvcal.job(*job)
    assert "12 attention matrices (114.8 KiB in fp16)" in result.stderr.replace("\xa0", " ").splitlines()[0]
    files = [ATTENTION, "job.yaml", "metadata.txt", "report.html", "results.h5", "run.log", "summary.json", TOKENS]
    assert sorted(os.listdir(result.folder)) == files
    tokens, ids = np.load(result.folder / TOKENS), tiny_models.tokenizer().encode(text).ids[:70]
    assert tokens["input_ids"].dtype == np.int64 and tokens["input_ids"].tolist() == ids
    assert result.datasets["tokens"].tolist() == ids
    assert tokens["input_text"].shape == () and tokens["input_text"] == tiny_models.tokenizer().decode(ids, False)
    attention = np.load(result.folder / ATTENTION)
    assert attention.files == ["layer_0", "layer_1", "layer_2"] and attention["layer_0"].dtype == np.float16
    assert np.array_equal(list(attention.values()), result.datasets["attention/weights"])
    assert zipfile.ZipFile(result.folder / ATTENTION).testzip() is None
    metadata = dict(line.split(": ", 1) for line in (result.folder / "metadata.txt").read_text().splitlines())
    assert metadata["attention_shape_per_layer"] == "(4, 70, 70)" and metadata["total_attention_heads"] == "12"
    assert metadata["has_routing_matrices"] == "No"

    entropy = result.datasets["attention/entropy"][2]
    assert f"    2  {entropy.mean():8.2f} {entropy.min():7.2f} {entropy.max():7.2f}" in result.stdout
    assert kvcal.job(*job, out=result.folder).stdout == result.stdout
    shown = kvcal.output("show", result.folder)
    assert shown.startswith(result.stdout.split("\nResults:")[0]) and "layer_0: shape (4, 70, 70), float16" in shown
    assert "pass --force" in kvcal.refusal(*job[:-1], "--out", result.folder)
    kvcal.job(*job[:-1], "--force", out=result.folder)
    assert sorted(os.listdir(result.folder)) == ["job.yaml", "report.html", "results.h5", "run.log", "summary.json"]


def test_a_text_of_one_token(kvcal, llama):
    result = extract(kvcal, llama, [5], "--npz")
    assert result.datasets["attention/weights"].tolist() == [[[[1]]] * 4] * 3


def test_show_reads_what_numpy_wrote(kvcal, tmp_path):
    layer = np.random.default_rng(0).random((2, 130, 130)).astype(np.float16)
    np.savez_compressed(tmp_path / ATTENTION, encoder_layer_0=layer, decoder_layer_0=layer)
    np.savez_compressed(tmp_path / ROUTING, layer_0=layer[0, :, :3])
    np.savez_compressed(tmp_path / TOKENS, input_ids=np.arange(100, 230), input_text="text")
    (tmp_path / "metadata.txt").write_text("model_name: olmoe-7b\n")
    shown = kvcal.output("show", tmp_path)
    assert shown.startswith("model_name: olmoe-7b\n") and f"{ATTENTION}: 2 arrays" in shown
    assert "shape (130,), int64\n  first ids: " + " ".join(map(str, range(100, 120))) + "\n" in shown
    assert "encoder_layer_0: shape (2, 130, 130), float16" in shown and "layer_0: shape (130, 3), float16" in shown
    assert f"min {layer.min():.6f}, max {layer.max():.6f}, mean {layer.mean(dtype=float):.6f}" in shown
    assert "".join(f" {value:10.6f}" for value in layer[0, 4, :5]) in shown

    whole = (tmp_path / ATTENTION).read_bytes()
    for damaged in whole[:-30], whole[:9000] + bytes(8) + whole[9008:]:
        (tmp_path / ATTENTION).write_bytes(damaged)
        assert ATTENTION in kvcal.refusal("show", tmp_path)
    np.savez(tmp_path / ATTENTION, layer_0=np.array([{}]))
    assert "no row-major array of float16" in kvcal.refusal("show", tmp_path)


@pytest.mark.parametrize("precision", ["bf16", "f16"])
def test_narrow_operands_on_request(kvcal, llama, precision):
    exact, narrow = (extract(kvcal, llama, some_ids(50), "--precision", name) for name in ("auto", precision))
    assert (exact.json("summary")["precision"], narrow.json("summary")["precision"]) == ("f32", precision)
    gap = abs(exact.datasets["attention/weights"] - narrow.datasets["attention/weights"]).max()
    assert 0 < gap < {"bf16": 0.08, "f16": 0.01}[precision]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("model.layers.1.mlp.up_proj.weight", "layer 1 is the first whose output is not finite in f32"),
        ("model.layers.2.self_attn.k_proj.weight", "the attention probabilities of layer 2 are not finite in f32"),
    ],
)
@pytest.mark.parametrize("ranks", [None, pytest.param(5, marks=pytest.mark.release_only)])
def test_a_nan_names_its_layer_and_leaves_no_matrices(kvcal, tmp_path, name, expected, ranks):
    job = ["extract", "--model", with_nan(tmp_path / "model", name), "--length", 50, "--npz", "--out", "out"]
    assert expected in kvcal.refusal(*job, code=1, ranks=ranks)
    assert os.listdir(tmp_path / "out") == ["run.log"]


@pytest.mark.release_only
def test_a_disk_without_room_is_refused(kvcal, llama, tmp_path):
    if not can_unshare("--mount"):
        pytest.skip("a small disk needs a mount namespace")
    (tmp_path / "disk").mkdir()
    on_small_disk = {"prefix": ["unshare", "-m", "sh", "-c", 'mount -t tmpfs -o size=4m none disk; "$@"', "sh"]}
    job = ["extract", "--model", llama, "--length", 400, "--out", "disk"]
    assert "Results: disk" in kvcal.output(*job, **on_small_disk)
    assert "the disk of disk has 4.0" in kvcal.refusal(*job, "--npz", **on_small_disk)


@pytest.mark.parametrize("file", ["results.h5", ATTENTION])
@pytest.mark.release_only
def test_a_write_that_fails_midway_keeps_the_earlier_result(kvcal, llama, file):
    job = ["extract", "--model", llama, "--length", 1000, "--npz"]
    folder = kvcal.job(*job).folder
    before = {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "run.log"}
    assert len(before["results.h5"]) < len(before[ATTENTION])
    limit = len(before[file]) // 2 if file == "results.h5" else len(before[file]) - 100

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    command = [kvcal.build / "kvcal-mpi", *map(str, job), "--device", "cpu", "--out", folder, "--force"]
    done = subprocess.run(command, preexec_fn=limit_files, capture_output=True, text=True)
    assert done.returncode == 1 and f"{file}.partial: File too large" in done.stderr
    assert {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "run.log"} == before
