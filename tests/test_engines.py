"""The engines' prices, the search among their settings, --engine, and the table that ends `calibrate`."""

import itertools
import re

import format_rules
import numpy as np
import oracle
import oracle_gradient
import pytest
import tiny_models
from program import SMALL, SMALL_MSE, SMALL_PLAN

ENGINES = ["llama.cpp", "ik_llama.cpp", "vllm", "sglang", "exllamav3", "heads"]
QUICK = [*SMALL_PLAN, "--formats", "mm4"]


def listed(result, name):
    return next(engine for engine in result.json("summary")["engines"] if engine["engine"] == name)


def marked(result, name, mark="recommended"):
    return next(setting for setting in listed(result, name)["settings"] if setting.get(mark))


def prices(result, path="kl"):
    """By format, each [layer, head, side]."""
    stored = result.datasets
    names = [name.decode() for name in stored["sweep/engines/formats"]]
    return dict(zip(names, np.moveaxis(stored[f"sweep/engines/{path}"], -1, 0), strict=True))


@pytest.mark.parametrize(("device", "context", "within"), [("cuda", 10, 0.05), ("cpu", 300, 0.15)], ids=str)
@pytest.mark.release_only
@pytest.mark.any_gpu
def test_prices_match_autograd(kvcal, swept, device, context, within):
    """A short window's vectors are all priced, and a long one's are sampled."""
    job = ["--model", swept[0], "--context", context, "--spans", 1, "--fit-spans", 1, "--recall", 0, "--recent", 0]
    how = ["--formats", "mm4", "--bits", 9, "--save-samples", "--precision", "f32", "--device", device]
    result = kvcal.job(*job, *how, env=kvcal.gpu)
    ids = result.datasets["samples/tokens"][0].tolist()
    x, _, gradients = oracle_gradient.capture(oracle.load(swept[0]), ids, 0, context, 0)
    for name, found in prices(result).items():
        if name not in ("fp8", "f16", "bf16"):
            error = format_rules.round_trip(x, name) - x
            expected = ((gradients * error).sum(-1).square().sum(-1) / 2).numpy()
            ratios = (found / expected)[~np.isnan(found)]
            assert np.median(abs(ratios - 1)) < within / (1 if context > 128 else 10), name
            assert ratios.mean() == pytest.approx(1, abs=within), name


def types_of_layers(flags, side, layers):
    """As ik_llama.cpp reads them."""
    words = flags.split()
    value = dict(itertools.pairwise(words))
    types = [value[f"-ct{side}"]] * layers
    for end in ("first", "last"):
        if f"-ct{side}-{end}" in value:
            name, count = value[f"-ct{side}-{end}"].split(",")
            types[slice(int(count)) if end == "first" else slice(-int(count), None)] = [name] * int(count)
    return types, f"-{side}had" in words


GGML_BITS = {"f16": 16, "q8_0": 8.5, "q6_0": 6.5, "q5_1": 6, "q5_0": 5.5, "q4_1": 5, "q4_0": 4.5, "iq4_nl": 4.5}


def best_pair(keys, values, limit):
    """The least KL within the bits, of two lists of (bits, KL)."""
    (key_bits, key_kl), (value_bits, value_kl) = (np.array(list(set(side))).T for side in (keys, values))
    return (key_kl[:, None] + value_kl)[(key_bits[:, None] + value_bits) / 2 <= limit].min()


def solved(kvcal, swept, engine, *budget):
    return marked(kvcal.job("allocate", swept[1].folder, "--engine", engine, *budget), engine)


def test_bands_equal_brute_force_and_beat_uniform_types(kvcal, swept):
    kl = prices(swept[1])
    types = ["f16", "q8_0", "q6_0", "q4_1", "q4_0", "iq4_nl"]
    names = {name: name + {"f16": "", "q4_0": "_refit_rot"}.get(name, "_rot") for name in types}

    def cost(layers, side):
        total = sum(kl[names[name]][layer, :, side].sum() for layer, name in enumerate(layers))
        return np.mean([GGML_BITS[name] for name in layers]), total

    banded = {("f16",) * 5} | {
        (first,) * head + (middle,) * (5 - head - tail) + (last,) * tail
        for first, middle, last in itertools.product(types, types[1:], types)
        for head in range(5)
        for tail in range(5 - head)
    }
    for limit in (5, 6.5, 9):
        setting = solved(kvcal, swept, "ik_llama.cpp", "--bits", limit)
        best = best_pair(*([cost(layers, side) for layers in banded] for side in (0, 1)), limit)
        uniform = best_pair(*([cost([name] * 5, side) for name in types] for side in (0, 1)), limit)
        assert setting["kl"] == pytest.approx(best) and best < uniform
        (keys, key_rotation), (values, value_rotation) = (types_of_layers(setting["flags"], s, 5) for s in "kv")
        assert key_rotation and value_rotation
        assert np.add(cost(keys, 0), cost(values, 1)) == pytest.approx([2 * setting["bits"], best])


