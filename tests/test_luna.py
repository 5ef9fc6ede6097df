"""LUNA's checkpoint: one .pt file with no configuration."""

import luna
import oracle
import pytest
import torch
from conftest import ROOT
from hub_server import Hub
from program import SMALL
from test_families import logits, some_ids


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    return luna.save_twin(tmp_path_factory.mktemp("twin"))


def compiled(state):
    return {f"_orig_mod.{name}": tensor for name, tensor in state.items()}


def in_training(state):
    return {"model": state, "step": 7, "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}, "lr": [1e-3]}}


@pytest.mark.parametrize("wrap", [dict, in_training, compiled, lambda state: in_training(compiled(state))])
def test_logits_match_gpt_neox_in_every_layout(kvcal, twin, tmp_path, wrap):
    torch.save(wrap(luna.state_dict(twin)), tmp_path / "latest.pt")
    ids = some_ids(luna.POSITIONS)
    pair = oracle.load(twin)(torch.tensor([ids])).logits[0], logits(kvcal, tmp_path / "latest.pt", ids)
    assert oracle.kl(*(each.double().log_softmax(-1) for each in pair)).max() < 1e-6


@pytest.mark.release_only
def test_comes_from_the_hub_with_pythias_tokenizer(kvcal, twin, tmp_path):
    torch.save(luna.state_dict(twin), tmp_path / "own.pt")
    job = ["evaluate", *SMALL, "--arms", "ref", "--precision", "f32"]
    with Hub() as hub:
        env = hub.environment(tmp_path / "home")
        commit = hub.publish("ASTERIZER/LUNA-100M", {"latest.pt": (tmp_path / "own.pt").read_bytes()})
        hub.publish("EleutherAI/pythia-160m", twin)
        fetched = kvcal.job(*job, "--model", "luna-100m", env=env, ranks=2)
        assert "has no best.pt" in kvcal.refusal(*job, "--model", "ASTERIZER/LUNA-100M:best.pt", env=env)
    saved = fetched.folder / "job.yaml"
    assert f'model: "ASTERIZER/LUNA-100M:latest.pt@{commit}"' in saved.read_text()
    again = kvcal.job(saved, env=env | {"HF_HUB_OFFLINE": "1"})
    own = kvcal.job(*job, "--model", "own.pt", "--tokenizer", twin)
    assert fetched.arms["ref"]["ppl"] == again.arms["ref"]["ppl"] == own.arms["ref"]["ppl"]


@pytest.mark.release_only
def test_the_shipped_job_runs_offline_after_fetch(kvcal, twin, tmp_path):
    torch.save(luna.state_dict(twin), tmp_path / "own.pt")
    with Hub() as hub:
        env = hub.environment(tmp_path / "home")
        hub.publish("ASTERIZER/LUNA-100M", {"latest.pt": (tmp_path / "own.pt").read_bytes()})
        hub.publish("EleutherAI/pythia-160m", twin)
        kvcal.output("fetch", ROOT / "jobs/luna.yaml", env=env)
    result = kvcal.job(ROOT / "jobs/luna.yaml", *SMALL, env=env | {"HF_HUB_OFFLINE": "1"})
    assert list(result.arms) == ["F32", "F16", "Q8_0", "Q4_K_M", "Q4_0", "int4_g32"]
    assert len(list(result.folder.glob("*.gguf"))) == 5


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"wte.weight": None}, "no matrix wte.weight, so it is no LUNA checkpoint"),
        ({"blocks.0.attn.rotary.cos_cached": None}, "no matrix blocks.0.attn.rotary.cos_cached"),
        ({"blocks.0.attn.rotary.cos_cached": torch.ones(160, 6)}, "heads of 24 values"),
        ({"blocks.0.attn.rotary.cos_cached": torch.ones(64, 8)}, "was trained for 64"),
        ({"blocks.1.attn.c_attn.weight": None}, "has no tensor blocks.1.attn.c_attn.weight"),
        ({"blocks.2.ln2.bias": None}, "has no tensor blocks.2.ln2.bias"),
    ],
)
def test_other_files_are_refused(kvcal, twin, tmp_path, change, expected):
    state = {name: tensor for name, tensor in (luna.state_dict(twin) | change).items() if tensor is not None}
    torch.save(state, tmp_path / "latest.pt")
    assert expected in kvcal.refusal("evaluate", "--model", "latest.pt", "--tokenizer", twin, *SMALL)


def test_a_missing_file_is_not_looked_for_on_the_hub(kvcal):
    assert "cannot read runs/latest.pt: No such file" in kvcal.refusal("evaluate", "--model", "runs/latest.pt")
