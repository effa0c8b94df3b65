"""What the benchmarks share: where things are, one core to run on, and the peers' environments."""

import os
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"


def use_one_core():
    """For this process and its children. Call it before NumPy is imported."""
    os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"), "1")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def has_environment(name):
    """Whether micromamba has an environment of this name."""
    listed = subprocess.check_output(["micromamba", "env", "list"], text=True) if shutil.which("micromamba") else ""
    return any(Path(line.split()[-1]).name == name for line in listed.splitlines() if line.strip())
