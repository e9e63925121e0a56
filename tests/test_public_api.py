"""The public API can grow, but never break: no line of fixtures/public_api.txt may change."""

import inspect
import operator
import re
from pathlib import Path

import pytest

import pxmap as px
from pxmap.collectives.calls import Handle
from pxmap.data.loader import Batches
from pxmap.pipeline.partition import Cost, Partition
from pxmap.pipeline.transform import Pipeline
from pxmap.profiling.explain import Bucket, Explanation, Placed, Traffic
from pxmap.profiling.tracing import Trace
from pxmap.train.optimizer import Optimizer

ROOT = Path(__file__).parent.parent
REFERENCE = (ROOT / "docs/api.md").read_text()
# Two functions have the name of a package, so the reference gives their full paths.
NAMES = re.findall(
    r"^::: pxmap\.(?:pipeline\.transform\.(?=p)|pool\.calls\.)?((?:tree\.)?\w+)$", REFERENCE, re.M
)
# By public name: the class of what it makes, a name for one of those, and its public members.
RESULTS = {
    "Mesh": (px.Mesh, "mesh", "shape size rank device index stats to_dict from_dict"),
    "Axis": (px.Axis, "axis", "size shares transport"),
    "Config": (px.Config, "config", "bucket_mb timeout transport overlap compression strategy"),
    "Transport": (px.Transport, "transport", "connect"),
    "Mean": (px.Mean, "mean", "value weight"),
    "Sum": (px.Sum, "total", "value"),
    "Sharded": (px.Sharded, "sharded", "local shape dtype ndim"),
    "batches": (Batches, "batches", "epoch state_dict load_state_dict"),
    "optimizer": (Optimizer, "opt", "init update eval"),
    "pipeline": (Pipeline, "f", "place picture"),
    "plan": (Partition, "plan", "split microbatches layers stages"),
    "barrier": (Handle, "handle", "wait done"),
    "explain": (Explanation, "explanation", "arguments buckets traffic"),
    "trace": (Trace, "trace", "seconds slowest"),
}
NOT_CALLED = ("PxmapError", "Sharded", "Transport")


def signature(name, function):
    """The call, without annotations or `self`."""
    parameters = [
        p.replace(annotation=p.empty)
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}".replace("=Ellipsis", "=...")


def spellings(name):
    """That of a public name, and then those of its result's members."""
    yield name if name in NOT_CALLED else signature(name, operator.attrgetter(name)(px))
    cls, instance, members = RESULTS.get(name, (None, "", ""))
    for member in members.split():
        found = None if member in getattr(cls, "__dataclass_fields__", ()) else getattr(cls, member)
        spelling = f"{cls.__name__ if inspect.ismethod(found) else instance}.{member}"
        yield signature(spelling, found) if callable(found) else spelling


def test_the_reference_has_every_exported_name():
    exported = {*px.__all__, *(f"tree.{name}" for name in px.tree.__all__)} - {"tree"}
    assert sorted(NAMES) == sorted(exported)


def test_names_and_signatures_are_as_released():
    released = (ROOT / "tests/fixtures/public_api.txt").read_text().splitlines()
    assert sorted(x for name in NAMES for x in spellings(name)) == sorted(released)


@pytest.mark.parametrize("name", RESULTS)
def test_no_method_is_left_out_of_the_reference(name):
    cls, _, members = RESULTS[name]
    methods = {name for name, _ in inspect.getmembers(cls, inspect.isroutine) if name[0] != "_"}
    listed = "".join(re.findall(rf"\.{cls.__name__}\n +options:\n +members: \[(.*)\]", REFERENCE))
    assert methods <= set(members.split()) & set(listed.split(", "))


@pytest.mark.parametrize(
    ("row", "released"),
    [
        (Cost, "parameters gradients optimizer activations temporary memory flops"),
        (Placed, "argument arrays layout bytes bytes_here"),
        (Bucket, "bucket axis bytes"),
        (Traffic, "axis transport operation calls bytes"),
    ],
)
def test_the_fields_of_rows_are_as_released(row, released):
    assert set(released.split()) <= set(dir(row)) & set(re.findall(r"`(\w+)`", REFERENCE))


def test_what_a_distributed_optimizer_gains():
    torch, optimizers = pytest.importorskip("torch"), pytest.importorskip("mlx.optimizers")
    with px.Mesh(dp=1):
        on_torch = px.distributed(torch.optim.SGD([torch.zeros(1, requires_grad=True)]))
        on_mlx = px.distributed(optimizers.SGD(0.1))
    assert on_torch.weight == on_mlx.weight == 1
    assert signature("flush", on_torch.flush) == "flush(*, step=True)"
    assert not inspect.signature(on_mlx.flush).parameters
