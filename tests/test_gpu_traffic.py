"""What a job asks of the GPU's driver, counted by the emulator."""

import re

import numpy as np
import pytest
import tiny_models

pytestmark = pytest.mark.release_only

TINY = ["--device", "cuda", "--precision", "f16", "--context", 6, "--scored", 5]
SHAPE = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}


def traffic(kvcal, *job):
    """Launches and waits on the stream that computes, which is closed last, and allocations."""
    log = kvcal.job(*job, *TINY, env=kvcal.emulated_gpu | {"KVCAL_EMULATED_COUNTS": "1"}).stderr
    return np.array(re.findall(r"(\d+) launches and (\d+) waits; .* (\d+) allocations", log)[-1], int)


def test_a_layer_has_no_wait_and_no_allocation(kvcal, tmp_path):
    def of_a_span(layers):
        model = tiny_models.save(tmp_path / str(layers), num_hidden_layers=layers, **SHAPE)
        job = ["evaluate", "--model", model, "--arms", "ref"]
        return traffic(kvcal, *job, "--spans", 2) - traffic(kvcal, *job, "--spans", 1)

    launches, waits, allocations = of_a_span(3) - of_a_span(2)
    assert (waits, allocations) == (0, 0)
    assert 0 < launches <= 13


def test_a_captured_window_takes_the_blocks_of_the_last(kvcal, tmp_path):
    model = tiny_models.save(tmp_path / "model", num_hidden_layers=2, **SHAPE)
    job = ["--model", model, "--spans", 1, "--recall", 0, "--sinks", 1, "--recent", 2, "--formats", "mm4", "--bits", 16]
    launches, _, allocations = traffic(kvcal, *job, "--fit-spans", 3) - traffic(kvcal, *job, "--fit-spans", 2)
    assert launches > 0 and allocations == 0
