"""A calibration whose layers stream through the GPU, against the same with all weights resident."""

import json
import sys
import tempfile
from pathlib import Path

from runs import calibrate_tiny, numbers_in, save_tiny

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = save_tiny(Path(scratch))
        roomy = calibrate_tiny(folder)
        wanted, plan = numbers_in(roomy), json.loads((roomy / "summary.json").read_text())["memory_plans"]["f16"]
        tight = calibrate_tiny(folder, rank_memory=plan["weight_bytes"] + plan["activation_bytes"])
        if "while the next is read" not in (tight / "run.log").read_text():
            sys.exit("the layers did not stream")
        if numbers_in(tight) != wanted:
            sys.exit("streamed weights give other numbers")
    print("streamed weights give the same numbers")
