"""--bits, --memory, --max-kl and --length, in `calibrate` and `allocate`."""

import itertools
import json
import re

import numpy as np
import pytest
import tiny_models
from program import SMALL, SMALL_MSE, SMALL_PLAN, Result

TABLE_BYTES = 4 * 32 * 65


def nearest(line):
    return re.search(r"the nearest is (--\S+) (\S+)$", line).groups()


def test_allocate_equals_brute_force_over_real_bytes(kvcal, tmp_path):
    sliding = {"use_sliding_window": True, "sliding_window": 60, "max_window_layers": 1, "num_hidden_layers": 2}
    folder = tiny_models.save(tmp_path / "model", "qwen2", **sliding)
    sweep = kvcal.job("--model", folder, *SMALL_PLAN, "--formats", "fit2,mm3,fit5", "--bits", 6)
    names = [name.decode() for name in sweep.datasets["sweep/formats"]]
    kl = sweep.datasets["sweep/kl"][..., [names.index(name) for name in ("fit2", "mm3", "fit5")]].reshape(8, 3)
    vector = np.array([8 + 2, 12 + 4, 20 + 2])
    size = np.repeat([7 * 64 + 993 * vector, 7 * 64 + 55 * vector], 4, 0)  # 1,000 tokens; sinks keep their room
    plans = np.array(list(itertools.product(range(3), repeat=8)))
    total_kl, total_size = kl[range(8), plans].sum(1), size[range(8), plans].sum(1)
    bits, memory = 8 * total_size / (4 * 1060 * 32), 3 * total_size + TABLE_BYTES * (plans != 1).sum(1)

    def solved(*budget):
        return kvcal.job("allocate", sweep.folder, "--length", 1000, *budget).arms["plan"]

    for limit in (2.9, 3.7, 4.6, 9):
        plan = solved("--bits", limit)
        assert plan["predicted_kl"] == pytest.approx(total_kl[bits <= limit].min())
        assert plan["bits"] <= limit and "mean_kl" not in plan
    for limit in (190_000, 250_000):
        plan = solved("--memory", f"{limit // 1000}kB", "--batch", 3)
        assert plan["predicted_kl"] == pytest.approx(total_kl[memory <= limit].min())
        assert 3 * plan["bytes"] + plan["fixed_bytes"] <= limit
    own = sweep.arms["plan"]
    for measured in (0.5, 3):
        summary = sweep.json("summary")
        summary["arms"][1] |= {"mean_kl": measured * own["predicted_kl"], "recall_kl": 0}
        (sweep.folder / "summary.json").write_text(json.dumps(summary))
        for limit in np.quantile(total_kl, [0.05, 0.5]):
            assert solved("--max-kl", limit * max(measured, 1))["bytes"] == total_size[total_kl <= limit].min()


def test_allocate_needs_no_model_and_gives_calibrates_plan(kvcal, own_llama, tmp_path):
    sweep = kvcal.job("--model", own_llama, *SMALL_PLAN, "--formats", "fit,fit_post")
    direct = kvcal.job("--model", own_llama, *SMALL_PLAN, "--formats", "fit,fit_post", "--bits", 3.5)
    own_llama.rename(tmp_path / "gone")
    solved = kvcal.job("allocate", sweep.folder, "--bits", 3.5, ranks=2)
    for name in ("plan.json", "plan.safetensors", "bit_allocation.json", "sensitivity_map.json"):
        assert (solved.folder / name).read_bytes() == (direct.folder / name).read_bytes()
    assert solved.arms["plan"]["predicted_kl"] == direct.arms["plan"]["predicted_kl"]
    assert "predicted and not measured" in solved.stdout
    assert kvcal.job("allocate", solved.folder / "job.yaml").arms == solved.arms

    bits = direct.datasets["plan/bits"]
    assert [list(layer.values()) for layer in direct.json("bit_allocation").values()] == [
        [k if k == v else {"k": k, "v": v} for k, v in layer] for layer in bits.tolist()
    ]


@pytest.mark.parametrize("budget", [["--bits", 1], ["--memory", "1kB", "--length", 500], ["--max-kl", 1e-12]], ids=str)
@pytest.mark.parametrize("command", ["calibrate", "allocate"])
@pytest.mark.release_only
def test_an_impossible_budget_is_refused_with_the_nearest(kvcal, llama, budget, command):
    job = ["--model", llama, *SMALL_PLAN]
    job = job if command == "calibrate" else ["allocate", kvcal.job(*job).folder]
    flag, value = nearest(kvcal.refusal(*job, *budget))
    widths = kvcal.job(*job, *budget[2:], flag, value).datasets["plan/bits"]
    assert flag == budget[0]
    assert np.median(widths) == (8 if flag == "--max-kl" else 1)


