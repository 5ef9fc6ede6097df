"""Arms in the engines' and the other fixed formats, from the command line to the scores."""

import format_rules
import numpy as np
import oracle
import pytest
import tiny_models
from program import SMALL, SMALL_PLAN
from safetensors.torch import load_file
from test_evaluate import sample_windows

INNER = {"layers": [1]}
FORMATS = ["f16", "e4m3", "e5m2", "fp8", "mm3_rot", "q3_g16_rot", "s3_g16_rot", "d5_rot", "int4_g64", "mid3_g8"]
FORMATS += ["q4_0", "q5_1", "q8_0", "iq4_nl_rot", "q4_0_refit", "q3_1_head", "int8_head", "fp8_head", "int4_head"]
FORMATS += ["lloyd3_rot", "mxfp4_g16"]


def llama_cpp(size, keys, values):
    return [keys + "_rot", values + "_rot64"] if size % 64 == 0 else [keys, values]


def engine_arms(size):
    """Each arm's formats of keys and values, and how else format_rules.cache_of is called."""
    return {
        "llama.cpp:q4_0": (llama_cpp(size, "q4_0", "q4_0"), {}),
        "llama.cpp:q8_0": (llama_cpp(size, "q8_0", "q8_0"), {}),
        "llama.cpp:q5_1/iq4_nl": (llama_cpp(size, "q5_1", "iq4_nl"), {}),
        "llama.cpp:f16/q4_1": (["f16", llama_cpp(size, "", "q4_1")[1]], {}),
        "ik_llama.cpp:q6_0/q4_0": (["q6_0", "q4_0_refit"], {}),
        "ik_llama.cpp:q4_0_rot": (["q4_0_refit_rot"] * 2, {}),
        "vllm:fp8": (["e4m3"] * 2, {}),
        "vllm:int4_per_token_head": (["int4_head"] * 2, {}),
        "vllm:turboquant_k8v4": (["e4m3", "q4_1_head"], INNER),
        "vllm:turboquant_k3v4_nc": (["lloyd3_rot", "q4_1_head"], INNER),
        "sglang:fp8_scaled": (["fp8"] * 2, {}),
        "sglang:fp4_mx_block16": (["mxfp4_g16"] * 2, {}),
        "exllamav3:4/2": (["mid4_g32_rot32", "mid2_g32_rot32"], {}),
        "kivi2": (["kivi2"] * 2, {}),
        "kivi3/mm4+sinks3": (["kivi3", "mm4"], {"sinks": 3}),
    }


NEEDS_POWER_OF_TWO = {"vllm:int4_per_token_head", "vllm:turboquant_k3v4_nc"}
NEEDS_64 = {"int4_g64", "ik_llama.cpp:q4_0_rot"}
NEEDS_32 = {"d5_rot", "q4_0", "q5_1", "q8_0", "iq4_nl_rot", "q4_0_refit", "exllamav3:4/2", "kivi2"}
NEEDS_32 |= {name for name in engine_arms(64) if "llama.cpp" in name}
UNAVAILABLE = {
    80: NEEDS_POWER_OF_TWO | NEEDS_64 | NEEDS_32,
    96: NEEDS_POWER_OF_TWO | NEEDS_64,
    128: set(),
    192: NEEDS_POWER_OF_TWO,
}


@pytest.mark.parametrize("size", UNAVAILABLE)
@pytest.mark.parametrize("kivi", [False, True], ids=["by_token", "kivi"])
def test_every_arm_matches_transformers_or_says_why_not(kvcal, tmp_path, size, kivi):
    folder = tiny_models.save(tmp_path / "model", head_dim=size, num_attention_heads=2)
    arms = engine_arms(size) | {name: ([name] * 2, {}) for name in FORMATS if size != 128}
    arms = {name: rule for name, rule in arms.items() if ("kivi" in name) == kivi}
    # A value on the edge between two codes may fall either way, and then moves all later tokens. At 8 bits that is
    # common, so windows are short where they can be, and share no BOS.
    context, scored, spans = (48, 40, 3) if kivi else (2, 4, 8)
    (folder / "tokenizer.json").unlink()
    ids = np.random.default_rng(0).integers(tiny_models.VOCABULARY, size=500).tolist()
    (tmp_path / "ids").write_text(" ".join(map(str, ids)))
    job = ["evaluate", "--model", folder, "--tokens", "ids", "--context", context, "--scored", scored, "--spans", spans]
    result = kvcal.job(*job, "--fit-length", 200, "--precision", "f32", "--arms", ",".join(arms))
    reasons = {entry["arm"]: entry["reason"] for entry in result.json("summary").get("unavailable", [])}
    assert reasons.keys() == UNAVAILABLE[size] & arms.keys()
    assert all("head size" in reason and str(size) in reason for reason in reasons.values())

    model, found, windows = oracle.load(folder), result.datasets, oracle.windows(ids, spans, context + scored + 1)
    scales = None if kivi else load_file(result.folder / "dictionaries.safetensors")
    for index, name in enumerate(list(result.arms)[1:], 1):
        cache = format_rules.cache_of(arms[name][0], scales=scales, **arms[name][1])
        if name.startswith("llama.cpp:q"):
            rounding = format_rules.cache_of(llama_cpp(size, "q8_0", "q8_0"))
            cache.queries = lambda queries, rounding=rounding: rounding(queries, 0, 0)[0]
        if name in ("vllm:fp8", "sglang:fp8_scaled"):
            cache.queries = lambda queries: format_rules.cache_of(["e4m3"] * 2)(queries, 0, 0)[0]
        kl = oracle.scores(model, windows, context, cache, 32 if kivi else 0)[0]
        assert np.median(abs(found["scores/kl"][index] - kl)) < 0.01 * kl.mean() + 2e-7, name


