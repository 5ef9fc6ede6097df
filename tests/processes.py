"""Watches a running job from outside."""

import os
import time
from pathlib import Path


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def status_fields(pid):
    """Those of /proc/PID/stat from the state on, or none if the process is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return []


def children(process):
    pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    return [pid for pid in pids if status_fields(pid)[1:2] == [str(process.pid)]]


def cpu_seconds(pid):
    return sum(map(int, status_fields(pid)[11:13])) / os.sysconf("SC_CLK_TCK")


def records(folder):
    return sorted((folder / "run.journal").glob("?" * 16))
