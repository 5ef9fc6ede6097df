"""Runs kvcal on generated tokens. The script's arguments start kvcal-mpi."""

import json
import subprocess
import sys
from pathlib import Path

import tiny_models
import torch
import transformers

transformers.logging.disable_progress_bar()

ON_THIS_NODE = ["--allow-run-as-root", "--oversubscribe", "--mca", "plm", "isolated", "--mca", "btl", "self,vader"]


def write_tokens(folder: Path, vocabulary: int, count: int) -> torch.Tensor:
    tokens = torch.randint(vocabulary, (count,), generator=torch.Generator().manual_seed(0))
    (folder / "tokens.txt").write_text(" ".join(map(str, tokens.tolist())))
    return tokens


def kvcal(command: str, folder: Path, ranks: int = 1, /, **flags: object) -> Path:
    """Runs on the model and tokens in `folder`, and gives the result folder, which the next run overwrites."""
    flags |= {"model": folder, "tokens": folder / "tokens.txt", "out": folder / "result"}
    words = [word for name, value in flags.items() for word in (f"--{name.replace('_', '-')}", str(value))]
    *setting, program = sys.argv[1:]
    launcher = [str(Path(program).with_name("mpirun")), *ON_THIS_NODE, "-np", str(ranks)] if ranks > 1 else []
    subprocess.run(
        [*setting, *launcher, program, command, "--force", "--quiet", *words], check=True, stdout=subprocess.DEVNULL
    )
    return folder / "result"


def save_tiny(folder: Path) -> Path:
    shape = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 5}
    tiny_models.save(folder, **tiny_models.MIXTRAL | shape | {"num_local_experts": 16})
    write_tokens(folder, tiny_models.VOCABULARY, 400)
    return folder


def calibrate_tiny(folder: Path, ranks: int = 1, **flags: object) -> Path:
    windows = {"context": 12, "scored": 8, "spans": 1, "fit_spans": 2, "recall": 0, "sinks": 1, "recent": 2}
    return kvcal("calibrate", folder, ranks, device="cuda", precision="f16", bits=8, formats="fit4", **windows | flags)


def numbers_in(result: Path) -> tuple[bytes, list[float]]:
    """The fitted tables, which follow from every sample, and each arm's KL."""
    arms = json.loads((result / "summary.json").read_text())["arms"]
    return (result / "plan.safetensors").read_bytes(), [arm["mean_kl"] for arm in arms]
