"""A calibration with a rank on each of GPUS GPUs, against the same on one."""

import os
import re
import sys
import tempfile
from pathlib import Path

from runs import calibrate_tiny, numbers_in, save_tiny

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = save_tiny(Path(scratch))
        wanted = numbers_in(calibrate_tiny(folder))
        linked = calibrate_tiny(folder, ranks=int(os.environ["GPUS"]))
        log = (linked / "run.log").read_text()
        print(*re.findall(r".*(?:NCCL|through MPI).*", log), sep="\n")
        if "sent through NCCL" not in log or "bytes through NCCL" not in log:
            sys.exit("the weights and samples did not go through NCCL")
        if numbers_in(linked) != wanted:
            sys.exit("several GPUs give other numbers than one")
    print("several GPUs give the same numbers as one")
