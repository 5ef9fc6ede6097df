import re

import numpy as np
import oracle
import pytest
import tiny_models
from program import SMALL, SMALL_WINDOW
from test_bad_input import edit_config

ARMS = {
    "mm2": (oracle.uniform("mm2"), 0),
    "mm5_rot": (oracle.uniform("mm5_rot"), 0),
    "q4_g32_rot": (oracle.uniform("q4_g32_rot"), 0),
    "q3_g16_norot/q8_g32": (oracle.uniform("q3_g16", "q8_g32"), 0),
    "ref/mm3": (oracle.uniform("ref", "mm3"), 0),
    "mm2+sinks4+recent9": (oracle.uniform("mm2", sinks=4), 9),
    "q2_g8/ref+recent30": (oracle.uniform("q2_g8", "ref"), 30),
    "bf16": (oracle.uniform("bf16"), 0),
}


def sample_windows():
    ids = tiny_models.tokenizer().encode(tiny_models.SAMPLE.read_text()).ids
    return oracle.windows(ids, 3, SMALL_WINDOW, tiny_models.BOS)


@pytest.mark.parametrize(
    "settings",
    [{}, {"family": "mistral", "sliding_window": 40, "head_dim": 96}, tiny_models.HYBRID, tiny_models.GEMMA],
    ids=["llama", "mistral", "hybrid", "gemma"],
)
def test_every_scored_token_matches_transformers(kvcal, tmp_path, settings):
    folder = tiny_models.save(tmp_path / "model", **settings)
    # On the hybrid, a bf16 cache costs no more than f32's own noise.
    arms = {name: rule for name, rule in ARMS.items() if name != "bf16" or settings != tiny_models.HYBRID}
    stored = kvcal.job("evaluate", "--model", folder, *SMALL, "--precision", "f32", "--arms", ",".join(arms)).datasets
    assert stored["scores/tokens"].tolist() == sample_windows()
    assert [name.decode() for name in stored["arms/names"]] == ["ref", *arms]
    model = oracle.load(folder)
    for index, (name, (cache, recent)) in enumerate(arms.items(), 1):
        kl, nll, top1 = oracle.scores(model, sample_windows(), 48, cache, recent)
        # A value on the edge between two codes may fall either way, which moves a few tokens.
        assert stored["scores/kl"][index].mean() == pytest.approx(kl.mean(), rel=0.02), name
        assert np.median(abs(stored["scores/kl"][index] - kl)) < 0.01 * kl.mean() + 2e-7, name
        assert np.median(abs(stored["scores/nll"][index] - nll)) < 2e-3, name
        assert (stored["scores/top1"][index] == top1).mean() > 0.97, name


def test_summary_and_rows_follow_from_the_tokens(kvcal, llama):
    result = kvcal.job("evaluate", "--model", llama, *SMALL, "--arms", "mm3,ref")
    kl, nll, top1 = (result.datasets[f"scores/{name}"][1].astype(float) for name in ("kl", "nll", "top1"))
    arm = result.arms["mm3"]
    expected = [kl.mean(), np.median(kl), np.quantile(kl, 0.99), top1.mean(), np.exp(nll.mean()), 4, SMALL_WINDOW]
    keys = ["mean_kl", "median_kl", "p99_kl", "top1", "ppl", "bits", "length"]
    assert [arm[key] for key in keys] == pytest.approx(expected)
    assert 0 < arm["kl_low"] < arm["mean_kl"] < arm["kl_high"]
    assert (result.arms["ref"]["mean_kl"], result.arms["ref"]["top1"]) == (0, 1)

    rows = result.rows
    assert [(row["span"], row["arm"]) for row in rows] == [(end, a) for end in (89, 178, 267) for a in ("ref", "mm3")]
    assert [row["mean_kl"] for row in rows[1::2]] == pytest.approx(kl.mean(1))
    assert all(row["wall_s"] > 0 and row["peak_gib"] > 0 and (row["ctx"], row["scored"]) == (48, 40) for row in rows)


def test_windows_end_where_they_are_told_to(kvcal, llama):
    ends = [300, 89, 340]
    job = ["evaluate", "--model", llama, "--context", 48, "--scored", 40, "--arms", "mm3", "--span-ends"]
    result = kvcal.job(*job, ",".join(map(str, ends)))
    ids = tiny_models.tokenizer().encode(tiny_models.SAMPLE.read_text()).ids
    windows = [[tiny_models.BOS, *ids[end - SMALL_WINDOW + 1 : end]] for end in ends]
    assert result.datasets["scores/tokens"].tolist() == windows
    assert result.datasets["scores/span_ends"].tolist() == ends
    rows = result.rows
    assert [row["span"] for row in rows] == [300, 300, 89, 89, 340, 340]

    assert f"has {len(ids) + 1}, but builtin has only {len(ids)} tokens" in kvcal.refusal(*job, len(ids) + 1)
    assert 'has "88", but takes whole numbers from 89 up' in kvcal.refusal(*job, "300,88")
    assert "300 and 339, which would score some tokens twice" in kvcal.refusal(*job, "300,339")
    assert "not both" in kvcal.refusal(*job, 300, "--spans", 2)