def test_llama_cpp_keeps_to_stock_kernels_unless_asked(kvcal, swept):
    kl, queries = prices(swept[1]), prices(swept[1], "query_kl")["q8_0_rot"][..., 0].sum()
    types = ["q8_0", "q5_1", "q5_0", "q4_1", "q4_0"]
    keys = [(GGML_BITS[name], kl[f"{name}_rot"][..., 0].sum() + queries) for name in types]
    values = [(GGML_BITS[name], kl[f"{name}_rot64"][..., 1].sum()) for name in types]
    stock = solved(kvcal, swept, "llama.cpp", "--bits", 7)
    assert stock["flags"] == "-fa on -ctk q4_0 -ctv q4_0" and "build" not in stock
    result = kvcal.job("allocate", swept[1].folder, "--engine", "llama.cpp", "--bits", 7, "--any-kernels")
    assert marked(result, "llama.cpp")["kl"] == pytest.approx(best_pair(keys, values, 7))
    assert marked(result, "llama.cpp")["build"] == "-DGGML_CUDA_FA_ALL_QUANTS=ON"
    assert "needs a build with -DGGML_CUDA_FA_ALL_QUANTS=ON" in result.stdout


@pytest.mark.release_only
def test_skipped_layers_equal_brute_force(kvcal, swept):
    kl, queries = prices(swept[1]), prices(swept[1], "query_kl")["e4m3"][..., 0].sum(1)
    inner = np.array([0, 0, 1, 0, 0])
    types = [("e4m3", "e4m3", 8, 1), ("e5m2", "e5m2", 8, 1), ("int8_head", "int8_head", 8.5, 1)]
    types += [("fp8_head", "fp8_head", 8.5, 1), ("int4_head", "int4_head", 4.5, 1), ("e4m3", "q4_1_head", 6.25, inner)]
    types += [("lloyd4_rot", "q4_1_head", 4.375, inner), ("lloyd3_rot", "q4_1_head", 3.875, inner)]
    types += [("lloyd3_rot", "q3_1_head", 3.375, inner)]
    points = []
    for (keys, values, bits, where), kept in itertools.product(types, itertools.product((0, 1), repeat=5)):
        by_layer = kl[keys][..., 0].sum(1) + kl[values][..., 1].sum(1) + (keys == values == "e4m3") * queries
        coded = where * np.array(kept)
        points.append((16 + (bits - 16) * coded.mean(), by_layer @ coded))
    for limit in (7, 8.2, 12, 14):
        setting = solved(kvcal, swept, "vllm", "--bits", limit)
        assert setting["kl"] == pytest.approx(min(price for bits, price in points if bits <= limit))
    assert re.fullmatch(r"--kv-cache-dtype \w+ --kv-cache-dtype-skip-layers 0( \d)+", setting["flags"])
    smallest = min(bits for bits, price in points if price <= 0.02)
    assert solved(kvcal, swept, "vllm", "--max-kl", 0.02)["bits"] == pytest.approx(smallest)
    memory = solved(kvcal, swept, "vllm", "--memory", "3MB", "--batch", 2, "--length", 1000)
    assert memory["kl"] == pytest.approx(min(price for bits, price in points if bits * 160_000 * 2 <= 3e6))


def test_heads_get_4_or_8_bits_for_both_sides(kvcal, swept):
    stored = swept[1].datasets
    narrow, wide = (stored["sweep/kl_all_reads"][..., place].sum(-1) for place in (1, 2))
    result = kvcal.job("allocate", swept[1].folder, "--engine", "heads", "--bits", 5.8)
    widths = np.array([list(layer.values()) for layer in result.json("bit_allocation").values()])
    assert (widths == np.where(narrow - wide >= np.sort(narrow - wide, None)[-3], 8, 4)).all()
    assert result.arms["plan"]["predicted_kl"] == pytest.approx(np.where(widths == 8, wide, narrow).sum())
    free = {key: swept[1].arms["plan"][key] for key in ("bits", "predicted_kl")}
    assert result.json("summary")["free_plan"] == free


