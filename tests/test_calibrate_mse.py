import h5py
import numpy as np
import oracle
import pytest
import tiny_models
from program import SMALL, SMALL_MSE, SMALL_WINDOW

TEXT = tiny_models.SAMPLE.read_text()
IDS = tiny_models.tokenizer().encode(TEXT).ids


def sensitivity(result):
    """[layer, head, width], read as the map's consumers do."""
    layers = result.json("sensitivity_map")
    assert list(layers) == [str(i) for i in range(len(layers))]
    heads = [[layer[str(i)] for i in range(len(layer))] for layer in layers.values()]
    return np.array([[[head[f"{bits}bit"] for bits in (2, 4, 8)] for head in layer] for layer in heads])


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt_neox"])
def test_rows_give_the_fp32_measure(kvcal, tmp_path, family):
    folder = tiny_models.save(tmp_path / "model", family)
    prose = [line for line in TEXT[30000:].splitlines() if len(line) > 300 and line.isascii()]
    lines = [
        f"  {prose[0][:199].strip():.<200}  ",  # not longer than 200 characters
        "é" * 150,  # 300 bytes, but 150 characters
        " the" * 25 + " " * 110 + "x",  # a row, whose spaces may or may not reach 32 tokens
        " ".join(prose[1:9]),  # cut to 512 tokens
        *prose[9:30],
    ]
    text = "\n".join(lines) + "\n"
    (tmp_path / "fit.txt").write_text(text)
    result = kvcal.job("--model", folder, *SMALL_MSE, "--fit-text", "fit.txt", "--rows", 12, "--precision", "f32")
    samples = oracle.rows(tiny_models.tokenizer(), text, 12)
    assert max(map(len, samples)) == 512
    assert result.json("summary")["fit_tokens"] == sum(map(len, samples))
    expected = oracle.head_mse(oracle.load(folder), samples)
    assert sensitivity(result) == pytest.approx(expected.sum(2), rel=0.01)
    assert result.datasets["sweep/mse"] == pytest.approx(expected, rel=0.01)


def test_16_bit_operands_keep_the_measure_of_prose(kvcal, llama, tmp_path):
    (tmp_path / "fit.txt").write_text(TEXT[30000:])
    result = kvcal.job("--model", llama, *SMALL_MSE, "--fit-text", "fit.txt", "--rows", 32, "--precision", "bf16")
    expected = oracle.head_mse(oracle.load(llama), oracle.rows(tiny_models.tokenizer(), TEXT[30000:], 32))
    assert sensitivity(result) == pytest.approx(expected.sum(2), rel=0.01)


def test_a_row_under_32_tokens_is_counted_but_skipped(kvcal, llama, tmp_path):
    longest = max(
        (tiny_models.tokenizer().decode([i]) for i in range(tiny_models.VOCABULARY)), key=lambda t: len(t.strip())
    )
    short = longest * (202 // len(longest) + 1)
    assert len(tiny_models.tokenizer().encode(short + "\n").ids) < 32
    (tmp_path / "fit.txt").write_text(short + "\n" + TEXT[40000:])
    summary = kvcal.job("--model", llama, *SMALL_MSE, "--fit-text", "fit.txt", "--rows", 3).json("summary")
    assert summary["fit_samples"] == 2


def test_without_fit_text_the_sweep_takes_what_follows_the_scored_windows(kvcal, llama):
    model, job = oracle.load(llama), ["--model", llama, *SMALL_MSE, "--precision", "f32"]
    later = oracle.windows(IDS, 5, SMALL_WINDOW, tiny_models.BOS)[3:]
    assert sensitivity(kvcal.job(*job, "--fit-spans", 2)) == pytest.approx(
        oracle.head_mse(model, later).sum(2), rel=0.01
    )

    scored_end = tiny_models.tokenizer().encode(TEXT).offsets[3 * SMALL_WINDOW - 1][1]
    rows = oracle.rows(tiny_models.tokenizer(), TEXT[TEXT.index("\n", scored_end - 1) + 1 :], 3)
    assert sensitivity(kvcal.job(*job, "--rows", 3)) == pytest.approx(oracle.head_mse(model, rows).sum(2), rel=0.01)


def test_the_plan_follows_the_threshold_and_feeds_attention(kvcal, llama):
    job = ["--model", llama, *SMALL_MSE, "--precision", "f32"]
    errors = sensitivity(kvcal.job(*job))[..., 1]
    result = kvcal.job(*job, "--threshold", np.median(errors))
    bits = np.where(errors < np.median(errors), 4, 8)
    assert result.json("bit_allocation") == {
        str(layer): {str(head): int(width) for head, width in enumerate(heads)} for layer, heads in enumerate(bits)
    }
    assert (result.datasets["plan/bits"] == bits[..., None]).all()
    assert "Heads by width: 3 at 4 bits, 3 at 8 bits" in result.stdout

    arms = result.arms
    assert [(name, arm["bits"]) for name, arm in arms.items()] == [("ref", 16), ("plan", 7), ("mm4", 5), ("mm8", 9)]
    windows = oracle.windows(IDS, 3, SMALL_WINDOW, tiny_models.BOS)
    kl = oracle.scores(
        oracle.load(llama), windows, 48, oracle.cache_of(lambda layer, _, head: f"mm{bits[layer, head]}")
    )[0]
    assert arms["plan"]["mean_kl"] == pytest.approx(kl.mean(), rel=0.02)

    saved = f"plan:{result.folder}"
    assert kvcal.job("evaluate", "--model", llama, *SMALL, "--precision", "f32", "--arms", saved).arms[saved] == arms[
        "plan"
    ] | {"arm": saved}


def test_results_file_names_its_dimensions_and_units(kvcal, llama):
    result = kvcal.job("--model", llama, *SMALL_MSE)
    with h5py.File(result.folder / "results.h5") as file:
        assert [dimension.label for dimension in file["sweep/mse"].dims] == ["layer", "head", "side", "format"]
        assert [dimension.label for dimension in file["plan/bits"].dims] == ["layer", "head", "side"]
        assert list(file["sweep/formats"].asstr()) == ["mm2", "mm4", "mm8"]
        assert file["scores/kl"].attrs["units"] == "nats"
        assert file.attrs["format_version"] == 1
        assert file.attrs["job"] == (result.folder / "job.yaml").read_text()
        assert file.attrs["summary"] == (result.folder / "summary.json").read_text()