@pytest.mark.release_only
def test_a_refused_limit_keeps_its_sweep(kvcal, llama, tmp_path):
    job = ["--model", llama, *SMALL_PLAN, "--formats", "mm3,mm4", "--max-kl", 1e-9, "--out", "kept"]
    assert "the sweep is kept in kept" in kvcal.refusal(*job, ranks=2)
    log = (tmp_path / "kept/run.log").read_text()
    assert "the nearest is --max-kl" in kvcal.refusal(*job)
    assert (tmp_path / "kept/run.log").read_text() == log
    assert kvcal.job("allocate", "kept", "--bits", 5.5).arms["plan"]["bits"] <= 5.5


def test_values_have_one_table_before_and_after_rope(kvcal, llama):
    both, *alone = (
        kvcal.job("--model", llama, *SMALL_PLAN, "--formats", formats, "--bits", 7).datasets
        for formats in ("fit3,fit4_post", "fit3", "fit4_post")
    )
    for place, (table, own) in enumerate(zip(("sweep/tables", "sweep/tables_post"), alone, strict=True)):
        assert (both[table] == own[table]).all()
        assert (both["sweep/kl"][..., place - 2] == own["sweep/kl"][..., -1]).all()


@pytest.mark.parametrize("limit", [0.1, 0.003])
@pytest.mark.release_only
def test_max_kl_holds_on_held_out_text_without_waste(kvcal, llama, limit):
    result = kvcal.job("--model", llama, "--context", 200, "--fit-spans", 8, "--recent", 8, "--max-kl", limit)
    plan = result.arms["plan"]
    assert limit / 3 < max(plan["mean_kl"], plan["recall_kl"]) <= limit
    assert "misses" not in result.stdout


def test_a_plan_that_misses_its_limit_on_held_out_text_fails_and_is_kept(kvcal, llama, tmp_path):
    # One token over and over is far easier to store than the scored text.
    (tmp_path / "easy").write_text(" the" * 2000)
    job = ["--model", llama, *SMALL_PLAN, "--formats", "fit2,fit8", "--fit-text", "easy", "--recall", 0]
    for ranks in (2, None):
        done = kvcal.run(*job, "--max-kl", 0.01, "--out", "kept", "--quiet", ranks=ranks)
        kl = Result(tmp_path / "kept").arms["plan"]["mean_kl"]
        assert kl > 0.01 and done.returncode == 1 and "Results: kept" in done.stdout
        assert done.stderr.count(f"the plan misses --max-kl 0.01, with a KL of {kl:.3g} on held-out spans of 89") == 1


def test_length_sets_the_bytes_and_adds_long_spans_that_are_held_out(kvcal, llama):
    result = kvcal.job("--model", llama, *SMALL_PLAN, "--length", 700, "--save-samples")
    plans = [arm for arm in result.json("summary")["arms"] if arm["arm"] == "plan"]
    assert [(arm["length"], "predicted_kl" in arm) for arm in plans] == [(89, True), (700, False)]
    bits = result.datasets["plan/bits"].mean()
    assert plans[0]["bits"] == plans[1]["bits"] == pytest.approx((7 * 16 + 693 * (bits + 0.5)) / 700)
    ids = tiny_models.tokenizer().encode(tiny_models.SAMPLE.read_text()).ids
    assert result.datasets["long/scores/tokens"][2, 1:].tolist() == ids[1401:2100]
    assert result.datasets["samples/tokens"][0, 1:].tolist() == ids[2101:2189]
    kl = result.datasets["long/scores/kl"][1]
    assert [(b["first"], b["last"]) for b in plans[1]["kl_by_position"]] == [
        (659 + i, 668 + i) for i in (0, 10, 20, 30)
    ]
    assert [b["mean_kl"] for b in plans[1]["kl_by_position"]] == pytest.approx(
        kl.reshape(3, 4, 10).mean((0, 2)), rel=1e-5
    )


def test_the_table_says_which_engines_load_what(kvcal, tmp_path):
    arms = kvcal.job("--model", tiny_models.save(tmp_path / "model", head_dim=64), *SMALL_PLAN).arms
    assert {name: arm.get("engines") for name, arm in arms.items()} == {
        "ref": "all",
        "plan": None,
        "q4_g32_rot": "nearly llama.cpp (q4_0)",
        "q4_g32_rot+sinks2+recent5": None,
    }


def test_allocate_refuses_what_it_cannot_use_or_would_lose(kvcal, llama):
    assert "holds no prices" in kvcal.refusal("allocate", kvcal.job("--model", llama, *SMALL_MSE).folder)
    folder = kvcal.job("--model", llama, *SMALL_PLAN).folder
    assert "sweep's own folder" in kvcal.refusal("allocate", folder, "--out", folder, "--force")
    for name, command in (
        ("results.h5", ["allocate", folder]),
        ("plan.safetensors", ["evaluate", "--model", llama, *SMALL, "--arms", f"plan:{folder}"]),
    ):
        (folder / name).write_bytes((folder / name).read_bytes()[:20000])
        assert name in kvcal.refusal(*command)
