"""Every back end against the plain CPU ops, alone and in whole jobs; and the promise of --precision auto."""

import platform
import subprocess

import pytest
import tiny_models
from program import SMALL, SMALL_MSE, SMALL_PLAN

AVX512 = {"name": "kvcal-mpi-avx512"}
needs_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the AVX-512 paths are built on x86-64 only")


def assert_selftest_passes(output, device):
    assert output.startswith(device)
    assert output.count(" ok\n") == 63 and output.endswith("63 passed, 0 failed\n")


@pytest.mark.parametrize("path", ["portable", "avx2", "avx512", "avx512_bf16"])
def test_selftest_of_cpu_paths(kvcal, path):
    done = kvcal.run("selftest", env={"KVCAL_CPU_PATH": path})
    if "this CPU runs" in done.stderr:
        pytest.skip(f"this CPU lacks {path}")
    assert_selftest_passes(done.stdout, f"cpu ({path})")


@needs_x86
@pytest.mark.parametrize("path", ["avx512", "avx512_bf16"])
def test_selftest_of_emulated_avx512(kvcal, path):
    assert_selftest_passes(kvcal.output("selftest", env={"KVCAL_CPU_PATH": path}, **AVX512), f"cpu ({path})")


def test_selftest_of_emulated_gpu(kvcal):
    assert_selftest_passes(kvcal.output("selftest", "--device", "cuda", env=kvcal.emulated_gpu), "cuda")


@pytest.mark.release_only
def test_selftest_of_emulated_hopper(kvcal):
    env = kvcal.emulated_gpu | {"KVCAL_EMULATED_SM": "90", "KVCAL_CUDA_WGMMA": "1"}
    assert_selftest_passes(kvcal.output("selftest", "--device", "cuda", env=env), "cuda")


def assert_promise(result, exact):
    for name, arm in result.arms.items():
        assert arm["mean_kl"] == pytest.approx(exact.arms[name]["mean_kl"], rel=0.1, abs=2e-5), name
    assert result.arms["ref"]["ppl"] == pytest.approx(exact.arms["ref"]["ppl"], rel=0.02)


@pytest.mark.parametrize(("precision", "floor"), [("f32", 0), ("f16", 2e-5), ("bf16", 1e-3)])
@pytest.mark.any_gpu
def test_whole_job_on_a_gpu(kvcal, llama, precision, floor):
    job = ["--model", llama, *SMALL_MSE, "--fit-spans", 2]
    plain = kvcal.job(*job, env={"KVCAL_CPU_PATH": "plain"})
    gpu = kvcal.job(*job, "--device", "cuda", "--precision", precision, env=kvcal.gpu)
    assert gpu.json("summary")["floor_kl"] <= floor
    assert gpu.datasets["sweep/mse"] == pytest.approx(plain.datasets["sweep/mse"], rel=0.05 if floor else 1e-3)
    for name, arm in gpu.arms.items():
        assert arm["mean_kl"] == pytest.approx(plain.arms[name]["mean_kl"], rel=0.1 if floor else 0.02, abs=2 * floor)


@pytest.mark.parametrize("device", ["cuda", pytest.param("cpu", marks=needs_x86)])
@pytest.mark.release_only
@pytest.mark.any_gpu
def test_default_calibration_in_16_bits_agrees_with_f32(kvcal, llama, device):
    job = ["--model", llama, *SMALL_PLAN, "--fit-spans", 3, "--spans", 2]
    exact = kvcal.job(*job, "--precision", "f32")
    fast = kvcal.job(*job, "--device", device, **({"env": kvcal.gpu} if device == "cuda" else AVX512))
    assert fast.json("summary")["precision"] == {"cuda": "f16", "cpu": "bf16"}[device]
    for name in list(exact.arms)[1:]:
        assert fast.arms[name]["predicted_kl"] == pytest.approx(exact.arms[name]["predicted_kl"], rel=0.2), name
    saved = f"plan:{fast.folder}"
    again = kvcal.job("evaluate", "--model", llama, *SMALL, "--spans", 2, "--precision", "f32", "--arms", saved)
    assert again.arms[saved]["mean_kl"] == pytest.approx(fast.arms["plan"]["mean_kl"], rel=0.1)


@needs_x86
def test_auto_measures_arms_near_the_bf16_floor_in_f32(kvcal, llama):
    job = ["evaluate", "--model", llama, *SMALL, "--arms", "mm3,mm8,f16"]
    result = kvcal.job(*job, **AVX512)
    assert {name: arm["precision"] for name, arm in result.arms.items()} == {
        "ref": "f32",
        "mm3": "bf16",
        "mm8": "f32",
        "f16": "f32",
    }
    assert 1e-5 < result.json("summary")["floor_kl"] < 1e-3
    assert_promise(result, kvcal.job(*job, "--precision", "f32"))


@needs_x86
def test_auto_leaves_bf16_for_a_model_that_it_distorts(kvcal, tmp_path):
    def plant_key_bias(model):
        model.model.layers[0].self_attn.k_proj.bias[15::32] = 600

    job = ["evaluate", "--model", tiny_models.save(tmp_path / "model", "qwen2", edit=plant_key_bias), *SMALL]
    result = kvcal.job(*job, **AVX512)
    assert result.json("summary")["precision"] == "f32"
    assert_promise(result, kvcal.job(*job, "--precision", "f32"))


@pytest.mark.any_gpu
def test_auto_leaves_f16_for_a_model_that_overflows_it(kvcal, tmp_path):
    def enlarge_mlp(model):
        model.model.layers[1].mlp.up_proj.weight *= 2**16
        model.model.layers[1].mlp.down_proj.weight /= 2**16

    job = ["evaluate", "--model", tiny_models.save(tmp_path / "model", edit=enlarge_mlp), *SMALL, "--arms", "mm3"]
    result = kvcal.job(*job, "--device", "cuda", env=kvcal.gpu)
    assert result.json("summary")["precision"] == "bf16"
    assert_promise(result, kvcal.job(*job, "--precision", "f32"))
    line = kvcal.refusal(*job, "--precision", "f16", code=1)
    assert "layer 1 is the first whose output is not finite in f16" in line and line.endswith("use --precision auto")


def test_a_visible_gpu_that_cannot_be_used_is_an_error(kvcal, llama, tmp_path):
    driver = "int cuInit(unsigned flags) { return 0; } int cuDeviceGetCount(int *count) { *count = 1; return 0; }"
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", tmp_path / "libcuda.so.1"], input=driver, text=True, check=True)
    env = {"LD_LIBRARY_PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "0"}
    job = ["evaluate", "--model", llama, *SMALL]
    assert "cannot use a GPU" in kvcal.refusal(*job, env=env | {"KVCAL_CUDA_PLUGIN": "absent.so"}, code=1)
    assert kvcal.job(*job, env=env | kvcal.emulated_gpu).json("summary")["device"].startswith("cuda")
    assert kvcal.job(*job, "--device", "cpu", env=env).json("summary")["device"].startswith("cpu")