@pytest.mark.release_only
def test_every_calibration_ends_with_each_engines_frontier(kvcal, swept):
    result = swept[1]
    assert [engine["engine"] for engine in result.json("summary")["engines"]] == ENGINES
    table = result.stdout[result.stdout.index("Serving engines") :]
    assert len(table.splitlines()) < 36
    assert "--safe-kl 0.01" in table and "only through libkvcal" in table
    assert table.removesuffix(f"\nResults: {result.folder}\n") in kvcal.output("show", result.folder)
    for name in ENGINES:
        settings = listed(result, name)["settings"]
        assert 8 <= marked(result, name, "usual")["bits"] <= 8.5
        assert marked(result, name, "usual")["flags"] in table
        assert not any(setting["measured"] for setting in settings)
        assert all(setting["safe"] == (2 * setting["kl"] <= 0.01) for setting in settings)
        assert all(setting["bytes"] == round(setting["bits"] * 89 * 1280 / 8) for setting in settings)
        stock = [setting for setting in settings if "build" not in setting]
        assert marked(result, name) == next(setting for setting in stock if setting["safe"])
        kl = [setting["kl"] for setting in stock if not setting.get("usual")]
        assert kl == sorted(kl, reverse=True)
        assert solved(kvcal, swept, name)["setting"] == marked(result, name)["setting"]
    lenient = kvcal.job("allocate", result.folder, "--bits", 7, "--safe-kl", 5)
    assert marked(lenient, "llama.cpp")["bits"] == 4.5
    assert "A perplexity of" in result.stdout  # the model is random
    assert "priced only by --sensitivity gradient" in kvcal.job("--model", swept[0], *SMALL_MSE).stdout


@pytest.mark.parametrize(
    ("engine", "bits"),
    [("llama.cpp", 9), ("ik_llama.cpp", 6), ("vllm", 7), ("sglang", 8), ("exllamav3", 5), ("heads", 6)],
)
@pytest.mark.release_only
def test_the_recommended_setting_is_measured_as_predicted(kvcal, swept, engine, bits):
    job = ["--model", swept[0], "--context", 128, "--precision", "f32"]
    result = kvcal.job(*job, "--formats", "mm4", "--engine", engine, "--bits", bits)
    setting, plan = marked(result, engine), result.arms["plan"]
    assert setting["measured"] and marked(result, engine, "usual")["measured"]
    assert (setting["kl"], setting["recall_kl"]) == (plan["mean_kl"], plan["recall_kl"])
    assert setting["kl_high"] == max(plan["kl_high"], plan["recall_kl_high"])
    assert setting["safe"] == (setting["kl_high"] <= 0.01) == ("NOT SAFE" not in result.stdout)
    assert setting["bits"] == plan["bits"] <= bits
    assert plan["predicted_kl"] == pytest.approx(plan["mean_kl"], rel=0.25)
    names = [f"plan:{result.folder}", *([] if engine == "heads" else [setting["setting"]])]
    again = kvcal.job("evaluate", *job, "--arms", ",".join(names)).arms
    assert {again[name]["mean_kl"] for name in names} == {plan["mean_kl"]}


@pytest.mark.release_only
def test_nothing_is_chosen_on_the_reported_windows(kvcal, swept, tmp_path):
    text = tiny_models.SAMPLE.read_text()
    (tmp_path / "fit").write_text(text[:9000])
    (tmp_path / "prose").write_text(text[20000:29000])
    (tmp_path / "digits").write_text("".join(map(str, range(2000))))
    job = ["--model", swept[0], *QUICK, "--fit-text", "fit", "--engine", "ik_llama.cpp", "--safe-kl", 0.02]
    prose, digits = (kvcal.job(*job, "--text", name, "--length", 300) for name in ("prose", "digits"))
    assert prose.json("plan") == digits.json("plan")
    setting = marked(prose, "ik_llama.cpp")
    assert setting["kl"] != marked(digits, "ik_llama.cpp")["kl"]
    assert setting["length"] == 300 and 0.02 / 4 < setting["kl"] < 0.02