def test_differences_are_paired_by_token(kvcal, llama):
    result = kvcal.job("evaluate", "--model", llama, *SMALL, "--scored", 64, "--arms", "mm4,mm2,mm4+sinks1")
    stretches = result.datasets["scores/kl"].astype(float).reshape(4, 16, -1).mean(2)
    gaps = stretches[:, None] - stretches[None]
    margins = 2.131 * gaps.std(2, ddof=1) / 4  # Student's t with 15 degrees of freedom
    expected = gaps.mean(2)[..., None] + margins[..., None] * [0, -1, 1]
    np.testing.assert_allclose(result.datasets["arms/kl_differences"], expected, atol=1e-12)

    names, pairs = list(result.arms), result.json("summary")["kl_differences"]
    assert len(pairs) == 3
    for pair in pairs:
        stored = expected[names.index(pair["arm"]), names.index(pair["less"])]
        assert [pair["kl"], pair["low"], pair["high"]] == pytest.approx(stored) and pair["kl"] > 0
    assert margins[1, 3] < (result.arms["mm4"]["kl_high"] - result.arms["mm4"]["kl_low"]) / 2
    assert re.search(r"^mm2( +[\d.]+){3}  mm4\S*$", result.stdout, re.MULTILINE)


def test_smoke_shrinks_a_job_and_checks_its_chunks(kvcal, tmp_path):
    model = tiny_models.save(tmp_path / "model", **tiny_models.HYBRID, max_position_embeddings=8192)
    (tmp_path / "long.yaml").write_text("command: evaluate\ncontext: 65536\nspan-ends: [9000, 99000]\narms: mm4\n")
    result = kvcal.job("long.yaml", "--model", model, "--smoke", "--precision", "f32")
    assert [(row["span"], row["ctx"], row["scored"], row["arm"]) for row in result.rows] == [
        (9000, 4096, 512, arm) for arm in ("ref", "mm4")
    ]
    chunking = result.json("summary")["chunking"]
    assert chunking["chunk_rows"] == chunking["scored"] == 256 and chunking["max_logp_gap"] < 1e-3
    assert "finished before" in kvcal.job(result.folder / "job.yaml", out=result.folder).stderr

    # Chunks that cut a DeltaNet's own chunks round differently.
    bare = kvcal.job("evaluate", "--model", model, "--smoke", "--context", 100, "--scored", 50, "--precision", "bf16")
    assert list(bare.arms) == ["ref", "q4_g32", "q3_g32", "q3_g32_rot", "d5_rot", "d6_rot", "d5_norot", "d6_norot"]
    chunking = bare.json("summary")["chunking"]
    assert 0 < chunking["mean_kl"] < chunking["max_logp_gap"] ** 2 / 2 < 0.1
    assert "Chunks of 38 rows against one shot" in bare.stdout


def test_an_arm_does_not_depend_on_its_company(kvcal, llama):
    job = ["evaluate", "--model", llama, *SMALL, "--precision", "f32", "--arms"]
    assert kvcal.job(*job, "mm4").arms["mm4"] == kvcal.job(*job, "mm2+recent4,mm4,f16").arms["mm4"]


def test_ids_from_tokenize_give_the_texts_result(kvcal, own_llama, tmp_path):
    printed = kvcal.output("tokenize", "--model", own_llama)
    assert [int(line) for line in printed.splitlines()] == (
        tiny_models.tokenizer().encode(tiny_models.SAMPLE.read_text()).ids
    )
    (tmp_path / "ids").write_text(printed)
    job = ["evaluate", "--model", own_llama, *SMALL]
    expected = kvcal.job(*job).arms
    assert kvcal.job(*job, "--tokens", "ids").arms == expected

    (own_llama / "tokenizer.json").unlink()
    bare = kvcal.job(*job, "--tokens", "ids")
    assert bare.datasets["scores/tokens"].ravel().tolist() == [int(i) for i in printed.split()[: 3 * SMALL_WINDOW]]
    assert "No BOS" in bare.stderr
    edit_config(own_llama, bos_token_id=tiny_models.BOS)
    assert kvcal.job(*job, "--tokens", "ids").arms == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_text_as_editors_save_it_gives_the_same_tokens(kvcal, llama, tmp_path, encoding):
    text = ("\ufeff" if encoding == "utf-16-be" else "") + tiny_models.SAMPLE.read_text().replace("\n", "\r\n")
    (tmp_path / "mój tekst.txt").write_bytes(text.encode(encoding))
    job = ["tokenize", "--model", llama]
    assert kvcal.output(*job, "--text", "~/mój tekst.txt", env={"HOME": str(tmp_path)}) == kvcal.output(*job)


def test_a_format_that_the_head_size_forbids_is_shown_with_the_reason(kvcal, llama):
    result = kvcal.job("evaluate", "--model", llama, *SMALL, "--arms", "q4_g64,mm4")
    assert list(result.arms) == ["ref", "mm4"]
    assert "q4_g64 is not available: groups of 64 do not divide the head size, 32" in result.stdout
