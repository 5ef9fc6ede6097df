"""Models that are larger than the memory."""

import json
import math
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import tiny_models
import torch
from program import assert_same_numbers
from test_memory import PEAK_KIB

LIMIT = 80 << 20
SHORT = ["--context", 20, "--scored", 12, "--spans", 1]
JOBS = {
    "evaluate": ["evaluate", *SHORT, "--arms", "mm3,q4_g32_rot"],
    "calibrate": ["calibrate", *SHORT, "--fit-spans", 2, "--recall", 0, "--sinks", 1, "--recent", 2, "--bits", 8],
}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    shape = {"num_hidden_layers": 80, "intermediate_size": 2688, "num_key_value_heads": 1}

    def calm(model):
        """So deep a stack of random layers would be chaotic."""
        for layer in model.model.layers:
            layer.mlp.down_proj.weight /= 8
            layer.self_attn.o_proj.weight /= 8

    folder = tiny_models.save(tmp_path_factory.mktemp("models") / "large", dtype=torch.float32, edit=calm, **shape)
    assert (folder / "model.safetensors").stat().st_size >= 4 * LIMIT
    yield folder
    (folder / "model.safetensors").unlink()


def evict(path):
    """A page of the cache is charged to the cgroup that first read it."""
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.fixture
def cgroup():
    """A new one inside this process's own, limited to LIMIT with no swap."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    parent = f"memory{own['memory']}" if "memory" in own else f".{own.get('')}"
    folder = Path("/sys/fs/cgroup") / parent / f"kvcal-test-{os.getpid()}"
    limit, swap = (
        ("memory.limit_in_bytes", "memory.swappiness") if "memory" in own else ("memory.max", "memory.swap.max")
    )
    try:
        try:
            folder.mkdir()
            (folder / limit).write_text(str(LIMIT))
        except OSError as error:
            pytest.skip(f"no memory cgroup can be made here: {error}")
        with suppress(OSError):
            (folder / swap).write_text("0")
        yield folder
    finally:
        with suppress(OSError):
            folder.rmdir()


def inside(cgroup):
    return ["sh", "-c", 'echo $$ >"$0" && exec "$@"', cgroup / "cgroup.procs"]


def run_streamed(kvcal, large, command, *flags, prefix=()):
    job = [*JOBS[command], "--model", large, "--threads", 2]
    roomy = kvcal.job(*job)
    evict(large / "model.safetensors")
    tight = kvcal.job(*job, *flags, prefix=[sys.executable, "-c", PEAK_KIB, *prefix])
    assert all(plan["resident"] for plan in roomy.json("summary")["memory_plans"].values())
    assert "one layer while the next is read" in tight.stderr
    assert_same_numbers(tight, roomy)
    return int(tight.stdout.split()[-1]) << 10


@pytest.mark.release_only
@pytest.mark.parametrize("command", JOBS)
def test_a_model_of_four_times_the_cgroups_limit_gives_the_same_numbers(kvcal, large, cgroup, command):
    run_streamed(kvcal, large, command, prefix=inside(cgroup))
    # The limit was met, and made the kernel give up pages.
    if (cgroup / "memory.events").exists():
        assert re.search(r"^max [1-9]", (cgroup / "memory.events").read_text(), re.M)
    else:
        assert int((cgroup / "memory.max_usage_in_bytes").read_text()) == pytest.approx(LIMIT, rel=0.02)


@pytest.mark.release_only
def test_finished_layers_leave_the_process_without_a_cgroups_pressure(kvcal, large):
    assert run_streamed(kvcal, large, "evaluate", "--rank-memory", "24MiB") < LIMIT


@pytest.mark.release_only
def test_samples_that_the_cgroup_has_no_room_for_are_refused(kvcal, large, cgroup):
    line = kvcal.refusal("--model", large, "--context", 500, "--spans", 1, prefix=inside(cgroup))
    assert re.search(r"of host memory \(.* of samples, .* of layer inputs\) and has \d\d.0.MiB; .* --scratch", line)


@pytest.mark.parametrize(("layers", "share", "kept"), [(6, 0.36, "(one"), (7, 1, "(4 of 7 layers, and one")])
@pytest.mark.any_gpu
def test_a_gpu_that_reads_ahead_gives_the_same_numbers(kvcal, tmp_path, layers, share, kept):
    """The emulator runs a stream's work as late as it may, so a slot that is filled too soon or used too soon shows."""
    shape = {"hidden_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1, "num_local_experts": 16}
    model = tiny_models.save(tmp_path / "model", **tiny_models.MIXTRAL | shape, num_hidden_layers=layers)
    job = [*JOBS["calibrate"], "--model", model, "--device", "cuda", "--precision", "f32", "--formats", "mm4,mm6"]
    roomy = kvcal.job(*job, env=kvcal.gpu)
    plan = roomy.json("summary")["memory_plans"]["f32"]
    memory = int(share * plan["weight_bytes"]) + plan["activation_bytes"]
    tight = kvcal.job(*job, "--rank-memory", memory, env=kvcal.gpu)
    assert f"{kept} layer while the next is read)" in tight.stderr, tight.stderr
    assert_same_numbers(tight, roomy)


MIXTRAL_8X22B = {
    "model_type": "mixtral",
    "hidden_size": 6144,
    "intermediate_size": 16384,
    "num_hidden_layers": 56,
    "num_attention_heads": 48,
    "num_key_value_heads": 8,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "vocab_size": 32768,
    "max_position_embeddings": 65536,
}
DEEPSEEK_V2 = {
    "model_type": "deepseek_v2",
    "hidden_size": 5120,
    "intermediate_size": 12288,
    "moe_intermediate_size": 1536,
    "num_hidden_layers": 60,
    "first_k_dense_replace": 1,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "n_routed_experts": 160,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "topk_method": "group_limited_greedy",
    "n_group": 8,
    "topk_group": 3,
    "vocab_size": 102400,
    "max_position_embeddings": 163840,
}


def host_gib():
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30


def save_sparse(folder, settings):
    """A checkpoint of holes in the published layout, with a tensor for each expert. Gives its parameters."""
    config = tiny_models.AutoConfig.for_model(**settings)
    with torch.device("meta"):
        model = tiny_models.AutoModelForCausalLM.from_config(config)
    is_mixtral, shapes = settings["model_type"] == "mixtral", {}
    gate, up, down = ("w1", "w3", "w2") if is_mixtral else ("gate_proj", "up_proj", "down_proj")
    for name, tensor in model.state_dict().items():
        name = name.replace(".mlp.", ".block_sparse_moe.") if is_mixtral else name
        if tensor.ndim < 3:
            shapes[name] = list(tensor.shape)
            continue
        roles = [gate, up] if name.endswith("gate_up_proj") else [down]
        for expert in range(len(tensor)):
            for role in roles:
                shapes[f"{name.rsplit('.', 1)[0]}.{expert}.{role}.weight"] = [
                    tensor.shape[1] // len(roles),
                    tensor.shape[2],
                ]
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    config.save_pretrained(folder)
    tiny_models.tokenizer().save(str(folder / "tokenizer.json"))
    text = json.dumps(header).encode()
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return end // 2


@pytest.mark.release_only
@pytest.mark.parametrize(
    ("settings", "billions"), [(MIXTRAL_8X22B, 141), (DEEPSEEK_V2, 236)], ids=["mixtral", "deepseek"]
)
def test_the_default_calibration_of_the_largest_models_is_planned_on_80_gb(kvcal, tmp_path, settings, billions):
    assert round(save_sparse(tmp_path / "model", settings) / 1e9) == billions
    card = kvcal.emulated_gpu | {"KVCAL_EMULATED_MIB": str(80 * 10**9 >> 20), "TMPDIR": str(tmp_path)}
    for precision in ("auto", "f32"):
        with kvcal.start("--model", "model", "--device", "cuda", "--precision", precision, "--force", env=card) as job:
            said = next(line for line in job.stderr if line.startswith(("Memory plan", "kvcal:")))
            job.kill()
        if "of host memory" in said and host_gib() < 16:
            pytest.skip("the samples need a host with 16 GiB")
        assert "one layer while the next is read" in said and "4 of 4 arms together, chunks of 4096 rows" in said
        assert float(re.search(r"([\d.]+).GiB more on the host", said)[1]) < 10
    (tmp_path / "model" / "model.safetensors").unlink()
