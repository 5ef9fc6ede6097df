"""--plugin, with examples/plugin.c and changed copies of it."""

import hashlib
import shutil

import oracle
import pytest
import tiny_models
import torch
from program import SMALL, SMALL_PLAN, SMALL_WINDOW, build_plugin
from test_generate import PROMPT, text_of

F32 = ["--precision", "f32"]
OTHER_LEVELS = ("+ 0.5f", "+ 0.25f")


def square4(x):
    scale = x.abs().amax(-1, True)
    roots = ((8 * (x.abs() / scale).sqrt()).floor().clamp(max=7) + 0.5) / 8
    return torch.where(x < 0, -1, 1) * roots**2 * scale


@pytest.mark.release_only
def test_arms_do_what_the_plugin_defines(kvcal, llama, plugin):
    arms = "square4,square4_rot/f16"
    result = kvcal.job("evaluate", "--model", llama, *SMALL, *F32, "--plugin", plugin, "--arms", arms, ranks=2)
    rotation, model, windows = oracle.hadamard(32), oracle.load(llama), result.datasets["scores/tokens"].tolist()
    rules = {
        "square4": lambda x, layer, side: [square4(x)] * 2,
        "square4_rot/f16": lambda x, layer, side: [oracle.half(x) if side else square4(x @ rotation) @ rotation] * 2,
    }
    for name, stored in rules.items():
        expected = oracle.scores(model, windows, 48, stored)[0].mean()
        assert result.arms[name]["mean_kl"] == pytest.approx(expected, rel=0.02)
    assert result.arms["square4"]["bits"] == 5
    assert result.arms["square4"]["bytes"] == 3 * 2 * 2 * SMALL_WINDOW * (16 + 4)


@pytest.mark.release_only
def test_a_format_keeps_only_the_bits_that_it_declares(kvcal, llama, tmp_path):
    def kl(*edits):
        path = build_plugin(tmp_path / "cut.so", *edits)
        result = kvcal.job("evaluate", "--model", llama, *SMALL, *F32, "--plugin", path, "--arms", "square4")
        return result.arms["square4"]["mean_kl"]

    declared = kl((".code_bits = 4", ".code_bits = 3"), (".header_bits = 32", ".header_bits = 30"))
    assert declared == kl(("? 8 : 0", "? 0 : 0"), ("return header.bits", "return header.bits & 0x3FFFFFFF"))


@pytest.mark.release_only
def test_generate_decodes_what_the_plugin_defines(kvcal, llama, plugin):
    model, ids = oracle.load(llama), tiny_models.tokenizer().encode(PROMPT).ids
    for _ in range(12):
        with torch.no_grad():
            ids.append(int(oracle.logits_with_cache(model, ids, lambda x, layer, side: [square4(x)] * 2)[-1].argmax()))
    job = ["generate", "--model", llama, "--prompt", PROMPT, "--max-tokens", 12, "--temperature", 0, *F32]
    assert kvcal.output(*job, "--plugin", plugin, "--arm", "square4") == text_of(ids[-12:]) != kvcal.output(*job)


def test_the_content_is_part_of_the_job(kvcal, llama, plugin, tmp_path):
    shutil.copy(plugin, tmp_path / "mine.so")
    job = ["evaluate", "--model", llama, *SMALL, *F32, "--plugin", "mine.so", "--arms", "square4,q4_0"]
    first = kvcal.output(*job)
    assert "finished before" in kvcal.run(*job).stderr
    build_plugin(tmp_path / "mine.so", OTHER_LEVELS)
    assert "--force" in kvcal.refusal(*job, "--out", first.split()[-1])
    second = kvcal.run(*job)
    assert "The rows of 2 of 3 arms are taken" in second.stderr
    rows = [next(line for line in out.splitlines() if line.startswith("square4")) for out in (first, second.stdout)]
    assert rows[0] != rows[1]


