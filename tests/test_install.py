"""The package as users install it: outside the checkout, and without every framework."""

import shutil
import site
import sys
import venv
from pathlib import Path

import pytest
from jobs import ROOT, run_command, run_job

# The dependencies are borrowed from this environment, so nothing is downloaded.
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]

SUM = """
import numpy as np
import pxmap as px

with px.Mesh(dp=2) as mesh:
    total = px.pmap(lambda x: x.sum(), out_axes="sum")(np.arange(5.0))
    if mesh.rank == 0:
        print(float(total), px.__file__)
"""

HIDE = """
import sys
from importlib.machinery import PathFinder

class Hiding(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in {absent} else super().find_spec(name, path, target)

sys.meta_path[sys.meta_path.index(PathFinder)] = Hiding
"""

GRADIENT = """
import pxmap as px
import {module} as xp

with px.Mesh(dp=2) as mesh:
    gradient = px.pmap(px.grad(lambda w, x: (w * x).mean()))(xp.ones(1), xp.arange(5.0))
    if mesh.rank == 0:
        print(round(gradient.item(), 4))
"""


@pytest.fixture
def source(tmp_path):
    """A copy of the working tree, so that uncommitted changes are tested too."""
    folder = tmp_path / "source"
    shutil.copytree(ROOT / "pxmap", folder / "pxmap", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def wheel(source):
    run_command([*PIP, "wheel", *OFFLINE, "--wheel-dir", source / "dist", source], check=True)
    (file,) = (source / "dist").iterdir()
    return file


def git_url(source):
    if not shutil.which("git"):
        pytest.skip("needs git")
    settings = ["user.name=test", "user.email=test@example.com", "commit.gpgsign=false"]
    git = ["git", "-C", source, *(part for setting in settings for part in ("-c", setting))]
    for command in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        run_command([*git, *command], check=True)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_installed_copy_runs_a_job(tmp_path, source, package):
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    for library in Path(sys.prefix).glob("lib/*mpi*"):
        (home / "lib" / library.name).symlink_to(library)
    install = [*PIP, "--python", home / "bin" / "python", "install", "--ignore-installed"]
    run_command([*install, *OFFLINE, package(source)], check=True)
    shutil.rmtree(source)

    (tmp_path / "job.py").write_text(SUM)
    command = [home / "bin" / "pxmap", "run", "-n", "2", "job.py"]
    result = run_command(command, cwd=tmp_path, env={"PYTHONPATH": None}, check=True)
    assert result.stdout == f"10.0 {packages / 'pxmap' / '__init__.py'}\n"
    assert (packages / "pxmap" / "py.typed").exists()


def test_importing_starts_nothing():
    code = (
        "import sys, threading, pxmap\npxmap.Mesh(dp=2)\n"
        "print({'torch', 'mlx', 'mpi4py.MPI'} & {*sys.modules}, threading.active_count())"
    )
    assert run_job("-c", code, launcher=None, check=True).stdout == "set() 1\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "absent"), [("torch", ["mlx"]), ("mlx.core", ["torch"]), ("numpy", ["torch", "mlx"])]
)
def test_each_framework_works_without_the_others(tmp_path, module, absent):
    pytest.importorskip(module)
    body, expected = (SUM, "10.0") if module == "numpy" else (GRADIENT.format(module=module), "2.0")
    script = tmp_path / "job.py"
    script.write_text(HIDE.format(absent=absent) + body)
    result = run_job(script, check=True)
    assert (result.stdout.split()[0], result.stderr) == (expected, "")