@pytest.mark.release_only
def test_broken_heads_are_named_and_kept_out_of_8_bits(kvcal, tmp_path):
    """Key biases as in Qwen2.5, which even fp8 breaks; the same model without them is the control."""

    def calibrate(name, bias, *flags):
        def plant(model):
            for layer, head in ((0, 1), (3, 0)):
                model.model.layers[layer].self_attn.k_proj.bias[64 * head + 31] = bias

        folder = tiny_models.save(
            tmp_path / name, "qwen2", edit=plant, rope_theta=1e6, head_dim=64, num_hidden_layers=5
        )
        return kvcal.job("--model", folder, *QUICK, "--bits", 8, "--safe-kl", 0.2, *flags)

    healthy, planted = calibrate("healthy", 0), calibrate("planted", 900)
    assert all(marked(healthy, name, "usual")["safe"] for name in ENGINES) and "Costliest" not in healthy.stdout
    sglang = listed(planted, "sglang")
    assert not sglang["any_safe"] and marked(planted, "sglang")["flags"] == ""
    assert {(cell["layer"], cell["head"], cell["side"]) for cell in sglang["blamed_cells"][:2]} == {
        (0, 1, "k"),
        (3, 0, "k"),
    }
    assert re.search(
        r"Nothing that sglang offers is predicted to be safe: do not quantize.* layer 0 head 1 keys", planted.stdout
    )
    job = ["--model", tmp_path / "planted", *QUICK, "--safe-kl", 0.0005, "--engine"]
    vllm = kvcal.job(*job, "vllm")
    assert re.search(r"skip-layers 0( \d)* 3", marked(vllm, "vllm")["flags"]) and marked(vllm, "vllm")["safe"]
    assert marked(vllm, "vllm", "usual")["measured"] and not marked(vllm, "vllm", "usual")["safe"]
    assert kvcal.job(*job, "sglang").arms["plan"]["mean_kl"] == 0
    assert "NOT SAFE" in kvcal.job(*job[:-3], "--safe-kl", 1e-5, "--engine", "heads").stdout


@pytest.mark.parametrize(
    "settings", [tiny_models.HYBRID, tiny_models.GEMMA, tiny_models.DEEPSEEK_LITE], ids=["hybrid", "gemma", "latent"]
)
@pytest.mark.release_only
def test_every_listed_setting_is_an_arm_of_that_size(kvcal, tmp_path, settings):
    """With layers that have no cache or a window, and with latent attention."""
    folder = tiny_models.save(tmp_path / "model", **settings)
    result = kvcal.job("--model", folder, *QUICK, "--bits", 9)
    engines = [listed(result, name) for name in ENGINES[:-1]]
    rows = {row["setting"]: row for engine in engines for row in engine["settings"] if row.get("brief")}
    arms = kvcal.job("evaluate", "--model", folder, *SMALL, "--precision", "f32", "--arms", ",".join(rows)).arms
    assert {name: row["bytes"] for name, row in rows.items()} == {name: arms[name]["bytes"] for name in rows}
    found, whole = prices(result).get("mm4"), result.datasets["sweep/kl_all_reads"][..., 1]
    assert found == pytest.approx(whole, rel=1e-4) if found is not None else "latent_parts" in result.json("summary")
    assert (
        kvcal.job("allocate", result.folder, "--bits", 9).json("summary")["engines"]
        == result.json("summary")["engines"]
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--engine", "ollama"], 'unknown engine "ollama"; there are llama.cpp, ik_llama.cpp'),
        (["--engine", "llama.cpp", "--bits", 4], "no setting of llama.cpp is that small; the nearest is --bits 4.51"),
        (["--engine", "vllm", "--sensitivity", "mse"], "--engine needs --sensitivity gradient|exact"),
        (["--any-kernels"], "--any-kernels needs --engine"),
        (["--engine", "vllm", "--safe-kl", "low"], '--safe-kl is "low"'),
    ],
)
def test_refusals(kvcal, llama, flags, message):
    assert message in kvcal.refusal("--model", llama, *SMALL, *flags)


def test_an_engine_that_cannot_quantize_the_model_says_why(kvcal, tmp_path):
    job = ["--model", tiny_models.save(tmp_path / "model", head_dim=80), *QUICK, "--bits", 7]
    reason = "llama.cpp has no quantized cache for this model: groups of 32 do not divide the head size, 80"
    result = kvcal.job(*job)
    assert reason in result.stdout
    for command in (job, ["allocate", result.folder], ["export", result.folder]):
        assert reason in kvcal.refusal(*command, "--engine", "llama.cpp")
