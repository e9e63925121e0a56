"""The hardware and versions that belong with every figure."""

import os
import platform
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

PACKAGES = ("pxmap", "torch", "mlx", "jax", "numpy", "mpi4py", "mpich")


def hardware():
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    return (
        f"{_processor()}, {os.cpu_count()} cores, {memory:.0f} GiB, "
        f"{platform.system()} {platform.machine()}"
    )


def versions():
    return f"Python {platform.python_version()}, {', '.join(map(_version, PACKAGES))}"


def describe():
    return (
        f"- Hardware: {hardware()}. Load average at the start: {os.getloadavg()[0]:.1f}.\n"
        f"- Versions: {versions()}."
    )


def _processor():
    if sys.platform == "darwin":
        command = ["sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.check_output(command, text=True).strip()
    found = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else "unnamed processor"


def _version(package):
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"
