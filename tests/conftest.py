import os
import shutil
from pathlib import Path

import pytest
import torch
from program import SMALL_PLAN, Program, build_plugin, run

ROOT = Path(__file__).resolve().parent.parent

# huggingface_hub's client fails on a timeout that epoll cannot hold.
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 10)), 86400))
# Tests run side by side, and PyTorch's threads would spin while they wait for a core.
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def build():
    """The build folder under test."""
    return Path(os.environ.get("KVCAL_BUILD", ROOT / "build")).resolve()


@pytest.fixture(scope="session")
def installed(build, tmp_path_factory):
    """The prefix of an installed copy, which has been moved since."""
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", build, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "usr")


@pytest.fixture
def kvcal(build, tmp_path):
    return Program(build, tmp_path)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny model's folder, shared by all tests."""
    import tiny_models

    return tiny_models.save(tmp_path_factory.mktemp("models") / "tiny-llama")


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    """The same for a tiny Qwen3.5."""
    import tiny_models

    return tiny_models.save(tmp_path_factory.mktemp("models") / "tiny-hybrid", **tiny_models.HYBRID)


@pytest.fixture(scope="session")
def swept(build, tmp_path_factory):
    """A model whose head size every engine takes, and its default calibration."""
    import tiny_models

    folder = tmp_path_factory.mktemp("swept")
    model = tiny_models.save(folder / "model", head_dim=64, num_hidden_layers=5)
    return model, Program(build, folder).job("--model", model, *SMALL_PLAN, "--formats", "mm4", "--bits", 7)


@pytest.fixture
def own_llama(llama, tmp_path):
    """A copy that a test may damage."""
    return shutil.copytree(llama, tmp_path / "model")


@pytest.fixture(scope="session")
def llama_cpp():
    """The folder of llama.cpp's programs: KVCAL_LLAMA_CPP, or where `./bootstrap.sh test` installs them."""
    folder = Path(os.environ.get("KVCAL_LLAMA_CPP", ROOT / ".venv/llama.cpp/bin"))
    if not (folder / "llama-perplexity").exists():
        pytest.skip(f"llama.cpp is not in {folder}; `./bootstrap.sh test` installs it if micromamba is present")
    return folder


@pytest.fixture(scope="session")
def plugin(tmp_path_factory):
    """The example plug-in, with its format square4."""
    return build_plugin(tmp_path_factory.mktemp("plugin") / "square.so")
