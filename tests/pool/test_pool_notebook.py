"""The example notebook, on a real kernel."""

import re

import nbformat
import pytest
from jobs import ROOT
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient


def test_the_notebook_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.read(ROOT / "examples" / "notebook.ipynb", as_version=4)
    # With no installed kernel to choose from, it is this interpreter's, and it opens no port.
    kernel = AsyncKernelManager(
        kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
        transport="ipc",
        ip=str(tmp_path / "k"),
    )
    client = NotebookClient(notebook, km=kernel, timeout=150)
    client.execute(cwd=str(tmp_path), cleanup_kc=True)

    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    printed = ["".join(output.get("text", "") for output in cell.outputs) for cell in cells]
    losses = dict(re.findall(r"^(one device|pmap|shard|launch): (.*)", "".join(printed), re.M))
    assert len(losses) == 4
    for loss in losses.values():
        assert float(loss) == pytest.approx(float(losses["one device"]), abs=2e-4)

    [launched] = (text for text in printed if "launch:" in text)
    assert "rank 0 is training" in launched
    assert "rank 1 is training" in launched
    pages = [output.get("data", {}).get("text/html") for cell in cells for output in cell.outputs]
    assert any(page and "128 + 127" in page for page in pages)
    assert "The slowest is rank" in printed[-2]
    assert (tmp_path / "trace.json").exists()
    for part in "rank 1 of 2", "px.psum(1 / (1 - mesh.rank)", "still there":
        assert part in printed[-1]