@pytest.mark.parametrize("settings", [tiny_models.HYBRID, tiny_models.GEMMA], ids=["hybrid", "gemma"])
def test_layers_that_differ(kvcal, tmp_path, settings):
    folder = tiny_models.save(tmp_path / "model", **settings)
    model = oracle.load(folder)
    whole = [layer for layer, kind in enumerate(model.config.layer_types) if kind == "full_attention"]
    arms = {
        "d5/fp8": (["d5", "fp8"], None),
        "exllamav3:3": (["mid3_g32_rot32"] * 2, whole),
        "vllm:turboquant_k8v4": (["e4m3", "q4_1_head"], None if settings == tiny_models.HYBRID else [1]),
    }
    job = ["evaluate", "--model", folder, *SMALL, "--fit-length", 200, "--precision", "f32"]
    result = kvcal.job(*job, "--arms", ",".join(arms))
    scales = load_file(result.folder / "dictionaries.safetensors")
    for index, (name, (formats, layers)) in enumerate(arms.items(), 1):
        kl = oracle.scores(model, sample_windows(), 48, format_rules.cache_of(formats, 0, scales, layers))[0]
        assert np.median(abs(result.datasets["scores/kl"][index] - kl)) < 0.01 * kl.mean() + 2e-7, name


def test_bands_and_skipped_layers_match_transformers(kvcal, swept):
    names = {
        "ik_llama.cpp:2xq6_0-q4_1_rot-1xf16/q4_0-4xiq4_nl": (
            ["q6_0_rot", "q6_0_rot", "q4_1_rot", "q4_1_rot", "f16"],
            ["q4_0_refit", *["iq4_nl"] * 4],
        ),
        "vllm:int4_per_token_head+skip0.3": (["ref", "int4_head", "int4_head", "ref", "int4_head"],) * 2,
    }
    arms = ",".join([*names, "vllm:fp8+skip0.1.2.3", "vllm:fp8+skip0.1.2.3.4"])
    result = kvcal.job("evaluate", "--model", swept[0], *SMALL, "--precision", "f32", "--arms", arms)
    found = result.datasets["scores/kl"]
    for index, formats in enumerate(names.values(), 1):

        def cache(x, layer, side, formats=formats):
            return format_rules.round_trip(x, formats[side][layer]), x

        kl = oracle.scores(oracle.load(swept[0]), sample_windows(), 48, cache)[0]
        assert np.median(abs(found[index] - kl)) < 0.01 * kl.mean()
    # The queries of skipped layers are not cast; and no scored position gets past the quantized cache.
    assert found[3].min() > 0 == found[4].max()
    assert found[3].mean() < 1e-3


def test_plans_keep_their_own_tables_from_span_to_span(kvcal, llama):
    plans = [
        f"plan:{kvcal.job('--model', llama, *SMALL_PLAN, '--formats', name).folder}" for name in ("fit", "fit_post")
    ]
    job = ["evaluate", "--model", llama, *SMALL, "--precision", "f32", "--arms"]
    forth, back = (kvcal.job(*job, ",".join(order)).datasets["scores/kl"][1:] for order in (plans, plans[::-1]))
    assert (forth == back[::-1]).all()
    assert (forth[0] != forth[1]).any()