def test_a_plan_needs_its_plugin(kvcal, llama, plugin, tmp_path):
    job = ["calibrate", "--model", llama, *SMALL_PLAN, *F32, "--formats", "square4,mm8", "--bits", 7.5]
    result = kvcal.job(*job, "--plugin", plugin)
    plan = result.json("plan")
    assert {name for layer in plan["layers"] for name in layer["k"] + layer["v"]} == {"square4", "mm8"}
    assert plan["plugin_sha256"] == hashlib.sha256(plugin.read_bytes()).hexdigest()

    arm = f"plan:{result.folder}"
    evaluate = ["evaluate", "--model", llama, *SMALL, *F32, "--arms", arm]
    assert "formats of a plug-in, and none is loaded" in kvcal.refusal(*evaluate)
    assert kvcal.job(*evaluate, "--plugin", plugin).arms[arm]["mean_kl"] == result.arms["plan"]["mean_kl"]

    other = build_plugin(tmp_path / "other.so", OTHER_LEVELS)
    allocate = ["allocate", result.folder, "--bits", 7.5]
    assert "priced with a plug-in" in kvcal.refusal(*allocate)
    assert "priced with a plug-in" in kvcal.refusal(*allocate, "--plugin", other)
    assert "--force" in kvcal.refusal(*job, "--plugin", other, "--out", result.folder)
    assert kvcal.job(*allocate, "--plugin", plugin).json("plan") == plan
    assert "plan" in kvcal.output("show", result.folder)


def test_a_job_file_loads_no_code(kvcal, llama, tmp_path):
    mark = '#include <stdio.h>\n__attribute__((constructor)) static void mark(void) { fclose(fopen("ran", "w")); }\n'
    path = build_plugin(tmp_path / "marks.so", ("typedef union", mark + "typedef union"))
    (tmp_path / "job.yaml").write_text(f"command: evaluate\nmodel: {llama}\narms: square4\nplugin: marks.so\n")
    assert f"if you trust it, add --plugin {path}" in kvcal.refusal("job.yaml")
    kvcal.output("fetch", "job.yaml")
    assert not (tmp_path / "ran").exists()
    kvcal.job("job.yaml", *SMALL, "--plugin", path)
    assert (tmp_path / "ran").exists()


def test_a_gpu_is_refused(kvcal, llama, plugin):
    job = ["evaluate", "--model", llama, *SMALL, "--plugin", plugin, "--arms", "square4", "--device", "cuda"]
    assert "only on a CPU; pass --device cpu" in kvcal.refusal(*job, env=kvcal.emulated_gpu)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (("kvcal_plugin =", "other ="), "does not define kvcal_plugin"),
        (("{KVCAL_PLUGIN_VERSION", "{99"), "built for version 99"),
        ((", 1, &square4", ", 0, &square4"), "must list 1 to"),
        (('"square4"', '"a,b"'), "must be a lower-case letter"),
        (('"square4"', '"d5"'), "d5 has a meaning"),
        (('"square4"', '"fit"'), "fit has a meaning"),
        (('"square4"', '"mine_rot"'), "mine_rot has a meaning"),
        (
            (", 1, &square4", ", 2, (const KvcalFormat[]){" + 2 * '{"a", 0, 1, 0, encode, decode},' + "}"),
            "two formats are named a",
        ),
        ((".group = 0", ".group = -1"), "group must be 0 to 256"),
        ((".group = 0", ".group = 24"), "groups of 24 do not divide the head size"),
        ((".code_bits = 4", ".code_bits = 9"), "code_bits must be 1 to 8"),
        ((".header_bits = 32", ".header_bits = 33"), "header_bits must be 0 to 32"),
        (("encode, decode}", "encode, 0}"), "needs both"),
    ],
)
def test_a_wrong_plugin_is_refused(kvcal, llama, tmp_path, edit, message):
    path = build_plugin(tmp_path / "wrong.so", edit)
    assert message in kvcal.refusal("evaluate", "--model", llama, *SMALL, "--plugin", path, "--arms", "square4")


def test_a_file_that_is_no_library_is_refused(kvcal, llama):
    assert "cannot read absent.so" in kvcal.refusal("evaluate", "--plugin", "absent.so")
    assert "cannot load the plug-in" in kvcal.refusal("evaluate", "--plugin", llama / "config.json")
