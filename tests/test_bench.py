"""The benchmark runs, and its peers do the work that kvcal does."""

import re
import subprocess
import sys

import pytest
from tiny_models import SAMPLE


@pytest.mark.release_only
def test_kvcal_and_its_peer_report_the_same_scores(build, llama):
    flags = ["--program", build / "kvcal-mpi", "--model", llama, "--text", SAMPLE, "--threads", "1", "--peak", "100"]
    command = [sys.executable, "-m", "bench", "evaluate", *flags]
    table = subprocess.run(command, cwd=SAMPLE.parent.parent, capture_output=True, text=True, check=True).stdout
    header, _, ours, theirs = ([cell.strip() for cell in line.split("|")] for line in table.splitlines()[2:])
    work, ratio, result = (header.index(name) for name in ("Work, s", "Ratio", "Result"))
    assert float(theirs[ratio]) == pytest.approx(float(theirs[work]) / float(ours[work]), rel=0.02)
    (perplexity, kl), (peer_perplexity, peer_kl) = (
        map(float, re.match(r"perplexity (\S+), KL ([^,]+)", row[result]).groups()) for row in (ours, theirs)
    )
    assert perplexity == pytest.approx(peer_perplexity, rel=0.02)
    assert kl == pytest.approx(peer_kl, rel=0.1)