def test_later_tokens_change_no_earlier_score(kvcal, llama, tmp_path):
    ids = sample_windows()[0] + sample_windows()[1]
    job = ["evaluate", "--model", llama, "--tokens", "ids", "--context", 8, "--scored", 150, "--spans", 1]

    def scores(tokens):
        (tmp_path / "ids").write_text(" ".join(map(str, tokens)))
        return kvcal.job(*job, "--precision", "f32", "--arms", "kivi2,kivi4_rot+sinks5").datasets["scores/kl"][1:, 0]

    whole = scores(ids)
    assert whole[:, 40:].min() > 0
    for kept in (33, 63, 64, 95, 110):
        changed = scores(ids[:kept] + [7] * (len(ids) - kept))
        assert (changed[:, : kept - 8] == whole[:, : kept - 8]).all()
        assert (changed[:, kept - 8] != whole[:, kept - 8]).all()


def test_kivi_in_a_plan(kvcal, llama):
    job = ["--model", llama, "--context", 96, "--spans", 2, "--formats", "kivi2,kivi4,q4_0,q8_0", "--bits", 6.5]
    result = kvcal.job(*job)
    assert "kivi" in (result.folder / "plan.json").read_text()
    assert result.arms["plan"]["bits"] <= 6.5
    assert 0.5 < result.arms["plan"]["predicted_kl"] / result.arms["plan"]["mean_kl"] < 2
    assert "kivi2 needs a recent window of at least 32, not 31" in kvcal.refusal(*job, "--recent", 31)
    arm = f"plan:{result.folder}+recent0"
    assert "needs a recent window" in kvcal.refusal("evaluate", "--model", llama, *SMALL, "--arms", arm)


def test_the_table_names_the_engines_that_load_an_arm(kvcal, tmp_path):
    expected = {
        "ref": "all",
        "llama.cpp:q8_0/q4_0": "llama.cpp (q8_0/q4_0)",
        "q8_0_rot/q8_0_rot64": "llama.cpp (q8_0)",
        "q8_0_rot": "ik_llama.cpp (q8_0_rot)",
        "q5_0/f16": "ik_llama.cpp (q5_0/f16)",
        "q4_0": None,
        "llama.cpp:q4_0+sinks4": None,
        "q4_g32_rot": "nearly llama.cpp (q4_0)",
        "llama.cpp:f32": "llama.cpp (f32), ik_llama.cpp (f32)",
        "bf16": "llama.cpp (bf16), ik_llama.cpp (bf16), vllm (bfloat16), sglang (bf16)",
        "fp8": "vllm (fp8_scaled), sglang (fp8_scaled)",
        "e4m3/e5m2": None,
        "vllm:turboquant_3bit_nc": "vllm (turboquant_3bit_nc)",
        "lloyd3_rot/q3_1_head": None,
        "exllamav3:6/4": "exllamav3 (6/4)",
        "kivi4": None,
    }
    folder = tiny_models.save(tmp_path / "model", head_dim=128)
    arms = kvcal.job("evaluate", "--model", folder, *SMALL, "--fit-length", 50, "--arms", ",".join(expected)).arms
    assert {name: arm.get("engines") for name, arm in arms.items()} == expected


@pytest.mark.parametrize(
    ("arm", "message"),
    [
        ("ollama:q4_0", 'unknown engine "ollama"'),
        ("llama.cpp:", 'unknown cache type "" of llama.cpp'),
        ("llama.cpp:q6_0", 'unknown cache type "q6_0" of llama.cpp; there are f32, f16'),
        ("llama.cpp:q4_0_rot", 'unknown cache type "q4_0_rot"'),
        ("ik_llama.cpp:f16_rot", 'unknown cache type "f16_rot"'),
        ("vllm:fp8/float16", "vllm has one type for both keys and values"),
        ("sglang:nvfp4", "kvcal does not simulate sglang's nvfp4"),
        ("exllamav3:16/4", "quantizes both sides or neither"),
        ("llama.cpp:1xq8_0-q4_0", "llama.cpp has one type for all layers"),
        ("ik_llama.cpp:4xq8_0-q4_0", '"4xq8_0" is no band: write 1 to 3 layers'),
        ("ik_llama.cpp:q4_0-1xq8_0_rot", "_rot follows only the middle type"),
        ("sglang:fp8_e4m3+skip0", "sglang cannot skip layers"),
        ("vllm:fp8+skip0.3", '+skip has "3"'),
        ("kivi2+recent8", "kivi2 needs a recent window of at least 32, not 8"),
    ],
)
def test_what_an_engine_lacks_is_refused(kvcal, llama, arm, message):
    assert message in kvcal.refusal("evaluate", "--model", llama, *SMALL, "--arms", arm)
