"""The public API can grow, but never break: no line of fixtures/public_api.txt may change."""

import inspect
import runpy
from pathlib import Path

import pytest

import pxmap as px

ROOT = Path(__file__).parent.parent
API = runpy.run_path(str(ROOT / "docs/generate_api.py"))
NAMES = " ".join(API["SECTIONS"].values()).split()


def test_the_reference_has_every_exported_name():
    exported = {*px.__all__, *(f"tree.{name}" for name in px.tree.__all__)} - {"tree"}
    assert sorted(NAMES) == sorted(exported)


def test_the_reference_is_current():
    assert API["PAGE"].read_text() == API["page"](), "run `python docs/generate_api.py`"


def test_names_and_signatures_are_as_released():
    found = [spelling for name in NAMES for spelling, _ in API["entries"](name)]
    assert sorted(found) == sorted(
        (ROOT / "tests/fixtures/public_api.txt").read_text().splitlines()
    )


@pytest.mark.parametrize("name", API["RESULTS"])
def test_no_method_is_left_out_of_the_reference(name):
    cls, _, members = API["RESULTS"][name]
    methods = {name for name, _ in inspect.getmembers(cls, inspect.isroutine) if name[0] != "_"}
    assert methods <= set(members.split())


@pytest.mark.parametrize(
    ("rows", "released"),
    [
        ("plan.layers", "parameters gradients optimizer activations temporary memory flops"),
        ("plan.stages", "parameters gradients optimizer activations temporary memory flops"),
        ("explanation.arguments", "argument arrays layout bytes bytes_here"),
        ("explanation.buckets", "bucket axis bytes"),
        ("explanation.traffic", "axis transport operation calls bytes"),
    ],
)
def test_the_fields_of_rows_are_as_released(rows, released):
    cls, documented = API["ROWS"][rows]
    assert set(released.split()) <= set(documented.split()) <= set(dir(cls))


def test_what_a_distributed_optimizer_gains():
    torch, optimizers = pytest.importorskip("torch"), pytest.importorskip("mlx.optimizers")
    with px.Mesh(dp=1):
        on_torch = px.distributed(torch.optim.SGD([torch.zeros(1, requires_grad=True)]))
        on_mlx = px.distributed(optimizers.SGD(0.1))
    assert on_torch.weight == on_mlx.weight == 1
    assert API["signature"]("flush", on_torch.flush) == "flush(*, step=True)"
    assert not inspect.signature(on_mlx.flush).parameters
